"""`nnseg demo`: two rounds of the labelling loop, on phantoms."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from nnseg_ext.data.colours import colour
from nnseg_ext.data.files import staged, visible_entries
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.phantoms import NAMES, Phantoms, write_cohort
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.volumes import image_files, read_scan
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.evaluation.leaderboard import Leaderboard
from nnseg_ext.geometry.components import busiest_point
from nnseg_ext.inference.predict import predict
from nnseg_ext.labelling.simulation import annotate
from nnseg_ext.labelling.suggest import suggest
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.run import run
from nnseg_ext.planning.settings import Settings, load_settings
from nnseg_ext.reports.planes import PICTURE_PIXELS, font, three_planes

log = logging.getLogger(__name__)

# For each round: its slices, and its seconds of training.
ROUNDS = ((70, 80), (50, 100))
MARKER = "nnseg-demo.txt"
LEGEND_PIXELS = 36


def demo(out: Path, device: str | None = None, settings: Settings | None = None) -> Leaderboard:
    """Label phantoms in two rounds with a simulated annotator, score unseen ones, and draw one.

    Running it again continues or reuses its work.

    Args:
        out: A new folder, or that of an earlier demo.
        device: `cuda`, `mps` or `cpu`. By default the best one present.
        settings: By default those of the preset `demo`.

    Returns:
        The scores on the unseen phantoms.

    Raises:
        InputError: `out` holds other files.
    """
    choose_device(device)
    if visible_entries(out) and not (out / MARKER).is_file():
        raise InputError(f"{out} holds other files. Choose another folder.")
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text("Made by `nnseg demo`. Every scan in this folder is synthetic.\n")
    phantoms, rounds = out / "phantoms", [out / f"round{number + 1}" for number in range(len(ROUNDS))]
    if not rounds[0].exists():
        log.info("Making phantoms")
        shutil.rmtree(phantoms, ignore_errors=True)
        with staged(phantoms) as draft:
            write_cohort(draft, full=10, sparse=0, unlabelled=0, test=3)
    cohort, model = Phantoms.at(phantoms), out / "model"
    predictions = [out / f"predictions_{each.name}" for each in rounds[:-1]] + [out / "predictions"]

    for number, (count, seconds) in enumerate(ROUNDS):
        if any(later.exists() for later in rounds[number + 1 :]):
            continue
        sources = Sources(cohort.sources.images, rounds[:number], cohort.names)
        if not rounds[number].exists():
            suggest(sources, rounds[number], count, model if number else None, device=device)
        effort = annotate(rounds[number], image_files(phantoms / "labels"), NAMES)
        log.info(
            f"A simulated annotator drew {effort.corrected:.1f} m of the {effort.outline:.1f} m of outline."
        )
        run(
            replace(sources, labels=rounds[: number + 1]),
            model,
            settings or load_settings("demo"),
            seconds,
            device,
        )
        results = predict(
            model, cohort.test_images, predictions[number], device=device, overwrite=True, review=True
        )
    log.info("Scores on unseen phantoms, which are far easier than patients:")
    board = evaluate(cohort.test_labels, predictions, out / "scores", cohort.names, images=cohort.test_images)
    _draw_overlay(cohort, results[0], out / "overlay.png")
    log.info(f"The overlay is {out / 'overlay.png'}")
    return board


def _draw_overlay(cohort: Phantoms, prediction: Path, file: Path) -> None:
    scan = read_scan([cohort.test_images / prediction.name])
    maps = {"Truth": cohort.test_labels / prediction.name, "Prediction": prediction}
    labels = {title: NAMES.read_labels(source).voxels for title, source in maps.items()}
    z, y, x = (
        busiest_point(labels["Truth"] == NAMES.classes[name])
        for name in ("pancreas", "bowel", "kidney_right")
    )
    colours = [colour(index) for index in range(len(NAMES.structures))]

    sheet = Image.new("RGB", (3 * PICTURE_PIXELS, 2 * PICTURE_PIXELS + LEGEND_PIXELS))
    draw = ImageDraw.Draw(sheet)
    for row, (title, classes) in enumerate(labels.items()):
        for column, view in enumerate(three_planes(scan, classes, colours, (z[0], y[1], x[2]))):
            sheet.paste(view, (column * PICTURE_PIXELS, row * PICTURE_PIXELS))
        draw.text((10, row * PICTURE_PIXELS + 8), title, "white", font(20))
    starts = np.cumsum([16, *(draw.textlength(name, font(18)) + 44 for name in NAMES.structures)])
    for name, tint, start in zip(NAMES.structures, colours, starts, strict=False):
        draw.text((start, 2 * PICTURE_PIXELS + 6), name, tint, font(18))
    with Output(file.parent, "demo").writing(file.name) as draft:
        sheet.save(draft)
