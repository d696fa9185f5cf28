"""The plans file: nnU-Net's own, with this package's entries under the key `nnseg`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from nnseg_ext.data.files import read_json, require_version
from nnseg_ext.data.frozen import FrozenDict, Strict, frozen, thawed
from nnseg_ext.errors import InputError
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.catalogue import METHODS
from nnseg_ext.planning.settings import MethodName, Optimizer, StageSettings, Training

PLANS_NAME = "nnsegPlans"
FORMAT_VERSION = 1
# The stages that others refer to.
TEACHER, PSEUDO_LABELS, ISOTROPIC, LOCATOR = "2d", "pseudo-labels", "3d_iso", "3d_locator"
TEACHER_3D = "3d_teacher"
# Before a configuration's name: the same network, after it has trained on the validation patients too.
FINAL_PREFIX = "final_"


class Recipe(Training):
    """How one configuration trains."""

    epochs: int
    steps_per_epoch: int
    optimizer: Optimizer
    learning_rate: float
    head_learning_rate: float
    mirror_axes: tuple[int, ...]
    max_rotation: float
    """In degrees."""
    deep_supervision: bool
    weights: str = "random"
    """Or `imagenet`, or a file with ImageNet's."""
    start: str | None = Field(None, exclude=True)
    """The name of the trained weights that it goes on from, in place of `weights`."""
    unlabelled_share: float = Field(0.5, exclude=True)
    """Of the patches, where the method takes any with pseudo-labels or none."""
    expected_seconds: float

    def stored(self) -> dict[str, Any]:
        """As the plans hold it. Later entries are left out at their default, as checkpoints hold its hash."""
        later = {name: getattr(self, name) for name, own in Recipe.model_fields.items() if own.exclude}
        return self.model_dump() | {
            name: own for name, own in later.items() if own != Recipe.model_fields[name].default
        }

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def with_epochs(self, epochs: int) -> "Recipe":
        seconds = round(self.expected_seconds * epochs / self.epochs, 1)
        return self.model_copy(update={"epochs": epochs, "expected_seconds": seconds})

    @property
    def summary(self) -> str:
        return f"{self.steps} steps of {self.optimizer} at {self.learning_rate:g}"

    def limit(self, given: StageSettings) -> str:
        full = self.epochs == given.epochs and given.steps_per_epoch in ("pass", self.steps_per_epoch)
        return "its full length" if full else "cut to its share of the budget"


class Decision(Strict):
    topic: str
    choice: str
    reason: str


class Pipeline(Strict):
    """What holds for all stages."""

    format_version: int = FORMAT_VERSION
    seed: int
    data_signature: str
    method: MethodName
    validates: bool
    unlabelled_limit: int
    """How many unlabelled scans the method uses."""
    largest_component: tuple[str, ...]
    maybe_whole: tuple[str, ...] = ()
    """No label shows whether these are one piece, so completed labels or else validation decide."""
    experts: tuple[str, ...]
    checks_locator: bool = False
    """As the model's `Composition` has it."""
    class_shares: tuple[float, ...]
    hounsfield: tuple[bool, ...]
    tile_step: float
    expected_seconds: float
    decisions: tuple[Decision, ...]

    @property
    def taught(self) -> bool:
        return METHODS[self.method].reads == "pseudo_labels"

    def decision_rows(self) -> list[tuple[str, str, str]]:
        return [(decision.topic, decision.choice, decision.reason) for decision in self.decisions]


@dataclass(frozen=True)
class Plans:
    """Frozen at every depth. To change them, edit `to_json()` and parse that."""

    content: Mapping[str, Any]
    """As the file has it."""
    pipeline: Pipeline
    configurations: Mapping[str, Configuration]
    recipes: Mapping[str, Recipe]

    @classmethod
    def parse(cls, content: Mapping[str, Any], source: Path | str) -> "Plans":
        if "nnseg" not in content:
            raise InputError(
                f"{source}: not made by `nnseg plan`. Run that, then train with -p {PLANS_NAME}."
            )
        require_version(content["nnseg"].get("format_version"), FORMAT_VERSION, source)

        def filled(name: str) -> dict[str, Any]:
            own = content["configurations"][name]
            return {**filled(own["inherits_from"]), **own} if "inherits_from" in own else own

        try:
            entries = {name: filled(name) for name in content["configurations"]}
            return cls(
                frozen(content),
                Pipeline.model_validate(content["nnseg"]),
                FrozenDict({name: Configuration.model_validate(own) for name, own in entries.items()}),
                FrozenDict({name: Recipe.model_validate(own["nnseg"]) for name, own in entries.items()}),
            )
        except (ValidationError, KeyError, RecursionError) as error:
            cause = " ".join(str(error).splitlines()[:3])
            raise InputError(f"{source}: the plans are damaged ({cause}). Mend or replace them.") from error

    @classmethod
    def read(cls, preprocessed: Path, name: str = PLANS_NAME) -> "Plans":
        file = preprocessed / f"{name}.json"
        if not file.is_file():
            raise InputError(f"{file} does not exist. Run `nnseg plan {preprocessed.name}` first.")
        return cls.parse(read_json(file), file)

    @property
    def name(self) -> str:
        return self.content["plans_name"]

    @property
    def intensities(self) -> Mapping[str, Any]:
        return self.content["foreground_intensity_properties_per_channel"]

    def to_json(self) -> dict[str, Any]:
        return thawed(self.content)

    def shareable(self) -> dict[str, Any]:
        """The content, without the paths of this machine."""
        content = self.to_json()
        for own in content["configurations"].values():
            if "nnseg" in own:
                own["nnseg"]["weights"] = Path(own["nnseg"]["weights"]).name
        return content

    def expert_configuration(self, organ: str) -> str:
        return {
            own.expert.organ: name.removeprefix(FINAL_PREFIX)
            for name, own in self.configurations.items()
            if own.expert
        }[organ]
