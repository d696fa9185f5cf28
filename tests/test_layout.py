import ast
import subprocess
import sys
import zipfile
from shutil import copytree, ignore_patterns

from support import ROOT

LAYERS = [
    *("errors", "progress", "data", "reports", "evaluation", "networks", "planning", "atlas", "inference"),
    *("training", "pipeline", "study", "cli"),
]


def test_imports_point_towards_data():
    files = list((ROOT / "nnseg_ext").glob("*/**/*.py"))
    assert len(files) > len(LAYERS)
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nnseg_ext."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(
                    file.relative_to(ROOT).parts[1]
                ), (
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
