"""Kills, full disks and second runs."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TINY, execute

from nnseg_ext.data import convert as conversion
from nnseg_ext.data.locks import locked
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import Workspace, work_folder
from nnseg_ext.errors import DiskFullError, InputError
from nnseg_ext.pipeline.run import run
from nnseg_ext.planning.settings import load_settings


def test_a_run_that_is_killed_at_random_ends_as_an_unbroken_one(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/kills.py", tmp_path, "--kills", "8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "8 kills" in result.stdout


def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    cohort, settings = write_cohort(tmp_path / "data", 1, 0, 1, 0, spacing=10), load_settings(overrides=TINY)
    replace, written, failures = Path.replace, set(), 0

    def filling(draft, target):
        """Fails once for each kind of file."""
        kind = (Path(target).parent.name, Path(target).suffix)
        if kind not in written:
            written.add(kind)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", filling)
    while True:
        try:
            run(cohort.sources, tmp_path / "model", settings, device="cpu")
            break
        except (DiskFullError, InputError) as error:
            failures += 1
            assert "Free some space" in str(error) and not list(tmp_path.rglob(".partial*"))
    assert failures > 15 and len(list((tmp_path / "model/weights").iterdir())) == 3
    assert not list(tmp_path.rglob("*outdated*"))


def test_a_conversion_that_was_cut_off_reads_no_finished_case_again(tmp_path, cohort, monkeypatch):
    read, real = [], conversion.read_scan

    def reading(files, orientation):
        read.append(files[0].name)
        if read.count("phantom05.nii.gz") == 1 and files[0].name == "phantom05.nii.gz":
            raise KeyboardInterrupt
        return real(files, orientation)

    monkeypatch.setattr(conversion, "read_scan", reading)
    workspace = Workspace.under(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        conversion.convert(cohort.sources, 501, "Phantoms", workspace)
    assert not workspace.datasets_with_id(501)
    folder = conversion.convert(cohort.sources, 501, "Phantoms", workspace)
    assert len(read) == 7 and len(list(folder.glob("images*/*"))) == 6


def test_a_second_process_on_a_folder_is_refused(tmp_path, cohort, copy):
    sources = cohort.sources
    files = (sources.images, "--labels", sources.labels, "--names", sources.names, "--sparse")
    with locked(work_folder(tmp_path / "model")), locked(copy.networks["3d_iso"].folder):
        for command in (("run", *files, "--out", tmp_path / "model"), ("plan", 501)):
            refusal = execute("nnseg", *command, workspace=copy.workspace, check=False)
            assert refusal.returncode == 1 and "another process is working on it" in refusal.stderr
