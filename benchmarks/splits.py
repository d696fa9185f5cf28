"""A split of `splits.json` as a user's folders.

The file has {SPLIT: {"data": SET, "labeled": [...], "unlabeled": [...], "test": [...]}}, and each SET has the
folders `images` and `labels` and a names file `labels.json`. A split with "labels" takes its training labels
from that folder, named by the JSON file of that name. A sparse one has "keep_every_nth_axial_slice" and
"first_kept_slice", and "slices_listed" if its empty slices count as background.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnseg_ext.data.sources import Sources
from nnseg_ext.data.volumes import read_label_values, write_volume

# Of the training patients, for a trial.
HELD_OUT_SHARE = 0.3


@dataclass(frozen=True)
class Split:
    sources: Sources
    names: Path
    scans: Path
    truth: Path
    """The labels of `scans`, which are the ones to score on."""

    @classmethod
    def laid_out(cls, data: Path, name: str, out: Path, trial: bool = False) -> "Split":
        """A `trial` scores training patients that it holds out, so that no choice rests on a test patient."""
        entry = json.loads((data / "splits.json").read_text())[name]
        cohort, folder = data / entry["data"], entry.get("labels", "labels")
        labelled, unlabelled, scored = entry["labeled"], entry.get("unlabeled", []), entry["test"]
        if trial:
            scored = (labelled + unlabelled)[-round(HELD_OUT_SHARE * len(labelled + unlabelled)) :]
            labelled, unlabelled = ([c for c in each if c not in scored] for each in (labelled, unlabelled))
        images = link(cohort / "images", labelled + unlabelled, out / "images")
        labels = link(cohort / folder, labelled, out / "labels")
        sources = Sources(images, labels, cohort / f"{folder}.json", sparse=False)
        if every := entry.get("keep_every_nth_axial_slice"):
            kept = thin(labels, entry["first_kept_slice"], every, out / "sparse")
            (out / "slices.json").write_text(json.dumps(kept))
            listed = out / "slices.json" if entry.get("slices_listed") else None
            sources = replace(sources, labels=out / "sparse", sparse=None if listed else True, slices=listed)
        scans, truth = (link(cohort / kind, scored, out / f"scored_{kind}") for kind in ("images", "labels"))
        return cls(sources, cohort / "labels.json", scans, truth)


def link(source: Path, cases: list[str], target: Path) -> Path:
    if not target.exists():
        target.mkdir(parents=True)
        for case in cases:
            (target / f"{case}.nii.gz").symlink_to(source.resolve() / f"{case}.nii.gz")
    return target


def thin(source: Path, first: int, every: int, target: Path) -> dict[str, list[int]]:
    """Zeros on all other slices, as an annotator would leave them. Gives each case's kept slices."""
    listed = {}
    for file in source.iterdir():
        labels = read_label_values(file)
        own = listed[file.name.removesuffix(".nii.gz")] = list(range(first, len(labels.voxels), every))
        kept, values = list(map(labels.grid.slice_index, own)), np.zeros_like(labels.voxels)
        values[kept] = labels.voxels[kept]
        if not (target / file.name).exists():
            write_volume(target / file.name, values, labels.grid)
    return listed
