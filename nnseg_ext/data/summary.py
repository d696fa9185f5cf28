"""What conversion found, for the user to check before any training."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import SourceCase
from nnseg_ext.data.sparse import annotated_slices
from nnseg_ext.geometry.grid import PLANES, Grid
from nnseg_ext.progress import print_table

log = logging.getLogger(__name__)

MAX_CASES_LISTED = 40


@dataclass(frozen=True, eq=False)
class Converted:
    source: SourceCase
    grid: Grid
    hounsfield: tuple[bool, ...]
    notices: list[str]
    counts: np.ndarray | None = None
    """(slice, class) voxels, the ignored ones last. None without labels."""
    not_annotated: list[str] = field(default_factory=list)
    drawing: str = "none"


def described(annotation: Annotation, names: Names) -> str:
    """Which slices of a case count, in a few words."""
    seen, depth = annotation.whole_slices(), len(annotation.codes)
    groups = defaultdict(list)
    for name, label in names.classes.items():
        counts = [np.count_nonzero(own[:, label]) for own in seen]
        planes = [f"{count} {plane}" for count, plane in zip(counts, PLANES, strict=True) if count]
        if planes and label not in annotation.not_annotated:
            groups[", ".join(planes) if any(counts[1:]) else f"{counts[0]} of {depth}"].append(name)
    if not groups:
        return f"strokes on {annotated_slices(annotation.classes, names.ignore).sum()} of {depth}"
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{', '.join(own)}: {slices}" for slices, own in groups.items())


def print_summary(cases: list[Converted], names: Names) -> None:
    counted = [(case, case.counts) for case in cases if case.counts is not None]
    spacings = np.array([case.grid.spacing for case in cases])
    title = (
        f"Scans: {len(counted)} labelled, {len(cases) - len(counted)} unlabelled. Patients: "
        f"{len({case.source.note.patient for case in cases})}. Spacing: {_triple(spacings.min(axis=0))} to "
        f"{_triple(spacings.max(axis=0))} mm."
    )
    rows = [
        _case_row(case) for case in sorted(cases, key=lambda case: case.counts is None)[:MAX_CASES_LISTED]
    ]
    rows += [[f"and {len(cases) - len(rows)} more"]] if len(cases) > len(rows) else []
    print_table(
        title, ("Case", "Patient", "Voxels", "Spacing (mm)", "Annotated slices", "Not annotated"), rows
    )

    rows = []
    for name, label in names.classes.items():
        drawn = [(case, counts[:, label]) for case, counts in counted if counts[:, label].any()]
        volumes = [own.sum() * case.grid.voxel_ml for case, own in drawn]
        low, median, high = np.percentile(volumes or [0], (0, 50, 100))
        unknown = sum(name in case.not_annotated for case, _ in counted)
        figures = (names.structures[name][0], len(drawn), len(counted) - len(drawn) - unknown, unknown)
        slices = sum(np.count_nonzero(own) for _, own in drawn)
        rows.append([name, *map(str, figures), str(slices), f"{median:.1f} ({low:.1f} to {high:.1f})"])
    header = (
        "Structure",
        "Value",
        "Drawn in",
        "Absent in",
        "Not annotated in",
        "Slices",
        "Drawn volume (ml)",
    )
    print_table("Structures, with their median volume and its range.", header, rows)

    by_notice = defaultdict(list)
    for case in cases:
        for notice in case.notices:
            by_notice[notice].append(case.source.name)
    for notice, concerned in by_notice.items():
        more = f" and {len(concerned) - 3} more" if len(concerned) > 3 else ""
        log.warning(f"{', '.join(concerned[:3])}{more}: {notice}.")


def _case_row(case: Converted) -> list[str]:
    geometry = _triple(case.grid.shape), _triple(case.grid.spacing)
    return [
        case.source.name,
        case.source.note.patient,
        *geometry,
        case.drawing,
        ", ".join(case.not_annotated),
    ]


def _triple(values: np.ndarray | tuple[float, ...]) -> str:
    return " x ".join(f"{round(value, 2):g}" for value in values[::-1])
