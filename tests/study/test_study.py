import shutil

import pandas as pd
import pytest
from support import ON_CPU, ROOT, TINY, ModelledHardware, execute

from nnseg_ext.data.convert import convert
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.study.spec import read_spec, variants
from nnseg_ext.study.study import study

SHIPPED = sorted((ROOT / "benchmarks/studies").glob("*.toml"))
SMALLEST = [
    *TINY,
    "spacing=16",
    "student.weights=random",
    "student.patch=16,16,16",
    "student.width=3",
    "teacher.width=3",
]
SMALLEST += [f"{stage}.epochs=1" for stage in ("teacher", "student", "locator", "expert", "refiner")]
TWO_METHODS = """
folds = 2
labels = [1, 2]
set = "atlas=false"

[[methods]]
name = "<b>Plain"
set = "method=supervised"

[[methods]]
name = "Student"
sweep = { name = "weight", keys = "student.pseudo_weight", values = [0.5, 1] }
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    cohort = write_cohort(folder / "phantoms", full=4, sparse=0, unlabelled=1, test=1, spacing=14)
    convert(cohort.sources, 501, "Phantoms", workspace := Workspace.under(folder))
    return cohort, workspace


def run(file, out, workspace, **given):
    spec = read_spec(file, {"dataset": 501, "set": SMALLEST, **given})
    return spec, study(spec, out, ON_CPU, workspace=workspace, hardware=ModelledHardware())


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_a_shipped_study_runs_at_a_tiny_budget(file, data, tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    cohort, workspace = data
    tested = {"test_images": cohort.test_images, "test_labels": cohort.test_labels}
    spec, board = run(file, tmp_path / "out", workspace, seeds=1, budget="2s", **tested)
    assert sorted(board.methods) == sorted(variant.name for variant in variants(spec))
    assert not board.table["no_file"].any() and len(board.structure_names) == 9


def test_folds_label_counts_sweeps_sharing_and_resuming(data, tmp_path, open_page):
    (file := tmp_path / "study.toml").write_text(TWO_METHODS)
    out, workspace = tmp_path / "out", data[1]
    _, board = run(file, out, workspace)
    assert (
        len(board.methods) == 6 and board.scores["case"].nunique() == 4 and not board.table["no_file"].any()
    )
    for folder in out.glob("work/nnUNet_raw/*"):
        labelled, hidden, tested = (
            {f.name for f in (folder / kind).iterdir()}
            for kind in ("imagesTr", "imagesUnlabeled", "imagesTs")
        )
        assert len(labelled) == int(folder.name.split("_")[1]) and len(tested) == 2
        assert len(labelled | hidden | tested) == len(labelled) + len(hidden) + len(tested) == 5

    # Four data sets, each with one generalist, two students and the one teacher that those share.
    checkpoints = {each: each.stat().st_mtime_ns for each in out.rglob("checkpoint_final.pth")}
    assert len(checkpoints) == 16 and sum("Teacher" in str(each) for each in checkpoints) == 4
    costs = pd.read_csv(out / "costs.csv", index_col="method")
    assert (costs > 0).all(axis=None) and set(costs["labelled_patients"]) == {1, 2}

    run(file, out, workspace)
    assert {each: each.stat().st_mtime_ns for each in out.rglob("checkpoint_final.pth")} == checkpoints
    pd.testing.assert_frame_equal(pd.read_csv(out / "costs.csv", index_col="method"), costs)
    page = open_page(out / "report.html")
    assert page.locator("h2").all_inner_texts()[:3] == [
        "Dice against labelled patients",
        "Dice against weight",
        "Costs",
    ]
    assert "<b>Plain, 1 labelled" in page.inner_text("#costs")


def test_a_dry_run_lists_the_runs_and_trains_nothing(data, tmp_path):
    (file := tmp_path / "study.toml").write_text(TWO_METHODS)
    options = (
        "--dataset",
        501,
        "--labels",
        2,
        "--seeds",
        "1,2",
        "--dry-run",
        *(f"--set={each}" for each in SMALLEST),
    )
    listed = execute("nnseg", "study", file, "--out", tmp_path / "out", *options, workspace=data[1]).stdout
    assert "12 runs. Expected training" in listed and listed.count("teacher") == 4
    assert not list(tmp_path.rglob("*.pth")) and not list(tmp_path.rglob("*.b2nd"))


def test_a_test_scan_that_also_trains_is_refused(data, tmp_path):
    sources = data[0].sources
    for kind, folder in {"images": sources.images, "labels": sources.labels}.items():
        (tmp_path / kind).mkdir()
        shutil.copy(folder / "phantom01.nii.gz", tmp_path / kind / "renamed.nii.gz")
    with pytest.raises(InputError, match=r"renamed.*phantom01"):
        run(
            SHIPPED[0],
            tmp_path / "out",
            data[1],
            test_images=tmp_path / "images",
            test_labels=tmp_path / "labels",
        )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("folds = 2", "", "either folds"),
        ("folds = 2", "fold = 2", "fold: Extra"),
        ("pseudo_weight", "psuedo_weight", "Student, weight 0.5.*no setting 'student.psuedo_weight'"),
        ("<b>Plain", "../up", "methods.0.name"),
        ("[0.5, 1]", "[1, 1]", "given twice"),
    ],
)
def test_a_slip_in_the_file_is_named_before_any_work(tmp_path, old, new, cause):
    (file := tmp_path / "study.toml").write_text(TWO_METHODS.replace(old, new))
    with pytest.raises(InputError, match=rf"study\.toml: .*{cause}"):
        read_spec(file, {})
