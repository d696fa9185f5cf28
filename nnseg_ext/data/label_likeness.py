"""Telling label files from the scans that they lie among, by what they hold."""

import math
import zlib
from pathlib import Path

import numpy as np

from nnseg_ext.data.pairing import says_label
from nnseg_ext.data.volumes import data_file, ending, read_grid, read_volume
from nnseg_ext.errors import InputError

# Noise gives a scan several bits a voxel, and even a fine parcellation has under one.
SCAN_BITS = 1.5
SAMPLES, SAMPLE_BYTES = 4, 2**14
# The share of neighbouring voxels in structures that are equal. A scan's are far below it.
FLAT_SHARE = 0.5
_ANY_ORIENTATION = "RAS"


def holds_labels(file: Path) -> bool:
    """Whether an image file is a label map or a mask. Its name counts only where it has no noise."""
    if ending(file) == ".seg.nrrd":
        return True
    try:
        if _is_noisy(file):
            return False
        return says_label(file) or _is_flat(read_volume(file, _ANY_ORIENTATION, labels=True).voxels)
    except InputError:
        return says_label(file)


def _is_noisy(file: Path) -> bool:
    """From how well a few of its bytes compress, which spares reading a scan twice."""
    voxels, data = math.prod(read_grid(file, _ANY_ORIENTATION).stored_shape), data_file(file)
    if not data.is_file() or (size := data.stat().st_size) < SAMPLE_BYTES:
        return False
    sample = b""
    with data.open("rb") as stream:
        for index in range(count := min(SAMPLES, size // SAMPLE_BYTES)):
            stream.seek((size - SAMPLE_BYTES) * (2 * index + 1) // (2 * count))
            sample += stream.read(SAMPLE_BYTES)
    return 8 * size * len(zlib.compress(sample, 1)) / len(sample) / voxels > SCAN_BITS


def _is_flat(voxels: np.ndarray) -> bool:
    if len(voxels) > 1 or voxels.min() != 0:
        return False
    rows = voxels[0][voxels[0].any(axis=2)]
    inside = (rows[:, 1:] > 0) & (rows[:, :-1] > 0)
    equal = np.count_nonzero(inside & (rows[:, 1:] == rows[:, :-1]))
    return bool(equal >= FLAT_SHARE * np.count_nonzero(inside) and np.all(rows % 1 == 0))
