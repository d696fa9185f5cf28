"""One trained network, applied to scans. Validation, pseudo-labels and `nnseg predict` all use this."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from nnseg_ext.atlas.atlas import Atlas, OrganMap, Placement, Region
from nnseg_ext.atlas.organs import Organ, find_organs
from nnseg_ext.data.components import largest_piece
from nnseg_ext.data.grid import Box, relative, whole
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.labelling import Claim, Labelling, label_scan
from nnseg_ext.inference.window import SlidingWindow
from nnseg_ext.networks.build import build_network
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.preprocessing import Prepared, Preprocessor

# A region that its organ touches grows by these multiples of its margin, one after another.
GROWTH = (0, 1, 3)
# The logit of an organ outside its region.
RULED_OUT = -20.0

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Options:
    device: torch.device
    mirror: bool = True
    """Average over the mirrorings that the network trained with."""
    exact: bool = False
    """Compute in float32."""


class Segmenter:
    def __init__(self, plans: Plans, name: str, weights: Weights, options: Options) -> None:
        configuration, pipeline = plans.configuration(name), plans.pipeline
        classes = len(pipeline.class_shares)
        network = build_network(configuration, len(pipeline.hounsfield), classes)
        network.load_state_dict(weights)
        self.window = SlidingWindow(
            network,
            configuration,
            outputs=2 if "expert" in configuration else classes,
            device=options.device,
            step=pipeline.tile_step,
            mirror_axes=plans.recipe(name).mirror_axes if options.mirror else (),
            exact=options.exact,
        )
        self.prepare = Preprocessor(plans, name).prepare

    def logits(self, prepared: Prepared) -> torch.Tensor:
        return self.window.logits(prepared.image, whole(prepared.frame.shape))

    def label(self, prepared: Prepared) -> Labelling:
        return label_scan(self.logits(prepared), prepared.frame)

    def find_organs(self, prepared: Prepared, labels: list[int]) -> dict[int, Organ]:
        classes = self.logits(prepared).max(dim=0).indices.numpy().astype(np.uint8)
        return find_organs(classes, prepared.frame, labels)

    def place(self, atlas: Atlas, scan: Volume) -> dict[int, Placement]:
        """As the locator: where each organ's map belongs in this scan."""
        return atlas.place(self.find_organs(self.prepare(scan), list(atlas.maps))) if atlas.maps else {}

    def claim(
        self, prepared: Prepared, label: int, organ_map: OrganMap, placement: Placement
    ) -> Claim | None:
        """As an expert: look for the organ inside its atlas region. None if that is out of view."""
        frame = prepared.frame
        for multiple in GROWTH:
            region = organ_map.region(frame, placement, growth=multiple * organ_map.margin)
            if region is None:
                return None
            logits = self.window.logits(prepared.image, region.box).float()
            box, allowed = _with_rim(region, frame.shape)
            odds = np.full(allowed.shape, RULED_OUT, np.float32)
            odds[relative(region.box, box)] = np.where(
                region.mask, (logits[1] - logits[0]).numpy(), RULED_OUT
            )
            if not _touches_edge(odds > 0, allowed):
                break
        fine, scan_box = frame.to_scan(torch.from_numpy(odds)[None], box)
        return Claim(label, scan_box, fine[0].sigmoid().numpy())


def _with_rim(region: Region, shape: tuple[int, ...]) -> tuple[Box, np.ndarray]:
    """The region's box and mask with one more voxel on each side, where the scan has one."""
    box = tuple(
        slice(max(s.start - 1, 0), min(s.stop + 1, n)) for s, n in zip(region.box, shape, strict=True)
    )
    allowed = np.zeros([side.stop - side.start for side in box], bool)
    allowed[relative(region.box, box)] = region.mask
    return box, allowed


def _touches_edge(found: np.ndarray, allowed: np.ndarray) -> bool:
    """Only the main piece counts: a speck at the edge says nothing about the organ."""
    return bool((largest_piece(found) & ndimage.binary_dilation(~allowed)).any())
