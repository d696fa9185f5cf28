"""Preprocessed cases on disk, in nnU-Net's format. Unlabelled ones have a folder of their own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import blosc2
import numpy as np
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from batchgenerators.utilities.file_and_folder_operations import load_pickle, write_pickle
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

from nnseg_ext.data.files import staged
from nnseg_ext.planning.frame import Frame
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.preprocessing import Prepared

ANNOTATED_SAMPLES = 10_000


@dataclass(frozen=True, eq=False)
class StoredCase:
    image: Any
    """(channel, z, y, x); slicing it reads only that part."""
    labels: Any
    """(1, z, y, x), likewise."""
    frame: Frame
    structures: dict[int, np.ndarray]
    """Some (z, y, x) voxels of each class that is present."""
    annotated: np.ndarray
    """Some (z, y, x) voxels that are not ignored."""


class Store:
    def __init__(self, preprocessed: Path, plans: Plans, configuration: str) -> None:
        settings = plans.configuration(configuration)
        self.identifier: str = settings["data_identifier"]
        self.labelled = preprocessed / self.identifier
        self.unlabelled = preprocessed / f"{self.identifier}_unlabeled"
        self.patch = settings["patch_size"]
        self.ignore = len(plans.pipeline.class_shares)

    def save(self, case: str, prepared: Prepared, classes: np.ndarray | None) -> None:
        """`classes` is on the scan's grid."""
        frame, image = prepared.frame, prepared.image.numpy()
        if classes is None:
            folder, labels = self.unlabelled, np.full((1, *frame.shape), self.ignore, np.int16)
        else:
            folder, labels = (
                self.labelled,
                frame.labels_from_scan(classes, self.ignore)[None].astype(np.int16),
            )
        properties = {
            "spacing": list(frame.scan_spacing),
            "shape_before_cropping": frame.scan_shape,
            "bbox_used_for_cropping": [[side.start, side.stop] for side in frame.crop],
            "shape_after_cropping_and_before_resampling": frame.crop_shape,
            "class_locations": self._locations(labels),
        }
        folder.mkdir(parents=True, exist_ok=True)
        blocks, chunks = comp_blosc2_params(image.shape, self.patch, image.itemsize)
        label_blocks, label_chunks = comp_blosc2_params(labels.shape, self.patch, labels.itemsize)
        nnUNetDatasetBlosc2.save_case(
            image,
            labels,
            properties,
            str(folder / case),
            chunks,
            blocks,
            label_chunks,
            label_blocks,
            codec=blosc2.Codec.LZ4,
            filters=[blosc2.Filter.SHUFFLE],
            filters_seg=[blosc2.Filter.SHUFFLE],
        )

    def load(self, case: str, other_labels: Path | None = None) -> StoredCase:
        """`other_labels` is a stem that `save_other_labels` wrote to; those replace the case's own."""
        folder = self.labelled if (self.labelled / f"{case}.pkl").exists() else self.unlabelled
        image, labels, _, properties = nnUNetDatasetBlosc2(str(folder), [case]).load_case(case)
        frame = Frame(
            tuple(properties["shape_before_cropping"]),
            tuple(properties["spacing"]),
            bounding_box_to_slice(properties["bbox_used_for_cropping"]),
            tuple(image.shape[1:]),
        )
        locations = properties["class_locations"]
        if other_labels is not None:
            labels, locations = (
                blosc2.open(f"{other_labels}.b2nd", mode="r"),
                load_pickle(f"{other_labels}.pkl"),
            )
        *structures, annotated = (np.reshape(found, (-1, 4))[:, 1:] for found in locations.values())
        present = {label: found for label, found in enumerate(structures, start=1) if len(found)}
        return StoredCase(image, labels, frame, present, annotated)

    def save_other_labels(self, case: str, classes: np.ndarray, stem: Path) -> None:
        labels = self.load(case).frame.labels_from_scan(classes, self.ignore)[None].astype(np.int16)
        blocks, chunks = comp_blosc2_params(labels.shape, self.patch, labels.itemsize)
        with staged(Path(f"{stem}.b2nd")) as draft:
            blosc2.asarray(labels, urlpath=str(draft), chunks=chunks, blocks=blocks)
        with staged(Path(f"{stem}.pkl")) as draft:
            write_pickle(self._locations(labels), str(draft))

    def _locations(self, labels: np.ndarray) -> dict[Any, Any]:
        """As nnU-Net's loader expects them: each class, then all annotated voxels under one key."""
        locations = DefaultPreprocessor._sample_foreground_locations(labels, list(range(1, self.ignore)))
        annotated = np.flatnonzero(labels != self.ignore)
        sample = np.random.default_rng(0).choice(annotated, ANNOTATED_SAMPLES if annotated.size else 0)
        return {**locations, (-1, *range(self.ignore)): np.stack(np.unravel_index(sample, labels.shape), 1)}


def in_memory(case: StoredCase) -> StoredCase:
    return replace(case, image=case.image[:], labels=case.labels[:].astype(np.uint8))
