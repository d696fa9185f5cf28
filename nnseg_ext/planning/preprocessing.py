"""nnU-Net's preprocessing, for a scan in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnseg_ext.data.grid import whole
from nnseg_ext.data.volumes import Volume
from nnseg_ext.planning.frame import Frame
from nnseg_ext.planning.plans import Plans


@dataclass(frozen=True, eq=False)
class Prepared:
    """A scan as a network sees it."""

    image: torch.Tensor
    """(channel, z, y, x)"""
    frame: Frame


class Preprocessor(DefaultPreprocessor):
    def __init__(self, plans: Plans, configuration: str) -> None:
        super().__init__(verbose=False)
        self.configuration = ConfigurationManager(plans.configuration(configuration))
        self.intensities = plans.content["foreground_intensity_properties_per_channel"]
        self.resample = self.configuration.resampling_fn_data

    def prepare(self, scan: Volume) -> Prepared:
        crop = scan.nonzero_box() or whole(scan.grid.shape)
        image = scan.voxels[(slice(None), *crop)].astype(np.float32, order="C")
        # nnU-Net fills the mask's holes for every scan, which is slow, and only some schemes read it.
        outside: list[Any] = [None]
        if any(self.configuration.use_mask_for_norm):
            outside = [create_nonzero_mask(image).astype(np.int8) - 1]
        image = self._normalize(image, outside, self.configuration, self.intensities)

        # A 2D configuration names two spacings, and keeps the native slices.
        spacing = [*scan.grid.spacing[: -len(self.configuration.spacing)], *self.configuration.spacing]
        shape = tuple(np.maximum(compute_new_shape(image.shape[1:], scan.grid.spacing, spacing), 1).tolist())
        resampled = self.resample(
            torch.from_numpy(image), shape, scan.grid.spacing, spacing, num_threads=torch.get_num_threads()
        )
        return Prepared(resampled, Frame(scan.grid.shape, scan.grid.spacing, crop, shape))
