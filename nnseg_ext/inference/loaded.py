"""A model in memory, for Python code that segments one scan after another."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnseg_ext.data.in_memory import SUBJECT, to_volume
from nnseg_ext.data.volumes import joined_channels
from nnseg_ext.errors import InputError, enough_memory
from nnseg_ext.geometry.grid import axis_directions
from nnseg_ext.inference.folder import load_model
from nnseg_ext.inference.predict import assumed_orientation, check_like_training, orient, segment
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device


class LoadedModel:
    """Made by `load`."""

    def __init__(self, source: Path, options: Options, trained_orientation: str | None) -> None:
        # Some networks draw weights before the trained ones replace them, and the caller's seed is not ours.
        with torch.random.fork_rng(devices=[]):
            self._predictor, _ = load_model(source, options)
        self._source, self._seen = source, dict[str, list[Any]]()
        self._assumes = trained_orientation is None and self._predictor.orient is not None
        if trained_orientation:
            orient(self._predictor, source, trained_orientation)

    @property
    def labels(self) -> dict[str, int]:
        """Each structure's value in a result."""
        return {name: values[0] for name, values in self._predictor.names.structures.items()}

    def segment(
        self,
        image: Any,
        affine: np.ndarray | None = None,
        organs: Sequence[str] | None = None,
        orientation: str | None = None,
    ) -> Any:
        """Label one scan, with the checks and the result of `nnseg predict`.

        Args:
            image: A path to a file or a DICOM folder, a SimpleITK or nibabel image, or an array. Several
                channels are a list of those, or a fourth axis.
            affine: For an array: 4 x 4, from its first three indices to RAS millimetres.
            organs: Only these structures. By default all.
            orientation: Where the stored axes point, such as `LPS`, if the header does not say.

        Returns:
            The label map on the scan's grid, with the values in `labels`: a SimpleITK image for one, an array
            for an array, and otherwise a nibabel image.

        Raises:
            InputError: The scan cannot be read, or is unlike the training scans.
        """
        model, given = self._predictor, list(image) if isinstance(image, list | tuple) else [image]
        if not given:
            raise InputError("The list of channels is empty.")
        volumes, wrappers = zip(*(to_volume(each, affine, orientation) for each in given), strict=True)
        titles = [each if isinstance(each, str | Path) else SUBJECT for each in given]
        scan = check_like_training(joined_channels(volumes, titles), model.hounsfield, titles[0])
        if self._assumes and scan.grid.orientation not in self._seen:
            seen = self._seen | {scan.grid.orientation: [titles[0]]}
            orient(model, self._source, assumed_orientation(self._source, seen))
            self._seen = seen
        wanted = model.names.select(
            [organs] if isinstance(organs, str) else organs or list(model.names.structures)
        )
        with enough_memory(titles[0], "Free some, or crop the scan."):
            classes = segment(model, scan, wanted)
        return wrappers[0](scan.grid.to_stored(model.names.decode(classes.voxels)).copy(order="F"))


def load(
    model: str | Path,
    device: str | None = None,
    tta: bool = True,
    exact: bool = False,
    trained_orientation: str | None = None,
) -> LoadedModel:
    """Load a model once, to segment any number of scans.

    Args:
        model: A model folder, ours or nnU-Net's, or an exported file.
        device: `cuda`, `mps` or `cpu`. By default the best one present.
        tta: Average over the mirrorings that the model trained with.
        exact: Compute in float32, and skip no tile.
        trained_orientation: How a plain nnU-Net model's training scans were stored, such as `LPS`.

    Returns:
        The model, whose `segment` labels a scan.

    Raises:
        InputError: It is no model, or is damaged.
    """
    if trained_orientation:
        axis_directions(trained_orientation)
    return LoadedModel(Path(model), Options(choose_device(device), tta, exact), trained_orientation)
