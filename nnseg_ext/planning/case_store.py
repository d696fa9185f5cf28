"""Preprocessed cases on disk, in nnU-Net's format. Unlabelled ones have a folder of their own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import blosc2
import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from batchgenerators.utilities.file_and_folder_operations import load_pickle, write_pickle
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

from nnseg_ext.data.artifacts import RECORDS
from nnseg_ext.data.files import digest, staged
from nnseg_ext.geometry.components import class_boxes
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.strokes import with_outer_background
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.preprocessing import Prepared

LOCATION_SAMPLES = 5_000


@dataclass(frozen=True, eq=False)
class StoredCase:
    image: Any
    """(channel, z, y, x); slicing it reads only that part."""
    labels: Any
    """(1, z, y, x) codes of an `Annotation`, likewise."""
    frame: Frame
    structures: dict[int, np.ndarray]
    """Some (z, y, x) voxels of each class that is present."""
    annotated: np.ndarray
    """Some (z, y, x) voxels that are not ignored."""

    def prepared(self) -> Prepared:
        return Prepared(torch.from_numpy(self.image[:]), self.frame)


class CaseStore:
    def __init__(self, preprocessed: Path, plans: Plans, configuration: str) -> None:
        settings = plans.configurations[configuration]
        self.identifier = settings.data_identifier
        self.labelled = preprocessed / self.identifier
        self.unlabelled = preprocessed / f"{self.identifier}_unlabeled"
        # nnU-Net's loader refuses other files among the cases.
        self.records = preprocessed / RECORDS / self.identifier
        self.patch = settings.patch_size
        self.ignore = len(plans.pipeline.class_shares)
        grid = [settings.spacing, settings.normalization_schemes, settings.use_mask_for_norm]
        self.signature = digest([grid, plans.intensities, self.ignore])

    def save(self, case: str, prepared: Prepared, codes: np.ndarray | None, scribbled: bool = False) -> None:
        """`codes` are those of an `Annotation` on the scan's grid."""
        frame, folder = prepared.frame, self.unlabelled if codes is None else self.labelled
        labels = np.full(frame.shape, self.ignore, np.uint8)
        if codes is not None:
            labels = frame.labels_from_scan(codes, self.ignore)
        if scribbled:
            labels = with_outer_background(labels, frame.spacing, self.ignore)
        # nnU-Net's own loader gets no codes, and ignores the voxels that are decided in part.
        Path(f"{self.records / case}.codes.pkl").unlink(missing_ok=True)
        if labels.max() > self.ignore:
            self.save_labels(labels, self.records / f"{case}.codes")
            labels = np.minimum(labels, self.ignore)
        properties = {
            "spacing": list(frame.scan_spacing),
            "shape_before_cropping": frame.scan_shape,
            "bbox_used_for_cropping": [[side.start, side.stop] for side in frame.crop],
            "shape_after_cropping_and_before_resampling": frame.crop_shape,
            "class_locations": self._locations(labels),
        }
        self._write(folder / f"{case}.b2nd", prepared.image.numpy())
        self._write(folder / f"{case}_seg.b2nd", labels[None].astype(np.int16))
        with staged(folder / f"{case}.pkl") as draft:
            write_pickle(properties, str(draft))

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
        if other_labels is None and Path(f"{self.records / case}.codes.pkl").exists():
            other_labels = self.records / f"{case}.codes"
        if other_labels is not None:
            labels, locations = (
                blosc2.open(f"{other_labels}.b2nd", mode="r"),
                load_pickle(f"{other_labels}.pkl"),
            )
        *structures, annotated = (np.reshape(found, (-1, 4))[:, 1:] for found in locations.values())
        present = {label: found for label, found in enumerate(structures, start=1) if len(found)}
        return StoredCase(image, labels, frame, present, annotated)

    def save_other_labels(self, case: str, classes: np.ndarray, stem: Path) -> None:
        self.save_labels(self.load(case).frame.labels_from_scan(classes, self.ignore), stem)

    def save_labels(self, labels: np.ndarray, stem: Path) -> None:
        """Other labels that are on this store's grid already."""
        self._write(Path(f"{stem}.b2nd"), labels[None].astype(np.int16))
        with staged(Path(f"{stem}.pkl")) as draft:
            write_pickle(self._locations(labels), str(draft))

    def _write(self, file: Path, values: np.ndarray) -> None:
        blocks, chunks = comp_blosc2_params(values.shape, self.patch, values.itemsize)
        compression = blosc2.CParams(codec=blosc2.Codec.LZ4, nthreads=1)
        with staged(file) as draft:
            blosc2.asarray(
                np.ascontiguousarray(values),
                urlpath=str(draft),
                chunks=chunks,
                blocks=blocks,
                cparams=compression,
            )

    def _locations(self, labels: np.ndarray) -> dict[Any, Any]:
        """As nnU-Net's loader expects them: each class, then all annotated voxels under one key."""
        random, boxes = np.random.default_rng(0), class_boxes(labels)

        def sample(mask: np.ndarray, corner: list[int]) -> np.ndarray:
            count = int(np.count_nonzero(mask))
            chosen = random.choice(count, min(count, LOCATION_SAMPLES), replace=False)
            chosen = chosen if count == mask.size else np.flatnonzero(mask)[chosen]
            return (
                np.stack(np.unravel_index(chosen, (1, *mask.shape)), axis=1) + np.array([0, *corner])
            ).astype(np.int32)

        locations: dict[Any, Any] = {
            label: sample(labels[box] == label, [side.start for side in box])
            if (box := boxes.get(label))
            else []
            for label in range(1, self.ignore)
        }
        return locations | {(-1, *range(self.ignore)): sample(labels != self.ignore, [0, 0, 0])}
