import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CPU, ON_CPU, stored

from nnseg_ext.data.volumes import read_scan
from nnseg_ext.errors import InputError
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.predict import predict
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.pipeline.jobs import Engine
from nnseg_ext.pipeline.stage_jobs import stage_jobs
from nnseg_ext.pipeline.train import train
from nnseg_ext.training.fold import Fold


def test_jobs_wait_only_for_what_they_need(tiny):
    jobs = stage_jobs(Fold(tiny.workspace, tiny.plans, 1), width=4)
    needs = {job.name.split("fold 1 ")[1]: {need.split("fold 1 ")[1] for need in job.needs} for job in jobs}
    taught = {"pseudo-labels"}
    assert needs["pseudo-labels"] == {"2d", "3d_teacher"} and needs["atlas"] == {*taught, "3d_locator"}
    assert needs["3d_iso"] == needs["3d_locator"] == taught
    assert needs["expert_liver"] == {*taught, "3d_iso", "atlas"}
    assert stage_jobs(tiny, width=4) == []


def test_folds_train_in_parallel_processes_and_predict_as_an_ensemble(copy, cohort, tmp_path):
    first = copy.networks["3d_iso"].run
    train(501, tmp_path / "model", (0, 1, 2), Engine("cpu", workers=2), copy.workspace)
    assert copy.networks["3d_iso"].run == first
    assert json.loads((tmp_path / "model/model.json").read_text())["report"]["validation_cases"] == 4

    options, scan = Options(CPU, exact=True), read_scan([next(cohort.test_images.iterdir())])
    with open_model(tmp_path / "model") as model:
        segmenters = [model.trained.segmenter("3d_iso", options)]
    segmenters += [
        Segmenter.planned(
            copy.plans, "3d_iso", [replace(copy, name=fold).networks["3d_iso"].weights()], options
        )
        for fold in range(3)
    ]
    ensemble, *folds = (torch.cat(list(each.slabs(each.prepare(scan))), dim=1) for each in segmenters)
    torch.testing.assert_close(ensemble, sum(folds) / 3, atol=1e-4, rtol=0)
    assert not torch.allclose(ensemble, folds[0], atol=1e-3)
    (result,) = predict(tmp_path / "model", cohort.test_images, tmp_path / "out", device="cpu")
    assert np.prod(stored(result).shape) == scan.voxels.size


def test_a_fold_that_does_not_exist_is_refused_before_any_training(copy, tmp_path):
    with pytest.raises(InputError, match="has folds 0 to 2"):
        train(501, tmp_path / "model", (1, 7), ON_CPU, copy.workspace)
    assert not Fold(copy.workspace, copy.plans, 1).networks["2d"].folder.exists()
