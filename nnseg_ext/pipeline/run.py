"""`nnseg run`: convert, plan and train in a work folder, and go on from there when there is more."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnseg_ext.data.artifacts import Key, recalled, remembered
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import digest, read_json, visible_entries, write_json
from nnseg_ext.data.locks import locked
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import SourceCase, Sources, gather, with_corrections
from nnseg_ext.data.spelling import slug
from nnseg_ext.data.volumes import files_of
from nnseg_ext.data.workspace import REQUEST_FILE, work_folder
from nnseg_ext.errors import InputError, Problems, StalePlansError
from nnseg_ext.inference.folder import MANIFEST, check_destination
from nnseg_ext.inference.predict import assumed_orientation, by_orientation
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline import starts
from nnseg_ext.pipeline.completed import CompletedLabels, completed_files
from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.pipeline.report import report_file
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.pipeline.train import train
from nnseg_ext.pipeline.work import DATASET, Work
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.settings import Settings, changed_keys, load_settings
from nnseg_ext.planning.start import Start
from nnseg_ext.stages.network import SCANS_OR_LABELS
from nnseg_ext.training.fold import Fold

log = logging.getLogger(__name__)

FINISHED = ".finished"
# Work folders of version 1 hold a hash of all settings, which these were not among.
_LATER_SETTINGS: dict[str, Any] = {
    "student": {"supervised_share"},
    "final": True,
    "refit": True,
    "unlabelled_share": True,
}
_TOLD = {"structures": "other structures", "settings": "other settings", "budget": "another budget"}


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

    # Windows and NFS delete no folder whose lock is open.
    with ExitStack() as after_unlocking, locked(work.folder):
        try:
            for folder in work.pseudo_label_folders():
                completed.adopt(folder)
            sources = replace(sources, earlier_names=work.case_names())
            names, cases = gather(sources, problems := Problems())
            sources = replace(sources, corrections=completed.corrections(names))
            cases = with_corrections(cases, sources.corrections, problems)
            request = _request(sources, names, cases, settings, budget)
            # A problem counts as a change, so that conversion reports it with any others.
            asked = [request.parts["cases"], request.parts["names"], _options(sources), problems.messages]
            files = Key.of(
                *asked, [case.slices for case in cases], files=files_of(f for c in cases for f in c.files())
            )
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
                write_json(work.folder / REQUEST_FILE, request.parts)
            work.convert(sources, cases, files)
        except InputError:
            if not work.holds_results():
                after_unlocking.callback(shutil.rmtree, work.folder)
            raise

        fold, before = work.fold(), work.request() or {}
        # An earlier release recorded fewer parts.
        changes = [part for part in request.changes(before) if part in before]
        if anew or fold is None or changes or _is_outdated(fold):
            work.close_round(fresh)
            write_json(work.folder / REQUEST_FILE, request.parts)
            dataset, earlier = Dataset(work.workspace.raw / DATASET), work.recall("earlier")
            scans = {
                name: [bool(case.label), dataset.case_signatures[name]]
                for name, case in dataset.cases.items()
            }
            if start := work.last_round():
                told = _scan_changes(work.recall("scans", scans), scans) + [
                    _TOLD[each] for each in changes if each in _TOLD
                ]
                log.info(
                    f"A further round, from the last weights: {', '.join(told) or 'other files or options'}."
                )
            elif start_from:
                start = _foreign_start(start_from, trained_orientation, cases, sources.orientation)
            spent, trained = time.monotonic() - started, earlier and earlier["trained"]
            plan(DATASET, settings, budget, device, work.workspace, None, spent, start, trained, refit=True)
            work.remember(scans=scans, start=origin if fresh or not trained else work.recall("start"))

        selection = train(DATASET, out, (0,), Engine(device), work.workspace, work.origin())
        fold = work.fold()
        if fold and (
            count := completed.write(fold, completed_files(fold, out, device), cases, sources.orientation)
        ):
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


def _options(sources: Sources) -> list[Any]:
    return [sources.sparse, sources.keep_every, sources.channels, sources.orientation]


def _request(
    sources: Sources, names: Names, cases: Sequence[SourceCase], settings: Settings, budget: float | None
) -> Key:
    """What the plans are asked for."""
    *options, orientation = _options(sources)
    parts = {
        "cases": [(case.name, bool(case.label_sources), vars(case.note)) for case in cases],
        "names": vars(names)
        | {"spellings": {slug(spelling): name for spelling, name in names.spellings.items()}},
        "options": [
            *options,
            settings.model_dump(exclude=_LATER_SETTINGS),
            budget,
            *[orientation] * bool(orientation),
        ],
        "structures": list(names.structures),
        # A setting that equals its default still takes the decision from the planner.
        "settings": [settings.model_dump(), sorted(changed_keys(settings))],
        "budget": budget,
    }
    return Key({name: digest(part) for name, part in parts.items()}, code=None)


def _state(work: Work, out: Path, request: Key, files: Key) -> Key:
    """All that a finished run has read or left."""
    fold = work.fold()
    weights = [file for stage in fold.networks.values() for file in stage.weights_files] if fold else []
    left = [*out.rglob("*"), report_file(out), *work.workspace.results.glob("*/*/*/checkpoint_final.pth")]
    own = [*work.converted_files(), *weights, *sorted(filter(Path.is_file, left))]
    return Key.of(request.parts, files.settings, files=[*files.files, *own])


def _is_outdated(fold: Fold) -> bool:
    """Whether the plans no longer fit the data, or a stage has finished on labels that have changed since."""
    try:
        fold.refresh()
    except StalePlansError:
        return True
    return any(
        SCANS_OR_LABELS in stage.changes(file)
        for stage in fold.networks.values()
        if (file := stage.own_checkpoint())
    )


def _scan_changes(before: dict[str, list[Any]], now: dict[str, list[Any]]) -> list[str]:
    """Each scan is given by whether it is labelled, and its signature."""
    kinds = Counter(
        "added" if name not in before else "newly labelled" if own[0] > before[name][0] else "changed"
        for name, own in now.items()
        if own != before.get(name)
    ) + Counter(removed=len(before.keys() - now.keys()))
    return [f"{count} scan{'s' * (count > 1)} {kind}" for kind, count in kinds.items()]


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
