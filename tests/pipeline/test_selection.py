import math

from nnseg_ext.inference.model import Composition
from nnseg_ext.pipeline.selection import choose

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
