"""Time and peak memory of `nnseg run` with ever more unlabelled phantoms, and the same few training steps.

python benchmarks/scale.py OUT --sizes 20,200,2000
"""

from pathlib import Path

import numpy as np
import typer
from kills import SETTINGS
from processes import measure

from nnseg_ext.data.phantoms import make_phantom, write_cohort
from nnseg_ext.data.volumes import write_volume
from nnseg_ext.data.workspace import work_folder

SPACING, ANATOMIES = 12, 20


def main(out: Path, sizes: str = "20,200,2000") -> None:
    given = write_cohort(out / "phantoms", 3, 0, 0, 0, SPACING).sources
    scans, random = (
        [make_phantom(100 + seed, SPACING)[0] for seed in range(ANATOMIES)],
        np.random.default_rng(0),
    )
    print("| Unlabelled scans | Pseudo-labelled | Time (s) | Peak memory (GB) |\n| --- | --- | --- | --- |")
    for size in map(int, sizes.split(",")):
        pool, model = out / f"pool{size}", out / f"model{size}"
        for number in range(size):
            # New noise, as copies of a scan would be left out.
            scan = scans[number % ANATOMIES]
            noisy = scan.voxels[0] + random.integers(-5, 6, scan.grid.shape, np.int16)
            write_volume(pool / f"case{number}.nii.gz", noisy, scan.grid)
        files = (given.images, "--labels", given.labels, "--names", given.names, "--unlabeled", pool)
        settings = (f"--set={each}" for each in (*SETTINGS, f"spacing={SPACING}", "teacher.patch=32,32"))
        run = measure("nnseg", "run", *files, "--budget", "1d", "--out", model, *settings)
        labelled = len(list(work_folder(model).rglob("pseudo_labels/*.nii.gz")))
        print(f"| {size} | {labelled} | {run.seconds:.0f} | {run.gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
