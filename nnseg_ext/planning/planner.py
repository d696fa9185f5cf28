"""From a fingerprint, the hardware and a budget to plans, with a reason for each decision."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.grid import LEFT_RIGHT_AXIS
from nnseg_ext.data.volumes import NIFTI_ENDINGS
from nnseg_ext.errors import InputError
from nnseg_ext.networks import imagenet
from nnseg_ext.planning import plans
from nnseg_ext.planning.configurations import Configuration, ConfigurationPlanner
from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.hardware import Hardware
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, TEACHER, Decision, Expert, Pipeline, Plans, Recipe
from nnseg_ext.planning.recipes import make_recipe
from nnseg_ext.planning.settings import NetworkSettings, Settings, StageSettings, format_duration
from nnseg_ext.planning.sizing import Sized, Sizer
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.planning.structures import judge

CPU_BUDGET = 3600
# Shares of the budget: the most that pseudo-labelling gets, and what training expects and is assured.
PSEUDO_LABEL_SHARE, USUAL_TRAINING_SHARE, MIN_TRAINING_SHARE = 0.15, 0.85, 0.4
# Building a network, loading its cases and saving it.
STAGE_SETUP_SECONDS = 2.0


@dataclass
class Planner:
    dataset: Dataset
    fingerprint: Fingerprint
    settings: Settings
    hardware: Hardware
    budget: float | None = None
    """Seconds for everything. None: an hour on a CPU, no limit on a GPU."""
    spent: float = 0
    """Seconds of the budget that go on reading and preprocessing."""
    decisions: list[Decision] = field(default_factory=list)

    def plan(self) -> Plans:
        settings = self.settings
        semi_supervised = self._decide_teacher()
        validates = self._decide_validation()
        compact, experts = self._decide_structures()
        budget = self.budget or (math.inf if self.hardware.is_gpu else CPU_BUDGET)

        stages: dict[str, StageSettings] = {TEACHER: settings.teacher} if semi_supervised else {}
        stages |= {ISOTROPIC: settings.student}
        stages |= {LOCATOR: settings.locator, "experts": settings.expert} if experts else {}
        shares = {name: stage.share / sum(s.share for s in stages.values()) for name, stage in stages.items()}
        sized = self._size({name: share * budget * USUAL_TRAINING_SHARE for name, share in shares.items()})

        unlabelled = self._decide_unlabelled(sized[TEACHER], budget) if semi_supervised else []
        overhead = self._overhead(sized, unlabelled, len(experts), validates)
        training = max(budget - overhead, budget * MIN_TRAINING_SHARE)
        recipes = {
            name: self._recipe(name, size, shares[name] * training, unlabelled)
            for name, size in sized.items()
        }
        configurations = {name: size.configuration for name, size in sized.items()}
        for organ in experts:
            name, seconds = plans.expert_configuration(organ), shares["experts"] * training / len(experts)
            expert = Expert(organ=organ, label=self.dataset.names.classes[organ], head=settings.expert.head)
            recipes[name] = self._expert_recipe(expert, sized[ISOTROPIC], seconds, recipes[ISOTROPIC])
            configurations[name] = {"inherits_from": ISOTROPIC, "expert": expert.model_dump()}
        if experts:
            self._explain_experts([recipes[plans.expert_configuration(organ)] for organ in experts])
        self._explain_mirroring(recipes)
        expected = overhead + sum(recipe.expected_seconds for recipe in recipes.values())
        self._explain_time(expected, budget)

        pipeline = Pipeline(
            seed=settings.seed,
            data_signature=self.dataset.signature(),
            semi_supervised=semi_supervised,
            validates=validates,
            teacher_weights=settings.teacher.weights,
            unlabelled_limit=len(unlabelled),
            largest_component=compact if settings.largest_component else [],
            experts=experts,
            class_shares=self.fingerprint.class_shares(),
            hounsfield=np.all([facts.hounsfield for facts in self.fingerprint.cases], axis=0).tolist(),
            tile_step=settings.tile_step,
            expected_seconds=round(expected),
            decisions=self.decisions,
        )
        return self._assemble(
            {name: configurations[name] | {"nnseg": recipe.model_dump()} for name, recipe in recipes.items()},
            pipeline,
        )

    @cached_property
    def cohort(self) -> Cohort:
        return Cohort.of(self.fingerprint)

    def _decide(self, topic: str, choice: str, reason: str) -> None:
        self.decisions.append(Decision(topic=topic, choice=choice, reason=reason))

    def _decide_teacher(self) -> bool:
        cohort, given = self.cohort, self.settings.semi_supervised
        found = bool(cohort.unlabelled or cohort.partial)
        reason = f"{len(cohort.unlabelled)} unlabelled scans, {len(cohort.partial)} partly labelled"
        if copies := len(self.fingerprint.unlabelled) - len(cohort.unlabelled):
            reason += f"; {copies} copies of other scans left out"
        if given and not found:
            raise InputError("semi_supervised is set, but every slice of every scan is labelled.")
        semi_supervised = found if given is None else given
        choice = "teacher and student" if semi_supervised else "supervised generalist"
        self._decide("method", choice, reason if given is None else "set by you or the preset")
        return semi_supervised

    def _decide_validation(self) -> bool:
        patients, needed = len(self.cohort.patients), self.settings.min_validation_patients
        if patients < needed:
            reason = f"{patients} labelled patients are too few to spare one (that takes {needed})"
            self._decide("validation", "none: all cases train, and every planned stage is kept", reason)
        else:
            self._decide(
                "validation", "held-out patients choose what is kept", f"{patients} labelled patients"
            )
        return patients >= needed

    def _decide_structures(self) -> tuple[list[str], list[str]]:
        """The structures that are one piece in a stable place, and those of them that get an expert."""
        names, settings = self.dataset.names, self.settings
        shapes = [facts.shapes for facts in self.fingerprint.labelled]
        verdicts = {name: judge(label, shapes) for name, label in names.classes.items()}
        compact = [name for name, verdict in verdicts.items() if verdict.compact]
        reasons = {name: verdict.reason for name, verdict in verdicts.items()}
        if settings.compact is not None:
            compact, reasons = names.select(settings.compact), dict.fromkeys(reasons, "set by you")
        experts = compact if settings.experts is None else names.select(settings.experts)
        drawn = [name for name, label in names.classes.items() if any(label in case for case in shapes)]
        if unfit := [name for name in experts if name not in compact or name not in drawn]:
            raise InputError(
                f"{', '.join(unfit)}: an expert needs an annotated structure that is in `compact`."
            )
        experts = [name for name in names.structures if name in experts and settings.atlas]

        groups: dict[tuple[str, str], list[str]] = {}
        for name, reason in reasons.items():
            rules = ["atlas", "expert"] if name in experts else []
            rules += ["largest component"] if name in compact and settings.largest_component else []
            groups.setdefault(
                (", ".join(rules) or "no atlas, expert or largest component", reason), []
            ).append(name)
        for (choice, reason), members in groups.items():
            self._decide("structures", f"{', '.join(members)}: {choice}", reason)
        return compact, experts

    def _size(self, seconds: dict[str, float]) -> dict[str, Sized]:
        teacher = self.settings.teacher
        if TEACHER in seconds and teacher.weights != "random" and teacher.width != imagenet.WIDTH:
            raise InputError(
                f"ImageNet weights need teacher.width={imagenet.WIDTH}, or set teacher.weights=random."
            )
        sizer = Sizer(
            ConfigurationPlanner(self.dataset.folder.name, self.fingerprint, self.hardware.memory_gb),
            self.fingerprint,
            self.settings,
            self.hardware,
            channels=len(self.dataset.description["channel_names"]),
            classes=self.dataset.names.ignore,
        )
        sized = {TEACHER: sizer.teacher(seconds[TEACHER])} if TEACHER in seconds else {}
        sized[ISOTROPIC] = sizer.student(seconds[ISOTROPIC])
        if LOCATOR in seconds:
            sized[LOCATOR] = sizer.locator(seconds[LOCATOR], sized[ISOTROPIC])
        if TEACHER in sized and any(
            size.configuration["batch_size"] < 2 for size in list(sized.values())[1:]
        ):
            raise InputError("A 3D batch needs 2 patches or more: one labelled, one pseudo-labelled.")
        return sized

    def _predict_seconds(self, size: Sized, facts: CaseFacts) -> float:
        slices = facts.shape[0] if len(size.configuration["patch_size"]) == 2 else 1
        return slices * size.tiles(facts.extent, self.settings.tile_step) * size.speed.tile

    def _decide_unlabelled(self, teacher: Sized, budget: float) -> list[CaseFacts]:
        pool = [facts for facts in self.fingerprint.unlabelled if facts.case.name in self.cohort.unlabelled]
        seconds = np.cumsum([self._predict_seconds(teacher, facts) for facts in pool])
        count = max(int(np.sum(seconds <= budget * PSEUDO_LABEL_SHARE)), 1)
        if count < len(pool):
            reason = f"more would take over {PSEUDO_LABEL_SHARE:.0%} of the budget"
            self._decide("pseudo-labels", f"{count} of {len(pool)} unlabelled scans", reason)
        return pool[:count]

    def _overhead(
        self, sized: dict[str, Sized], unlabelled: list[CaseFacts], experts: int, validates: bool
    ) -> float:
        """Seconds outside the training steps."""
        labelled = self.fingerprint.labelled
        seconds = self.spent + STAGE_SETUP_SECONDS * (len(sized) + experts)
        if TEACHER in sized:
            partial = [facts for facts in labelled if not facts.complete]
            seconds += sum(self._predict_seconds(sized[TEACHER], facts) for facts in partial + unlabelled)
        if validates:
            # Once to choose and once to score the choice; experts together cost about one generalist.
            networks = [*sized.values(), *([sized[ISOTROPIC]] if experts else [])]
            every_case = sum(self._predict_seconds(size, facts) for size in networks for facts in labelled)
            seconds += 2 * every_case / min(self.settings.folds, len(self.cohort.patients))
        return seconds

    def _mirror_axes(self, dimensions: int) -> tuple[int, ...]:
        barred = LEFT_RIGHT_AXIS - (3 - dimensions) if self.dataset.names.sided() else None
        return tuple(axis for axis in range(dimensions) if axis != barred)

    def _recipe(self, name: str, size: Sized, seconds: float, unlabelled: list[CaseFacts]) -> Recipe:
        stages = {
            TEACHER: self.settings.teacher,
            ISOTROPIC: self.settings.student,
            LOCATOR: self.settings.locator,
        }
        given: NetworkSettings = stages[name]
        configuration, step = size.configuration, self.settings.tile_step
        if name == TEACHER:
            patches = sum(f.annotated_slices * size.tiles(f.extent, step) for f in self.fingerprint.labelled)
        else:
            patches = sum(size.tiles(facts.extent, step) for facts in self.fingerprint.labelled + unlabelled)
        recipe = make_recipe(
            given,
            seconds,
            size.speed.step,
            math.ceil(patches / configuration["batch_size"]),
            mirror_axes=self._mirror_axes(len(configuration["patch_size"])),
            deep_supervision=given.deep_supervision
            and "strides" in configuration["architecture"]["arch_kwargs"],
            start="imagenet" if name == TEACHER and self.settings.teacher.weights != "random" else "random",
        )
        role = {TEACHER: "teacher", ISOTROPIC: "generalist", LOCATOR: "locator"}[name]
        choice = (
            f"{configuration['spacing'][0]:g} mm, patch {' x '.join(map(str, configuration['patch_size']))}, "
            f"width {size.width}, batch {configuration['batch_size']}; {_schedule(recipe)}"
        )
        reason = f"{size.speed.step:.2f} s a step, so {format_duration(recipe.expected_seconds)}"
        self._decide(f"{role} ({name})", choice, reason + _limit(recipe, given))
        return recipe

    def _expert_recipe(self, expert: Expert, size: Sized, seconds: float, parent: Recipe) -> Recipe:
        shapes = [
            facts.shapes[expert.label] for facts in self.fingerprint.labelled if expert.label in facts.shapes
        ]
        patches = sum(size.tiles(shape.extent, self.settings.tile_step) for shape in shapes)
        return make_recipe(
            self.settings.expert,
            seconds,
            size.speed.step,
            math.ceil(patches / size.configuration["batch_size"]),
            mirror_axes=self._mirror_axes(3),
            deep_supervision=parent.deep_supervision,
            start="generalist",
            new_head=expert.head == "random",
            parent=parent,
        )

    def _explain_experts(self, recipes: list[Recipe]) -> None:
        longest = max(recipes, key=lambda recipe: recipe.steps)
        head = "the generalist's head" if self.settings.expert.head == "generalist" else "a random head"
        reason = f"{format_duration(sum(recipe.expected_seconds for recipe in recipes))} in all"
        choice = f"{len(recipes)}, each with {head}; up to {_schedule(longest)}"
        self._decide("experts", choice, reason + _limit(longest, self.settings.expert))

    def _explain_mirroring(self, recipes: dict[str, Recipe]) -> None:
        if not any(recipe.mirror_axes for recipe in recipes.values()):
            self._decide("mirroring", "none", "it pays off in long runs only, unless set")
        elif sided := self.dataset.names.sided():
            self._decide("mirroring", "never left to right", f"{', '.join(sided)} name a side")
        else:
            self._decide("mirroring", "along every axis", "no structure names a side")

    def _explain_time(self, expected: float, budget: float) -> None:
        reason = "no budget: a full nnU-Net-length run"
        if budget < math.inf:
            reason = f"the {'budget' if self.budget else 'default budget'} is {format_duration(budget)}"
            reason += ", too little for this data" if expected > 1.05 * budget else ""
        self._decide("expected time", format_duration(expected), f"{reason}; on {self.hardware.name}")

    def _assemble(self, configurations: dict[str, Configuration], pipeline: Pipeline) -> Plans:
        stock = self.fingerprint.for_nnunet()
        reader = (
            "NibabelIOWithReorient" if self.dataset.ending in NIFTI_ENDINGS else "SimpleITKIOWithReorient"
        )
        content = {
            "dataset_name": self.dataset.folder.name,
            "plans_name": plans.PLANS_NAME,
            "original_median_spacing_after_transp": np.median(stock["spacings"], axis=0).tolist(),
            "original_median_shape_after_transp": np.median(stock["shapes_after_crop"], 0)
            .astype(int)
            .tolist(),
            "image_reader_writer": reader,
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "configurations": configurations,
            "experiment_planner_used": "ExperimentPlanner",
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": stock[
                "foreground_intensity_properties_per_channel"
            ],
            "nnseg": pipeline.model_dump(),
        }
        # Through JSON, so that these plans equal the ones read back from the file.
        return Plans(json.loads(json.dumps(content)), pipeline)


def _schedule(recipe: Recipe) -> str:
    return f"{recipe.steps} steps of {recipe.optimizer} at {recipe.learning_rate:g}"


def _limit(recipe: Recipe, given: StageSettings) -> str:
    full = recipe.epochs == given.epochs and given.steps_per_epoch in ("pass", recipe.steps_per_epoch)
    return "; its full length" if full else "; cut to its share of the budget"
