import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy import ndimage
from support import CPU, execute, restore_as, save, stored

from nnseg_ext.data.phantoms import NAMES
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.data.workspace import Workspace, work_folder
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference import model as models
from nnseg_ext.inference.atlas_files import write_atlas
from nnseg_ext.inference.export import export
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.predict import predict
from nnseg_ext.inference.segmenter import Options, Segmenter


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
    for index, model in enumerate((learned, tiny.networks["2d"].folder.parent)):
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
    save(tmp_path / "scans/a_offset.nii.gz", np.where(stored(scan) < -1000, -2000, stored(scan) + 1024))
    (tmp_path / "scans/b_empty.nii.gz").touch()
    shutil.copy(scan, tmp_path / "scans/c_good.nii.gz")
    with pytest.raises(InputError, match=r"(?s)a_offset.*Hounsfield.*a_scaled.*Hounsfield.*b_empty"):
        predict(learned, tmp_path / "scans", tmp_path / "out", device="cpu")
    assert [file.name for file in (tmp_path / "out").glob("*.gz")] == ["c_good.nii.gz"]


def test_the_atlas_follows_the_anatomy_and_a_missing_organ_stays_empty(
    learned, scan, labelled_cohort, tmp_path, caplog
):
    voxels, affine, truth = (
        stored(scan),
        nib.load(scan).affine,
        stored(labelled_cohort.test_labels / scan.name),
    )
    cut = np.flatnonzero((truth == 3).any(axis=(0, 1)))[-1] + 2
    variants = {
        "far": (voxels, nib.affines.from_matvec(np.eye(3), [500, 0, 0]) @ affine),
        "padded": (np.where(voxels < -900, -3024, voxels), affine),
        "plain": (voxels, affine),
        "removed": (np.where(truth == 3, -95, voxels), affine),
        "short": (voxels[:, :, cut:], affine),
        "tall": (np.pad(voxels, ((0, 0), (0, 0), (40, 0)), "edge"), affine),
    }
    for name, variant in variants.items():
        save(tmp_path / f"scans/{name}.nii.gz", *variant)
    with caplog.at_level("INFO", "nnseg_ext"):
        far, padded, plain, removed, short, tall = map(
            stored, predict(learned, tmp_path / "scans", tmp_path / "out")
        )
    assert np.array_equal(far, plain) and np.array_equal(padded, plain)
    assert np.mean(tall[:, :, 40:][truth == 3] == 3) > 0.7 and np.mean(removed[truth == 6] == 6) > 0.7
    assert 3 not in removed and 3 not in short
    assert sum("kidney_left" in message for message in caplog.messages) == 2


def test_a_tilted_scan_is_segmented_in_its_true_geometry(learned, scan, labelled_cohort, tmp_path):
    image, slant = nib.load(scan), np.eye(4)
    slant[1, 2:] = np.array([1, -image.shape[2] / 2]) * np.tan(np.radians(15))
    for name, source in {"scan": scan, "truth": labelled_cohort.test_labels / scan.name}.items():
        voxels = ndimage.affine_transform(stored(source), slant, order=0, mode="nearest")
        save(tmp_path / name / "a.nii.gz", voxels, image.affine @ slant)
    (result,) = predict(learned, tmp_path / "scan", tmp_path / "out", device="cpu")
    (straight,) = predict(learned, scan, tmp_path / "straight", device="cpu")
    assert np.array_equal(nib.load(result).affine, nib.load(tmp_path / "scan/a.nii.gz").affine)
    found, expected = (
        dice(tmp_path / "truth/a.nii.gz", result),
        dice(labelled_cohort.test_labels / scan.name, straight),
    )
    assert all(
        found[name] > expected[name] - 0.03 for name in ("liver", "spleen", "kidney_left", "kidney_right")
    )


@pytest.mark.parametrize("stock", [False, True])
def test_volumes_and_probabilities_agree_with_the_labels(learned, scan, tmp_path, stock):
    model = next(work_folder(learned).glob("nnUNet_results/*/*Generalist*")) if stock else learned
    for case in ("first", "=second"):
        copy = shutil.copy(scan, tmp_path / f"{case}.nii.gz")
        (result,) = predict(
            model, copy, tmp_path / "out", ["liver", "spleen"], device="cpu", probabilities=True
        )
    volumes = pd.read_csv(tmp_path / "out/volumes.csv", index_col=["case", "structure"])["volume_ml"]
    assert len(volumes) == 4
    for name, value in {"liver": 6, "spleen": 1}.items():
        mask, probability = (
            stored(result) == value,
            stored(tmp_path / f"out/probabilities/=second/{name}.nii.gz"),
        )
        assert volumes["'=second", name] == pytest.approx(
            mask.sum() * np.prod(nib.load(scan).header.get_zooms()) / 1000, abs=0.01
        )
        assert 0 <= probability.min() < probability.max() <= 1.0001
        assert np.sum((probability > 0.5) != mask) < 0.1 * mask.sum()


