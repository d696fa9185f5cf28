"""One trained stage, applied to scans. Validation, pseudo-labels and `nnseg predict` all use this."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import ndimage

from nnseg_ext.atlas.atlas import PLAUSIBLE_VOLUME, OrganMap, Placement, Region
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import is_out_of_memory
from nnseg_ext.geometry.components import largest_component
from nnseg_ext.geometry.grid import Box, bounding_box, grown, inside, relative, whole
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.labelling import Claim, Labelling, Receiver, label_scan, spread
from nnseg_ext.inference.window import SlidingWindow
from nnseg_ext.networks.build import Weights, load_network
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.networks.speed import for_prediction
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.preprocessing import Prepared, Preprocessor

log = logging.getLogger(__name__)

# A region that its organ touches grows by these multiples of its margin, one after another.
GROWTH = (0, 1, 3)
# The logit of an organ outside its region, and the one below which its probability is given as 0.
RULED_OUT = -20.0
NEGLIGIBLE = -4.0
# A speck has fewer of the atlas's voxels than this, and is too small for the atlas to take it for its organ.
SPECK_VOXELS, SPECK_SHARE = 3**3, PLAUSIBLE_VOLUME[0]
# A scan is short below this share of the slices that a training patch usually shows.
SHORT_SHARE = 0.7

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    device: torch.device
    mirror: bool = True
    """Average over the mirrorings that the network trained with."""
    exact: bool = False
    """Compute in float32, and skip nothing."""


def on_device_or_host(device: torch.device, work: Callable[[torch.device], Result]) -> Result:
    """`work` gets the place for scans and logits: the device or, if they do not fit there, the host."""
    try:
        return work(device)
    except RuntimeError as error:
        if device == CPU or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the device's memory.
    log.warning(f"This scan does not fit on the {device.type} device, so only its tiles go there.")
    return work(CPU)


@dataclass(frozen=True, eq=False)
class Segmenter:
    preprocessor: Preprocessor
    window: SlidingWindow

    @classmethod
    def planned(cls, plans: Plans, name: str, folds: Sequence[Weights], options: Options) -> "Segmenter":
        configuration = plans.configurations[name]
        usual = min(configuration.patch_size[0], configuration.median_image_size_in_voxels[0])
        return cls.of(
            configuration,
            plans.intensities,
            len(plans.pipeline.class_shares),
            folds,
            options,
            plans.recipes[name].mirror_axes,
            plans.pipeline.tile_step,
            SHORT_SHARE * usual,
        )

    @classmethod
    def of(
        cls,
        configuration: Configuration,
        intensities: Mapping[str, Any],
        classes: int,
        folds: Sequence[Weights],
        options: Options,
        mirror_axes: Sequence[int],
        step: float = 0.5,
        short: float = 0,
        further_channels: int = 0,
    ) -> "Segmenter":
        preprocessor = Preprocessor(configuration, intensities)
        channels = len(preprocessor.schemes) + further_channels
        networks = [load_network(configuration, channels, classes, each) for each in folds]
        window = SlidingWindow(
            [for_prediction(network, options.device, options.exact) for network in networks],
            configuration.patch_size,
            options.device,
            configuration.halo,
            step,
            tuple(mirror_axes) if options.mirror else (),
            options.exact,
            short,
        )
        return cls(preprocessor, window)

    @property
    def device(self) -> torch.device:
        return self.window.device

    def prepare(self, scan: Volume, home: torch.device = CPU) -> Prepared:
        return self.preprocessor.prepare(scan, home)

    def slabs(self, prepared: Prepared, box: Box | None = None) -> Iterator[torch.Tensor]:
        return self.window.slabs(prepared.image, box or whole(prepared.frame.shape))

    def region(self, prepared: Prepared, box: Box | None = None) -> tuple[Iterator[torch.Tensor], Box]:
        """The logits that a model takes from this stage, and the box that they cover."""
        return self.slabs(prepared, box), box or whole(prepared.frame.shape)

    def labelling(
        self,
        prepared: Prepared,
        box: Box | None,
        wanted: dict[int, str],
        soft: bool,
        receive: Receiver | None,
    ) -> Labelling:
        frame, (slabs, box) = prepared.frame, self.region(prepared, box)
        if not receive:
            return label_scan(slabs, frame, box, soft)
        kept = list(slabs)
        totals = [slab.float().logsumexp(dim=0) for slab in kept]
        for label, name in wanted.items():
            probability = torch.cat(
                [slab[label] - total for slab, total in zip(kept, totals, strict=True)]
            ).exp()
            fine, target = frame.to_scan(probability[None], box)
            receive(name, spread([Claim(label, target, fine[0].cpu().numpy())], frame.scan_shape))
        return label_scan(kept, frame, box, soft)

    def label(self, scan: Volume, soft: bool = False) -> Labelling:
        """Without the air around the patient, which would often make four tiles of a slice."""

        def work(home: torch.device) -> Labelling:
            prepared = self.prepare(scan, home)
            return self.labelling(prepared, prepared.patient_box(), {}, soft, None)

        return on_device_or_host(self.device, work)

    def classes(self, prepared: Prepared) -> np.ndarray:
        """On the network's own grid."""
        return np.concatenate([slab.max(dim=0).indices.byte().cpu().numpy() for slab in self.slabs(prepared)])

    def claim(
        self, prepared: Prepared, label: int, organ_map: OrganMap, placement: Placement
    ) -> Claim | None:
        """As an expert: look for the organ inside its atlas region. None if it is not there."""
        frame = prepared.frame
        for multiple in GROWTH:
            region = organ_map.region(frame, placement, growth=multiple * organ_map.margin)
            if region is None:
                return None
            logits = self.window.logits(prepared.image, region.box).float().cpu()
            box, allowed = _with_rim(region, frame.shape)
            odds = np.full(allowed.shape, RULED_OUT, np.float32)
            odds[relative(region.box, box)] = np.where(
                region.mask, (logits[1] - logits[0]).numpy(), RULED_OUT
            )
            if (found := bounding_box(odds > 0, margin=1)) is None:
                return None
            on_map = organ_map.on_frame(frame, placement.centre, box=inside(found, box)) > 0
            odds[found][_look_alikes(odds[found] > 0, on_map)] = RULED_OUT
            # Only the main piece counts: a speck at the edge says nothing about the organ.
            main = largest_component(odds[found] > 0)
            if not (main & ndimage.binary_dilation(~allowed[found])).any():
                break
        speck = min(SPECK_VOXELS * organ_map.spacing**3, SPECK_SHARE * organ_map.volume)
        if main.sum() * frame.spacing.prod() < speck:
            return None
        # Most of a region is far from its organ, and need not be brought to the scan's finer grid.
        if (near := bounding_box(odds > NEGLIGIBLE, margin=1)) is None:
            return None
        values = torch.from_numpy(odds[near])[None].to(prepared.image.device)
        fine, scan_box = frame.to_scan(values, inside(near, box))
        return Claim(label, scan_box, fine[0].sigmoid_().cpu().numpy())


def _look_alikes(mask: np.ndarray, on_map: np.ndarray) -> np.ndarray:
    """The pieces that miss the map, if another meets it. One of them could win as the largest component."""
    pieces, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    meeting = np.unique(pieces[mask & on_map])
    return mask & ~np.isin(pieces, meeting) if meeting.size else np.zeros_like(mask)


def _with_rim(region: Region, shape: tuple[int, ...]) -> tuple[Box, np.ndarray]:
    """The region's box and mask with one more voxel on each side, where the scan has one."""
    box = grown(region.box, 1, shape)
    allowed = np.zeros([side.stop - side.start for side in box], bool)
    allowed[relative(region.box, box)] = region.mask
    return box, allowed
