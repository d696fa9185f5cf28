"""What a preset or `--set` can say. A setting left at None is the planner's to decide."""

import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    create_model,
    field_validator,
)
from pydantic_core import PydanticCustomError

from nnseg_ext.data.frozen import Strict
from nnseg_ext.data.workspace import bundled
from nnseg_ext.errors import InputError
from nnseg_ext.networks.catalogue import NETWORKS
from nnseg_ext.planning.catalogue import METHODS, stage_types
from nnseg_ext.planning.effects import refusals

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Fraction = Annotated[float, Field(ge=0, le=1)]
Edge = Annotated[int, Field(ge=8, le=1024)]
# nnU-Net's planner starts from a cube of this edge, and only shrinks it.
UNetEdge = Annotated[int, Field(ge=8, le=256)]
Spacing = Annotated[float, Field(ge=0.05, le=50)]
Optimizer = Literal["sgd", "adam", "adamw", "muon"]

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*")


def one_of(choices: Callable[[], Collection[str]]) -> AfterValidator:
    """For a name from a table."""

    def check(name: str) -> str:
        if name not in choices():
            raise PydanticCustomError("choice", f"Input should be one of {', '.join(choices())}")
        return name

    return AfterValidator(check)


def networks_for(stage: str) -> AfterValidator:
    return one_of(lambda: [name for name, spec in NETWORKS.items() if stage in spec.stages])


MethodName = Annotated[str, one_of(METHODS.keys)]


class Training(Strict):
    """The settings that pass unchanged into a stage's recipe."""

    schedule: Literal["poly", "constant"] = "poly"
    warmup: Fraction = 0.05
    patience: PositiveInt | None = None
    ce_weight: Fraction = 0.3
    pseudo_weight: Annotated[float, Field(ge=0)] = 1.0
    pseudo_ce_weight: Fraction = 0.3
    consistency_weight: Annotated[float, Field(ge=0)] = 0.1
    handover: Fraction = 0
    foreground_share: Fraction = 0.67
    augment: bool = True
    distort: bool | Literal["strong"] = True
    cutout: bool = False


class StageSettings(Training):
    share: PositiveFloat
    epochs: PositiveInt
    steps_per_epoch: PositiveInt | Literal["pass"] = 250
    optimizer: Optimizer | None = None
    learning_rate: PositiveFloat | None = None
    head_learning_rate: PositiveFloat | None = None
    mirror: bool | None = None


class NetworkSettings(StageSettings):
    """For a stage with a network of its own size."""

    batch: PositiveInt | None = None
    width: PositiveInt | None = None
    deep_supervision: bool = True
    patch: tuple[UNetEdge, UNetEdge, UNetEdge] | None = None


class Pretrained(NetworkSettings):
    """For a stage whose network can be chosen."""

    network: str
    weights: str = "imagenet"
    window: Annotated[int, Field(ge=2)] | None = None

    @field_validator("weights")
    @classmethod
    def _findable(cls, weights: str) -> str:
        if weights in ("imagenet", "random"):
            return weights
        if not (file := Path(weights).expanduser().resolve()).is_file():
            raise InputError(f"weights: {file} is no file. Give a weights file, imagenet or random.")
        return str(file)


class Settings(Strict):
    """Each stage adds a section, of the type that it declares."""

    model_config = ConfigDict(extra="allow")

    seed: Annotated[int, Field(ge=0, lt=2**32)]
    folds: Annotated[int, Field(ge=2)]
    min_validation_patients: Annotated[int, Field(ge=2)]
    tile_step: Annotated[float, Field(gt=0, le=1)]
    spacing: Spacing | None = None
    method: MethodName | None = None
    unlabelled_share: Annotated[float, Field(gt=0, le=0.5)] | None = None
    refit: bool | None = None
    refine: bool = False
    atlas: bool = True
    largest_component: bool = True
    compact: list[str] | None = None
    experts: list[str] | None = None

    def section(self, name: str) -> Any:
        return getattr(self, name)


def load_settings(preset: str | None = None, overrides: Sequence[str] = ()) -> Settings:
    """The defaults, then a preset, then overrides.

    Args:
        preset: A shipped one's name, or a TOML file.
        overrides: Each as `KEY=VALUE`.

    Returns:
        Settings for `run` or `plan`.

    Raises:
        InputError: A setting is unknown, out of range, or would have no effect.
    """
    content: dict[str, Any] = {}
    layers = [_read_preset("default"), _read_preset(preset or "default"), *map(_parse_override, overrides)]
    # A shipped preset may say more than the network or method that the user picks with it can use.
    own = [key for layer in layers[2 if (preset or "default") in _shipped() else 1 :] for key in _keys(layer)]
    for layer in layers:
        _merge(content, layer)
    sections = {kind.section: kind.settings_type for kind in stage_types() if kind.section}
    fields: Any = {name: (kind, Field({}, validate_default=True)) for name, kind in sections.items()}
    try:
        checked = create_model("Settings", __base__=(Settings, Strict), **fields).model_validate(content)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from error
    # A class that is made at run time could not be sent to a worker.
    settings = Settings.model_construct(checked.model_fields_set, **dict(checked))
    if idle := list(refusals(settings, dict.fromkeys(own))):
        raise InputError("\n".join(idle))
    return settings


def changed_keys(settings: Settings) -> list[str]:
    """Those that a preset or `--set` gave, such as `student.width`."""
    usual, given = _keys(_read_preset("default")), _keys(settings.model_dump(exclude_unset=True))
    return [key for key, value in given.items() if key not in usual or usual[key] != value]


def _keys(layer: dict[str, Any]) -> dict[str, Any]:
    nested = {
        f"{stage}.{key}": value
        for stage, own in layer.items()
        if isinstance(own, dict)
        for key, value in own.items()
    }
    return {key: value for key, value in layer.items() if not isinstance(value, dict)} | nested


def parse_budget(text: str) -> float:
    """Seconds in `45m`, `2h`, `1h30m` or `3d`."""
    spelled = text.strip().lower()
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in _DURATION.findall(spelled))
    if _DURATION.sub("", spelled) or not seconds:
        raise InputError(f"The budget '{text}' is no length of time. Write it like 45m, 2h, 1h30m or 3d.")
    return seconds


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def _shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(bundled("plans").glob("*.toml"))}


def _read_preset(preset: str) -> dict[str, Any]:
    shipped = _shipped()
    file = shipped.get(preset, Path(preset))
    if not file.is_file():
        raise InputError(
            f"There is no preset '{preset}'. Choose from {', '.join(shipped)}, or give a TOML file."
        )
    return read_toml(file)


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file}: not valid TOML in UTF-8 ({error}).") from error


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise InputError(f"--set {override}: write KEY=VALUE, such as student.width=16.")
    # Values stay text, which the settings' own types then read. Shells strip quotes anyway.
    value: Any = text
    if key.split(".")[-1] in ("patch", "compact", "experts"):
        value = [item for part in text.strip("[]()").split(",") if (item := part.strip(" '\""))]
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _merge(content: dict[str, Any], layer: dict[str, Any]) -> None:
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(content.get(key), dict):
            _merge(content[key], value)
        else:
            content[key] = value


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] == "extra_forbidden":
        return f"There is no setting '{key}'. docs/plans.md lists them."
    return f"Setting {key} = {problem['input']!r}: {problem['msg']}."
