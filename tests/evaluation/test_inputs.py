"""Predictions meet their references by series and by name, and each structure keeps its whole mask."""

import numpy as np
import pytest
from dicom_files import square, write_series, write_structure_set
from support import ball, save, write_json

from nnseg_ext.errors import InputError
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.geometry.grid import LPS_TO_RAS

TRUTH = (ball((24, 24, 12), (8, 12, 6), 5) + 2 * ball((24, 24, 12), (19, 12, 6), 3)).astype(np.uint8)


def block(name, first, last):
    return name, [square(first, last, z) for z in range(3, 8)]


@pytest.fixture
def dicom(tmp_path):
    """Two patients' scans, and a function that scores against their contours."""
    for series, patient in enumerate(["Phantom_Zed", "Phantom_Ypsilon"], start=1):
        write_series(tmp_path / "images" / patient, 50 * TRUTH.astype(np.int16) - 100, LPS_TO_RAS, series)
    return lambda predictions, reference="reference": evaluate(
        tmp_path / reference,
        [tmp_path / predictions],
        tmp_path / "out",
        sparse=False,
        images=tmp_path / "images",
    )


@pytest.mark.parametrize("overlapping", ["reference", "guess"])
def test_a_target_volume_over_the_liver_takes_nothing_from_it(dicom, tmp_path, overlapping):
    for folder in ("reference", "guess"):
        target = block("PTV", 8, 15) if folder == overlapping else block("PTV", 14, 15)
        write_structure_set(tmp_path / folder / "rs.dcm", [block("liver", 2, 11), target])
    scores = dicom("guess").scores.set_index("structure")
    assert scores.loc["liver", ["dice", "nsd", "hd95", "reference_ml"]].tolist() == pytest.approx(
        [1, 1, 0, 0.5]
    )
    assert scores.loc["PTV", "dice"] == pytest.approx(2 * 4 / (64 + 4))


def test_dicom_predictions_go_to_their_series_and_a_strangers_is_refused(dicom, tmp_path):
    for series, misleading in ((1, "x/Phantom_Ypsilon"), (2, "y/Phantom_Zed")):
        for file in (f"reference/{series}.dcm", f"guess/{misleading}.dcm"):
            write_structure_set(tmp_path / file, [block("liver", 2, 5 * series)], series)
    assert dicom("guess").scores["dice"].tolist() == [1, 1]
    write_structure_set(tmp_path / "strange/Phantom_Zed.dcm", [block("liver", 2, 5)], series=77)
    for arguments in (["strange"], ["strange/Phantom_Zed.dcm", "reference/1.dcm"]):
        with pytest.raises(InputError, match="frames of reference differ"):
            dicom(*arguments)


@pytest.mark.parametrize("given", ["guess/Phantom_Zed/RS_Zed.dcm", "guess/Phantom_Zed"])
def test_a_prediction_that_is_named_after_its_patient_names_no_method(dicom, tmp_path, given):
    for file in ("reference/rs.dcm", "guess/Phantom_Zed/RS_Zed.dcm"):
        write_structure_set(tmp_path / file, [block("liver", 2, 9)])
    assert dicom(given).methods == ["method1"]
    assert not [
        file
        for file in (tmp_path / "out").rglob("*.*")
        if file.is_file() and b"Zed" in file.read_bytes().replace(b"base64,", b"\0").split(b"\0")[0]
    ]


@pytest.mark.parametrize(
    ("file", "legend"),
    [
        ("result_names.json", {"Spleen": 1, "liver": 2, "aorta": 3}),
        ("dataset.json", {"labels": {"background": 0, "spleen": 1, "liver": 2, "aorta": 3}}),
    ],
)
def test_a_legend_beside_the_predictions_says_what_their_values_mean(tmp_path, file, legend):
    save(tmp_path / "reference/a.nii.gz", TRUTH)
    save(tmp_path / "guess/a.nii.gz", np.array([3, 2, 1], np.uint8)[TRUTH])
    write_json(tmp_path / "guess" / file, legend)
    names = write_json(tmp_path / "names.json", {"liver": 1, "spleen": 2})
    assert evaluate(tmp_path / "reference", [tmp_path / "guess"], tmp_path / "out", names).scores[
        "dice"
    ].tolist() == [1, 1]


def test_a_legend_with_another_name_for_the_same_value_gets_a_question(tmp_path):
    for folder in ("reference", "guess"):
        save(tmp_path / folder / "a.nii.gz", TRUTH)
    write_json(tmp_path / "guess/result_names.json", {"liver": 1, "Milz": 2})
    arguments = (tmp_path / "reference", [tmp_path / "guess"], tmp_path / "out", tmp_path / "names.json")
    write_json(arguments[-1], {"liver": 1, "spleen": 2})
    with pytest.raises(InputError, match="it has 'Milz' where the names file has 'spleen'"):
        evaluate(*arguments)
    write_json(arguments[-1], {"liver": 1, "spleen": [2, "Milz"]})
    assert (
        evaluate(*arguments).scores["dice"].tolist()
        == evaluate(*arguments[:-1]).scores["dice"].tolist()
        == [1, 1]
    )


def test_scans_of_one_patient_are_one_case_in_the_statistics(tmp_path):
    for case in "abcdefg":
        save(tmp_path / f"reference/{case}.nii.gz", TRUTH)
        save(tmp_path / f"good/{case}.nii.gz", TRUTH * (case != "g"))
        save(tmp_path / f"poor/{case}.nii.gz", np.roll(TRUTH, 2, 1) * (case != "g"))
    arguments = (tmp_path / "reference", [tmp_path / "good", tmp_path / "poor"], tmp_path / "out")
    assert evaluate(*arguments).tests("dice")["winner"].tolist() == ["good"]
    (tmp_path / "patients.csv").write_text("case,patient\n" + "".join(f"{case},P1\n" for case in "abcdef"))
    board = evaluate(*arguments, cases=tmp_path / "patients.csv")
    assert board.tests("dice")["winner"].tolist() == [""] and board.table.loc[
        "good", ["cases", "dice_mean"]
    ].tolist() == [2, 0.5]
    assert board.scores["case"].nunique() == 7
