"""The model of the method `classical`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.atlas.classical import find_all
from nnseg_ext.data.components import keep_largest_pieces
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.labelling import Claim, Labelling, fuse, spread
from nnseg_ext.inference.model import Receiver
from nnseg_ext.planning.preprocessing import Preprocessor


@dataclass(frozen=True)
class ClassicalModel:
    names: Names
    hounsfield: list[bool]
    preprocessor: Preprocessor
    atlas: Atlas
    largest_component: list[str]
    orient = None

    def segment(
        self, scan: Volume, structures: Sequence[str] | None = None, receive: Receiver | None = None
    ) -> np.ndarray:
        """It looks at the first channel only."""
        prepared, claims = self.preprocessor.prepare(scan), []
        wanted = {self.names.classes[name]: name for name in structures or self.names.structures}
        for found in find_all(prepared.image[0].numpy(), prepared.frame, self.atlas):
            if found.label in wanted:
                fine, box = prepared.frame.to_scan(torch.from_numpy(found.probability)[None], found.box)
                claims.append(Claim(found.label, box, fine[0].numpy()))
        if receive:
            for label, name in wanted.items():
                receive(name, spread((claim for claim in claims if claim.label == label), scan.grid.shape))
        classes = fuse(Labelling.empty(scan.grid.shape), (), claims)
        keep_largest_pieces(classes, (self.names.classes[name] for name in self.largest_component))
        return classes
