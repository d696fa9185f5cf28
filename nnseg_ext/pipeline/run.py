"""`nnseg run`: convert, plan and train, in a work folder of its own."""

import logging
import shutil
import time
from pathlib import Path

from nnseg_ext.data.convert import convert
from nnseg_ext.data.files import digest, read_json, stamp, visible_entries, write_json
from nnseg_ext.data.sources import Sources, gather
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.inference.folder import check_destination
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.plan import plan
from nnseg_ext.planning.plans import PLANS_NAME
from nnseg_ext.planning.settings import Settings, load_settings

log = logging.getLogger(__name__)

DATASET_ID, DATASET_NAME = 1, "Run"
DATASET = f"Dataset{DATASET_ID:03d}_{DATASET_NAME}"
REQUEST_FILE = "request.json"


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
    """Make a model from folders of scans and labels within `budget` seconds. The same call resumes."""
    started = time.monotonic()
    settings, work = settings or load_settings(), work_folder(out)
    workspace = Workspace.under(work)
    choose_device(device)
    request = _describe(sources, settings, budget)
    resuming = (work / REQUEST_FILE).is_file() and read_json(work / REQUEST_FILE) == request
    if not resuming:
        check_destination(out, origin=None)
        _clear(work, workspace)
        write_json(work / REQUEST_FILE, request)

    if not (workspace.raw / DATASET).is_dir():
        try:
            convert(sources, DATASET_ID, DATASET_NAME, workspace)
        except InputError:
            _clear(work, workspace)
            raise
    if not (workspace.preprocessed / DATASET / f"{PLANS_NAME}.json").is_file():
        plan(DATASET, settings, budget, device, workspace, spent=time.monotonic() - started)
    selection = train(DATASET, out, 0, device, workspace)
    log.info(
        f"Checkpoints, pseudo-labels and copies of the scans are in {work}; the model does not need them."
    )
    return selection


def _describe(sources: Sources, settings: Settings, budget: float | None) -> dict[str, str]:
    """Hashes only, as paths can hold patients' names."""
    names, cases = gather(sources, Problems())  # Conversion reports them, with any others.
    given = [path for case in cases for path in (*case.images, case.label) if path]
    files = [[stamp(file) for file in visible_entries(path) or [path] if file.is_file()] for path in given]
    described = [(case.name, case.slices, vars(case.note)) for case in cases]
    options = [sources.sparse, sources.keep_every, sources.channels, settings.model_dump(), budget]
    return {"files": digest([files, described]), "names": digest(vars(names)), "options": digest(options)}


def _clear(work: Path, workspace: Workspace) -> None:
    """Remove the work of an earlier request, unless it trained something."""
    if not work.exists():
        return
    if work.is_file() or (any(work.iterdir()) and not (work / REQUEST_FILE).is_file()):
        raise InputError(f"{work} is needed as the work folder, but holds other files. Choose another --out.")
    if any(workspace.results.rglob("checkpoint_*.pth")):
        raise InputError(
            f"{work} holds a training from other files or options. Repeat that command to continue it, "
            "choose another --out, or delete the folder."
        )
    shutil.rmtree(work)
