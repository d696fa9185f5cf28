"""Each conversion script, on a small tree in its data set's layout."""

import numpy as np
import pytest
from support import ROOT, ball, execute, save, stored, write_json

from nnseg_ext.data.convert import convert
from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.public import public_sources
from nnseg_ext.data.workspace import Workspace

ORGAN = ball((12, 12, 12), (6, 6, 6), 4).astype(np.uint8)
SCAN = np.where(ORGAN, 100, -1000).astype(np.int16)


def tree(root, scans, labels, value=1):
    for file in scans:
        save(root / f"{file}.nii.gz", SCAN)
    for file in labels:
        save(root / f"{file}.nii.gz", value * ORGAN)


def converted(name, root):
    dataset = Dataset(convert(public_sources(name, root), 1, "Public", Workspace.under(root / ".work")))
    drawn = {}
    for case in dataset.cases.values():
        classes = np.unique(stored(case.label))[1:] if case.label else []
        drawn[case.name] = [list(dataset.names.structures)[label - 1] for label in classes]
    return dataset, drawn


def test_btcv_script_runs_by_itself_and_hides_labels(tmp_path):
    numbers = range(1, 5)
    tree(
        tmp_path,
        [f"Training/img/img000{n}" for n in numbers],
        [f"Training/label/label000{n}" for n in numbers],
        6,
    )
    workspace, labelled = Workspace.under(tmp_path / "work"), []
    for keep in (1, 3):
        options = ("--id", keep, "--name", "BTCV", "--keep-cases", keep, "--keep-every", 5)
        execute("python", ROOT / "preprocessing/btcv.py", tmp_path, *options, workspace=workspace)
        dataset = Dataset(workspace.raw / f"Dataset00{keep}_BTCV")
        labelled.append({case.name for case in dataset.cases.values() if case.label})
        assert (len(dataset.cases), len(labelled[-1])) == (4, keep)
    assert labelled[0] < labelled[1]
    labels = stored(dataset.cases[labelled[0].pop()].label)
    assert np.flatnonzero((labels != dataset.names.ignore).any(axis=(0, 1))).tolist() == [2, 7]
    assert np.array_equal(labels[:, :, 7], dataset.names.classes["liver"] * ORGAN[:, :, 7])


def test_msd(tmp_path):
    tree(tmp_path, ["imagesTs/prostate_03"], ["labelsTr/prostate_00", "labelsTr/._prostate_00"], 2)
    save(tmp_path / "imagesTr/prostate_00.nii.gz", np.stack([SCAN + 1001] * 2, axis=-1))
    write_json(
        tmp_path / "dataset.json",
        {"modality": {"0": "T2", "1": "ADC"}, "labels": {"0": "background", "1": "PZ", "2": "TZ"}},
    )
    dataset, drawn = converted("msd", tmp_path)
    assert (drawn, dataset.description["channel_names"]) == ({"prostate_00": ["TZ"]}, {"0": "T2", "1": "ADC"})


def test_amos_leaves_out_mri(tmp_path):
    cases = ["amos_0001", "amos_0410", "amos_0507"]
    tree(
        tmp_path,
        [*(f"imagesTr/{case}" for case in cases), "imagesVa/amos_0008"],
        [f"labelsTr/{case}" for case in cases],
        2,
    )
    write_json(
        tmp_path / "dataset.json", {"labels": {"0": "background", "1": "spleen", "2": "prostate/uterus"}}
    )
    assert converted("amos", tmp_path)[1] == dict.fromkeys(cases[:2], ["prostate/uterus"])  # noqa: RUF024


def test_flare22_brings_its_pool(tmp_path):
    labelled = "Training/FLARE22_LabeledCase50"
    pool = ["Training/FLARE22_UnlabeledCase1-1000/Case_00001_0000", "Training/Unlabeled2/Case_01001_0000"]
    scans = [f"{labelled}/images/FLARE22_Tr_0001_0000", *pool, "Validation/FLARETs_0001_0000"]
    tree(tmp_path, scans, [f"{labelled}/labels/FLARE22_Tr_0001"], 13)
    assert converted("flare22", tmp_path)[1] == {
        "Case_00001": [],
        "Case_01001": [],
        "FLARE22_Tr_0001": ["kidney_left"],
    }


def test_word(tmp_path):
    tree(
        tmp_path,
        ["imagesTr/word_0002", "imagesVal/word_0001"],
        ["labelsTr/word_0002", "labelsVal/word_0001"],
        11,
    )
    assert converted("word", tmp_path)[1] == {"word_0002": ["intestine"]}


@pytest.mark.parametrize("cases", [["s0011"], ["s0000", "s0001", "s0002"]])
def test_totalsegmentator_leaves_out_its_test_split(tmp_path, cases):
    for case in (*cases, "s0500"):
        tree(tmp_path, [f"{case}/ct"], [f"{case}/segmentations/small_bowel"])
        tree(tmp_path, [], [f"{case}/segmentations/brain"], 0)
    rows = "".join(f"{case};60;train\n" for case in cases)
    (tmp_path / "meta.csv").write_text(f"\ufeffimage_id;age;split\n{rows}s0500;61;test\n", encoding="utf-8")
    dataset, drawn = converted("totalsegmentator", tmp_path)
    assert drawn == {case: ["small_bowel"] for case in cases}
    assert list(dataset.names.structures) == ["brain", "small_bowel"] and not dataset.not_annotated(cases[0])
