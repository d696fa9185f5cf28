"""`nnseg evaluate`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nnseg_ext.data.discovery import find_files, match_names
from nnseg_ext.data.files import write_table
from nnseg_ext.data.names import Names
from nnseg_ext.data.sparse import mark_unannotated
from nnseg_ext.data.volumes import read_label_values
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.progress import map_cases, print_table


def evaluate(
    reference: Path,
    predictions: Sequence[Path],
    out: Path,
    names: Path | None = None,
    sparse: bool | None = None,
) -> pd.DataFrame:
    references = find_files(reference)
    structures = Names.read(names)
    rows = []
    for folder in predictions:
        files = find_files(folder)
        for case, file in references.items():
            truth = structures.read_labels(file)
            guess = structures.read_labels(files[case], truth.grid)
            overlaps = count_overlaps(truth.voxels, guess.voxels, structures.ignore)
            rows += [(folder.name, case, n, overlaps[k].dice) for n, k in structures.classes.items()]
    table = pd.DataFrame(rows, columns=["method", "case", "structure", "dice"])
    print((100 * table.pivot_table("dice", "structure", "method", margins=True)).round(1))
    return table
