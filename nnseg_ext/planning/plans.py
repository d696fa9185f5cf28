"""The plans file: nnU-Net's own, with this package's entries under the key `nnseg`."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from nnseg_ext.data.files import read_json, require_version
from nnseg_ext.errors import InputError
from nnseg_ext.planning.settings import ExpertStart, MethodName, Optimizer, Strict, Training

PLANS_NAME = "nnsegPlans"
FORMAT_VERSION = 1
TEACHER, ISOTROPIC, LOCATOR, REFINER = "2d", "3d_iso", "3d_locator", "3d_refine"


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
    expected_seconds: float

    def stored(self) -> dict[str, Any]:
        """As the plans hold it. Without a start, that is as in every plans file of this version."""
        return self.model_dump() | ({"start": self.start} if self.start else {})

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


class Expert(Strict):
    organ: str
    label: int
    start: ExpertStart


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
    largest_component: list[str]
    experts: list[str]
    class_shares: list[float]
    hounsfield: list[bool]
    tile_step: float
    expected_seconds: float
    decisions: list[Decision]

    @property
    def taught(self) -> bool:
        return self.method == "teacher_student"

    def decision_rows(self) -> list[tuple[str, str, str]]:
        return [(decision.topic, decision.choice, decision.reason) for decision in self.decisions]


@dataclass(frozen=True)
class Plans:
    content: dict[str, Any]
    pipeline: Pipeline

    @classmethod
    def parse(cls, content: dict[str, Any], source: Path | str) -> "Plans":
        if "nnseg" not in content:
            raise InputError(
                f"{source}: not made by `nnseg plan`. Run that, then train with -p {PLANS_NAME}."
            )
        require_version(content["nnseg"].get("format_version"), FORMAT_VERSION, source)
        return cls(content, Pipeline.model_validate(content["nnseg"]))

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
    def intensities(self) -> dict[str, Any]:
        return self.content["foreground_intensity_properties_per_channel"]

    def shareable(self) -> dict[str, Any]:
        """The content, without the paths of this machine."""
        content = copy.deepcopy(self.content)
        for own in content["configurations"].values():
            own["nnseg"]["weights"] = Path(own["nnseg"]["weights"]).name
        return content

    def configuration(self, name: str) -> dict[str, Any]:
        """A configuration, with what it inherits filled in."""
        own = self.content["configurations"][name]
        return {**self.configuration(own["inherits_from"]), **own} if "inherits_from" in own else own

    def recipe(self, name: str) -> Recipe:
        return Recipe.model_validate(self.configuration(name)["nnseg"])

    def leaves_out_pseudo_labels(self, name: str) -> bool:
        """An expert that gives them no weight fills its batches with true labels."""
        return "expert" in self.configuration(name) and not self.recipe(name).pseudo_weight

    def expert_configuration(self, organ: str) -> str:
        experts = self.content["configurations"].items()
        return {own["expert"]["organ"]: name for name, own in experts if "expert" in own}[organ]

    def expert(self, name: str) -> Expert:
        return Expert.model_validate(self.configuration(name)["expert"])
