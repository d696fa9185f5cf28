"""A model's labels for a scan, and where it doubts them."""

from dataclasses import dataclass

import numpy as np
from isal import isal_zlib

from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.inference.model import Evidence, Predictor
from nnseg_ext.inference.predict import segment
from nnseg_ext.inference.review import sampling

# So that every structure that is found holds some doubt.
MAX_PROBABILITY = 0.99


@dataclass(frozen=True, eq=False)
class Prediction:
    doubts: np.ndarray
    """(slice, class from 1): the sum of 1 minus the probability, over each structure's voxels."""
    _packed: bytes
    """Many are held at once, and a label map packs to a hundredth."""

    @classmethod
    def of(cls, model: Predictor, scan: Volume, names: Names, axis: int) -> "Prediction":
        """In the classes of `names`. The model may know other structures, and lack some."""
        meanings = names.match([(name,) for name in model.names.structures], "The model")
        shared = [name for name in model.names.structures if meanings.get(name) in names.structures]
        classes = segment(model, scan, shared, evidence=(evidence := Evidence()))
        assert evidence.probability is not None
        table = bytes(
            [0, *(names.classes.get(meanings.get(n, ""), 0) for n in model.names.structures)]
        ).ljust(256, b"\0")
        sample = tuple(slice(None) if each == axis else side for each, side in enumerate(sampling(classes)))
        labels, probabilities = (
            np.moveaxis(each[sample], axis, 0) for each in (classes.voxels, evidence.probability)
        )
        lookup = np.frombuffer(table, np.uint8)
        doubts = [
            np.bincount(lookup[own[own > 0]], 1 - np.minimum(sure[own > 0], MAX_PROBABILITY), names.ignore)[
                1:
            ]
            for own, sure in zip(labels, probabilities, strict=True)
        ]
        return cls(np.array(doubts), isal_zlib.compress(classes.voxels.tobytes().translate(table), 1))

    def classes(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(isal_zlib.decompress(self._packed), np.uint8).reshape(shape)
