import gc
import os
import shutil
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings
from support import ON_CPU, TINY, planned

from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.pipeline.run import run
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.training import timing

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Imports make a million lasting objects, which the collector would search again and again.
gc.set_threshold(100_000)

# For `make slow`. With these, CI would take over 15 minutes on two slow cores.
SLOW = (
    *("budget[japa-methods]", "budget[intestine-networks]", "budget[intestine-alpha]", "killed_at_random"),
    *("predicts[student-swinunetr]", "is_used[1]", "is_used[2]", "nnunets_result[SimpleITKIO]"),
    "folds_label_counts_sweeps",
)
# For `make quick`: those of these that need no trained model, real data or browser.
QUICK = (
    *("atlas", "data", "geometry", "labelling", "evaluation/test_scores", "inference/test_window"),
    *("inference/test_review", "planning/test_s", "planning/test_validation", "pipeline/test_selection"),
    *("training/test_losses", "training/test_patches"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow fixture go to the same process."""
    for item in items:
        for fixture in {"learned", "trained"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))
        if any(each in item.name for each in SLOW):
            item.add_marker(pytest.mark.slow)
        is_light = any(item.nodeid.startswith(f"tests/{each}") for each in QUICK)
        if is_light and not {"tiny", "learned", "real_data", "open_page"} & set(item.fixturenames):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def brief_trials():
    """Tests fix their steps, so one rough timing of each network is enough."""
    with patch.multiple(timing, WARM_UP_RUNS=0, TRIAL_RUNS=(1, 1)):
        yield


@pytest.fixture(scope="session", autouse=True)
def listing_by_threads():
    """nnU-Net's planner forks eight times to list a folder, which takes seconds from a process of tests."""
    with patch("nnunetv2.utilities.utils.Pool", ThreadPool):
        yield


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Phantoms with every kind of label."""
    return write_cohort(
        tmp_path_factory.mktemp("cohort"), full=2, sparse=2, unlabelled=2, test=1, spacing=8, every=3
    )


@pytest.fixture(scope="session")
def untrained(tmp_path_factory, cohort):
    """Fold 0 of the cohort, planned and preprocessed. Tests must not change it."""
    return planned(tmp_path_factory.mktemp("untrained"), cohort.sources)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, cohort):
    """Fold 0 of the cohort, with every stage trained for a few steps. Tests must not change it."""
    folder = tmp_path_factory.mktemp("tiny")
    fold = planned(folder, cohort.sources, TINY)
    train(501, folder / "model", engine=ON_CPU, workspace=fold.workspace)
    return fold


@pytest.fixture
def copy(tiny, tmp_path):
    """A copy of `tiny` that a test may change. Like one on another machine, its files have new times."""
    shutil.copytree(tiny.workspace.raw.parent, tmp_path / "copy", copy_function=shutil.copy)
    return replace(tiny, workspace=Workspace.under(tmp_path / "copy"))


@pytest.fixture(scope="session")
def labelled_cohort(tmp_path_factory):
    return write_cohort(
        tmp_path_factory.mktemp("labelled"), full=5, sparse=0, unlabelled=0, test=1, spacing=7
    )


@pytest.fixture(scope="session")
def learned(tmp_path_factory, labelled_cohort):
    """A model that has learnt the phantoms' larger organs, with experts for two, on the best device."""
    model = tmp_path_factory.mktemp("learned") / "model"
    overrides = [
        *("spacing=8", "experts=liver,kidney_left", "min_validation_patients=6"),
        *("student.width=8", "student.patch=32,32,32", "student.batch=2", "student.learning_rate=0.01"),
        *("student.epochs=6", "student.steps_per_epoch=50"),
        *("locator.width=8", "locator.patch=24,24,24", "locator.spacing=14", "locator.learning_rate=0.01"),
        *("locator.epochs=4", "locator.steps_per_epoch=50", "expert.epochs=1", "expert.steps_per_epoch=10"),
    ]
    run(labelled_cohort.sources, model, load_settings(overrides=overrides))
    return model


@pytest.fixture(scope="session")
def real_data():
    if "NNSEG_TEST_DATA" not in os.environ:
        pytest.skip("NNSEG_TEST_DATA is not set")
    return Path(os.environ["NNSEG_TEST_DATA"])


@pytest.fixture
def open_page():
    """Opens a file in Chromium, and fails the test on any error, dialog, broken image or other request."""
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_context(offline=True).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

        def opened(file):
            page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
            page.goto(file.as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield opened
    assert faults == []
