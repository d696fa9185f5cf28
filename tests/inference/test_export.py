import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import execute, stored, write_json

from nnseg_ext.data.phantoms import NAMES
from nnseg_ext.errors import InputError
from nnseg_ext.inference.export import export
from nnseg_ext.inference.predict import predict


@pytest.fixture
def scan(labelled_cohort):
    return labelled_cohort.test_images / "phantom05.nii.gz"


def test_one_file_predicts_as_the_folder_does_and_names_no_case_or_path(learned, scan, tmp_path):
    model = shutil.copytree(learned, tmp_path / "model")
    (model / "notes.txt").write_text("phantom00 is Mrs X")
    execute("nnseg", "export", model, file := tmp_path / "shared.nnseg")
    execute("nnseg", "predict", file, scan, tmp_path / "from_file")
    (expected,) = predict(model, scan, tmp_path / "from_folder")
    assert np.array_equal(stored(tmp_path / "from_file" / scan.name), stored(expected))
    for private in ("phantom0", str(learned.parent), sys.prefix):
        assert private.encode() not in file.read_bytes()
    card = zipfile.Path(file, "model_card.md").read_text()
    assert "For research use only" in card and "| Labelled scans | 5 |" in card
    with pytest.raises(InputError, match="exists"):
        export(model, file)


def test_the_card_has_the_validation_scores(tiny):
    card = (tiny.workspace.raw.parent / "model/model_card.md").read_text()
    assert "| Structure | teacher | student | expert | model |" in card


def test_plain_nnunet_runs_the_stock_export_without_this_package(learned, scan, tmp_path):
    export(learned, tmp_path / "stock", stock=True)
    (tmp_path / "scans").mkdir()
    shutil.copy(scan, tmp_path / "scans/case_0000.nii.gz")
    script = (
        "import importlib.util\n"
        "assert importlib.util.find_spec('nnseg_ext') is None\n"
        "from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder as main\n"
        "main()"
    )
    options = [
        "-i",
        "scans",
        "-o",
        "theirs",
        "-m",
        "stock",
        "-f",
        "0",
        "-device",
        "cpu",
        "-npp",
        "1",
        "-nps",
        "1",
    ]
    # Without `site`, Python finds the libraries and not the editable install.
    environment = {
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
    }
    subprocess.run([sys.executable, "-S", "-c", script, *options], cwd=tmp_path, env=environment, check=True)
    (ours,) = predict(tmp_path / "stock", scan, tmp_path / "ours", exact=True, device="cpu")
    theirs = NAMES.decode(stored(tmp_path / "theirs/case.nii.gz"))
    assert (theirs == 6).sum() > 1000 and np.mean(stored(ours) == theirs) > 0.9999


class Marker:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_runs_no_code(learned, scan, tmp_path):
    file = export(learned, tmp_path / "stock", stock=True) / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(file) | {"extra": Marker(tmp_path / "ran")}, file)
    with pytest.raises(InputError, match="holds more than weights"):
        predict(tmp_path / "stock", scan, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    "entry",
    [
        "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "torch.nn.LeakyReLU",
        "CTNormalization",
        "resample_torch_fornnunet",
    ],
)
def test_plans_can_name_known_classes_only(learned, scan, tmp_path, stock, entry):
    model = export(learned, tmp_path / "m", stock=True) if stock else shutil.copytree(learned, tmp_path / "m")
    plans = (model / "plans.json").read_text()
    assert entry in plans
    (model / "plans.json").write_text(plans.replace(entry, "builtins.print"))
    with pytest.raises(InputError, match=r"builtins\.print"):
        predict(model, scan, tmp_path / "out")


def test_an_archive_writes_nothing_and_a_bad_one_is_refused(learned, scan, tmp_path):
    file = export(learned, tmp_path / "deep/model.nnseg")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("../escaped.txt", "text")
    predict(file, scan, tmp_path / "out")
    assert not list(tmp_path.rglob("escaped.txt")) and list(file.parent.iterdir()) == [file]

    with zipfile.ZipFile(tmp_path / "later.nnseg", "w") as archive:
        archive.writestr("model.json", json.dumps({"format_version": 99}))
    with zipfile.ZipFile(tmp_path / "swollen.nnseg", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", " " * 10**7)
    (tmp_path / "cut.nnseg").write_bytes(file.read_bytes()[:9999])
    for name, cause in {"later": "Upgrade", "swollen": "unpacks to over", "cut": "damaged"}.items():
        with pytest.raises(InputError, match=rf"{name}\.nnseg.*{cause}"):
            predict(tmp_path / f"{name}.nnseg", scan, tmp_path / "other")


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("stock", [False, True])
def test_a_damaged_model_is_not_exported(tiny, tmp_path, stock, checksums):
    weights, original = "weights/3d_locator.fold_0.safetensors", tiny.workspace.raw.parent / "model"
    damages = [
        lambda model: os.truncate(model / weights, 5000),
        lambda model: os.truncate(model / "atlas.safetensors", 100),
        lambda model: os.truncate(model / "dataset.json", 10),
        lambda model: (model / weights).unlink(),
        lambda model: save_file({"other": torch.zeros(3)}, model / weights),
        *[lambda model: flip_a_byte(model / weights)] * checksums,
    ]
    for number, damage in enumerate([None, *damages]):
        model, manifest = (
            shutil.copytree(original, tmp_path / str(number)),
            json.loads((original / "model.json").read_text()),
        )
        write_json(model / "model.json", manifest | ({} if checksums else {"checksums": {}}))
        if damage:
            damage(model)
            with pytest.raises(InputError):
                export(model, tmp_path / "shared", stock)
            assert not (tmp_path / "shared").exists()
        else:
            assert export(model, tmp_path / "whole", stock).exists()
