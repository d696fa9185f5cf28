import re

import pytest
from support import ROOT

from nnseg_ext.errors import InputError
from nnseg_ext.planning import settings
from nnseg_ext.planning.catalogue import stage_types
from nnseg_ext.planning.settings import load_settings, parse_budget


@pytest.mark.parametrize(
    ("text", "seconds"), [("45m", 2700), ("1h30m", 5400), (" 1.5 Hours", 5400), ("2d", 172800)]
)
def test_budget(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize("text", ["45", "0m", "-1h", "1,5h", "2 months", "1:30"])
def test_unclear_budget_is_refused(text):
    with pytest.raises(InputError, match="Write it like 45m"):
        parse_budget(text)


def test_overrides_lie_over_the_preset_and_the_preset_over_the_defaults():
    loaded = load_settings(
        "paper-japa", ["student.batch=2", "student.patch=[92, 92, 100]", "experts=", "atlas=False"]
    )
    assert (loaded.student.batch, loaded.student.patch, loaded.experts, loaded.atlas) == (
        2,
        (92, 92, 100),
        [],
        False,
    )
    assert (loaded.student.epochs, loaded.locator.epochs) == (30, 100)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("student.widht=3", "no setting 'student.widht'"),
        ("spacing=1,5", "spacing = '1,5'"),
        ("spacing=nan", "finite"),
        ("spacing", "KEY=VALUE"),
        ("teacher.weights=missing.pth", "is no file"),
    ],
)
def test_bad_override(override, cause):
    with pytest.raises(InputError, match=cause):
        load_settings(overrides=[override])


def test_every_setting_is_documented():
    manual = (ROOT / "docs/plans.md").read_text()
    stages = [kind.settings_type for kind in stage_types()]
    keys = {key for model in (settings.Settings, *stages) for key in model.model_fields}
    assert {key for key in keys if not re.search(rf"{key}\.?`", manual)} == set()


@pytest.mark.parametrize(
    "overrides",
    [
        [f"student.weights={__file__}"],
        ["student.weights=imagenet"],
        ["teacher.network=utnet", f"teacher.weights={__file__}"],
        ["student.window=7"],
        ["teacher.deep_supervision=true"],
        ["teacher.pseudo_weight=2"],
        ["method=nnunet", "student.learning_rate=0.1"],
        ["method=nnunet", "student.mirror=false"],
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(overrides, tmp_path):
    key = overrides[-1].partition("=")[0]
    with pytest.raises(InputError, match=f"^Setting {key} would have no effect"):
        load_settings(overrides=overrides)


def test_a_shipped_preset_goes_with_any_network_and_ones_own_is_checked(tmp_path):
    assert (
        load_settings("paper-intestine", ["teacher.network=utnet", "student.weights=random"]).teacher.window
        == 8
    )
    (tmp_path / "own.toml").write_text("[student]\nwindow = 8\n")
    with pytest.raises(InputError, match="would have no effect"):
        load_settings(str(tmp_path / "own.toml"))
