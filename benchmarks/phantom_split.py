"""Write sparsely labelled phantoms as DATA for `accuracy.py`, with the split `phantoms-sparse`.

python benchmarks/phantom_split.py DATA --every 10
"""

from pathlib import Path

import typer

from nnseg_ext.data.files import write_json
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.volumes import image_files

TRAINING, TEST = 4, 8


def main(data: Path, every: int = typer.Option(10, help="One slice in this many is labelled.")) -> None:
    cohort = write_cohort(data / "phantoms", full=TRAINING + TEST, sparse=0, unlabelled=0, test=0)
    cohort.names.rename(cohort.names.with_name("labels.json"))
    cases = sorted(image_files(data / "phantoms" / "images"))
    split = {"data": "phantoms", "labeled": cases[:TRAINING], "test": cases[TRAINING:]}
    write_json(
        data / "splits.json",
        {"phantoms-sparse": split | {"keep_every_nth_axial_slice": every, "first_kept_slice": 3}},
    )


if __name__ == "__main__":
    typer.run(main)
