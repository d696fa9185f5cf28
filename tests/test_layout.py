import ast
import subprocess
import sys
import zipfile
from shutil import copytree, ignore_patterns

from support import ROOT, execute

LAYERS = [
    *(
        "errors",
        "progress",
        "geometry",
        "data",
        "reports",
        "evaluation",
        "networks",
        "planning",
        "atlas",
        "inference",
    ),
    *("labelling", "training", "stages", "pipeline", "study", "cli"),
]


def test_imports_point_towards_data():
    files = list((ROOT / "nnseg_ext").glob("*/**/*.py"))
    assert len(files) > len(LAYERS)
    for file in files:
        # Types may name a later layer, as the stages that earlier layers find in a table lie there.
        running = [node for node in ast.parse(file.read_text()).body if not isinstance(node, ast.If)]
        for node in (each for top in running for each in ast.walk(top)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nnseg_ext."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(
                    file.relative_to(ROOT).parts[1]
                ), (
                    file,
                    node.module,
                )


def test_prediction_loads_the_stages_without_the_code_that_plans_and_trains():
    script = (
        "import sys, nnseg_ext.inference.predict, nnseg_ext.planning.catalogue as table; "
        "table.stage_types(); print(*sys.modules)"
    )
    loaded = set(execute("python", "-c", script).stdout.split())
    assert "nnseg_ext.stages.expert" in loaded
    assert not loaded & {
        "nnseg_ext.training.trainer",
        "nnseg_ext.planning.sizing",
        "sklearn",
        "timm",
        "blosc2",
    }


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
