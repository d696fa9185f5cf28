"""`nnseg run`: convert, plan and train, in a work folder of its own."""

import logging
import shutil
import time
from pathlib import Path

from nnseg_ext.data.convert import ENDING, convert
from nnseg_ext.data.files import digest, read_json, remembered, stamp, visible_entries, write_json
from nnseg_ext.data.locks import locked
from nnseg_ext.data.outputs import set_aside
from nnseg_ext.data.sources import Sources, gather
from nnseg_ext.data.spelling import slug
from nnseg_ext.data.volumes import image_files
from nnseg_ext.data.workspace import REQUEST_FILE, Workspace, work_folder
from nnseg_ext.errors import InputError, Problems, StalePlansError
from nnseg_ext.inference.folder import check_destination
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.plans import PLANS_NAME, Plans
from nnseg_ext.planning.settings import Settings, changed_keys, load_settings
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.pseudo_files import PSEUDO_LABELS, PseudoFiles

log = logging.getLogger(__name__)

DATASET_ID, DATASET_NAME = 1, "Run"
DATASET = f"Dataset{DATASET_ID:03d}_{DATASET_NAME}"
CONVERTED, AS_CONVERTED = ".converted", ".as_converted.json"


def run(
    sources: Sources,
    out: Path,
    settings: Settings | None = None,
    budget: float | None = None,
    device: str | None = None,
) -> Selection:
    """Make a model from folders of scans and labels within `budget` seconds.

    The same call resumes. After a file was corrected, it trains again what depends on that file.
    """
    started = time.monotonic()
    settings, work = settings or load_settings(), work_folder(out)
    workspace = Workspace.under(work)
    choose_device(device)
    if inside := [path for path in sources.paths() if path.resolve().is_relative_to(work)]:
        raise InputError(
            f"{inside[0]} lies in {work}, which this run rewrites. Copy it out, or choose another --out."
        )
    request, files = _describe(sources, settings, budget)
    if work.is_file() or (visible_entries(work) and not (work / REQUEST_FILE).is_file()):
        raise InputError(f"{work} is needed as the work folder, but holds other files. Choose another --out.")
    if not (work / REQUEST_FILE).is_file():
        check_destination(out, origin=None)

    with locked(work):
        if (
            not (work / REQUEST_FILE).is_file()
            or not read_json(work / REQUEST_FILE).items() <= request.items()
        ):
            check_destination(out, origin=None)
            _clear(work, workspace)
            write_json(work / REQUEST_FILE, request)
        if not (workspace.raw / DATASET).is_dir():
            (work / CONVERTED).unlink(missing_ok=True)
        try:
            remembered(work / CONVERTED, files, lambda: _convert(sources, workspace))
        except InputError:
            if not _has_trained(workspace) and not any(work.glob("*.outdated*")):
                shutil.rmtree(work)
            raise
        if not _is_planned(workspace):
            plan(DATASET, settings, budget, device, workspace, spent=time.monotonic() - started)
        selection = train(DATASET, out, (0,), Engine(device), workspace)
    edited = any(_has_corrections(folder) for folder in workspace.results.rglob(PSEUDO_LABELS))
    ending = (
        ", and so are the pseudo-labels that you corrected." if edited else "; the model does not need them."
    )
    log.info(f"Checkpoints, pseudo-labels and copies of the scans are in {work}{ending}")
    return selection


def _describe(sources: Sources, settings: Settings, budget: float | None) -> tuple[dict[str, str], str]:
    """Hashes of what was asked for, and of the files as they are now. Paths can hold patients' names."""
    names, cases = gather(sources, problems := Problems())
    described = [(case.name, bool(case.label), vars(case.note)) for case in cases]
    options = [sources.sparse, sources.keep_every, sources.channels, settings.model_dump(), budget]
    options += [sources.orientation] * bool(sources.orientation)
    spelt = vars(names) | {"spellings": {slug(spelling): name for spelling, name in names.spellings.items()}}
    # A problem counts as a change, so that conversion reports it with any others.
    files = [*((case.stamps(), case.slices) for case in cases), *problems.messages]
    return {
        "cases": digest(described),
        "names": digest(spelt),
        "options": digest(options),
        "fixed": digest(sorted(changed_keys(settings))),
    }, digest(files)


def _convert(sources: Sources, workspace: Workspace) -> str:
    _keep_if_edited(workspace)
    folder = convert(sources, DATASET_ID, DATASET_NAME, workspace, update=True)
    write_json(workspace.raw.parent / AS_CONVERTED, _state(workspace.raw))
    return folder.name


def _state(raw: Path) -> dict[str, str]:
    return {
        str(file.relative_to(raw)): stamp(file) for file in sorted(raw.glob("[!.]*/**/*")) if file.is_file()
    }


def _keep_if_edited(workspace: Workspace) -> None:
    """A person may have corrected the converted copy, and not their own file."""
    record = workspace.raw.parent / AS_CONVERTED
    if (state := _state(workspace.raw)) and (not record.exists() or state != read_json(record)):
        log.warning(
            f"{workspace.raw} may have been changed by hand, and is kept as {set_aside(workspace.raw)}"
        )


def _has_corrections(pseudo_labels: Path) -> bool:
    return bool(PseudoFiles(pseudo_labels, ENDING).edits(image_files(pseudo_labels)))


def _has_trained(workspace: Workspace) -> bool:
    return any(any(workspace.results.rglob(pattern)) for pattern in ("checkpoint_*.pth", PSEUDO_LABELS))


def _is_planned(workspace: Workspace) -> bool:
    if not (workspace.preprocessed / DATASET / f"{PLANS_NAME}.json").is_file():
        return False
    try:
        Fold(workspace, Plans.read(workspace.preprocessed / DATASET), 0).refresh()
    except StalePlansError:
        return False
    return True


def _clear(work: Path, workspace: Workspace) -> None:
    """Remove the work of an earlier request, unless it trained something."""
    if _has_trained(workspace):
        raise InputError(
            f"{work} holds a training from other cases or options. Repeat that command to continue it, "
            "or choose another --out."
        )
    _keep_if_edited(workspace)
    for folder in (workspace.raw, workspace.preprocessed, workspace.results):
        shutil.rmtree(folder, ignore_errors=True)
