"""`nnseg run`: convert, plan and train in a work folder, and go on from there when there is more."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import digest, read_json, recalled, remembered, stamp, visible_entries, write_json
from nnseg_ext.data.locks import locked
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import SourceCase, Sources, gather, with_corrections
from nnseg_ext.data.spelling import slug
from nnseg_ext.data.workspace import REQUEST_FILE, work_folder
from nnseg_ext.errors import InputError, Problems, StalePlansError
from nnseg_ext.inference.folder import MANIFEST, check_destination
from nnseg_ext.inference.predict import assumed_orientation, by_orientation
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline import starts
from nnseg_ext.pipeline.completed import CompletedLabels
from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.pipeline.report import report_file
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.pipeline.train import train
from nnseg_ext.pipeline.work import DATASET, Work
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.settings import Settings, changed_keys, load_settings
from nnseg_ext.planning.start import Start
from nnseg_ext.training.fold import SCANS_OR_LABELS, Fold

log = logging.getLogger(__name__)

FINISHED = ".finished"


def run(
    sources: Sources,
    out: str | Path,
    settings: Settings | None = None,
    budget: float | None = None,
    device: str | None = None,
    *,
    fresh: bool = False,
    start_from: str | Path | None = None,
    trained_orientation: str | None = None,
) -> Selection:
    """Make a model from folders of scans and labels, or improve the one that the same `out` holds.

    The same call resumes, and does nothing once it has finished. With other scans, labels, settings or
    another budget it trains a further round from the last weights, and keeps the model from before.

    Args:
        sources: The scans and labels.
        out: The model folder. Its report, completed labels and work folder lie beside it.
        settings: From `load_settings`. By default the planner decides everything.
        budget: Seconds for this round. By default an hour on a CPU, and no limit on a GPU.
        device: `cuda`, `mps` or `cpu`. By default the best one present.
        fresh: Plan and train anew, in place of going on from the last round.
        start_from: A model of ours or a plain nnU-Net folder, for the first round to start from.
        trained_orientation: How that nnU-Net model's training scans were stored, such as `LPS`.

    Returns:
        What the model holds, and its validation scores.

    Raises:
        InputError: A file or a setting cannot be used. The message names each one.
    """
    started, out, start_from = time.monotonic(), Path(out), Path(start_from) if start_from else None
    settings, work, completed = settings or load_settings(), Work(work_folder(out)), CompletedLabels(out)
    choose_device(device)
    if trained_orientation and not (start_from and starts.is_stock(start_from)):
        raise InputError(
            "--trained-orientation describes a plain nnU-Net model, and --start-from gives none."
        )
    _check_places(sources, out, work, completed)

    with locked(work.folder):
        try:
            for folder in work.pseudo_label_folders():
                completed.adopt(folder)
            sources = replace(sources, earlier_names=work.case_names())
            names, cases = gather(sources, problems := Problems())
            sources = replace(sources, corrections=completed.corrections(names))
            cases = with_corrections(cases, sources.corrections, problems)
            request = _request(sources, names, cases, settings, budget)
            # A problem counts as a change, so that conversion reports it with any others.
            files = digest([*((case.stamps(), case.slices) for case in cases), *problems.messages])
            origin = (
                digest([start_from and str(start_from.resolve()), trained_orientation])
                if start_from
                else None
            )
            if origin and work.recall("start") != origin and work.holds_results() and not fresh:
                raise InputError(
                    f"{out} was not started from {start_from}. Add --fresh, or choose another --out."
                )
            anew = fresh and bool(work.recall("earlier") or work.recall("start") != origin)
            if not anew and (done := recalled(work.folder / FINISHED, _state(work, out, request, files))):
                log.info(f"Nothing has changed, so the model in {out} is up to date.")
                return done
            if work.request() is None:
                write_json(work.folder / REQUEST_FILE, request)
            work.convert(sources, cases, files)
        except InputError:
            if not work.holds_results():
                shutil.rmtree(work.folder)
            raise

        fold, asked = work.fold(), work.request() or {}
        if anew or fold is None or not asked.items() <= request.items() or _is_outdated(fold):
            work.close_round(fresh)
            write_json(work.folder / REQUEST_FILE, request)
            described, start = (
                _describe(Dataset(work.workspace.raw / DATASET), settings, budget),
                work.last_round(),
            )
            if start:
                log.info(
                    "A further round, from the last weights: "
                    f"{_changes(work.recall('described'), described)}."
                )
            elif start_from:
                start = _foreign_start(start_from, trained_orientation, cases, sources.orientation)
            trained = work.recall("earlier")["trained"] if work.recall("earlier") else None
            spent = time.monotonic() - started
            plan(DATASET, settings, budget, device, work.workspace, spent=spent, start=start, trained=trained)
            work.remember(described=described, start=origin if fresh or not trained else work.recall("start"))

        selection = train(DATASET, out, (0,), Engine(device), work.workspace, work.origin())
        if (fold := work.fold()) and (count := completed.write(fold, cases, sources.orientation)):
            log.info(
                f"Completed label maps of {count} scans are in {completed.output.folder}. Correct any of "
                "them there and repeat this command: it then counts as a label."
            )
        remembered(work.folder / FINISHED, _state(work, out, request, files), lambda: selection)
    log.info(
        f"Checkpoints and copies of the scans are in {work.folder}. A further round needs them; the model "
        "does not."
    )
    return selection


def _check_places(sources: Sources, out: Path, work: Work, completed: CompletedLabels) -> None:
    for own in (work.folder, completed.output.folder):
        if inside := [path for path in sources.paths() if path.resolve().is_relative_to(own)]:
            raise InputError(
                f"{inside[0]} lies in {own}, which this run rewrites. Copy it out, or choose another --out."
            )
    if work.folder.is_file() or (visible_entries(work.folder) and work.request() is None):
        raise InputError(
            f"{work.folder} is needed as the work folder, but holds other files. Choose another --out."
        )
    check_destination(out, work.origin())


def _request(
    sources: Sources, names: Names, cases: Sequence[SourceCase], settings: Settings, budget: float | None
) -> dict[str, str]:
    """Hashes of what was asked for."""
    described = [(case.name, bool(case.label_sources), vars(case.note)) for case in cases]
    options = [sources.sparse, sources.keep_every, sources.channels, settings.model_dump(), budget]
    options += [sources.orientation] * bool(sources.orientation)
    spelt = vars(names) | {"spellings": {slug(spelling): name for spelling, name in names.spellings.items()}}
    # A setting that equals its default still takes the decision from the planner.
    return {
        "cases": digest(described),
        "names": digest(spelt),
        "options": digest(options),
        "fixed": digest(sorted(changed_keys(settings))),
    }


def _state(work: Work, out: Path, request: dict[str, str], files: str) -> list[Any]:
    """All that a finished run has read or left."""
    fold = work.fold()
    left = [*out.rglob("*"), report_file(out), *work.workspace.results.glob("*/*/*/checkpoint_final.pth")]
    weights = [fold.weights_signature(stage) for stage in fold.stages] if fold else None
    return [
        request,
        files,
        work.converted_state(),
        weights,
        [stamp(file) for file in sorted(left) if file.is_file()],
    ]


def _is_outdated(fold: Fold) -> bool:
    """Whether the plans no longer fit the data, or a stage has finished on labels that have changed since."""
    try:
        fold.refresh()
    except StalePlansError:
        return True
    finished = {stage: file for stage in fold.stages if (file := fold.own_checkpoint(stage))}
    return any(SCANS_OR_LABELS in fold.changes(stage, file) for stage, file in finished.items())


def _describe(dataset: Dataset, settings: Settings, budget: float | None) -> dict[str, Any]:
    cases = {name: [bool(case.label), dataset.case_signatures[name]] for name, case in dataset.cases.items()}
    fixed = digest([settings.model_dump(), sorted(changed_keys(settings))])
    return {"cases": cases, "structures": list(dataset.names.structures), "settings": fixed, "budget": budget}


def _changes(before: dict[str, Any] | None, now: dict[str, Any]) -> str:
    if before is None:
        return "the files or options have changed"
    kinds = Counter(
        "added"
        if name not in before["cases"]
        else "newly labelled"
        if own[0] > before["cases"][name][0]
        else "changed"
        for name, own in now["cases"].items()
        if own != before["cases"].get(name)
    ) + Counter(removed=len(before["cases"].keys() - now["cases"].keys()))
    changes = [f"{count} scan{'s' * (count > 1)} {kind}" for kind, count in kinds.items()]
    others = {"structures": "other structures", "settings": "other settings", "budget": "another budget"}
    return (
        ", ".join(changes + [text for key, text in others.items() if before[key] != now[key]])
        or "other options"
    )


def _foreign_start(
    model: Path, trained_orientation: str | None, cases: Sequence[SourceCase], stated: str | None
) -> Start:
    def assumed() -> str:
        return assumed_orientation(model, by_orientation((case.images[0] for case in cases), stated))

    if starts.is_stock(model):
        return starts.from_stock(model, trained_orientation or assumed)
    # A model holds only what prediction needs. Its work folder also has the teacher and every expert.
    start, work = starts.from_model(model), Work(work_folder(model))
    fold = (
        work.fold() if model.is_dir() and read_json(model / MANIFEST).get("origin") == work.origin() else None
    )
    if fold and fold.plans.shareable() == read_json(model / "plans.json"):
        return starts.from_fold(start.title, fold, Names.parse(read_json(model / MANIFEST)["names"])) or start
    return start
