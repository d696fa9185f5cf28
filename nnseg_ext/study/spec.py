"""What a study file can say."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationError

from nnseg_ext.data.frozen import Strict
from nnseg_ext.errors import InputError
from nnseg_ext.planning.settings import load_settings, parse_budget, read_toml

MAX_RUNS = 5000


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,79}", name.strip()):
        raise ValueError("it names a folder, so give 1 to 80 characters with no slash or leading dot")
    return name.strip()


Name = Annotated[str, AfterValidator(_folder_name)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Sweep(Strict):
    name: Name
    keys: Annotated[list[str], OneOrMore, Field(min_length=1)]
    """The settings that all take each value in turn."""
    values: Annotated[list[int | float | Name], Field(min_length=1)]


class MethodEntry(Strict):
    name: Name
    preset: str | None = None
    set: Annotated[list[str], OneOrMore] = []
    sweep: Sweep | None = None
    stage: Literal["model", "teacher"] = "model"


class Spec(Strict):
    methods: Annotated[list[MethodEntry], Field(min_length=1)]
    dataset: int | str | None = None
    budget: str | None = None
    """For each run."""
    seeds: Annotated[list[int], OneOrMore, Field(min_length=1)] = [1]
    labels: Annotated[list[PositiveInt | Literal["all"]], OneOrMore, Field(min_length=1)] = ["all"]
    folds: Annotated[list[Annotated[int, Field(ge=2)]], OneOrMore] = []
    test_images: Path | None = None
    test_labels: Path | None = None
    select: bool = False
    preset: str | None = None
    set: Annotated[list[str], OneOrMore] = []

    @property
    def seconds(self) -> float | None:
        return parse_budget(self.budget) if self.budget else None


@dataclass(frozen=True)
class Variant:
    """One line of the leaderboard."""

    name: str
    method: MethodEntry
    labels: int | Literal["all"]
    folds: int
    """0 where there is a test set."""
    swept: int | float | str | None

    @property
    def overrides(self) -> list[str]:
        keys = self.method.sweep.keys if self.method.sweep else []
        return [*self.method.set, *(f"{key}={self.swept}" for key in keys)]


def read_spec(file: Path, given: dict[str, Any]) -> Spec:
    """Read and check a study file.

    Args:
        file: In TOML. Its paths start at its own folder.
        given: Replaces entries of the file, but its `set` comes after the file's.

    Returns:
        What `study` takes.

    Raises:
        InputError: An entry or a method's setting cannot be used.
    """
    content = read_toml(file)
    for key in ("test_images", "test_labels"):
        if isinstance(content.get(key), str):
            content[key] = file.parent / Path(content[key]).expanduser()
    try:
        spec = Spec.model_validate(content | {key: value for key, value in given.items() if key != "set"})
    except ValidationError as error:
        problems = (f"{file}: {'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
        raise InputError("\n".join(problems)) from error

    def located(preset: str | None) -> str | None:
        return str(file.parent / preset) if preset and preset.endswith(".toml") else preset

    methods = [method.model_copy(update={"preset": located(method.preset)}) for method in spec.methods]
    update = {"methods": methods, "preset": located(spec.preset), "set": [*spec.set, *given.get("set", ())]}
    spec = spec.model_copy(update=update)
    if (spec.test_images is None) != (spec.test_labels is None):
        raise InputError(f"{file}: give both test_images and test_labels, or neither.")
    if "test_images" in given and "folds" not in given:
        spec = spec.model_copy(update={"folds": []})
    if bool(spec.folds) == bool(spec.test_images):
        raise InputError(f"{file}: give either folds, or test_images and test_labels.")
    _check(spec, file)
    return spec


def variants(spec: Spec) -> Iterator[Variant]:
    for method in spec.methods:
        for swept in method.sweep.values if method.sweep else [None]:
            for labels in spec.labels:
                for folds in spec.folds or [0]:
                    parts = [method.name, *([f"{method.sweep.name} {swept}"] if method.sweep else [])]
                    parts += [f"{labels} labelled"] * (len(spec.labels) > 1) + [f"{folds} folds"] * (
                        len(spec.folds) > 1
                    )
                    yield Variant(", ".join(parts), method, labels, folds, swept)


def _check(spec: Spec, file: Path) -> None:
    """Before any work, so that a slip in the last method does not wait for a week."""
    lines = sum(len(method.sweep.values) if method.sweep else 1 for method in spec.methods)
    if lines * len(spec.labels) * len(spec.seeds) * (sum(spec.folds) or 1) > MAX_RUNS:
        raise InputError(f"{file}: it asks for over {MAX_RUNS} runs. Split it.")
    listed = list(variants(spec))
    names = Counter(
        [*(variant.name.casefold() for variant in listed), *(f"seed {seed}" for seed in spec.seeds)]
    )
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InputError(f"{file}: '{repeated[0]}' is given twice.")
    parse_budget(spec.budget or "1h")
    for variant in listed:
        for seed in {min(spec.seeds), max(spec.seeds)}:
            try:
                load_settings(
                    variant.method.preset or spec.preset, [*spec.set, *variant.overrides, f"seed={seed}"]
                )
            except InputError as error:
                raise InputError(f"{file}: {variant.name}: {error}") from error
