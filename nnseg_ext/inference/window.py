"""nnU-Net's sliding window over one network."""

import contextlib
import io
from itertools import product
from typing import Any

import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import nn

from nnseg_ext.data.grid import Box, relative
from nnseg_ext.networks.devices import mixed_precision


class SlidingWindow(nnUNetPredictor):
    def __init__(
        self,
        network: nn.Module,
        configuration: dict[str, Any],
        outputs: int,
        device: torch.device,
        step: float = 0.5,
        mirror_axes: tuple[int, ...] = (),
        exact: bool = False,
    ) -> None:
        # It prints a remark for every device but CUDA.
        with contextlib.redirect_stdout(io.StringIO()):
            super().__init__(tile_step_size=step, device=device, allow_tqdm=False)
        self.network = network
        self.configuration_manager = ConfigurationManager(configuration)
        self.label_manager = LabelManager({"background": 0} | {str(k): k for k in range(1, outputs)}, None)
        self.allowed_mirroring_axes = mirror_axes or None
        self.halo: int = configuration.get("halo", 0)
        self.exact = exact

    def logits(self, image: torch.Tensor, box: Box) -> torch.Tensor:
        """(output, z, y, x) over `box` of a (channel, z, y, x) image, on the CPU."""
        if self.halo:
            return self._logits_from_centres(image, box)
        # A network that normalises each patch must see tissue around a small box, not padding.
        patch = [1, *self.configuration_manager.patch_size][-3:]
        seen = tuple(map(_widen, box, patch, image.shape[1:]))
        logits = self.predict_sliding_window_return_logits(image[(slice(None), *seen)])
        return logits[(slice(None), *relative(box, seen))].cpu()

    def _internal_maybe_mirror_and_predict(self, x: torch.Tensor) -> torch.Tensor:
        with mixed_precision(self.device, not self.exact):
            return super()._internal_maybe_mirror_and_predict(x).float()

    @torch.inference_mode()
    def _logits_from_centres(self, image: torch.Tensor, box: Box) -> torch.Tensor:
        """nnU-Net's steps, for a network that gives only the centre of each tile."""
        self.network.to(self.device).eval()
        centre = [edge - 2 * self.halo for edge in self.configuration_manager.patch_size]
        shape = [max(side.stop - side.start, edge) for side, edge in zip(box, centre, strict=True)]
        total, count = torch.zeros(self.label_manager.num_segmentation_heads, *shape), torch.zeros(shape)
        for corner in product(*compute_steps_for_sliding_window(shape, centre, self.tile_step_size)):
            target = tuple(slice(first, first + edge) for first, edge in zip(corner, centre, strict=True))
            bounds = [
                [side.start + part.start - self.halo, side.start + part.stop + self.halo]
                for side, part in zip(box, target, strict=True)
            ]
            tile = crop_and_pad_nd(image, bounds, 0)[None].to(self.device)
            total[(slice(None), *target)] += self._internal_maybe_mirror_and_predict(tile)[0].cpu()
            count[target] += 1
        return (total / count)[(slice(None), *relative(box, box))]


def _widen(side: slice, edge: int, length: int) -> slice:
    size = min(max(side.stop - side.start, edge), length)
    start = min(max((side.start + side.stop - size) // 2, 0), length - size)
    return slice(start, start + size)
