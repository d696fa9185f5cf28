"""`nnseg predict`."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from nnseg_ext.data import results
from nnseg_ext.data.discovery import earlier_names, find_scans
from nnseg_ext.data.inventory import skip_beside_slices
from nnseg_ext.data.labels import read_labels
from nnseg_ext.data.outputs import output_folder
from nnseg_ext.data.volumes import Volume, in_hounsfield_units, is_dicom, read_grid, read_scan
from nnseg_ext.errors import InputError, Problems, enough_memory
from nnseg_ext.geometry.grid import Grid, axis_directions
from nnseg_ext.geometry.straightening import Straightening
from nnseg_ext.inference.folder import load_model
from nnseg_ext.inference.model import Evidence, Predictor
from nnseg_ext.inference.result_folder import ResultFolder
from nnseg_ext.inference.review import REVIEW, REVIEW_PAGE
from nnseg_ext.inference.review_page import ReviewPage
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.progress import track

log = logging.getLogger(__name__)


def predict(
    model: str | Path,
    scans: str | Path,
    output: str | Path,
    organs: Sequence[str] | None = None,
    tta: bool = True,
    exact: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    file_format: results.Format = "nifti",
    probabilities: bool = False,
    quiet: bool = False,
    orientation: str | None = None,
    trained_orientation: str | None = None,
    review: bool = False,
) -> list[Path]:
    """Write one result for a scan, or for each in a folder, with `volumes.csv` and `review.csv`.

    Scans that the same call has finished before are skipped. A bad scan does not stop the others.

    Args:
        model: A model folder, ours or nnU-Net's, or an exported file.
        scans: A scan, or a folder of them.
        output: The folder for the results.
        organs: Only these structures. By default all.
        tta: Average over the mirrorings that the model trained with.
        exact: Compute in float32, and skip no tile.
        device: `cuda`, `mps` or `cpu`. By default the best one present.
        overwrite: Replace earlier results, unless they were edited.
        file_format: `nifti`, `nrrd`, `seg.nrrd`, `dicom-seg` or `rtstruct`.
        probabilities: Also write each structure's.
        quiet: Log no line for each scan.
        orientation: Where the stored axes point, such as `LPS`, in files whose header does not say.
        trained_orientation: How a plain nnU-Net model's training scans were stored.
        review: Also write `review.html`, with pictures of the most doubtful results.

    Returns:
        Each scan's result file.

    Raises:
        InputError: The model or the output folder cannot be used or, after the others are written, a scan.
    """
    model, scans, output = Path(model), Path(scans), Path(output)
    for stated in filter(None, (orientation, trained_orientation)):
        axis_directions(stated)
    loaded, identity = load_model(model, Options(choose_device(device), mirror=tta, exact=exact), organs)
    wanted = loaded.names.select(organs) if organs else list(loaded.names.structures)
    problems = Problems()
    cases = find_scans(scans, problems, len(loaded.hounsfield), earlier_names(output))
    inputs = [path for scan in cases.values() for path in scan.channels]
    if output.is_file() or output.resolve() in {
        (path if path.is_dir() else path.parent).resolve() for path in inputs
    }:
        raise InputError(f"{output} is a file, or holds the scans themselves. Choose another output folder.")
    first_channels = (scan.channels[0] for scan in cases.values())
    trained_orientation = orient_for(loaded, model, first_channels, orientation, trained_orientation)
    page = ReviewPage(loaded.names) if review else None

    recipe: list[object] = [identity, tta, exact, orientation, trained_orientation]
    with output_folder(output, "predict", inputs, keeps_others=overwrite) as guarded:
        folder = ResultFolder(guarded, loaded.names, wanted, file_format, probabilities, recipe, cases)
        finished = set() if overwrite else folder.finished()
        pending = {case: scan.channels for case, scan in cases.items() if case not in finished}
        folder.make_room(pending, overwrite)
        if finished:
            log.info(f"Skipping {len(finished)} scans that are finished.")
        try:
            for case, files in track(pending.items(), "Predicting", len(pending)):
                with problems.caught(), enough_memory(files[0], "Free some, or crop the scan."):
                    results.check_format(file_format, files[0])
                    scan = read_like_training(files, loaded.hounsfield, orientation)
                    save = partial(folder.write_probability, case) if probabilities else None
                    try:
                        classes = segment(loaded, scan, wanted, save, evidence := Evidence())
                    except InputError as error:
                        raise InputError(f"{files[0]}: {error}") from error
                    volumes = folder.write(case, classes, evidence, loaded.typical)
                    if page:
                        page.add(case, scan, classes, folder.doubts(case))
                    missing = [name for name, millilitres in volumes.items() if not millilitres]
                    line = f"{files[0]} -> {folder.file(case)}" + (
                        f" (not found: {', '.join(missing)})" if missing else ""
                    )
                    log.log(logging.DEBUG if quiet else logging.INFO, line)
                    _note_input(files[0], scan.grid, file_format, problems)
        finally:
            folder.write_volumes()
            rows = folder.write_review()
        if page:
            for case in sorted(finished):
                if (doubts := folder.doubts(case)) and page.wants(doubts):
                    with problems.caught():
                        scan = read_scan(cases[case].channels, orientation)
                        labels = read_labels(
                            folder.file(case), loaded.names, scan.grid, orientation=orientation
                        )
                        page.add(case, scan, labels.volume, doubts)
            with guarded.writing(REVIEW_PAGE) as draft:
                page.write(draft, rows)
        if rows and not quiet:
            log.info(f"The results to check first are in {output / (REVIEW_PAGE if page else REVIEW)}")
    problems.report_skipped()
    problems.raise_any()
    return list(map(folder.file, cases))


def segment(
    model: Predictor,
    scan: Volume,
    wanted: list[str],
    save: Callable[[str, np.ndarray, Grid], None] | None = None,
    evidence: Evidence | None = None,
) -> Volume:
    """Classes on the scan's own grid. `save` takes each structure's probabilities, and that grid."""
    way = Straightening.of(scan.grid)
    receive = (lambda name, values: save(name, way.restore(values), scan.grid)) if save else None
    classes = model.segment(Volume(way.scan(scan.voxels), way.grid), wanted, receive, evidence)
    if evidence and evidence.probability is not None:
        evidence.probability = way.restore(evidence.probability)
    return Volume(way.restore(classes), scan.grid)


def read_like_training(
    files: Sequence[Path], hounsfield: Sequence[bool], orientation: str | None = None
) -> Volume:
    return check_like_training(read_scan(files, orientation), hounsfield, files[0])


def check_like_training(scan: Volume, hounsfield: Sequence[bool], source: object) -> Volume:
    if len(scan.voxels) != len(hounsfield):
        raise InputError(
            f"{source}: it has {len(scan.voxels)} channels, and the model takes {len(hounsfield)}. Give "
            "a folder with CASE_0000, CASE_0001 and so on for every case."
        )
    if any(needed and not found for needed, found in zip(hounsfield, in_hounsfield_units(scan), strict=True)):
        raise InputError(
            f"{source}: its values run from {scan.voxels.min():g} to {scan.voxels.max():g}, but the model "
            "was trained on Hounsfield units. Export it without rescaling or offset."
        )
    return scan


def orient(loaded: Predictor, model: Path, trained_orientation: str) -> None:
    if loaded.orient is None:
        raise InputError(f"{model} turns every scan to its own orientation. Leave out --trained-orientation.")
    loaded.orient(trained_orientation)


def orient_for(
    loaded: Predictor, model: Path, scans: Iterable[Path], stated: str | None, trained: str | None
) -> str | None:
    """Tell a model that needs it how its training scans were stored: as given, or else as these are."""
    if loaded.orient and not trained:
        trained = assumed_orientation(model, by_orientation(scans, stated))
    if trained:
        orient(loaded, model, trained)
    return trained


def by_orientation(scans: Iterable[Path], stated: str | None) -> dict[str, list[object]]:
    found = defaultdict[str, list[object]](list)
    for scan in scans:
        with suppress(InputError):  # Reading it will say why.
            found[read_grid(scan, stated).orientation].append(scan)
    return found


def assumed_orientation(model: Path, scans: Mapping[str, Sequence[object]]) -> str:
    """The one that all `scans` share, for a model that does not record how its training scans were stored."""
    cure = "Say how its training scans were stored, as in --trained-orientation LPS."
    if len(scans) > 1:
        listed = "; ".join(f"{len(own)} as {axes}, such as {own[0]}" for axes, own in scans.items())
        raise InputError(
            f"{model} is right for one orientation only, and these scans are stored in several: {listed}. "
            f"{cure}"
        )
    for axes in scans:
        log.warning(
            f"{model} does not record its orientation, so it is assumed to be {axes}, as these scans' is. "
            f"{cure}"
        )
    return next(iter(scans), "RAS")


def _note_input(scan: Path, grid: Grid, file_format: results.Format, problems: Problems) -> None:
    if is_dicom(scan):
        skip_beside_slices(scan, problems)
    if grid.slice_positions is not None and results.ENDINGS[file_format] != ".dcm":
        log.warning(
            f"{scan}: its slices are unevenly spaced. The result has the same slices, but only dicom-seg and "
            "rtstruct can hold their positions."
        )
