"""`nnseg predict`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnseg_ext.data import results
from nnseg_ext.data.discovery import find_scans
from nnseg_ext.data.files import digest, stamps
from nnseg_ext.data.names import slug
from nnseg_ext.data.tilt import Tilt
from nnseg_ext.data.volumes import Volume, in_hounsfield_units, read_scan, write_volume
from nnseg_ext.errors import InputError, Problems, enough_memory
from nnseg_ext.inference.folder import load_model
from nnseg_ext.inference.model import Predictor
from nnseg_ext.inference.receipts import Receipt
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.progress import track

log = logging.getLogger(__name__)


def predict(
    model: Path,
    scans: Path,
    output: Path,
    organs: Sequence[str] | None = None,
    tta: bool = True,
    exact: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    file_format: results.Format = "nifti",
    probabilities: bool = False,
    quiet: bool = False,
) -> list[Path]:
    """Write one result for a scan, or for each in a folder, and `volumes.csv`.

    Scans that the same call has finished before are skipped. A bad scan does not stop the others: the
    error comes after they are written. `quiet` leaves out the line for each scan.
    """
    loaded, identity = load_model(model, Options(choose_device(device), mirror=tta, exact=exact))
    wanted = loaded.names.select(organs) if organs else list(loaded.names.structures)
    cases = find_scans(scans, channels=len(loaded.hounsfield))
    homes = {(path if path.is_dir() else path.parent).resolve() for paths in cases.values() for path in paths}
    if output.is_file() or output.resolve() in homes:
        raise InputError(f"{output} is a file, or holds the scans themselves. Choose another output folder.")
    request = [identity, wanted, tta, exact, file_format, probabilities]
    receipts = {
        case: Receipt(output / f"{case}{results.ENDINGS[file_format]}", digest([request, stamps(files)]))
        for case, files in cases.items()
    }
    finished = {case for case, receipt in receipts.items() if receipt.is_finished() and not overwrite}
    taken = [
        each.result.name for case, each in receipts.items() if case not in finished and each.result.exists()
    ]
    if taken and not overwrite:
        raise InputError(
            f"{output} already has {', '.join(taken[:5])}, from another model, scan or options. Choose "
            "another folder, or --overwrite."
        )
    if finished:
        log.info(f"Skipping {len(finished)} scans that are finished.")

    problems = Problems()
    with results.volume_table(output) as volumes:
        for case, files in track(cases.items(), "Predicting", len(cases)):
            receipt, cure = receipts[case], "Free some, or crop the scan."
            with problems.caught(), enough_memory(files[0], cure):
                if case not in finished:
                    results.check_format(file_format, files[0])
                    soft = output / results.PROBABILITIES / case if probabilities else None
                    classes = _segment(loaded, read_like_training(files, loaded.hounsfield), wanted, soft)
                    found = results.millilitres(classes, loaded.names)
                    receipt.sign({name: found[name] for name in wanted})
                    results.write_result(receipt.result, file_format, classes, loaded.names, wanted, files[0])
                    missing = [name for name in wanted if not found[name]]
                    line = f"{receipt.result}" + (f" (not found: {', '.join(missing)})" if missing else "")
                    log.log(logging.DEBUG if quiet else logging.INFO, line)
                volumes[case] = receipt.volumes()
    problems.raise_any()
    return [receipt.result for receipt in receipts.values()]


def _segment(model: Predictor, scan: Volume, wanted: list[str], probabilities: Path | None) -> Volume:
    tilt = Tilt.of(scan.grid)

    def save(name: str, values: np.ndarray) -> None:
        assert probabilities is not None
        write_volume(probabilities / f"{slug(name)}.nii.gz", tilt.restore(values), scan.grid)

    straight = Volume(tilt.straighten(scan.voxels), tilt.grid)
    return Volume(tilt.restore(model.segment(straight, wanted, save if probabilities else None)), scan.grid)


def read_like_training(files: Sequence[Path], hounsfield: Sequence[bool]) -> Volume:
    scan = read_scan(files)
    if len(scan.voxels) != len(hounsfield):
        raise InputError(
            f"{files[0]}: it has {len(scan.voxels)} channels, and the model takes {len(hounsfield)}. Give "
            "a folder with CASE_0000, CASE_0001 and so on for every case."
        )
    if any(needed and not found for needed, found in zip(hounsfield, in_hounsfield_units(scan), strict=True)):
        raise InputError(
            f"{files[0]}: its values run from {scan.voxels.min():g} to {scan.voxels.max():g}, but the model "
            "was trained on Hounsfield units. Export it without rescaling or offset."
        )
    return scan
