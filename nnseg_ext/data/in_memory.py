"""Scans as other Python code holds them, and their labels in the same kind of object."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from nnseg_ext.data.formats import itk_files, nifti
from nnseg_ext.data.volumes import Volume, as_volume, read_volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid, check_shape

SUBJECT = "The scan"

Wrapper = Callable[[np.ndarray], Any]
"""From label values in the scan's stored order to an object of the scan's kind."""


def to_volume(image: Any, affine: np.ndarray | None, orientation: str | None) -> tuple[Volume, Wrapper]:
    if isinstance(image, np.ndarray) != (affine is not None):
        raise InputError(
            "An array needs `affine`, from its indices to RAS millimetres, and no other image takes one."
        )
    if isinstance(image, str | os.PathLike):
        if not Path(image).exists():
            raise InputError(f"{image}: no such file or folder.")
        volume = read_volume(Path(image), orientation)
        return volume, lambda values: _nifti_image(values, volume.grid)
    if isinstance(image, np.ndarray):
        if (shape := np.asarray(affine).shape) != (4, 4):
            raise InputError(f"`affine` has the shape {shape}, and must be 4 x 4.")
        check_shape(SUBJECT, image.shape)
        return as_volume(
            image, Grid(np.array(affine, float), image.shape[:3]), SUBJECT
        ), lambda values: values
    if isinstance(image, nib.spatialimages.SpatialImage):
        grid = _nibabel_grid(image, orientation)
        return as_volume(np.asanyarray(image.dataobj), grid, SUBJECT), lambda values: _nifti_image(
            values, grid
        )
    # Whoever holds one of its images has imported it, and others need not wait for that.
    if (sitk := sys.modules.get("SimpleITK")) and isinstance(image, sitk.Image):

        def like_image(values: np.ndarray) -> Any:
            result = sitk.GetImageFromArray(values.T)
            result.CopyInformation(image)
            return result

        grid = itk_files.grid_of(image, SUBJECT)
        return as_volume(sitk.GetArrayViewFromImage(image).swapaxes(0, 2), grid, SUBJECT), like_image
    raise InputError(
        f"A scan is a path, a SimpleITK or nibabel image, or an array, and not {type(image).__name__}."
    )


def _nibabel_grid(image: Any, orientation: str | None) -> Grid:
    """As the file would be read, unless the image has been given another affine than its header's."""
    check_shape(SUBJECT, image.shape)
    header = image.header
    if image.affine is None or (
        isinstance(header, nib.AnalyzeHeader) and np.allclose(image.affine, header.get_best_affine())
    ):
        if isinstance(header, nib.Nifti1Header):
            return nifti.grid_of(header, SUBJECT, orientation)
        return Grid.stated(SUBJECT, orientation, np.array(header.get_zooms()[:3]), image.shape[:3])
    return Grid(np.array(image.affine, float), image.shape[:3])


def _nifti_image(values: np.ndarray, grid: Grid) -> nib.Nifti1Image:
    affine = grid.affine if grid.header is None else grid.header.get_best_affine()
    return nib.Nifti1Image(values.reshape(grid.stored_shape), affine, grid.header, dtype=values.dtype)
