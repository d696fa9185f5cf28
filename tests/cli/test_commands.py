import re
import shlex
import subprocess

import numpy as np
import pytest
import typer
from support import ROOT, ball, execute, save, write_json

from nnseg_ext.cli.app import app
from nnseg_ext.data.workspace import Workspace


def test_evaluate_takes_a_tolerance_and_the_score_to_rank_by(tmp_path, cohort):
    options = ("--names", cohort.names, "--tolerance", "bowel=4", "--rank-by", "nsd", "--out", tmp_path)
    assert "ranked by NSD" in execute("nnseg", "evaluate", *[cohort.test_labels] * 2, *options).stdout
    assert "bowel 4." in (tmp_path / "report.html").read_text()


def test_env_quotes_its_paths_and_finds_the_trainers(tmp_path):
    workspace = Workspace.under(tmp_path / "it's $HOME")
    exports = execute("nnseg", "env", workspace=workspace).stdout
    script = f'{exports}\necho "$nnUNet_raw"; ls "$nnUNet_extTrainer"'
    lines = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.splitlines()
    assert lines[0] == str(workspace.raw) and "nnseg_trainers.py" in lines


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("plan", 77), "has no data set 77"), (("plan", 77, "--budget", "soon"), "no length of time")],
)
def test_a_refusal_has_no_traceback(tmp_path, arguments, cause):
    refusal = execute("nnseg", *arguments, workspace=Workspace.under(tmp_path), check=False)
    assert refusal.returncode == 1 and cause in refusal.stderr and "Traceback" not in refusal.stderr


def test_accents_survive_an_ascii_locale(tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    organ = ball((12, 12, 12), (6, 6, 6), 4).astype(np.int16)
    scan, labels = (
        save(tmp_path / "a/Jos\u00e9.nii", 200 * organ - 100),
        save(tmp_path / "b/Jos\u00e9.nii", organ),
    )
    options = ("--names", write_json(tmp_path / "names.json", ["H\u00edgado"]), "--id", 1, "--name", "A")
    assert (
        "H\u00edgado"
        in execute(
            "nnseg", "convert", scan, "--labels", labels, *options, workspace=Workspace.under(tmp_path)
        ).stdout
    )
    assert (tmp_path / "nnUNet_raw/Dataset001_A/labelsTr/Jos\u00e9.nii.gz").exists()


def test_help_and_evaluation_do_not_import_torch():
    script = "import sys, nnseg_ext.cli.app, nnseg_ext.evaluation.evaluate; print('torch' in sys.modules)"
    assert execute("python", "-c", script).stdout.strip() == "False"


def test_documented_commands_use_options_that_exist():
    commands = typer.main.get_command(app).commands
    manual = "\n".join(file.read_text() for file in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    lines = re.findall(r"^nnseg .*", manual.replace("\\\n", " "), re.MULTILINE)
    assert len(lines) > 5
    for line in lines:
        _, name, *words = shlex.split(line, comments=True)
        known = {
            option
            for parameter in commands[name].params
            for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word for word in words if word.startswith("--")} <= known, line
