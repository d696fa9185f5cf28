"""What release 0.1.0 stored opens whole.

That release's `run`, `export` and `predict --exact` wrote the archive, from phantoms and its `settings.json`.
Only its report and cached fingerprints were left out.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, stored

import nnseg_ext as nnseg
from nnseg_ext.data.phantoms import Phantoms
from nnseg_ext.inference.atlas_files import write_atlas
from nnseg_ext.pipeline.work import Work

SCAN = "data/test_images/phantom04.nii.gz"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/release_0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("model", ["model", "model.nnseg"])
def test_a_model_gives_the_same_result_and_its_atlas_opens(model):
    (result,) = nnseg.predict(model, SCAN, "out", exact=True, device="cpu")
    expected = stored(Path("expected") / result.name)
    # Another processor may round a voxel the other way.
    assert np.count_nonzero(expected) > 100 and np.count_nonzero(stored(result) != expected) <= 1
    assert [file.name for file in write_atlas(Path(model), Path("atlas"))] == ["liver.nii.gz"]
    assert nnseg.load(nnseg.export(model, "again.nnseg")).labels["liver"] == 6


def test_a_work_folder_trains_nothing_again_and_can_grow():
    sources, settings = (
        Phantoms.at(Path("data")).sources,
        nnseg.load_settings(overrides=json.loads(Path("settings.json").read_text())),
    )
    work = Work(Path("model.work").resolve())
    before = {stage: work.fold().networks[stage].run for stage in work.fold().networks}
    nnseg.run(sources, "model", settings, device="cpu")
    assert len(before) == 4 and before == {stage: work.fold().networks[stage].run for stage in before}
    assert not Path("model.outdated1").exists() and len(list(Path("model.labels").glob("*.gz"))) == 2

    nnseg.run(sources, "model", settings, budget=1, device="cpu")
    assert (
        all(work.fold().plans.recipes[stage].start for stage in before) and Path("model.outdated1").exists()
    )
