"""Two networks' probabilities, mixed structure by structure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from nnseg_ext.data.volumes import Volume
from nnseg_ext.geometry.resampling import Interpolation
from nnseg_ext.inference.labelling import Labelling, label_scan
from nnseg_ext.inference.segmenter import Segmenter, on_device_or_host
from nnseg_ext.planning.preprocessing import Prepared

MIN_PROBABILITY = 1e-4


@dataclass(frozen=True, eq=False)
class Mixture:
    first: Segmenter
    """A 2D network, as the two are mixed on the scan's own slices."""
    second: Segmenter

    def label(self, scan: Volume, weights: Sequence[Sequence[float]]) -> list[Labelling]:
        """One result for each list of `weights`, which has the first network's for each structure."""
        return on_device_or_host(self.first.device, lambda home: self._label(scan, weights, home))

    def _label(self, scan: Volume, weights: Sequence[Sequence[float]], home: torch.device) -> list[Labelling]:
        first, second = (each.prepare(scan, home) for each in (self.first, self.second))
        plane = list(map(max, first.frame.shape[1:], second.frame.shape[1:]))
        frame = replace(first.frame, shape=(first.frame.shape[0], *plane))
        volume = _structure_probabilities(self.second, second)
        along_z = Interpolation().matrices(second.frame.shape, frame.shape)[0].to(home)
        # A network with no weight need not run.
        planes = _structure_probabilities(self.first, first) if any(map(any, weights)) else None

        def resized(values: torch.Tensor) -> torch.Tensor:
            return functional.interpolate(values[None].float(), plane, mode="bilinear")[0]

        def slabs(shares: torch.Tensor) -> Iterator[torch.Tensor]:
            for z, row in enumerate(along_z):
                mixed = resized((volume[:, row > 0] * row[row > 0][:, None, None]).sum(dim=1))
                if planes is not None:
                    mixed = mixed.lerp(resized(planes[:, z]), shares)
                background = 1 - mixed.sum(dim=0, keepdim=True)
                yield torch.cat([background, mixed]).clamp(min=MIN_PROBABILITY).log()[:, None]

        return [
            label_scan(slabs(torch.tensor(own, device=home).float()[:, None, None]), frame, soft=True)
            for own in weights
        ]


def _structure_probabilities(network: Segmenter, prepared: Prepared) -> torch.Tensor:
    """(structure, z, y, x) on the network's grid. The air around the patient has none."""
    box, shape = prepared.patient_box(), prepared.frame.shape
    found = [slab.float().softmax(dim=0)[1:].half() for slab in network.slabs(prepared, box)]
    result = found[0].new_zeros(len(found[0]), *shape)
    for part, target in zip(
        found, result[(slice(None), *box)].split([each.shape[1] for each in found], dim=1), strict=True
    ):
        target.copy_(part)
    return result
