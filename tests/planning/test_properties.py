"""The planner at real scale, on modelled devices."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support import ModelledHardware, planned

from nnseg_ext.geometry.grid import Grid
from nnseg_ext.planning.fingerprint import take_fingerprint
from nnseg_ext.planning.planner import Planner
from nnseg_ext.planning.settings import load_settings

GPU, LAPTOP, DAY = ModelledHardware(6e7, is_gpu=True), ModelledHardware(6e5), 86400


@pytest.fixture(scope="module")
def decide(tmp_path_factory, cohort):
    """Plans for any number of copies of one phantom's facts."""
    folder = tmp_path_factory.mktemp("properties")
    fold = planned(folder, cohort.sources)
    measured = take_fingerprint(fold.dataset, folder / "records")

    def plans(
        hardware, budget, labelled, unlabelled, spacing=(1, 1, 1), size=400, hounsfield=True, refits=False
    ):
        shape = tuple(round(size / mm) for mm in spacing)
        grid, cases = Grid(np.diag([*spacing[::-1], 1]), shape[::-1]), []
        for number in range(labelled + unlabelled):
            facts = (measured.labelled if number < labelled else measured.unlabelled)[0]
            case = replace(facts.case, name=f"c{number}", note=replace(facts.case.note, patient=""))
            own = {"grid": grid, "shape": shape, "content": case.name, "hounsfield": [hounsfield]}
            samples = facts.intensities if number < 2 else None
            cases.append(replace(facts, case=case, intensities=samples, **own))
        with fold.workspace.activated(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(fold.dataset, "needs_teacher", lambda _: True)
            settings = load_settings(overrides=[] if refits else ["experts=aorta"])
            return Planner(
                fold.dataset, replace(measured, cases=cases), settings, hardware, budget, refits=refits
            ).plan()

    return plans


def student(plans):
    steps = sum(plans.recipes[name].steps for name in ("3d_teacher", "3d_iso") if name in plans.recipes)
    return plans.configurations["3d_iso"], plans.recipes["3d_iso"], steps


@pytest.mark.parametrize("seed", range(3))
def test_more_time_never_plans_a_worse_model_and_is_used(decide, seed):
    random = np.random.default_rng(seed)
    hardware, least = ((LAPTOP, 900), (GPU, 1800))[seed % 2]
    counts = random.integers(1, 40), random.integers(30)
    budgets = np.sort(least * np.exp(random.uniform(0, 6, 5))).tolist()
    plans = [decide(hardware, budget, *counts) for budget in budgets]
    for budget, own in zip(budgets, plans, strict=True):
        assert 0.9 * budget < own.pipeline.expected_seconds < 1.05 * budget
    for (less, _, few), (more, _, many) in pairwise(map(student, plans)):
        assert more.width >= less.width and more.voxel_edge <= less.voxel_edge
        assert (
            many * math.prod(more.patch_size) * more.batch_size
            >= few * math.prod(less.patch_size) * less.batch_size
        )


@pytest.mark.parametrize("hours", [1, 3, 4, 8, 40])
def test_a_small_change_in_the_input_makes_no_large_one_in_the_plan(decide, hours):
    (first, one, _), (second, other, _) = (
        student(decide(GPU, 3600 * hours * factor, 20 + more, 10, size=400 + more))
        for factor, more in ((1, 0), (1.05, 1))
    )
    assert (one.optimizer, one.mirror_axes, one.max_rotation) == (
        other.optimizer,
        other.mirror_axes,
        other.max_rotation,
    )
    for ratio in (
        one.learning_rate / other.learning_rate,
        one.head_learning_rate / other.head_learning_rate,
        one.unlabelled_share / other.unlabelled_share,
        first.voxel_edge / second.voxel_edge,
        first.width / second.width,
    ):
        assert 0.5 <= ratio <= 2


def test_one_unlabelled_scan_among_200_gets_its_share_and_three_days_buy_the_finest_grid(decide):
    plans = decide(GPU, 3 * DAY, 200, 1)
    network, recipe, _ = student(plans)
    assert recipe.unlabelled_share == pytest.approx(1 / 201, abs=1e-4)
    assert (
        plans.recipes["2d"].expected_seconds
        < 0.01 * 3 * DAY
        < 0.95 * 3 * DAY
        < plans.pipeline.expected_seconds
    )
    assert network.spacing == (1, 1, 1) and network.width > 32


def test_experts_get_the_detail_that_the_generalist_leaves_out(decide):
    plans = decide(GPU, 1800, 10, 0, spacing=(0.8, 0.8, 0.8))
    assert (
        0.8
        < plans.configurations["expert_aorta"].voxel_edge
        < plans.configurations["3d_iso"].voxel_edge
        < 2.5
    )


@pytest.mark.parametrize("thick", range(3))
def test_thick_slices_stay_as_they_are_unless_they_are_ct(decide, thick):
    spacing = np.roll([8, 1.25, 1.25], thick).tolist()
    mri, ct = (
        decide(LAPTOP, 3600, 4, 0, spacing, 300, each).configurations["3d_iso"] for each in (False, True)
    )
    assert len(set(ct.spacing)) == 1 and mri.voxel_edge == pytest.approx(ct.voxel_edge, abs=0.02)
    assert mri.spacing[thick] == 8 and mri.spacing[thick - 1] == mri.spacing[thick - 2] < ct.voxel_edge


def test_a_hurried_run_trains_a_plain_unet(decide):
    hurried, few, calm = (
        decide(LAPTOP, budget, labelled, 5, refits=True)
        for budget, labelled in ((300, 40), (1800, 1), (DAY, 40))
    )
    assert list(hurried.configurations) == ["3d_iso", "final_3d_iso"]
    assert list(decide(LAPTOP, 200, 4, 5, refits=True).configurations) == ["3d_iso"]
    assert "2d" in few.configurations and {"2d", "expert_aorta"} <= calm.configurations.keys()


def test_a_plain_run_keeps_time_to_fill_in_its_partial_labels(untrained, tmp_path):
    facts = take_fingerprint(untrained.dataset, tmp_path)
    settings = load_settings(
        overrides=[
            "method=supervised",
            "atlas=false",
            "spacing=2",
            "student.width=8",
            "student.patch=24,24,24",
        ]
    )
    alone, run = (
        Planner(untrained.dataset, facts, settings, LAPTOP, 60, refits=own) for own in (False, True)
    )
    with untrained.workspace.activated():
        more, less = (each.plan().recipes["3d_iso"].expected_seconds for each in (alone, run))
    filling = run.predict_seconds(run.sized["student"], [own for own in facts.labelled if not own.complete])
    assert filling > 1 and more - less == pytest.approx(filling, abs=0.6)
