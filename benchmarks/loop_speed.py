"""Time `suggest`, the review and `segment` beside `predict`, on the first scan of a folder and on all.

python benchmarks/loop_speed.py MODEL SCANS NAMES
"""

import tempfile
from pathlib import Path

import typer
from processes import measure
from splits import link

from nnseg_ext.data.volumes import image_files

SEGMENT = """import pathlib, sys, nnseg_ext
model = nnseg_ext.load(sys.argv[1])
for scan in pathlib.Path(sys.argv[2]).iterdir():
    model.segment(scan)
"""


def main(model: Path, scans: Path, names: Path) -> None:
    cases = list(image_files(scans))
    for chosen in (cases[:1], cases):
        with tempfile.TemporaryDirectory() as temporary:
            out = Path(temporary)
            own = link(scans, chosen, out / "scans")
            suggest = ("nnseg", "suggest", own, "--names", names, "--count", len(chosen))
            commands: dict[str, tuple[object, ...]] = {
                "predict": ("nnseg", "predict", model, own, out / "results"),
                "predict --review": ("nnseg", "predict", model, own, out / "reviewed", "--review"),
                "segment": ("python", "-c", SEGMENT, model, own),
                "suggest": (*suggest, "--out", out / "round1"),
                "suggest --model": (*suggest, "--model", model, "--out", out / "round2"),
            }
            for title, (program, *arguments) in commands.items():
                run = measure(str(program), *arguments)
                print(
                    f"| {title} | {len(chosen)} | {run.seconds:.1f} s, {run.gigabytes:.1f} GB |", flush=True
                )


if __name__ == "__main__":
    typer.run(main)
