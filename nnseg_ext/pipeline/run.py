"""`nnseg run`: convert, plan and train, in a work folder of its own."""

import logging
import shutil
import time
from pathlib import Path

from nnseg_ext.data.convert import convert
from nnseg_ext.data.files import digest, read_json, remembered, stamps, visible_entries, write_json
from nnseg_ext.data.locks import locked
from nnseg_ext.data.sources import Sources, gather
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, Problems, StalePlansError
from nnseg_ext.inference.folder import check_destination
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.plans import PLANS_NAME, Plans
from nnseg_ext.planning.settings import Settings, load_settings
from nnseg_ext.training.fold import Fold

log = logging.getLogger(__name__)

DATASET_ID, DATASET_NAME = 1, "Run"
DATASET = f"Dataset{DATASET_ID:03d}_{DATASET_NAME}"
REQUEST_FILE, CONVERTED = "request.json", ".converted"


def work_folder(out: Path) -> Path:
    """Beside the model and not in it, as it holds copies of the scans."""
    return Path(f"{out.resolve()}.work")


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
    request, files = _describe(sources, settings, budget)
    if work.is_file() or (visible_entries(work) and not (work / REQUEST_FILE).is_file()):
        raise InputError(f"{work} is needed as the work folder, but holds other files. Choose another --out.")
    if not (work / REQUEST_FILE).is_file():
        check_destination(out, origin=None)

    with locked(work):
        if not (work / REQUEST_FILE).is_file() or read_json(work / REQUEST_FILE) != request:
            check_destination(out, origin=None)
            _clear(work, workspace)
            write_json(work / REQUEST_FILE, request)
        if not (workspace.raw / DATASET).is_dir():
            (work / CONVERTED).unlink(missing_ok=True)
        try:
            remembered(
                work / CONVERTED,
                files,
                lambda: convert(sources, DATASET_ID, DATASET_NAME, workspace, True).name,
            )
        except InputError:
            if not _has_trained(workspace):
                shutil.rmtree(work)
            raise
        if not _is_planned(workspace):
            plan(DATASET, settings, budget, device, workspace, spent=time.monotonic() - started)
        selection = train(DATASET, out, (0,), Engine(device), workspace)
    log.info(
        f"Checkpoints, pseudo-labels and copies of the scans are in {work}; the model does not need them."
    )
    return selection


def _describe(sources: Sources, settings: Settings, budget: float | None) -> tuple[dict[str, str], str]:
    """Hashes of what was asked for, and of the files as they are now. Paths can hold patients' names."""
    names, cases = gather(sources, Problems())  # Conversion reports them, with any others.
    described = [(case.name, bool(case.label), vars(case.note)) for case in cases]
    options = [sources.sparse, sources.keep_every, sources.channels, settings.model_dump(), budget]
    files = [(stamps([*case.images, *filter(None, [case.label])]), case.slices) for case in cases]
    return {"cases": digest(described), "names": digest(vars(names)), "options": digest(options)}, digest(
        files
    )


def _has_trained(workspace: Workspace) -> bool:
    return any(workspace.results.rglob("checkpoint_*.pth"))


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
            "choose another --out, or delete the folder."
        )
    for folder in (workspace.raw, workspace.preprocessed, workspace.results):
        shutil.rmtree(folder, ignore_errors=True)
