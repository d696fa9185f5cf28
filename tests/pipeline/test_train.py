import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import CPU, DATASET, ON_CPU, TINY, planned, stored

from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import work_folder
from nnseg_ext.errors import InputError
from nnseg_ext.inference.predict import predict
from nnseg_ext.pipeline.demo import demo
from nnseg_ext.pipeline.report import report_file
from nnseg_ext.pipeline.run import run
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.preprocessing import Prepared
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.stages.atlas import atlas_cases


def test_no_validation_patient_reaches_any_stage(tmp_path, cohort):
    """Trains twice, with the validation patient's preprocessed scans and labels swapped for noise."""
    first = planned(tmp_path / "first", cohort.sources)
    held_out, raw = first.split.validation[0], first.workspace.raw / DATASET
    shutil.copy(raw / f"imagesTr/{held_out}_0000.nii.gz", raw / "imagesUnlabeled/copy_0000.nii.gz")
    (raw / "cases.csv").write_text(f"case,patient\n{held_out},P\nphantom04,P\n")
    shutil.copytree(raw, tmp_path / "second/nnUNet_raw" / DATASET)
    first, second = (planned(tmp_path / name, None) for name in ("first", "second"))
    assert held_out in first.split.validation and first.split.unlabelled == ["phantom05"]

    random = np.random.default_rng(0)
    for configuration in ("2d", "3d_iso", "3d_locator"):
        store = second.store(configuration)
        for case in (*second.split.validation, *["phantom04"] * (configuration != "2d")):
            old = store.load(case)
            noise = Prepared(torch.randn(old.image.shape), old.frame)
            for file in (*store.labelled.glob(f"{case}*"), *store.unlabelled.glob(f"{case}*")):
                file.unlink()
            store.save(case, noise, random.integers(10, size=old.frame.scan_shape, dtype=np.uint8))
    for fold in (first, second):
        train(501, fold.workspace.raw.parent / "model", engine=ON_CPU, workspace=fold.workspace)

    for stage in first.networks:
        torch.testing.assert_close(
            dict(first.networks[stage].weights()), dict(second.networks[stage].weights()), atol=0, rtol=0
        )
    ours, theirs = (next(iter(fold.atlas(CPU).maps.values())) for fold in (first, second))
    assert np.array_equal(ours.probability, theirs.probability) and ours.margin == theirs.margin
    pseudo_labelled = {
        file.name.removesuffix(".nii.gz") for file in first.pseudo_labels.files.folder.glob("*.gz")
    }
    assert pseudo_labelled == {"phantom05", *first.split.partial}
    assert not {*first.split.validation, "phantom04", "copy"} & {
        c for cases in atlas_cases(first) for c in cases
    }


def test_the_model_holds_what_won_and_the_report_says_so(tiny, open_page):
    model = tiny.workspace.raw.parent / "model"
    manifest = json.loads((model / "model.json").read_text())
    parts, scores = manifest["composition"], manifest["report"]["validation"]
    assert list(scores) == ["teacher", "student", "expert", "model", "atlas coverage"]
    kept = {parts["base"], "3d_iso", "3d_locator", *(f"expert_{organ}" for organ in parts["experts"])}
    assert {file.name.split(".")[0] for file in (model / "weights").iterdir()} == kept

    page = open_page(report_file(model))
    assert page.locator("h2").all_inner_texts() == [
        *("What the model holds", "Validation", "What the planner decided", "Learning curves"),
        *("The atlas over a scan", "Pseudo-labels most in doubt"),
    ]
    assert "stays out" in page.inner_text("ul")
    assert (
        page.locator("#validation tr").count() == 10
        and page.locator("section:has-text('The atlas over') img").count() == 3
    )


def test_run_works_with_one_labelled_case_resumes_and_protects_its_result(tmp_path):
    cohort, model = write_cohort(tmp_path / "data", 1, 0, 1, 0, spacing=8), tmp_path / "model"
    settings = load_settings(overrides=TINY)
    assert "No patient was held out" in run(cohort.sources, model, settings, device="cpu").notes[0]
    checkpoints = {file: file.stat().st_mtime_ns for file in work_folder(model).rglob("checkpoint_final.pth")}
    run(cohort.sources, model, settings, device="cpu")
    assert len(checkpoints) == 5 and all(
        file.stat().st_mtime_ns == time for file, time in checkpoints.items()
    )

    shutil.rmtree(work_folder(model))
    with pytest.raises(InputError, match="holds another model"):
        run(cohort.sources, model, settings, budget=60, device="cpu")
    with pytest.raises(InputError, match="holds another model or other files"):
        run(cohort.sources, cohort.sources.images, settings, device="cpu")


def test_a_refused_run_leaves_nothing(tmp_path, cohort):
    with pytest.raises(InputError, match="--sparse"):
        run(replace(cohort.sources, slices=None), tmp_path / "model", device="cpu")
    assert not list(tmp_path.iterdir())


def test_sparse_labels_alone_train_every_stage(tmp_path):
    cohort = write_cohort(tmp_path / "data", 0, 4, 0, 1, spacing=8, every=2)
    selection = run(
        replace(cohort.sources, slices=None, sparse=True), tmp_path / "model", load_settings(overrides=TINY)
    )
    assert list(selection.table)[:3] == ["teacher", "student", "expert"]


@pytest.mark.parametrize(
    ("preset", "smaller"),
    [
        ("paper-japa", ["student.patch=100,100,100", "student.width=1", "student.batch=1", "spacing=20"]),
        ("paper-intestine", ["student.patch=8,32,32", "teacher.spacing=10"]),
    ],
)
def test_a_papers_preset_trains_and_predicts(tmp_path, cohort, preset, smaller):
    run(cohort.sources, tmp_path / "model", load_settings(preset, [*TINY, *smaller]), device="cpu")
    (result,) = predict(tmp_path / "model", cohort.test_images, tmp_path / "out", device="cpu")
    assert stored(result).shape == stored(cohort.test_labels / result.name).shape


def test_demo_scores_unseen_phantoms_and_draws_one(tmp_path):
    board = demo(tmp_path / "demo", "cpu", load_settings("demo", TINY))
    assert board.scores["case"].nunique() == 3 and len(board.structure_names) == 9
    assert (
        len(list(tmp_path.glob("demo/round[12]/done/*"))) > 8 and (tmp_path / "demo/model.outdated1").exists()
    )
    assert np.asarray(Image.open(tmp_path / "demo/overlay.png")).std(axis=2).max() > 50
    with pytest.raises(InputError, match="holds other files"):
        demo(tmp_path)


def test_a_run_without_a_teacher_fills_in_between_the_drawn_slices_itself(tmp_path):
    cohort = write_cohort(tmp_path / "data", 0, 2, 0, 0, spacing=12, every=2)
    run(
        cohort.sources,
        tmp_path / "model",
        load_settings(overrides=[*TINY, "method=supervised", "atlas=false"]),
    )
    (result,) = predict(tmp_path / "model", cohort.sources.images / "phantom00.nii.gz", tmp_path / "out")
    completed, drawn = (
        stored(folder / result.name) for folder in (tmp_path / "model.labels", cohort.sources.labels)
    )
    assert np.array_equal(completed[..., ::2], drawn[..., ::2])
    assert np.array_equal(completed[..., 1::2], stored(result)[..., 1::2])
