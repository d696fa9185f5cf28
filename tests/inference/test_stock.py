"""Other people's models, against nnU-Net's own predictor."""

import numpy as np
import pandas as pd
import pytest
from dicom_files import write_series
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from stock_models import AFFINE, SCAN, write_stock_model
from support import CPU, restore_as, save, stored, write_json

from nnseg_ext.data.volumes import read_volume
from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.inference.predict import predict

pytestmark = pytest.mark.filterwarnings("ignore:Detected old", "ignore:Network class")
REGIONS = {"labels": {"kidney": [1, 2, 3], "masses": [2, 3], "tumour": 2}, "regions_class_order": [1, 3, 2]}


@pytest.fixture
def scan(tmp_path):
    return save(tmp_path / "scans/a.nii.gz", SCAN, AFFINE)


def nnunets(model, scan, earlier=None):
    predictor = nnUNetPredictor(device=CPU, perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), (0,))
    return predictor.predict_single_npy_array(*SimpleITKIO().read_images([str(scan)]), earlier)


@pytest.mark.parametrize("cascade", [False, True])
@pytest.mark.parametrize(
    "kind",
    [{"half": True}, {"network": "ResidualEncoderUNet"}, REGIONS],
    ids=["float16", "resenc", "regions"],
)
def test_the_result_is_nnunets(tmp_path, scan, kind, cascade):
    model, earlier = (
        write_stock_model(
            tmp_path, "3d_cascade_fullres" if cascade else "3d_fullres", reader="SimpleITKIO", **kind
        ),
        None,
    )
    if cascade:
        with pytest.raises(InputError, match=r"starts from its stage 3d_lowres\. Put that model beside it"):
            predict(model, scan, tmp_path / "out")
        first = write_stock_model(tmp_path, "3d_lowres", reader="SimpleITKIO", **kind)
        earlier = stored(predict(first, scan, tmp_path / "first", exact=True)[0]).T[None].astype(np.int16)
    # nnU-Net sums in float16, in which its weights underflow at a scan's corners.
    inner = (slice(3, -3),) * 3
    theirs = nnunets(model, scan, earlier).T[inner]
    for exact, agreement in ((True, 0.999), (False, 0.95)):
        (ours,) = predict(model, scan, tmp_path / f"out{exact}", exact=exact, device="cpu")
        assert (
            np.mean(theirs != np.median(theirs)) > 0.05 and np.mean(stored(ours)[inner] == theirs) > agreement
        )


def test_a_region_is_measured_and_scored_whole(tmp_path, scan):
    model = write_stock_model(tmp_path, **REGIONS)
    (result,) = predict(model, scan, tmp_path / "out", probabilities=True)
    volumes = pd.read_csv(tmp_path / "out/volumes.csv", index_col="structure")["volume_ml"]
    scores = evaluate(
        result, [result.parent], tmp_path / "scores", model / "dataset.json", sparse=False
    ).scores.set_index("structure")
    for name, values in REGIONS["labels"].items():
        expected = pytest.approx(np.isin(stored(result), values).sum() * 0.012, abs=0.001)
        assert (volumes[name], scores.loc[name, "reference_ml"], scores.loc[name, "dice"]) == (
            expected,
            expected,
            1,
        )
    assert np.array_equal(stored(tmp_path / "out/probabilities/a/tumour.nii.gz") > 0.5, stored(result) == 2)
    (masses,) = predict(model, scan, tmp_path / "masses", ["masses"])
    assert np.array_equal(stored(masses), stored(result) * (stored(result) > 1))


def test_a_fold_that_did_not_finish_is_named(tmp_path, scan):
    model = write_stock_model(tmp_path)
    (model / "fold_3").mkdir()
    with pytest.raises(InputError, match="fold_3 did not finish"):
        predict(model, scan, tmp_path / "out")


def test_scans_are_turned_to_the_stated_orientation_and_none_is_assumed_in_silence(tmp_path, scan, caplog):
    model = write_stock_model(tmp_path, reader="SimpleITKIO")
    (expected,) = predict(model, scan, tmp_path / "alone", exact=True)
    assert "assumed to be LPS" in caplog.text
    restore_as(scan, scan.with_name("b.nii.gz"), "SAR")
    write_series(scan.with_name("c"), SCAN, AFFINE)
    with pytest.raises(InputError, match=r"2 as LPS.*1 as SAR.*--trained-orientation"):
        predict(model, scan.parent, tmp_path / "out")
    for result in predict(model, scan.parent, tmp_path / "out", exact=True, trained_orientation="lps"):
        assert np.array_equal(read_volume(result).voxels, read_volume(expected).voxels)
    with pytest.raises(InputError, match="Leave out --trained-orientation"):
        predict(write_stock_model(tmp_path / "turning"), scan, tmp_path / "other", trained_orientation="LPS")


@pytest.mark.parametrize("lowest", [-200, 50])
def test_a_scan_on_another_scale_is_refused(tmp_path, scan, lowest):
    save(scan.with_name("offset.nii.gz"), SCAN.clip(-300) + 1024, AFFINE)
    save(scan.with_name("scaled.nii.gz"), (SCAN / 2000 + 0.5).astype(np.float32), AFFINE)
    with pytest.raises(InputError, match=r"offset\.nii\.gz: .*Hounsfield.*\n.*scaled\.nii\.gz: .*Hounsfield"):
        predict(write_stock_model(tmp_path, lowest=lowest), scan.parent, tmp_path / "out")
    assert [file.name for file in (tmp_path / "out").glob("*.gz")] == ["a.nii.gz"]


def test_a_model_that_learnt_offset_scans_takes_them(tmp_path):
    scan = save(tmp_path / "scans/a.nii.gz", SCAN + 1024, AFFINE)
    assert stored(predict(write_stock_model(tmp_path, lowest=824), scan, tmp_path / "out")[0]).any()


def test_the_real_float16_model_finds_the_liver(tmp_path, real_data):
    scan, truth = (real_data / "abdomen" / kind / "btcv_0031.nii.gz" for kind in ("images", "labels"))
    predict(real_data / "stock_model", scan, tmp_path / "out", tta=False)
    names = write_json(tmp_path / "names.json", {"liver": 6, "background": [*range(1, 6), *range(7, 14)]})
    assert evaluate(truth, [tmp_path / "out"], tmp_path / "scores", names).scores["dice"][0] > 0.9
