import math

import numpy as np
import pytest
import torch

from nnseg_ext.atlas.atlas import Placement
from nnseg_ext.geometry.grid import whole
from nnseg_ext.inference.labelling import Claim, Labelling
from nnseg_ext.inference.model import Composition, Experts, Localization, ScanCache
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.pipeline.selection import choose
from nnseg_ext.pipeline.trial import EXPERT, Trial

PLANNED = Composition(base="3d_iso", experts=["liver", "spleen"], largest_component=["liver", "spleen"])


def scores(teacher, student, expert, cleaning=0.0):
    return {
        (source, cleaned): {"liver": dice[0], "spleen": dice[1] + cleaned * cleaning}
        for source, dice in {"2d": teacher, "3d_iso": student, "expert": expert}.items()
        for cleaned in (False, True)
    }


def test_only_experts_that_win_are_kept():
    chosen, notes = choose(scores((0.5, 0.5), (0.8, 0.8), (0.9, 0.8)), PLANNED)
    assert (chosen.base, chosen.experts, chosen.largest_component) == (
        "3d_iso",
        ["liver"],
        ["liver", "spleen"],
    )
    assert "2d stays out" in notes[0] and notes[1].endswith("spleen.")


def test_a_student_that_loses_to_its_teacher_stays_out():
    chosen, _ = choose(scores((0.95, 0.7), (0.8, 0.8), (0.9, 0.75)), PLANNED)
    assert (chosen.base, chosen.experts) == ("2d", ["spleen"])


def test_one_missed_structure_does_not_put_the_teacher_in_the_students_place():
    dice = {"2d": {"a": 0.7, "b": 0.7, "c": 0.7}, "3d_iso": {"a": 0.8, "b": 0.8, "c": 0}}
    planned = PLANNED.model_copy(update={"experts": [], "largest_component": []})
    chosen, notes = choose({(source, False): each for source, each in dice.items()}, planned)
    assert chosen.base == "3d_iso" and "loses on most structures" in notes[0]


def test_a_largest_piece_rule_that_harms_is_dropped():
    assert choose(scores((0, 0), (0.8, 0.8), (0, 0), cleaning=-0.1), PLANNED)[0].largest_component == [
        "liver"
    ]


def test_an_organ_that_no_validation_case_has_keeps_the_generalist():
    chosen, _ = choose(scores((0.5, math.nan), (0.8, math.nan), (0.9, math.nan)), PLANNED)
    assert (chosen.base, chosen.experts, chosen.largest_component) == (
        "3d_iso",
        ["liver"],
        ["liver", "spleen"],
    )


@pytest.mark.parametrize(("doubt", "dice"), [(0, 1), (9, 0)])
def test_an_expert_is_judged_on_the_claims_that_the_model_would_keep(tiny, monkeypatch, doubt, dice):
    case, liver = tiny.split.validation[0], tiny.dataset.names.classes["liver"]
    scan, labels = tiny.dataset.read(tiny.dataset.cases[case])
    perfect = Claim(liver, whole(scan.grid.shape), (labels.voxels == liver).astype(np.float32))
    located, nothing = (
        Localization(None, None, {liver: Placement(np.zeros(3), doubt)}),
        np.zeros_like(labels.voxels),
    )
    monkeypatch.setattr(Experts, "locate", lambda *_: located)
    monkeypatch.setattr(Experts, "placed_by", lambda *_: located.placements)
    monkeypatch.setattr(Experts, "claims", lambda *_: [perfect])
    monkeypatch.setattr(Segmenter, "labelling", lambda *_: Labelling(nothing.copy()))
    truth = tiny.dataset.annotation(tiny.dataset.cases[case])
    scores, _ = Trial(tiny, Options(torch.device("cpu")))._score_stages(ScanCache(scan), truth)
    assert scores[EXPERT, False] == {"liver": dice}
