import ast
import subprocess
import sys
import zipfile
from shutil import copytree, ignore_patterns

from support import ROOT, execute, save, stored

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.workspace import Workspace

LAYERS = [
    *("errors", "progress", "data", "reports", "evaluation", "networks", "planning", "atlas", "inference"),
    *("training", "pipeline", "cli"),
]


def test_imports_point_towards_data():
    files = list((ROOT / "nnseg_ext").glob("*/*.py"))
    assert len(files) > len(LAYERS)
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nnseg_ext."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(file.parent.name), (
                    file,
                    node.module,
                )


def test_wheel_has_one_package_with_the_outer_folders_inside(tmp_path):
    source = copytree(
        ROOT, tmp_path / "source", ignore=ignore_patterns(".*", "*.egg-info", "nnseg-demo", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True
    )
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.split("/")[0] for name in packed if "dist-info" not in name} == {"nnseg_ext"}
    for folder in ("nnseg_ext", "trainers", "plans", "preprocessing"):
        for file in (source / folder).rglob("*.*"):
            if file.suffix in (".py", ".toml", ".html"):
                assert f"nnseg_ext/{file.relative_to(source).as_posix().removeprefix('nnseg_ext/')}" in packed


def test_btcv_script_converts_the_challenge_layout(tmp_path, cohort):
    scan = stored(cohort.test_images / "phantom06.nii.gz")
    save(tmp_path / "RawData/Training/img/img0001.nii.gz", scan)
    save(tmp_path / "RawData/Training/label/label0001.nii.gz", 13 * (scan > 200).astype("uint8"))
    save(tmp_path / "RawData/Testing/img/img0061.nii.gz", scan)
    workspace = Workspace.under(tmp_path)
    execute("python", ROOT / "preprocessing/btcv.py", tmp_path / "RawData", 7, workspace=workspace)
    dataset = Dataset(workspace.raw / "Dataset007_BTCV")
    assert {name: bool(case.label) for name, case in dataset.cases.items()} == {
        "img0001": True,
        "img0061": False,
    }
    assert (dataset.names.classes["liver"], dataset.names.classes["adrenal_left"]) == (6, 13)
