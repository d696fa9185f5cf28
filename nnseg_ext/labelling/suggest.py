"""`nnseg suggest`."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from nnseg_ext.data import results
from nnseg_ext.data.case_table import CaseNote, read_case_table
from nnseg_ext.data.discovery import Scan, find_scans
from nnseg_ext.data.files import staged
from nnseg_ext.data.legend import NAMES
from nnseg_ext.data.names import Names
from nnseg_ext.data.rounds import PAGE, Round
from nnseg_ext.data.sources import Sources, patient_of
from nnseg_ext.data.volumes import Volume, read_scan
from nnseg_ext.errors import InputError, Problems, enough_memory
from nnseg_ext.geometry.grid import PLANES, Grid
from nnseg_ext.labelling.choice import GOLDEN, Candidate, by_doubt, quotas, spread
from nnseg_ext.labelling.history import History, advice
from nnseg_ext.labelling.round_writer import Request, RoundWriter
from nnseg_ext.progress import print_table, track
from nnseg_ext.reports.page import Table

if TYPE_CHECKING:
    from nnseg_ext.inference.model import Predictor
    from nnseg_ext.labelling.proposals import Prediction

log = logging.getLogger(__name__)

MAX_COUNT = 2000
# A model looks at this many scans for each slice that it is to choose.
SCANS_PER_SLICE = 1.5
# A slice shows the patient if it has this share of the tissue that the fullest one has.
BODY_SHARE = 0.05
# Slices this many times thicker than their pixels are drawn in the plane that they were acquired in.
THICK = 1.5


def suggest(
    sources: Sources,
    out: str | Path,
    count: int = 40,
    model: str | Path | None = None,
    plane: str | None = None,
    within: tuple[float, float] = (0, 1),
    file_format: results.Format = "seg.nrrd",
    device: str | None = None,
    trained_orientation: str | None = None,
    by: Literal["spread", "doubt"] | None = None,
) -> list[Request]:
    """Choose slices to draw, and write them as a round that `run` takes as labels.

    Args:
        sources: The scans, and all labels and rounds so far. Without a model or a round it needs `names`.
        out: A new folder.
        count: How many slices to ask for.
        model: Chooses the slices, and proposes their labels.
        plane: `axial`, `coronal` or `sagittal`. By default axial, or the plane of a scan's thick slices.
        within: The part of each scan to choose from, from 0 at the feet, back or left to 1.
        file_format: Of the proposals: `seg.nrrd`, `nifti`, `nrrd`, `dicom-seg` or `rtstruct`.
        device: `cuda`, `mps` or `cpu`. By default the best one present.
        trained_orientation: How a plain nnU-Net model's training scans were stored, such as `LPS`.
        by: `spread` the slices evenly, or follow a model's `doubt`, which is the default with one.

    Returns:
        The rows of `tasks.csv`, the most useful first.

    Raises:
        InputError: A file cannot be used, `out` is not empty, or no slice is left to ask for.
    """
    out, problems = Path(out), Problems()
    _check_request(out, count, plane, within)
    if by not in (None, "spread", "doubt" if model else None):
        raise InputError(f"Slices cannot be chosen by {by}. Use --by spread, or --by doubt with a --model.")
    predictor = None
    if model:
        from nnseg_ext.inference.folder import load_model  # These load torch, which is slow.
        from nnseg_ext.inference.predict import orient_for
        from nnseg_ext.inference.segmenter import Options
        from nnseg_ext.networks.devices import choose_device

        predictor, _ = load_model(Path(model), Options(choose_device(device)))
    scans = find_scans(sources.images, problems, len(predictor.hounsfield) if predictor else None)
    if predictor and model:
        first_channels = (scan.channels[0] for scan in scans.values())
        orient_for(predictor, Path(model), first_channels, sources.orientation, trained_orientation)
    names = _names(sources, predictor)
    history = History.read(sources, names, scans, problems)
    for scan in scans.values():
        with problems.caught():
            results.check_format(file_format, scan.channels[0])
    problems.report_skipped()
    problems.raise_any()

    notes = read_case_table(sources.cases, names) if sources.cases else {}
    axes = {
        case: PLANES.index(plane) if plane else _acquired_axis(own.grid)
        for case, own in history.scans.items()
    }
    candidates = {}
    for case, own in history.scans.items():
        length, patient = (
            own.grid.shape[axes[case]],
            patient_of(notes.get(case, CaseNote()), scans[case].channels[0]),
        )
        allowed = range(0 if own.is_complete else math.ceil(within[1] * length))[int(within[0] * length) :]
        asked = frozenset(index for axis, index in own.asked if axis == axes[case])
        candidates[case] = Candidate(patient or f"/{case}", allowed, asked, len(own.asked))
    if not quotas(candidates, 1):
        raise InputError(f"{sources.images}: every slice in the range is labelled, or has been asked for.")

    scores = history.scores()
    verdict, table = advice(list(scores.values())), _score_table(scores, names) if scores else None
    with staged(out.resolve()) as draft:
        job = _Job(
            scans, history, candidates, axes, RoundWriter(Round(draft), names.as_in_results, file_format)
        )
        requests = (
            job.by_doubt(predictor, count) if predictor and by != "spread" else job.evenly(predictor, count)
        )
        job.writer.finish(requests, verdict if predictor else None, table)
    if table:
        print_table(
            "Dice in % of proposals and their corrections",
            table.header,
            ([c.text for c in r] for r in table.rows),
        )
    if predictor or scores:
        log.info(verdict)
    if len(requests) < count:
        log.warning(f"Only {len(requests)} slices are left to ask for.")
    cases = len({request.case for request in requests})
    log.info(f"{len(requests)} slices of {cases} scans are in {out}. Open {out / PAGE} to begin.")
    return requests


@dataclass(frozen=True)
class _Job:
    scans: Mapping[str, Scan]
    history: History
    candidates: Mapping[str, Candidate]
    axes: Mapping[str, int]
    writer: RoundWriter

    def evenly(self, model: "Predictor | None", count: int) -> list[Request]:
        order, chosen = quotas(self.candidates, count), {}
        counts = Counter(order)
        for number, case in enumerate(track(counts, "Predicting" if model else "Writing")):
            scan, axis, phase = self._read(case), self.axes[case], (0.5 + number * GOLDEN) % 1
            chosen[case] = spread(self.candidates[case], _body(scan, axis), counts[case], phase)
            classes = self._predict(model, case, scan).classes(scan.grid.shape) if model else None
            self._write(case, scan, classes, chosen[case])
        return [
            Request(case, (self.axes[case], chosen[case].pop(0)), "spread over patients and the body")
            for case in order
        ]

    def by_doubt(self, model: "Predictor", count: int) -> list[Request]:
        names = self.history.names
        cases = dict.fromkeys(quotas(self.candidates, math.ceil(SCANS_PER_SLICE * count)))
        predictions = {
            case: self._predict(model, case, self._read(case)) for case in track(cases, "Predicting")
        }
        outlines = sum((own.outlines for own in self.history.scans.values()), Counter[int]())
        doubts = {case: own.doubts for case, own in predictions.items()}
        chosen = by_doubt(
            self.candidates, doubts, [outlines[label] for label in names.classes.values()], count
        )
        for case in track(dict.fromkeys([case for case, *_ in chosen]), "Writing"):
            scan, slices = self._read(case), [index for own, index, _ in chosen if own == case]
            self._write(case, scan, predictions[case].classes(scan.grid.shape), slices)
        reasons = {label: f"the model is unsure of {name}" for name, label in names.classes.items()}
        return [
            Request(case, (self.axes[case], index), reasons.get(label or 0, "the model finds nothing here"))
            for case, index, label in chosen
        ]

    def _read(self, case: str) -> Volume:
        return read_scan(self.scans[case].channels, self.history.sources.orientation)

    def _predict(self, model: "Predictor", case: str, scan: Volume) -> "Prediction":
        from nnseg_ext.inference.predict import check_like_training
        from nnseg_ext.labelling.proposals import Prediction

        with enough_memory(file := self.scans[case].channels[0], "Free some, or crop the scan."):
            check_like_training(scan, model.hounsfield, file)
            return Prediction.of(model, scan, self.history.names, self.axes[case])

    def _write(self, case: str, scan: Volume, classes: np.ndarray | None, indices: Sequence[int]) -> None:
        # What a person has drawn across these slices need not be drawn again.
        if annotation := self.history.annotation(case, scan.grid):
            classes = annotation.completed(
                np.zeros(scan.grid.shape, np.uint8) if classes is None else classes
            )
        slices = [(self.axes[case], index) for index in indices]
        self.writer.add(case, self.scans[case].channels[0], scan, classes, slices)


def _check_request(out: Path, count: int, plane: str | None, within: tuple[float, float]) -> None:
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{out} is not empty, and a round is never replaced. Choose another --out.")
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"A round has 1 to {MAX_COUNT} slices, and --count is {count}.")
    if plane not in (None, *PLANES):
        raise InputError(f"There is no plane '{plane}'. Choose from {', '.join(PLANES)}.")
    if not 0 <= within[0] < within[1] <= 1:
        raise InputError("The range must lie within the scan, with its lower end first, as in --range 20-80.")


def _names(sources: Sources, model: "Predictor | None") -> Names:
    rounds = [own.folder / NAMES for folder in sources.label_folders if (own := Round.at(folder))]
    given = sources.names or (model and model.names) or next(filter(Path.is_file, reversed(rounds)), None)
    if not given:
        raise InputError("Which structures are to be drawn? Give --names.")
    names = given if isinstance(given, Names) else Names.read(given)
    if names.overlap:
        raise InputError("The model's regions overlap, which labels to train on cannot. Give --names.")
    if model and not set(names.match([(n,) for n in model.names.structures], "The model").values()) & set(
        names.structures
    ):
        raise InputError(
            f"The model knows none of these structures, but only {', '.join(model.names.structures)}."
        )
    return names


def _acquired_axis(grid: Grid) -> int:
    axis = int(np.argmax(grid.spacing))
    return axis if grid.spacing[axis] > THICK * np.median(grid.spacing) else 0


def _body(scan: Volume, axis: int) -> range:
    planes = np.moveaxis(scan.voxels[0], axis, 0)[:, ::4, ::4]
    tissue = np.count_nonzero(planes > planes.mean(), axis=(1, 2))
    shown = np.flatnonzero(tissue >= BODY_SHARE * tissue.max())
    return range(shown[0], shown[-1] + 1)


def _score_table(scores: Mapping[Path, Mapping[str, float]], names: Names) -> Table:
    rows = [
        [name, *("-" if math.isnan(own[name]) else f"{100 * own[name]:.0f}" for own in scores.values())]
        for name in names.structures
    ]
    return Table.of(["Structure", *(folder.resolve().name for folder in scores)], rows)
