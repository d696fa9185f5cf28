"""nnU-Net's preprocessing, for a scan in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.normalization import default_normalization_schemes as schemes

from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import Box, bounding_box, whole
from nnseg_ext.geometry.resampling import CPU, Interpolation
from nnseg_ext.networks.configuration import Configuration

ROUNDING = 1e-4
_VOXELWISE = (schemes.CTNormalization, schemes.NoNormalization)
_SCHEMES = {
    scheme.__name__: scheme
    for scheme in (
        *_VOXELWISE,
        schemes.ZScoreNormalization,
        schemes.RescaleTo01Normalization,
        schemes.RGBTo01Normalization,
    )
}


@dataclass(frozen=True, eq=False)
class Prepared:
    """A scan as a network sees it."""

    image: torch.Tensor
    """(channel, z, y, x)"""
    frame: Frame

    def patient_box(self) -> Box:
        """CT is clipped just below its structures' values, so only air and fat have the lowest one."""
        lowest = self.image.amin(dim=(1, 2, 3), keepdim=True)
        tissue = (self.image > lowest + ROUNDING).any(dim=0).cpu().numpy()
        return bounding_box(tissue, margin=2) or whole(self.frame.shape)


class Preprocessor:
    def __init__(self, configuration: Configuration, intensities: Mapping[str, Any]) -> None:
        """`intensities` is the plans' `foreground_intensity_properties_per_channel`."""
        self.configuration = configuration
        names, self.masked = configuration.normalization_schemes, configuration.use_mask_for_norm
        preprocessor = configuration.preprocessor_name
        if unknown := {*names, preprocessor} - {*_SCHEMES, "DefaultPreprocessor"}:
            raise InputError(f"The plans name {min(unknown)}, which is not supported. Use nnUNetv2_predict.")
        self.schemes = [
            _SCHEMES[name](self.masked[channel], intensities[str(channel)])
            for channel, name in enumerate(names)
        ]

    def prepare(self, scan: Volume, device: torch.device = CPU) -> Prepared:
        crop, own = scan.nonzero_box() or whole(scan.grid.shape), scan.grid.spacing
        image = scan.voxels[(slice(None), *crop)]
        spacing = [*own[: -len(self.configuration.spacing)], *self.configuration.spacing]
        shape = tuple(
            max(round(old / new * length), 1)
            for old, new, length in zip(own, spacing, image.shape[1:], strict=True)
        )
        entries = self.configuration.model_extra or {}
        there = Interpolation.planned(entries, "resampling_fn_data", own, spacing)
        back = Interpolation.planned(entries, "resampling_fn_probabilities", spacing, own)
        if back.order > 1:
            raise InputError("The plans resample logits with a spline. Use nnUNetv2_predict.")
        if all(isinstance(scheme, _VOXELWISE) for scheme in self.schemes):
            resampled = there.resample(image, shape, self._normalise, device)
        else:
            resampled = there.resample(self._normalise(image.astype(np.float32)), shape, device=device)
        return Prepared(resampled, Frame(scan.grid.shape, own, crop, shape, back))

    def _normalise(self, image: np.ndarray) -> np.ndarray:
        outside = None
        # nnU-Net fills the mask's holes for every scan, which is slow, and only some schemes read it.
        if any(self.masked):
            from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask

            outside = create_nonzero_mask(image).astype(np.int8) - 1
        for channel, scheme in zip(image, self.schemes, strict=True):
            channel[...] = scheme.run(channel, outside)
        return image
