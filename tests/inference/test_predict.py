import shutil

import nibabel as nib
import numpy as np
import pytest
from support import execute, restore_as, save, stored

from nnseg_ext.data.phantoms import NAMES
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.atlas_files import write_atlas
from nnseg_ext.inference.predict import predict
from nnseg_ext.pipeline.run import work_folder


@pytest.fixture
def scan(labelled_cohort):
    return labelled_cohort.test_images / "phantom05.nii.gz"


def dice(reference, prediction):
    overlaps = count_overlaps(
        *(NAMES.read_labels(file).voxels for file in (reference, prediction)), NAMES.ignore
    )
    return {name: overlaps[label].dice for name, label in NAMES.classes.items()}


def test_stored_order_does_not_matter_and_left_stays_left(learned, scan, labelled_cohort, tmp_path):
    for axes in ("RAS", "LPS", "SLA"):
        restore_as(scan, tmp_path / "scans" / f"{axes}.nii.gz", axes)
    results = predict(learned, tmp_path / "scans", tmp_path / "out", device="cpu")
    for result in results:
        source, image = nib.load(tmp_path / "scans" / result.name), nib.load(result)
        assert image.shape == source.shape and np.array_equal(image.affine, source.affine)
        assert np.array_equal(nib.as_closest_canonical(image).dataobj, stored(tmp_path / "out/RAS.nii.gz"))
        left, right = (
            nib.affines.apply_affine(image.affine, np.argwhere(stored(result) == v).mean(0)) for v in (3, 2)
        )
        assert left[0] < -30 and right[0] > 30
    scores = dice(labelled_cohort.test_labels / scan.name, results[0])
    assert min(scores[name] for name in ("liver", "spleen", "kidney_left", "kidney_right")) > 0.7


@pytest.mark.parametrize("shape", [(97, 131, 20), (40, 40, 5), (30, 30, 1), (40, 30, 20, 1)])
def test_output_has_the_inputs_shape(learned, tiny, tmp_path, shape):
    voxels = np.random.default_rng(0).integers(-1000, 300, shape, np.int16)
    file = save(tmp_path / "scan.nii.gz", voxels, np.diag([3, 3, 3, 1]))
    for index, model in enumerate((learned, tiny.folder("2d").parent)):
        assert stored(predict(model, file, tmp_path / str(index), device="cpu")[0]).shape == shape


def test_a_moved_model_needs_no_variable_and_gives_the_organs_asked_for(learned, scan, tmp_path):
    moved = shutil.copytree(learned, tmp_path / "moved")
    execute(
        "nnseg", "predict", moved, scan, tmp_path / "out", "--organs", "Liver,spleen", "--exact", "--no-tta"
    )
    assert np.unique(stored(tmp_path / "out" / scan.name)).tolist() == [0, 1, 6]
    for file in moved.glob("*.json"):
        assert "phantom0" not in file.read_text() and str(learned.parent) not in file.read_text()


def test_bad_scans_are_listed_and_the_others_get_results(learned, scan, tmp_path):
    save(tmp_path / "scans/a_scaled.nii.gz", (stored(scan).clip(0, 300) / 300).astype(np.float32))
    (tmp_path / "scans/b_empty.nii.gz").touch()
    shutil.copy(scan, tmp_path / "scans/c_good.nii.gz")
    with pytest.raises(InputError, match=r"(?s)a_scaled.*Hounsfield.*b_empty"):
        predict(learned, tmp_path / "scans", tmp_path / "out", device="cpu")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["c_good.nii.gz"]


def test_scans_and_labels_are_never_overwritten_by_default(learned, labelled_cohort):
    with pytest.raises(InputError, match="holds the scans themselves"):
        predict(learned, labelled_cohort.test_images, labelled_cohort.test_images, overwrite=True)
    with pytest.raises(InputError, match=r"already has phantom05\.nii\.gz"):
        predict(learned, labelled_cohort.test_images, labelled_cohort.test_labels)


def test_a_damaged_model_is_refused(learned, scan, tmp_path):
    copy = shutil.copytree(learned, tmp_path / "copy")
    (copy / "weights/3d_iso.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="missing or damaged"):
        predict(copy, scan, tmp_path / "out")


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIO"])
def test_an_nnunet_model_folder_gives_nnunets_result(learned, scan, tmp_path, reader):
    workspace = Workspace.under(work_folder(learned))
    folder = shutil.copytree(next(workspace.results.glob("*/*Generalist*")), tmp_path / "stock")
    plans = (folder / "plans.json").read_text()
    (folder / "plans.json").write_text(plans.replace("NibabelIOWithReorient", reader))
    restore_as(scan, tmp_path / "scans/case_0000.nii.gz", "ARS")
    arguments = ("-i", tmp_path / "scans", "-o", tmp_path / "theirs", "-m", folder, "-f", 0, "-device", "cpu")
    execute("nnUNetv2_predict_from_modelfolder", *arguments, "-npp", 1, "-nps", 1, workspace=workspace)
    (ours,) = predict(folder, tmp_path / "scans", tmp_path / "ours", exact=True, device="cpu")
    theirs = NAMES.decode(stored(tmp_path / "theirs/case.nii.gz"))
    assert theirs.any() and np.mean(stored(ours) == theirs) > 0.9999


def test_the_atlas_is_written_alone_and_on_a_scan(learned, scan, labelled_cohort, tmp_path):
    kidney, liver = map(nib.load, write_atlas(learned, tmp_path / "alone", device="cpu"))
    centres = [
        nib.affines.apply_affine(image.affine, np.array(image.shape) // 2) for image in (kidney, liver)
    ]
    np.testing.assert_allclose(centres[1] - centres[0], (126, 56, 80), atol=15)

    placed = write_atlas(learned, tmp_path / "placed", [scan], device="cpu")
    truth = stored(labelled_cohort.test_labels / scan.name)
    assert stored(placed[1])[truth == 6].mean() > 0.7 > 0.05 > stored(placed[1])[truth != 6].mean()
