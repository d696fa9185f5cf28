"""What the planner knows of a data set: nnU-Net's fingerprint, from annotated voxels only, and more."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnseg_ext.data.artifacts import Key, remembered
from nnseg_ext.data.dataset import Case, Dataset
from nnseg_ext.data.files import digest
from nnseg_ext.data.volumes import Volume, in_hounsfield_units
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.geometry.grid import Grid, bounding_box
from nnseg_ext.planning.structures import Shape, measure_shapes
from nnseg_ext.progress import map_cases

INTENSITY_SAMPLES = 2_000_000


@dataclass(frozen=True)
class CaseFacts:
    case: Case
    grid: Grid
    shape: tuple[int, ...]
    """After nnU-Net's crop to the non-zero voxels."""
    content: str
    """Equal for copies of one scan."""
    hounsfield: list[bool]
    annotated_slices: int = 0
    class_voxels: np.ndarray | None = None
    """The count of each class, the ignored one last. Background for some structures counts as both."""
    intensities: np.ndarray | None = None
    """(channel, sample) from the annotated structures."""
    shapes: dict[int, Shape] = field(default_factory=dict)

    @property
    def extent(self) -> np.ndarray:
        return np.multiply(self.shape, self.grid.spacing)

    @property
    def sparse(self) -> bool:
        return self.class_voxels is not None and bool(self.class_voxels[-1])

    @property
    def complete(self) -> bool:
        return bool(self.case.label) and not self.sparse and not self.case.note.not_annotated


@dataclass(frozen=True)
class Fingerprint:
    cases: list[CaseFacts]

    @property
    def labelled(self) -> list[CaseFacts]:
        return [facts for facts in self.cases if facts.case.label]

    @property
    def unlabelled(self) -> list[CaseFacts]:
        return [facts for facts in self.cases if not facts.case.label]

    @property
    def spacing(self) -> np.ndarray:
        return np.median([facts.grid.spacing for facts in self.cases], axis=0)

    @property
    def extent(self) -> np.ndarray:
        """The median scan's size in mm."""
        return np.median([facts.extent for facts in self.cases], axis=0)

    @property
    def hounsfield(self) -> tuple[bool, ...]:
        """For each channel, whether all scans are in Hounsfield units."""
        return tuple(np.all([facts.hounsfield for facts in self.cases], axis=0).tolist())

    @cached_property
    def intensities(self) -> dict[str, dict[str, float]]:
        """By channel, nnU-Net's statistics of the annotated structures."""
        samples = np.concatenate([f.intensities for f in self.cases if f.intensities is not None], axis=1)
        return {str(channel): _statistics(values.astype(float)) for channel, values in enumerate(samples)}

    def class_shares(self) -> list[float]:
        voxels = 1 + np.sum([f.class_voxels[:-1] for f in self.cases if f.class_voxels is not None], axis=0)
        return (voxels / voxels.sum()).tolist()

    def for_nnunet(self, reoriented: bool = True) -> dict[str, Any]:
        """The content of `dataset_fingerprint.json`, for a reader that reorients or one that does not."""

        def ordered(values: tuple[Any, ...], grid: Grid) -> list[Any]:
            return [values[axis] for axis in (range(3) if reoriented else np.argsort(grid.stored_axes)[::-1])]

        return {
            "spacings": [ordered(facts.grid.spacing, facts.grid) for facts in self.labelled],
            "shapes_after_crop": [ordered(facts.shape, facts.grid) for facts in self.labelled],
            "foreground_intensity_properties_per_channel": self.intensities,
            "median_relative_size_after_cropping": float(
                np.median([np.prod(np.divide(facts.shape, facts.grid.shape)) for facts in self.labelled])
            ),
        }


def take_fingerprint(dataset: Dataset, records: Path) -> Fingerprint:
    """Each case's facts are kept in the folder `records`, and measured again only when it changes."""
    cases, signatures = list(dataset.cases.values()), dataset.case_signatures
    samples = INTENSITY_SAMPLES // sum(case.label is not None for case in cases)
    problems = Problems()

    def measure(case: Case) -> CaseFacts | None:
        with problems.caught():
            key = Key.of(signatures[case.name], dataset.description, case.label and samples)
            facts = remembered(records / case.name, key, lambda: _measure(dataset, case, samples))
            return replace(facts, case=case)
        return None

    measured = [facts for facts in map_cases(measure, cases, "Fingerprint") if facts]
    problems.raise_any()
    if not any(facts.shapes for facts in measured):
        raise InputError(f"{dataset.folder}: no structure is drawn in any label file.")
    return Fingerprint(measured)


def content_hash(scan: Volume) -> str:
    return digest(scan.voxels[:, ::2, ::4, ::4].astype(np.float32).tobytes())


def _measure(dataset: Dataset, case: Case, samples: int) -> CaseFacts:
    scan, labels = dataset.read(case)
    box = scan.nonzero_box()
    if box is None:
        raise InputError(f"{case.images[0]}: every voxel is zero. Remove it or export it again.")
    shape = scan.voxels[0][box].shape
    content = content_hash(scan)
    if labels is None:
        return CaseFacts(case, scan.grid, shape, content, in_hounsfield_units(scan))

    ignore = dataset.names.ignore
    # nnU-Net would count ignored voxels, most of them air, as foreground.
    drawn = tuple(bounding_box(labels.voxels) or ())
    values = scan.voxels[(slice(None), *drawn)][
        :, (labels.voxels[drawn] > 0) & (labels.voxels[drawn] != ignore)
    ]
    intensities = np.random.default_rng(0).choice(values, samples, axis=1) if values.size else None
    annotation, counts = dataset.annotation(case, labels), dataset.names.count(labels.voxels).sum(axis=0)
    if annotation.partial:
        counts[0] += np.count_nonzero(annotation.codes > ignore)
    if not (annotated := int((annotation.codes[box] != ignore).any(axis=(1, 2)).sum())):
        raise InputError(f"{case.label}: no voxel is annotated. Move its scan to imagesUnlabeled.")
    return CaseFacts(
        case,
        scan.grid,
        shape,
        content,
        in_hounsfield_units(scan),
        annotated,
        class_voxels=counts,
        intensities=intensities,
        shapes=measure_shapes(annotation, labels.grid),
    )


def _statistics(values: np.ndarray) -> dict[str, float]:
    low, median, high = np.percentile(values, (0.5, 50, 99.5))
    figures = {"mean": values.mean(), "median": median, "std": values.std(), "min": values.min()}
    figures |= {"max": values.max(), "percentile_99_5": high, "percentile_00_5": low}
    return {name: float(figure) for name, figure in figures.items()}
