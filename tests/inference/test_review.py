import csv
import shutil

import numpy as np
import pytest
from support import ball, volume

from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import read_scan, write_volume
from nnseg_ext.inference.model import Evidence
from nnseg_ext.inference.predict import predict
from nnseg_ext.inference.review import review
from nnseg_ext.inference.typical import extents, typical_of

NAMES, SHAPE = Names.parse(["a", "b", "c", "d"]), (60, 60, 60)
CENTRES = np.array([(15, 15, 15), (15, 40, 15), (40, 15, 15), (15, 15, 40)])


def patient(centres=CENTRES, radii=(4, 4, 4, 4)):
    balls = zip(centres, radii, strict=True)
    return sum(label * ball(SHAPE, *each) for label, each in enumerate(balls, start=1) if each[1]).astype(
        np.uint8
    )


def reviewed(classes, **evidence):
    training = [extents(patient(CENTRES + shift), (1, 1, 1)) for shift in (-5, 0, 5)]
    typical = typical_of([{name: case[label] for name, label in NAMES.classes.items()} for case in training])
    volumes = {name: np.count_nonzero(classes == label) for name, label in NAMES.classes.items()}
    return review(volume(classes), Evidence(np.full(SHAPE, 0.95), **evidence), NAMES, volumes, typical)


@pytest.mark.parametrize(
    ("classes", "evidence", "flags"),
    [
        (patient(radii=(8, 4, 4, 4)), {}, ["unusually large"]),
        (patient(radii=(2, 4, 4, 4)), {}, ["unusually small"]),
        (patient([(40, 40, 40), *CENTRES[1:]]), {}, ["unusual place"]),
        (patient(radii=(0, 4, 4, 4)), {}, ["not found"]),
        (patient(), {"agreement": {1: 0.1, 2: 0.9}}, ["networks disagree"]),
    ],
)
def test_each_sign_gives_its_flag_and_the_highest_doubt(classes, evidence, flags):
    (doubt, found), *others = reviewed(classes, **evidence).values()
    assert found == flags and all(other < doubt <= 1 and not own for other, own in others)


def test_stray_pieces_are_flagged():
    assert reviewed(patient(), kept={1: 0.5})["a"][1] == ["in pieces"]


def test_a_patient_who_lies_elsewhere_is_usual_until_the_edge_cuts_a_structure():
    assert not any(flags for _, flags in reviewed(patient(CENTRES + 12)).values())
    assert [flags for _, flags in reviewed(patient(CENTRES + np.array([17, 0, 0]))).values()] == [
        [],
        [],
        ["cut off"],
        [],
    ]


def test_predict_ranks_a_spoilt_scan_first_and_the_page_can_be_asked_for_later(
    learned, labelled_cohort, tmp_path, open_page
):
    scans, out = shutil.copytree(labelled_cohort.test_images, tmp_path / "scans"), tmp_path / "out"
    scan = read_scan([next(scans.iterdir())])
    noise = np.random.default_rng(0).normal(0, 150, scan.grid.shape).astype(np.int16)
    write_volume(scans / "=noisy <b>.nii.gz", scan.voxels[0] + noise, scan.grid)
    predict(learned, scans, out)
    with (out / "review.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    doubts = [float(row["doubt"]) for row in rows]
    assert list(rows[0]) == ["case", "structure", "doubt", "flags"] and doubts == sorted(doubts, reverse=True)
    assert [row["case"] for row in rows if row["structure"] == "liver"] == ["'=noisy <b>", "phantom05"]
    assert len(rows) == 18 and not (out / "review.html").exists()

    predict(learned, scans, out, review=True)
    page = open_page(out / "review.html")
    assert "=noisy <b>" in page.locator("section h2").all_inner_texts()
    assert page.locator("section img").count() == 6 and page.locator("#all tr").count() == 19
