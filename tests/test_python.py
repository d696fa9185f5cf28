"""The flat API, against the commands."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from stock_models import AFFINE, SCAN, write_stock_model
from support import ROOT, execute, restore_as, save, stored

import nnseg_ext as nnseg


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_stock_model(tmp_path_factory.mktemp("model"), labels={"liver": 1, "spleen": 2})


def test_every_kind_of_image_gets_the_commands_result_in_its_own_kind(folder, tmp_path):
    file = restore_as(save(tmp_path / "a.nii.gz", SCAN, AFFINE), tmp_path / "a.nii.gz", "SAL")
    (result,) = nnseg.predict(str(folder), str(file), str(tmp_path / "out"))
    model, expected, image, itk = (
        nnseg.load(str(folder)),
        stored(result),
        nib.load(file),
        sitk.ReadImage(file),
    )
    assert model.labels == {"liver": 1, "spleen": 2} and len(np.unique(expected)) == 3
    for given in (
        str(file),
        file,
        [file],
        image,
        nib.Nifti1Image(stored(file), image.affine),
        nib.MGHImage(stored(file), image.affine),
    ):
        labels = model.segment(given)
        assert np.array_equal(labels.dataobj, expected) and np.allclose(labels.affine, image.affine)
    assert np.array_equal(model.segment(array := stored(file), affine=image.affine), expected)
    assert np.array_equal(array, stored(file))
    labels = model.segment(itk)
    assert np.array_equal(sitk.GetArrayFromImage(labels).T, expected)
    assert (labels.GetOrigin(), labels.GetDirection()) == (itk.GetOrigin(), itk.GetDirection())
    assert np.array_equal(model.segment(image, organs="Liver").dataobj, expected == 1)
    write_series(tmp_path / "dicom", SCAN, AFFINE)
    assert np.array_equal(
        *(
            nib.as_closest_canonical(each).dataobj
            for each in (model.segment(tmp_path / "dicom"), nib.load(result))
        )
    )
    assert (
        nnseg.evaluate(str(result), [str(result.parent)], str(tmp_path / "scores"), sparse=False)
        .scores["dice"]
        .min()
        == 1
    )


@pytest.mark.parametrize(
    ("image", "affine", "cause"),
    [
        (SCAN, None, "An array needs `affine`"),
        (SCAN + 1024, AFFINE, "trained on Hounsfield units"),
        (np.where(SCAN > 0, np.nan, SCAN), AFFINE, "are NaN"),
        (SCAN[0], AFFINE, "3D volume is needed"),
        (np.stack([SCAN] * 2, axis=-1), AFFINE, "it has 2 channels"),
        (SCAN, np.zeros((4, 4)), "no usable spacing"),
        (nib.Nifti1Image(SCAN, None), None, "no orientation"),
        ("nowhere.nii.gz", None, "no such file"),
        (7, None, "and not int"),
    ],
)
def test_it_runs_the_commands_checks(folder, image, affine, cause):
    with pytest.raises(nnseg.InputError, match=cause):
        nnseg.load(folder).segment(image, affine)


def test_a_model_that_does_not_reorient_takes_one_orientation_unless_told_its_own(tmp_path):
    folder, mirrored = write_stock_model(tmp_path, reader="SimpleITKIO"), AFFINE @ np.diag([-1, 1, 1, 1])
    expected = (model := nnseg.load(folder)).segment(SCAN, AFFINE)
    with pytest.raises(nnseg.InputError, match="one orientation only"):
        model.segment(SCAN[::-1], mirrored)
    assert np.array_equal(
        nnseg.load(folder, trained_orientation="LPS").segment(SCAN[::-1], mirrored)[::-1], expected
    )


def test_importing_loads_nothing_and_segmenting_leaves_the_process_as_it_was(tiny, cohort):
    script = """
import json, os, signal, sys
before = set(sys.modules), dict(os.environ)
import nnseg_ext
new = {name.split(".")[0] for name in set(sys.modules) - before[0]} - sys.stdlib_module_names
loaded = sorted(new) if before[1] == dict(os.environ) else "the environment changed"
import ctypes, torch, timm
def state():
    handlers = [str(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, torch.get_num_threads(), torch.get_rng_state().tolist()
earlier = state()
nnseg_ext.load(sys.argv[1], "cpu").segment(sys.argv[2])
from nnseg_ext.networks.speed import reuse_freed_memory
print(json.dumps([loaded, earlier == state(), reuse_freed_memory.cache_info().currsize]))
"""
    output = execute(
        "python", "-c", script, tiny.workspace.raw.parent / "model", cohort.test_images / "phantom06.nii.gz"
    ).stdout
    assert json.loads(output) == [["nnseg_ext"], True, 0]


def test_the_version_and_every_public_name_are_documented():
    assert execute("nnseg", "--version").stdout.strip() == f"nnseg {nnseg.__version__}"
    for name in nnseg.__all__:
        public = getattr(nnseg, name)
        assert public.__doc__ and (
            name[0].isupper() or all(part in public.__doc__ for part in ("Args:", "Returns:", "Raises:"))
        ), name


def test_the_reference_is_as_the_docstrings_make_it():
    made = execute("python", ROOT / "docs/reference.py").stdout
    assert made == (ROOT / "docs/api.md").read_text() and "- `affine`: For an array" in made
