"""`nnseg atlas`: a model's atlas as NIfTI files to look at."""

from pathlib import Path

import nibabel as nib
import numpy as np

from nnseg_ext.data.files import visible_entries
from nnseg_ext.data.outputs import output_folder
from nnseg_ext.data.volumes import Volume, write_volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import Grid
from nnseg_ext.geometry.straightening import Straightening
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.model import Experts, ScanCache
from nnseg_ext.inference.predict import read_like_training
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.planning.plans import LOCATOR


def write_atlas(
    model: Path,
    output: Path,
    scan: list[Path] | None = None,
    device: str | None = None,
    orientation: str | None = None,
) -> list[Path]:
    """Write each organ's probabilities: in their usual places, or placed on a scan and on its grid.

    Args:
        model: A model folder or an exported file.
        output: A new or empty folder.
        scan: One file or DICOM folder for each channel.
        device: `cuda`, `mps` or `cpu`. By default the best one present.
        orientation: Where the scan's stored axes point, such as `LPS`, if its header does not say.

    Returns:
        One file for each organ.

    Raises:
        InputError: The model has no atlas, the scan cannot be used, or `output` is not empty.
    """
    if output.is_file() or visible_entries(output):
        raise InputError(f"{output} is not empty. Choose another folder.")
    with open_model(model) as stored:
        trained, atlas = stored.trained, stored.trained.atlas
        if atlas is None or not atlas.maps:
            raise InputError(f"{model} has no atlas.")
        volume, placements = None, {}
        if scan:
            if LOCATOR not in trained.configurations:
                raise InputError(f"{model} has no locator to place its atlas. Leave out --scan.")
            volume = read_like_training(scan, trained.plans.pipeline.hounsfield, orientation)
            way = Straightening.of(volume.grid)
            locator = trained.segmenter(LOCATOR, Options(choose_device(device), mirror=False))
            placements = (
                Experts(locator, atlas, {})
                .locate(ScanCache(Volume(way.scan(volume.voxels), way.grid)))
                .placements
            )
    anchor = max(atlas.maps, key=lambda label: atlas.maps[label].volume)

    written = []
    for name, label in trained.names.classes.items():
        if label not in (placements if volume else atlas.maps):
            continue
        organ = atlas.maps[label]
        if volume:
            grid = volume.grid
            probability = way.restore(organ.on_frame(Frame.of(way.grid), placements[label].centre))
        else:
            probability = organ.probability
            corner = atlas.layout.offsets[anchor, label] - organ.spacing * (np.array(probability.shape) // 2)
            grid = Grid(
                nib.affines.from_matvec(np.eye(3) * organ.spacing, corner[::-1]), probability.shape[::-1]
            )
        written.append(output / f"{trained.names.slugs[name]}.nii.gz")
        with output_folder(output, "atlas") as guarded, guarded.writing(written[-1].name) as draft:
            write_volume(draft, probability, grid)
    return written