def test_scans_and_labels_are_never_overwritten_by_default(learned, labelled_cohort):
    with pytest.raises(InputError, match="holds the scans themselves"):
        predict(learned, labelled_cohort.test_images, labelled_cohort.test_images, overwrite=True)
    with pytest.raises(InputError, match=r"already has phantom05\.nii\.gz"):
        predict(learned, labelled_cohort.test_images, labelled_cohort.test_labels)


def test_a_damaged_model_is_refused(learned, scan, tmp_path):
    copy = shutil.copytree(learned, tmp_path / "copy")
    (copy / "weights/3d_iso.fold_0.safetensors").write_bytes(b"cut")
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


def test_finished_scans_are_skipped_and_other_results_are_not_taken_for_them(learned, scan, tmp_path):
    (first,) = predict(learned, restore_as(scan, tmp_path / "scans/a.nii.gz", "RAS"), tmp_path / "out")
    written = first.stat().st_mtime_ns
    restore_as(scan, tmp_path / "scans/b.nii.gz", "RAS")
    assert all(file.exists() for file in predict(learned, tmp_path / "scans", tmp_path / "out"))
    assert first.stat().st_mtime_ns == written
    assert set(pd.read_csv(tmp_path / "out/volumes.csv")["case"]) == {"a", "b"}
    with pytest.raises(InputError, match=r"from (another scan|other options)"):
        predict(learned, tmp_path / "scans", tmp_path / "out", ["liver"])
    restore_as(scan, tmp_path / "scans/a.nii.gz", "LPS")
    with pytest.raises(InputError, match=r"already has a\.nii\.gz,"):
        predict(learned, tmp_path / "scans", tmp_path / "out")


def test_skipping_tiles_finds_the_same_organ_and_looks_further_when_it_must(learned, scan, monkeypatch):
    with open_model(learned) as opened:
        plain = opened.trained.model(Options(CPU))
    volume, boxes, slabs = read_scan([scan]), [], Segmenter.slabs

    def watched(segmenter, prepared, box=None):
        boxes.extend([box] * (segmenter is plain.base))
        return slabs(segmenter, prepared, box)

    monkeypatch.setattr(Segmenter, "slabs", watched)
    expected = plain.segment(volume, ["spleen"]) > 0
    monkeypatch.setattr(models, "SKIP_MARGIN", 2)
    found = replace(plain, skips=True).segment(volume, ["spleen"]) > 0
    assert len(boxes) == 2 and boxes[0] != boxes[1] and (found != expected).sum() < 0.2 * expected.sum()
    monkeypatch.setattr(models, "SKIP_MARGIN", -1)
    assert np.array_equal(replace(plain, skips=True).segment(volume, ["spleen"]) > 0, expected)
    assert boxes[3] == boxes[0]


def test_a_stock_model_with_cubic_resampling_and_transposed_axes_gives_nnunets_result(
    learned, scan, tmp_path
):
    folder = export(learned, tmp_path / "stock", stock=True)
    plans = json.loads((folder / "plans.json").read_text())
    plans |= {
        "transpose_forward": [1, 2, 0],
        "transpose_backward": [2, 0, 1],
        "image_reader_writer": "SimpleITKIO",
    }
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        plans["configurations"]["3d_iso"] |= {
            f"resampling_fn_{kind}": "resample_data_or_seg_to_shape",
            f"resampling_fn_{kind}_kwargs": options,
        }
    (folder / "plans.json").write_text(json.dumps(plans))
    file = restore_as(scan, tmp_path / "case.nii.gz", "ASR")
    stock = nnUNetPredictor(device=CPU, perform_everything_on_device=False, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(folder), (0,))
    theirs = NAMES.decode(stock.predict_single_npy_array(*SimpleITKIO().read_images([str(file)]))).T
    (ours,) = predict(folder, file, tmp_path / "ours", exact=True)
    assert (theirs == 6).sum() > 1000 and np.mean(stored(ours) == theirs) > 0.9995
