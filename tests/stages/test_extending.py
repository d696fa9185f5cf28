"""A stage, a method and a network each take one file, in `toys/`, and one line in a table."""

import json
import zipfile

import pytest
from support import ON_CPU, ModelledHardware, make_trainer, stored
from toys.toy_method import OFFSET

import nnseg_ext as nnseg
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import Workspace, work_folder
from nnseg_ext.networks.catalogue import NETWORKS, NetworkSpec, Sizes
from nnseg_ext.pipeline.stage_jobs import stage_jobs
from nnseg_ext.pipeline.work import Work
from nnseg_ext.planning import catalogue
from nnseg_ext.study.spec import read_spec
from nnseg_ext.study.study import study

TOYS = [
    *("method=toy", "student.network=toy", "atlas=false", "spacing=16", "student.patch=8,8,8"),
    *("student.epochs=1", "student.steps_per_epoch=2", "polisher.steps_per_epoch=3"),
]


@pytest.fixture
def cohort(monkeypatch, tmp_path):
    monkeypatch.setattr(catalogue, "STAGES", [*catalogue.STAGES, "toys.toy_stage:Polisher"])
    method = catalogue.MethodSpec("nnUNetTrainerToy", "toys.toy_method:ToyMethod", reads="scans")
    monkeypatch.setitem(catalogue.METHODS, "toy", method)
    monkeypatch.setitem(NETWORKS, "toy", NetworkSpec("toys.toy_network.ToyNetwork", Sizes(1, 1, 1, 8)))
    return write_cohort(tmp_path / "data", full=2, sparse=0, unlabelled=1, test=1, spacing=14)


def test_they_are_planned_trained_stored_reported_and_carried_over(cohort, tmp_path):
    model, settings = tmp_path / "model", nnseg.load_settings(overrides=TOYS)
    assert nnseg.run(cohort.sources, model, settings, device="cpu").composition.base == "3d_polish"
    fold = Work(work_folder(model)).fold()
    assert fold.networks["3d_iso"].history()["train_losses"][0] > OFFSET
    assert set(fold.networks["3d_polish"].weights()) == {
        f"{layer}.{kind}" for layer in ("0", "2.seg_layers.0") for kind in ("weight", "bias")
    }
    assert "<h2>Polish</h2>" in (tmp_path / "model.report.html").read_text()
    exported = nnseg.export(model, tmp_path / "model.nnseg")
    assert "weights/3d_polish.fold_0.safetensors" in zipfile.ZipFile(exported).namelist()
    (result,) = nnseg.predict(exported, cohort.test_images, tmp_path / "out", device="cpu")
    assert stored(result).shape == stored(cohort.test_labels / result.name).shape

    assert stage_jobs(fold, 1) == []
    make_trainer(fold, "3d_iso").run_training()
    assert [job.name.split()[-1] for job in stage_jobs(fold, 1)] == ["3d_polish"]

    nnseg.run(cohort.sources, model, settings, 60, "cpu")
    assert json.loads((model / "plans.json").read_text())["configurations"]["3d_iso"]["nnseg"]["start"]


def test_a_study_shares_what_the_new_stage_does_not_change(cohort, tmp_path):
    nnseg.convert(cohort.sources, 501, "Phantoms", workspace := Workspace.under(tmp_path))
    sweep = 'sweep = { name = "rate", keys = "polisher.learning_rate", values = [0.1, 0.2] }'
    (file := tmp_path / "study.toml").write_text(f'[[methods]]\nname = "Toy"\n{sweep}')
    given = {
        "dataset": 501,
        "set": TOYS,
        "test_images": cohort.test_images,
        "test_labels": cohort.test_labels,
    }
    study(read_spec(file, given), tmp_path / "out", ON_CPU, workspace=workspace, hardware=ModelledHardware())
    trained = sorted(each.parts[-3].split("__")[0] for each in tmp_path.rglob("checkpoint_final.pth"))
    assert trained == ["nnUNetTrainerPolisher", "nnUNetTrainerPolisher", "nnUNetTrainerToy"]
