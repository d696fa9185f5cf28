"""Which patients are held out where they differ in how much is drawn."""

import numpy as np

from nnseg_ext.planning.splits import Cohort


def cohort(whole, sparse):
    """`sparse` has the slices that outline each of two structures, for each patient with some slices."""
    outlines = {f"whole{number}": {"1": 50, "2": 30} for number in range(whole)}
    outlines |= {f"few{number}": {"1": first, "2": second} for number, (first, second) in enumerate(sparse)}
    few = [case for case in outlines if case.startswith("few")]
    return Cohort({case: case for case in outlines}, {}, few, few, outlines)


def validation(own):
    cases = own.validation_splits(5, 5)[0]["val"]
    return cases if own.can_score(cases) else []


def test_a_few_more_slices_never_push_a_whole_scan_out_of_training():
    random = np.random.default_rng(0)
    for _ in range(100):
        own = cohort(random.integers(5), random.integers(9, size=(random.integers(5, 12), 2)).tolist())
        assert not [case for case in validation(own) if case.startswith("whole")]
    assert validation(cohort(5, [(1, 1)]))[0].startswith("whole")


def test_the_patient_that_shows_every_structure_validates_and_a_glimpse_does_not():
    assert validation(cohort(3, [(9, 0), (6, 5), (0, 9)]))[0] == "few1"
    assert validation(cohort(3, [(1, 1), (2, 0)])) == []


def test_strokes_validate_in_no_fold():
    splits = cohort(5, [(0, 0)] * 3).validation_splits(5, 5)
    assert sorted(case for split in splits for case in split["val"]) == [f"whole{n}" for n in range(5)]
    assert all("few0" in split["train"] for split in splits)
