"""Writing a round's folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import nibabel as nib
import numpy as np

from nnseg_ext.data import results
from nnseg_ext.data.colours import colours_of
from nnseg_ext.data.legend import legend_texts
from nnseg_ext.data.names import Names
from nnseg_ext.data.rounds import COLUMNS, PAGE, PROPOSALS, TASKS, Proposal, Round
from nnseg_ext.data.slice_lists import Slice, slice_mask
from nnseg_ext.data.tables import write_table
from nnseg_ext.data.volumes import Volume
from nnseg_ext.geometry.grid import PLANES, Grid, plane_box
from nnseg_ext.reports.page import Table, picture_source, write_page
from nnseg_ext.reports.planes import grey_window, plane_picture


@dataclass(frozen=True)
class Request:
    case: str
    slice: Slice
    why: str


@dataclass
class RoundWriter:
    round: Round
    names: Names
    file_format: results.Format
    _proposals: dict[str, Proposal] = field(default_factory=dict)
    _scans: dict[str, tuple[Path, Grid]] = field(default_factory=dict)
    _pictures: dict[tuple[str, Slice], str] = field(default_factory=dict)

    def add(
        self, case: str, source: Path, scan: Volume, classes: np.ndarray | None, slices: Sequence[Slice]
    ) -> None:
        """The proposal of one scan, which has `classes` on these slices alone."""
        shape, window = scan.grid.shape, grey_window(scan)
        proposed = np.zeros(shape, np.uint8) if classes is None else classes * slice_mask(slices, shape)
        file = self.round.folder / PROPOSALS / f"{case}{results.ENDINGS[self.file_format]}"
        results.write_result(
            file,
            self.file_format,
            Volume(proposed, scan.grid),
            self.names,
            list(self.names.structures),
            source,
        )
        self._proposals[case] = Proposal(file, {each: proposed[plane_box(*each)].copy() for each in slices})
        self._scans[case] = source, scan.grid
        for each in slices:
            picture = plane_picture(
                scan, proposed, list(colours_of(self.names.structures).values()), *each, window
            )
            self._pictures[case, each] = picture_source(picture)

    def finish(self, requests: Sequence[Request], advice: str | None, scores: Table | None) -> None:
        """`advice` is None where no model made the proposals."""
        folder, rows, cases = self.round.folder, [], dict[str, list[Mapping[str, object]]]()
        for number, request in enumerate(requests, start=1):
            (axis, index), grid = request.slice, self._scans[request.case][1]
            cells = (
                request.case,
                PLANES[axis],
                grid.slice_index(index, axis),
                request.why,
                "",
                _position(grid, axis, index),
            )
            rows.append(cells)
            shown = {"number": number, "picture": self._pictures[request.case, request.slice]}
            cases.setdefault(request.case, []).append(dict(zip(COLUMNS, cells, strict=True)) | shown)
        write_table(folder / TASKS, COLUMNS, rows)
        self.round.write_record(list(self.names.structures), advice is not None, self._proposals)
        self.round.done.mkdir()
        for name, text in legend_texts(self.names).items():
            (folder / name).write_text(text, "utf-8")
        write_page(
            folder / PAGE,
            "round.html",
            cases=[
                (case, self._scans[case][0], self._proposals[case].file.name, own)
                for case, own in cases.items()
            ],
            count=len(requests),
            advice=advice,
            scores=scores,
            legend=colours_of(self.names.structures),
            values=self.names.structures,
            file_format=self.file_format,
        )


def _position(grid: Grid, axis: int, index: int) -> str:
    """Of the slice's middle, as 3D Slicer shows it above a view."""
    point, stored = (np.array(grid.stored_shape[:3]) - 1) / 2, grid.slice_index(index, axis)
    uneven = grid.slice_positions if grid.stored_axes[axis] == 2 else None
    point[grid.stored_axes[axis]] = stored if uneven is None else uneven[stored]
    return f"{'SAR'[axis]}: {nib.affines.apply_affine(grid.affine, point)[2 - axis]:.1f} mm"
