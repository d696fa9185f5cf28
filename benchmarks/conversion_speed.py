"""Time `nnseg convert` on a long DICOM series beside SimpleITK's series reader, as whole processes.

    python benchmarks/conversion_speed.py SERIES --slices 500

The slices of SERIES are repeated to that length, and a mask is made by a threshold. nnseg also reads that
mask, checks both and writes them compressed; SimpleITK only reads the series.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
import typer

from nnseg_ext.data.volumes import read_scan, write_volume
from nnseg_ext.data.workspace import Workspace

PEER = "import sys, SimpleITK as s; s.ReadImage(s.ImageSeriesReader.GetGDCMSeriesFileNames(sys.argv[1]))"


def lengthen(series: Path, slices: int, folder: Path) -> None:
    files = sorted(series.iterdir())
    folder.mkdir()
    for index in range(slices):
        image = pydicom.dcmread(files[index % len(files)])
        image.ImagePositionPatient[2], image.SOPInstanceUID = index, pydicom.uid.generate_uid()
        image.save_as(folder / f"{index}.dcm")


def seconds(*command: object, raw: Path) -> float:
    started = time.perf_counter()
    subprocess.run(
        list(map(str, command)),
        check=True,
        capture_output=True,
        env=os.environ | Workspace.under(raw).variables(),
    )
    return time.perf_counter() - started


def main(series: Path, slices: int = 500, repeats: int = 5) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        scan, labels, names = folder / "ct", folder / "labels.nii.gz", folder / "names.json"
        lengthen(series, slices, scan)
        volume = read_scan([scan])
        write_volume(labels, (volume.voxels[0] > 200).astype(np.uint8), volume.grid)
        names.write_text('["bone"]')
        convert = (
            Path(sys.executable).with_name("nnseg"),
            "convert",
            scan,
            "--labels",
            labels,
            "--names",
            names,
        )
        times = [
            (
                seconds(*convert, "--id", 999, "--name", "Speed", raw=folder / f"raw{repeat}"),
                seconds(sys.executable, "-c", PEER, scan, raw=folder),
            )
            for repeat in range(repeats)
        ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{slices} slices: nnseg {ours:.2f} s, SimpleITK {theirs:.2f} s, {ours / theirs:.2f} times as long")


if __name__ == "__main__":
    typer.run(main)
