"""Against a real Slurm, which the script `run` in this folder starts."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DATASET, TINY, execute, planned

pytestmark = pytest.mark.skipif("SLURM_SANDBOX" not in os.environ, reason="tests/slurm/run starts Slurm")


def train(fold, out, *options, check=True):
    options += ("cpus-per-task=1", "mem=0")
    arguments = ("train", 501, "--out", out, "--device", "cpu", *(f"--slurm={each}" for each in options))
    return execute("nnseg", *arguments, workspace=fold.workspace, check=check)


def test_stages_wait_for_each_other_and_a_pre_empted_one_goes_on(tmp_path, cohort):
    fold = planned(tmp_path, cohort.sources, [*TINY, "student.epochs=12", "student.steps_per_epoch=25"])
    with ThreadPoolExecutor() as pool:
        command = pool.submit(train, fold, tmp_path / "model", "partition=shared")
        while not any(
            "Epoch 1 of" in log.read_text() for log in fold.networks["3d_iso"].folder.glob("training_log*")
        ):
            assert not command.done(), command.result().stderr
            time.sleep(0.2)
        urgent = ["sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=sleep 1"]
        subprocess.run(urgent, check=True)
        assert "Waiting for 8 jobs" in command.result().stderr
    logs = "".join(file.read_text() for file in (fold.workspace.results / DATASET).glob("slurm/*.out"))
    assert "PREEMPTION" in logs and "Saved 3d_iso at step" in logs and "Continuing the student" in logs
    assert "composition" in json.loads((tmp_path / "model/model.json").read_text())


def test_options_that_slurm_refuses_leave_no_job(tmp_path, cohort):
    refusal = train(planned(tmp_path, cohort.sources), tmp_path / "model", "partition=none", check=False)
    assert refusal.returncode == 1 and "Invalid partition" in refusal.stderr
    assert "Traceback" not in refusal.stderr
    assert not subprocess.check_output(["squeue", "--noheader", "--states=pending"])
