"""A run's completed label maps, in a folder of the user's. One that is corrected there is a label."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnseg_ext.data.artifacts import Key
from nnseg_ext.data.convert import ENDING
from nnseg_ext.data.layers import Correction
from nnseg_ext.data.legend import COLOUR_TABLE, legend_texts
from nnseg_ext.data.names import Names
from nnseg_ext.data.outputs import Output
from nnseg_ext.data.sources import SourceCase
from nnseg_ext.data.volumes import image_files, read_grid, read_label_values, write_volume
from nnseg_ext.errors import Problems
from nnseg_ext.geometry.straightening import Straightening
from nnseg_ext.inference.folder import load_model
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.planning.splits import read_cohort
from nnseg_ext.progress import map_cases, track
from nnseg_ext.training.fold import Fold
from nnseg_ext.training.pseudo_files import PseudoFiles

log = logging.getLogger(__name__)


class CompletedLabels:
    def __init__(self, model: Path) -> None:
        self.output = Output(Path(f"{model.resolve()}.labels"), "run")

    def corrections(self, names: Names) -> dict[str, Correction]:
        """By case. A file that nobody changed is never among them."""
        found, problems = {}, Problems()
        for file in sorted(file for file in self.output.folder.glob("[!.]*") if file.name != COLOUR_TABLE):
            receipt = self.output.receipt(file.name)
            if not (signed := receipt.signed()):
                problems.add(
                    f"{file}: this run did not write it. Save a correction over its case's file, or move it "
                    "and give it with --labels."
                )
            elif receipt.edit():
                values = signed["values"] or _values(names)
                if any(_values(names).get(name) != value for name, value in values.items()):
                    problems.add(
                        f"{file}: it was corrected with other names or values. Move it, and give it with "
                        "--labels."
                    )
                found[file.name.removesuffix(ENDING)] = Correction(file, tuple(values))
        problems.raise_any()
        return found

    def adopt(self, pseudo_labels: Path) -> None:
        """Take in the files that a person corrected in a teacher's own folder."""
        files = PseudoFiles(pseudo_labels, ENDING)
        for case in files.edits(image_files(pseudo_labels)):
            name = f"{case}{ENDING}"
            self.output.withdraw(name)
            self.output.receipt(name).sign_over({"command": self.output.command, "values": None})
            log.info(f"Your correction is now {files.file(case).rename(self.output.folder / name)}")

    def write(
        self, fold: Fold, files: Mapping[str, Path], cases: Sequence[SourceCase], orientation: str | None
    ) -> int:
        """From `files`, by case, each onto its scan's own grid. Gives their number."""
        names = fold.dataset.user_names

        def update(case: SourceCase) -> None:
            name, source = f"{case.name}{ENDING}", files[case.name]
            receipt, key = self.output.receipt(name), Key.of(_values(names), files=[source]).digest
            if receipt.edit() or (receipt.file.exists() and receipt.facts().get("source") == key):
                return
            grid, values = (
                read_grid(case.images[0], orientation),
                read_label_values(source, fold.dataset.orientation),
            )
            with self.output.writing(name, source=key, values=_values(names)) as draft:
                write_volume(draft, Straightening.of(grid).restore(values.voxels), grid)

        own = [case for case in cases if case.name in files and files[case.name].exists()]
        for name in self.output.written().keys() - {COLOUR_TABLE, *(f"{case.name}{ENDING}" for case in own)}:
            if not self.output.receipt(name).edit():
                self.output.withdraw(name)
        map_cases(update, own, "Completed labels")
        if own:
            self.output.write_text(COLOUR_TABLE, legend_texts(names)[COLOUR_TABLE])
        return len(own)


def completed_files(fold: Fold, model: Path, device: str | None) -> dict[str, Path]:
    """By case, on the data set's grids: the pseudo-labels or, without a teacher, the model's own labels."""
    if fold.plans.pipeline.taught:
        return {case: fold.pseudo_labels.files.file(case) for case in fold.split.pseudo_labelled}
    dataset, partial = fold.dataset, read_cohort(fold.preprocessed).to_complete
    if not partial:
        return {}
    predictor, files = load_model(model, Options(choose_device(device)))[0], {}
    for name in track(partial, "Completing labels"):
        scan, labels = dataset.read(dataset.cases[name])
        classes = dataset.annotation(dataset.cases[name], labels).completed(predictor.segment(scan))
        files[name] = fold.records / "completed" / f"{name}{ENDING}"
        write_volume(files[name], dataset.user_names.decode(classes), scan.grid)
    return files


def _values(names: Names) -> dict[str, int]:
    return {name: values[0] for name, values in names.structures.items()}
