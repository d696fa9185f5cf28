"""The second stage of a coarse-to-fine pair of networks (Roth et al., 2017)."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import ndimage

from nnseg_ext.data.grid import Box, bounding_box
from nnseg_ext.inference.segmenter import RULED_OUT, Segmenter
from nnseg_ext.planning.preprocessing import Prepared

DILATION_VOXELS = 3


def candidates(first: Segmenter, prepared: Prepared) -> np.ndarray:
    """The voxels that the second stage looks at: any near a structure that the first found."""
    return ndimage.maximum_filter(first.classes(prepared) > 0, 2 * DILATION_VOXELS + 1)


def refine(first: Segmenter, second: Segmenter, prepared: Prepared) -> tuple[Iterator[torch.Tensor], Box]:
    """Logits over the box around the candidates, with every structure ruled out beyond them."""
    mask = candidates(first, prepared)
    box = bounding_box(mask, margin=1) or (slice(0, 1),) * 3

    def slabs() -> Iterator[torch.Tensor]:
        outside = torch.from_numpy(~mask[box]).to(prepared.image.device)
        for slab in second.slabs(prepared, box):
            here, outside = outside[: slab.shape[1]], outside[slab.shape[1] :]
            yield torch.cat([slab[:1], torch.where(here, slab[:1] + RULED_OUT, slab[1:])])

    return slabs(), box
