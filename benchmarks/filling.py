"""Completed label maps beside ITK's morphological contour interpolation: 3D Slicer's "Fill between slices".

    python benchmarks/filling.py IMAGES LABELS NAMES OUT --every 10 --budget 10m

It keeps one axial slice in `--every` of the labels, in any format, and scores both on the other slices.
It needs the package itk-morphologicalcontourinterpolation. That ITK and SimpleITK's can crash as the process
ends, after the table is printed. The same command resumes.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from commands import train

from nnseg_ext.data.case_labels import read_annotation
from nnseg_ext.data.sources import Sources, gather
from nnseg_ext.data.volumes import read_scan, write_volume
from nnseg_ext.errors import Problems
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.planning.settings import parse_budget


def interpolated(classes: np.ndarray) -> np.ndarray:
    import itk

    image = itk.image_from_array(np.ascontiguousarray(classes))
    return itk.array_from_image(itk.morphological_contour_interpolator(image, axis=2))


def main(images: Path, labels: Path, names: Path, out: Path, every: int = 10, budget: str = "10m") -> None:
    sources, truth, listed = Sources(images, labels, names, sparse=False), {}, {}
    structures, cases = gather(sources, Problems())
    for case in (case for case in cases if case.labels):
        scan = read_scan(case.images)
        classes = read_annotation(case, scan.grid, structures, sources)[0].codes
        listed[case.name] = list(range(every // 2, len(classes), every))
        kept = np.isin(np.arange(len(classes)), list(map(scan.grid.slice_index, listed[case.name])))
        truth[case.name] = classes, kept
        write_volume(out / "images" / f"{case.name}.nii.gz", scan.voxels[0], scan.grid)
        write_volume(
            out / "labels" / f"{case.name}.nii.gz",
            structures.decode(classes * kept[:, None, None]),
            scan.grid,
        )
    (out / "slices.json").write_text(json.dumps(listed))
    sparse = Sources(out / "images", out / "labels", names, slices=out / "slices.json")
    # Validation patients would get no completed label map.
    train(sparse, out / "model", parse_budget(budget), "min_validation_patients=1000")

    rows = []
    for name, (classes, kept) in truth.items():
        ours = structures.read_labels(out / "model.labels" / f"{name}.nii.gz").voxels
        for method, filled in {"nnseg": ours, "ITK": interpolated(classes * kept[:, None, None])}.items():
            overlaps = count_overlaps(classes[~kept], filled[~kept], structures.ignore)
            rows += [(method, own, 100 * overlaps[label].dice) for own, label in structures.classes.items()]
    table = pd.DataFrame(rows, columns=["method", "structure", "dice"]).pivot_table(
        "dice", "structure", "method"
    )
    print(pd.concat([table, table.mean().to_frame("mean").T]).round(1))


if __name__ == "__main__":
    typer.run(main)
