"""The page that shows the most doubtful results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnseg_ext.data.colours import colours_of
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.geometry.components import busiest_point
from nnseg_ext.inference.review import sampling
from nnseg_ext.reports.page import Table, picture_source, write_page
from nnseg_ext.reports.planes import three_planes

MAX_CASES, MAX_ROWS = 30, 200

Row = tuple[str, str, float, str]
"""Of `review.csv`: a case, a structure, its doubt and its flags."""


@dataclass
class ReviewPage:
    names: Names
    _pictures: dict[str, tuple[float, str, list[str]]] = field(default_factory=dict)
    """By case: its worst structure's doubt, that structure, and views of it."""

    def wants(self, doubts: Mapping[str, float]) -> bool:
        shown = [doubt for doubt, *_ in self._pictures.values()]
        return len(shown) < MAX_CASES or max(doubts.values()) > min(shown)

    def add(self, case: str, scan: Volume, classes: Volume, doubts: Mapping[str, float]) -> None:
        """Only the worst cases are held, so memory does not grow with their number."""
        if not self.wants(doubts):
            return
        # What was not found has no place to show, so the views go through the worst that was.
        sample = sampling(classes)
        sparse, ranked = classes.voxels[sample].copy(), sorted(doubts, key=doubts.__getitem__, reverse=True)
        shown = next((name for name in ranked if self.names.mask(sparse, name).any()), ranked[0])
        point = busiest_point(self.names.mask(sparse, shown))
        point = tuple(side.start + at * side.step for side, at in zip(sample, point, strict=True))
        views = three_planes(scan, classes.voxels, list(colours_of(self.names.structures).values()), point)
        self._pictures[case] = doubts[ranked[0]], shown, list(map(picture_source, views))
        if len(self._pictures) > MAX_CASES:
            del self._pictures[min(self._pictures, key=lambda case: self._pictures[case][0])]

    def write(self, file: Path, rows: Sequence[Row]) -> None:
        """`rows` have the worst first."""

        def table(own: Sequence[Row]) -> Table:
            cells = [(case, structure, flags, f"{doubt:.2f}") for case, structure, doubt, flags in own]
            return Table.of(["Case", "Structure", "Flags", "Doubt"], cells, text_columns=3)

        cases = [
            (case, *self._pictures[case][1:], table([row for row in rows if row[0] == case][:3]))
            for case in dict.fromkeys(row[0] for row in rows)
            if case in self._pictures
        ]
        write_page(
            file,
            "review.html",
            cases=cases,
            rows=table(rows[:MAX_ROWS]),
            total=len(rows),
            legend=colours_of(self.names.structures),
        )
