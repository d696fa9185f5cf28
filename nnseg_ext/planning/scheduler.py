"""A network's recipe for the time that the planner gives it, with the reasons."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.files import digest
from nnseg_ext.networks.catalogue import NETWORKS, network_name
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.plans import Recipe
from nnseg_ext.planning.recipes import make_recipe
from nnseg_ext.planning.settings import NetworkSettings, Pretrained, StageSettings, format_duration
from nnseg_ext.planning.sizing import Sized
from nnseg_ext.planning.start import Start
from nnseg_ext.planning.structures import mirrored_pairs


@dataclass(frozen=True)
class Scheduler:
    dataset: Dataset
    fingerprint: Fingerprint
    seed: int
    decide: Callable[[str, str, str], None]
    """Records a topic, the choice and its reason."""
    start: Start | None = None

    @cached_property
    def sided(self) -> list[str]:
        """The structures whose name says left or right, or that have a counterpart on the other side."""
        names, paired = (
            self.dataset.names,
            mirrored_pairs([facts.shapes for facts in self.fingerprint.labelled]),
        )
        return [name for name, label in names.classes.items() if label in paired or name in names.sided()]

    def network(self, name: str, given: NetworkSettings, size: Sized, seconds: float, patches: int) -> Recipe:
        """For a stage with a network of its own. `patches` make one pass over its cases."""
        spec = NETWORKS[network_name(size.configuration) or ""]
        weights = given.weights if isinstance(given, Pretrained) and spec.imagenet else "random"
        goes_on = self.start is not None and name in self.start.networks
        if spec.imagenet and weights not in ("random", "imagenet") and not goes_on:
            from nnseg_ext.networks.imagenet import check_weights  # Loads timm, which is slow.

            check_weights(spec.imagenet, Path(weights))
        recipe = make_recipe(
            given,
            seconds,
            size.speed.step,
            math.ceil(patches / size.configuration.batch_size),
            size.configuration.patch_size,
            sided=bool(self.sided),
            deep_supervision=given.deep_supervision and spec.is_nnunets,
            start="imagenet" if weights != "random" else "transformer" if spec.transformer else "random",
        )
        return self.going_on(recipe, name) if goes_on else recipe.model_copy(update={"weights": weights})

    def fine_tuning(
        self, given: StageSettings, size: Sized, seconds: float, patches: int, parent: Recipe, start: str
    ) -> Recipe:
        """For a stage with the generalist's network, whose recipe is `parent`."""
        return make_recipe(
            given,
            seconds,
            size.speed.step,
            math.ceil(patches / size.configuration.batch_size),
            size.configuration.patch_size,
            sided=bool(self.sided),
            deep_supervision=parent.deep_supervision,
            start="random" if start == "random" else "generalist",
            new_head=start != "generalist",
            parent=parent,
        )

    def going_on(self, recipe: Recipe, name: str) -> Recipe:
        """The same, from the start's trained weights."""
        assert self.start is not None
        start = digest([self.start.identity, name, list(self.dataset.names.structures), self.seed])
        return recipe.model_copy(update={"start": start})

    def explain(self, topic: str, given: StageSettings, size: Sized, recipe: Recipe) -> None:
        own = size.configuration
        origin = (
            " from trained weights"
            if recipe.start
            else ""
            if recipe.weights == "random"
            else " from ImageNet"
        )
        choice = (
            f"{network_name(own)}{origin}, {own.resolution}, "
            f"patch {' x '.join(map(str, own.patch_size))}, width {own.width}, batch {own.batch_size}; "
            f"{recipe.summary}"
        )
        reason = f"{size.speed.step:.2f} s a step, so {format_duration(recipe.expected_seconds)}"
        self.decide(topic, choice, f"{reason}; {recipe.limit(given)}")

    def explain_mirroring(self, recipes: Iterable[Recipe]) -> None:
        if not any(recipe.mirror_axes for recipe in recipes):
            self.decide("mirroring", "none", "it slows learning and prediction, unless set")
        elif self.sided:
            self.decide(
                "mirroring", "never left to right, and small turns", f"{', '.join(self.sided)} have a side"
            )
        else:
            self.decide("mirroring", "along every axis", "no structure has a side")
