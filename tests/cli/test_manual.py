"""The manual's `sh`, `toml` and `python` blocks, in reading order, on phantoms with tiny networks.

`nnUNetv2_train` lines have tests of their own, and `text` blocks need a cluster or real data.
"""

import re
import runpy
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import typer
from dicom_files import write_series
from support import ROOT, TINY, ModelledHardware

from nnseg_ext.cli.app import app, main
from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import NAMES, make_phantom, write_cohort
from nnseg_ext.data.results import write_result
from nnseg_ext.data.volumes import Volume, read_scan, write_volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.pipeline import run
from nnseg_ext.planning import plan
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.study import study

PAGES = [
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("data", "models", "nnunet", "rounds")),
]
PAGES += sorted(set(ROOT.glob("docs/*.md")) - set(PAGES))


def write_files_of_a_user(folder):
    cohort = write_cohort(folder, full=4, sparse=0, unlabelled=1, test=0, spacing=12)
    cohort.sources.unlabeled.rename(folder / "more_images")
    (folder / "more_labels").mkdir()
    (folder / "labels/phantom03.nii.gz").rename(folder / "more_labels/phantom03.nii.gz")
    scan, labels = make_phantom(9, spacing=12)
    write_volume(folder / "new_scans/case1.nii.gz", scan.voxels[0], scan.grid)
    for name in ("reference_labels", "theirs"):
        write_volume(folder / name / "case1.nii.gz", labels.voxels, scan.grid)

    tutorial = Names.parse({"liver": 1, "kidney_right": 2, "kidney_left": 3, "spleen": 4})
    values = np.zeros(21, np.uint8)
    for name, (value,) in tutorial.structures.items():
        values[NAMES.structures[name]] = value
    for seed, (scans, truth) in enumerate([("scans", "scan_labels")] * 4 + [("test_scans", "test_labels")]):
        own, own_labels = make_phantom(seed, spacing=12)
        write_volume(folder / scans / f"p{seed}.nii.gz", own.voxels[0], own.grid)
        write_volume(folder / truth / f"p{seed}.nii.gz", values[own_labels.voxels], own.grid)

    series = folder / "export/patient/ct"
    write_series(series, scan.grid.to_stored(scan.voxels[0]), scan.grid.affine)
    shutil.copytree(series, folder / "dicom_scans/patient")
    classes = Volume(NAMES.encode(labels.voxels, "phantom"), read_scan([series]).grid)
    write_result(series.parent / "RS.dcm", "rtstruct", classes, NAMES, ["liver"], series)

    for number in range(5):
        cases, name = folder / "FLARE22/Training/FLARE22_LabeledCase50", f"FLARE22_Tr_{number:04d}"
        write_volume(cases / f"images/{name}_0000.nii.gz", scan.voxels[0], scan.grid)
        write_volume(cases / f"labels/{name}.nii.gz", classes.voxels, classes.grid)


def test_its_commands_run(tmp_path, monkeypatch, capsys):
    write_files_of_a_user(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, value in Workspace.under(tmp_path).variables().items():
        monkeypatch.setenv(name, value)
    for module in (plan, study):
        monkeypatch.setattr(module, "local_hardware", lambda *_: ModelledHardware())
    monkeypatch.setattr(run, "load_settings", partial(load_settings, overrides=TINY))

    ran = set()
    for page in PAGES:
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            if kind == "toml":
                Path("study.toml").write_text(block)
            elif kind == "python":
                Path("example.py").write_text(block)
                runpy.run_path("example.py", run_name="__main__")
                ran.add(kind)
            for text, file in re.findall(r"^echo '(.*)' > (organs\S+)", block, re.MULTILINE):
                Path(file).write_text(text)
            for line in re.findall(r"^nnseg (.*)", block, re.MULTILINE) if kind == "sh" else ():
                words = shlex.split(line, comments=True)
                smaller = [f"--set={each}" for each in TINY] if words[0] in ("run", "plan", "study") else []
                with pytest.raises(SystemExit) as ending:
                    main(words + smaller)
                assert ending.value.code == 0, line + capsys.readouterr().err
                ran.add(words[0])
    assert ran == {"python", *typer.main.get_command(app).commands} - {"demo", "env"}
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("teacher and student", "expected time", "atlas coverage"))
    assert "12 runs. Expected training" in printed


def test_its_links_lead_somewhere():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text())
    ]
    assert len(links) > len(PAGES)
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), (page, file)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                anchor
            )
