"""Each network of the papers' ablations learns a phantom, and predicts through `nnseg predict`."""

import nibabel as nib
import numpy as np
import pytest
from support import ball, make_trainer, planned, save, stored

from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources
from nnseg_ext.inference.predict import predict
from nnseg_ext.networks.devices import choose_device

FLAT = ["patch=32,32", "batch=4", "spacing=2"]
NETWORKS = {
    "teacher-swin_light": [*FLAT, "width=12"],
    "teacher-swin": [*FLAT, "width=12"],
    "teacher-transunet": [*FLAT, "width=6"],
    "teacher-utnet": [*FLAT, "width=4", "steps_per_epoch=80"],
    "student-unet": ["width=4"],
    "student-resenc": ["width=4"],
    # Instance norm makes an empty slice's noise look like a ball, which takes longer to unlearn.
    "student-unet2d": ["width=4", "steps_per_epoch=120"],
    "student-swin": ["width=12", "batch=4"],
    "student-swin3d": ["width=11"],
    "student-swinunetr": ["width=4", "steps_per_epoch=12"],
    "student-unetr": ["width=2"],
}


@pytest.fixture(scope="module")
def balls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balls")
    for case, place in enumerate(["images", "images", "unlabeled", "test"]):
        random = np.random.default_rng(case)
        organ = ball((32, 32, 32), random.uniform(13, 19, 3), 11)
        image = random.normal(-100, 20, organ.shape) + organ * random.normal(250, 100, organ.shape)
        save(folder / place / f"c{case}.nii.gz", image.astype(np.int16), np.diag([2, 2, 2, 1]))
        labels = folder / ("labels" if place == "images" else "hidden")
        save(labels / f"c{case}.nii.gz", organ.astype(np.uint8), np.diag([2, 2, 2, 1]))
    return folder


@pytest.mark.parametrize("name", NETWORKS)
def test_it_learns_and_predicts(name, balls, tmp_path):
    stage, network = name.split("-")
    own = [
        f"network={network}",
        "weights=random",
        "epochs=1",
        "steps_per_epoch=40",
        "augment=false",
        "distort=false",
    ]
    settings = [
        "spacing=2",
        "atlas=false",
        "student.patch=30,30,30",
        *(f"{stage}.{each}" for each in own + NETWORKS[name]),
    ]
    sources = Sources(balls / "images", balls / "labels", Names.parse({"ball": 1}), balls / "unlabeled")
    fold = planned(tmp_path, sources, settings + ["method=supervised"] * (stage == "student"))
    configuration = "2d" if stage == "teacher" else "3d_iso"
    make_trainer(fold, configuration, device=choose_device()).run_training()
    (result,) = predict(
        fold.networks[configuration].folder.parent, balls / "test", tmp_path / "out", device="cpu"
    )
    found, truth = stored(result) == 1, np.asarray(nib.load(balls / "hidden/c3.nii.gz").dataobj) == 1
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.75
