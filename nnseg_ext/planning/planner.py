"""From a fingerprint, the hardware and a budget to plans, with a reason for each decision."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.formats import nifti
from nnseg_ext.data.frozen import thawed
from nnseg_ext.errors import InputError
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.catalogue import METHODS, MethodSpec, stage_types
from nnseg_ext.planning.effects import unused
from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.hardware import Hardware
from nnseg_ext.planning.plans import (
    LOCATOR,
    PLANS_NAME,
    Decision,
    Pipeline,
    Plans,
    Recipe,
)
from nnseg_ext.planning.scheduler import Scheduler
from nnseg_ext.planning.settings import Settings, changed_keys, format_duration
from nnseg_ext.planning.sizing import Sized, Sizer
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.planning.start import Start
from nnseg_ext.planning.structures import judge

if TYPE_CHECKING:
    from nnseg_ext.stages.base import Stage

CPU_BUDGET = 3600
# Shares of the budget: what training expects, and what it is assured.
USUAL_TRAINING_SHARE, MIN_TRAINING_SHARE = 0.85, 0.4
# From how much coarser the student is than the scans to the part of their share that experts get.
EXPERT_WORTH = (1.05, 1.5), (0.15, 1)
# A run is hurried past these patients and this share for predicting, or with a small student and few views.
MANY_PATIENTS, MAX_OVERHEAD_SHARE = 12, 0.1
SMALL_WIDTH, SMALL_PATCH, MEMORISING_VIEWS = 16, 32**3, 190
# Building a network, loading its cases and saving it.
STAGE_SETUP_SECONDS = 2.0


@dataclass
class Planner:
    """Shares out the budget. Each stage plans its own part, and can read what those before it decided."""

    dataset: Dataset
    fingerprint: Fingerprint
    settings: Settings
    hardware: Hardware
    budget: float | None = None
    """Seconds for everything. None: an hour on a CPU, no limit on a GPU."""
    spent: float = 0
    """Seconds of the budget that go on reading and preprocessing."""
    training_only: bool = False
    """The budget is for training and pseudo-labels alone, as a comparison of methods needs."""
    start: Start | None = None
    """Trained networks to go on from."""
    validation: list[str] | None = None
    """The validation cases of fold 0, if the folds are made already."""
    refits: bool = False
    """Whether it ends as `nnseg run` does, by training on those too and filling in partial labels."""
    method_reason: str = "set by you or the preset"
    validates: bool = False
    decisions: list[Decision] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)
    unlabelled: list[CaseFacts] = field(default_factory=list)
    """The scans that the method uses."""
    sized: dict[str, Sized] = field(default_factory=dict)
    """By section of the settings."""
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """By configuration."""

    def plan(self) -> Plans:
        plans = self._plan()
        if not self._is_hurried(plans):
            return plans
        reason = (
            "in so little time, teachers and experts cost more than they add. A longer --budget brings them"
        )
        settings = self.settings.model_copy(update={"method": "supervised", "atlas": False})
        anew: dict[str, Any] = {"decisions": [], "unlabelled": [], "sized": {}, "recipes": {}}
        return replace(self, settings=settings, method_reason=reason, **anew)._plan()

    def _is_hurried(self, plans: Plans) -> bool:
        """Whether a run without settings lacks time more than labels, so that a plain U-Net does better."""
        pipeline, chosen = plans.pipeline, set(changed_keys(self.settings)) - {"seed"}
        if not self.refits or chosen or any(map(self.dataset.imported, self.dataset.cases)):
            return False
        # A round keeps its experts. Without validation, only completed labels can tell what to clean up.
        if (self.start and LOCATOR in self.start.networks) or (pipeline.maybe_whole and not self.validates):
            return False
        overhead = (
            pipeline.expected_seconds
            - self.spent
            - sum(own.expected_seconds for own in plans.recipes.values())
        )
        crowded = len(self.cohort.patients) > MANY_PATIENTS and overhead > MAX_OVERHEAD_SHARE * self.seconds
        student = self.sized["student"].configuration
        is_small = student.width <= SMALL_WIDTH and math.prod(student.patch_size) <= SMALL_PATCH
        return crowded or (is_small and not self.lacks_labels)

    @property
    def lacks_labels(self) -> bool:
        """Whether a plain U-Net would see its labels often enough to learn them by heart."""
        size = self.sized["student"]
        return self.views(size.configuration, self.seconds / size.speed.step) >= MEMORISING_VIEWS

    def views(self, network: Configuration, steps: float) -> float:
        """How often so many batches of true labels show each labelled scan."""
        view = np.multiply(network.patch_size, network.spacing)
        tiles = sum(
            np.maximum(facts.extent[-len(view) :] / view, 1).prod() for facts in self.fingerprint.labelled
        )
        return steps * network.batch_size / tiles

    def _plan(self) -> Plans:
        settings, fingerprint = self.settings, self.fingerprint
        self._decide_method()
        self._explain_start()
        validates = self.validates = self._decide_validation()
        compact, maybe_whole, self.experts = self._decide_structures()

        wanted = [kind for kind in stage_types() if kind.is_wanted(self)]
        kinds = {kind.section: kind for kind in wanted if kind.section}
        shares = self._decide_shares(kinds)
        for section, kind in kinds.items():
            seconds = shares[section] * self.seconds * USUAL_TRAINING_SHARE
            self.sized[section] = kind.size(self, settings.section(section), seconds)

        overhead = sum(kind.reserve(self) for kind in wanted)
        if not self.training_only:
            overhead += self.spent + STAGE_SETUP_SECONDS * (len(kinds) + max(len(self.experts) - 1, 0))
        if validates and not self.training_only:
            # Each network runs once on each validation case.
            every_case = sum(self.predict_seconds(size, fingerprint.labelled) for size in self.sized.values())
            overhead += every_case / min(settings.folds, len(self.cohort.patients))
        training = max(self.seconds - overhead, self.seconds * MIN_TRAINING_SHARE)

        configurations = {}
        for section, kind in kinds.items():
            for name, entries, recipe in kind.plan(self, self._given(section), shares[section] * training):
                if kind.takes_pseudo_labels and self.method.reads:
                    recipe = recipe.model_copy(update={"unlabelled_share": self.unlabelled_share})
                configurations[name], self.recipes[name] = entries | {"nnseg": recipe.stored()}, recipe
        self.scheduler.explain_mirroring(self.recipes.values())
        if idle := unused(changed_keys(settings), kinds, self.method, validates):
            self.decide(
                "unused settings", ", ".join(idle), "these plans have no stage, loss or validation for them"
            )
        expected = overhead + sum(recipe.expected_seconds for recipe in self.recipes.values())
        self._explain_time(expected)

        pipeline = Pipeline(
            seed=settings.seed,
            data_signature=self.dataset.signature(),
            method=self.method_name,
            validates=validates,
            unlabelled_limit=len(self.unlabelled),
            largest_component=tuple(compact if settings.largest_component else ()),
            maybe_whole=tuple(maybe_whole),
            experts=tuple(self.experts),
            checks_locator=bool(self.experts),
            class_shares=tuple(fingerprint.class_shares()),
            hounsfield=fingerprint.hounsfield,
            tile_step=settings.tile_step,
            expected_seconds=round(expected),
            decisions=tuple(self.decisions),
        )
        return self._assemble(configurations, pipeline)

    @property
    def seconds(self) -> float:
        return self.budget or (math.inf if self.hardware.is_gpu else CPU_BUDGET)

    @cached_property
    def cohort(self) -> Cohort:
        return Cohort.of(self.fingerprint)

    @cached_property
    def sizer(self) -> Sizer:
        channels, classes = len(self.fingerprint.hounsfield), self.dataset.names.ignore
        marginal = any(
            self.dataset.not_annotated(case) or self.dataset.partial_files(case)
            for case in self.cohort.partial
        )
        return Sizer(
            self.dataset.folder.name,
            self.fingerprint,
            self.hardware,
            channels,
            classes,
            self.start,
            marginal,
            bool(self.budget),
        )

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.dataset, self.fingerprint, self.settings.seed, self.decide, self.start)

    @property
    def method_name(self) -> str:
        has_unlabelled = self.cohort.unlabelled or self.cohort.partial
        return self.settings.method or ("teacher_student" if has_unlabelled else "supervised")

    @property
    def method(self) -> MethodSpec:
        return METHODS[self.method_name]

    @property
    def role(self) -> str:
        """What the user calls the 3D network for all structures."""
        return "student" if self.method.reads == "pseudo_labels" else "generalist"

    @property
    def unlabelled_share(self) -> float:
        """Of the patches. A scan with pseudo-labels is seen no more often than one with labels."""
        if self.settings.unlabelled_share or self.method.reads != "pseudo_labels":
            return self.settings.unlabelled_share or 0.5
        completed = len(self.cohort.partial) + len(self.unlabelled)
        return min(round(completed / (completed + len(self.cohort.labelled)), 4), 0.5)

    @cached_property
    def expert_worth(self) -> float:
        """From 0 to 1. Experts gain little but the detail that the student's grid leaves out."""
        if self.settings.section("expert").zoom:
            return 1
        kind, given = (
            next(kind for kind in stage_types() if kind.section == "student"),
            self.settings.section("student"),
        )
        size = kind.size(self, given, given.share * self.seconds * USUAL_TRAINING_SHARE)
        coarser = np.median(size.configuration.spacing) / np.median(self.fingerprint.spacing)
        return float(np.interp(coarser, *EXPERT_WORTH))

    def _given(self, section: str) -> Any:
        """A stage's settings. A budget lifts the usual limit on its length, or time would be left over."""
        given, length = self.settings.section(section), {f"{section}.epochs", f"{section}.steps_per_epoch"}
        if self.budget and length.isdisjoint(changed_keys(self.settings)):
            return given.model_copy(update={"epochs": sys.maxsize})
        return given

    def decide(self, topic: str, choice: str, reason: str) -> None:
        self.decisions.append(Decision(topic=topic, choice=choice, reason=reason))

    def predict_seconds(self, size: Sized, scans: Sequence[CaseFacts]) -> float:
        return size.scan_tiles(scans, self.settings.tile_step) * size.speed.tile

    def _decide_method(self) -> None:
        cohort, name = self.cohort, self.method_name
        reason = f"{len(cohort.unlabelled)} unlabelled scans, {len(cohort.partial)} partly labelled"
        if copies := len(self.fingerprint.unlabelled) - len(cohort.unlabelled):
            reason += f"; {copies} copies of other scans left out"
        if self.method.reads:
            if not (cohort.unlabelled or cohort.partial):
                raise InputError(f"The method is {name}, but every slice of every scan is labelled.")
            self.unlabelled = [f for f in self.fingerprint.unlabelled if f.case.name in cohort.unlabelled]
        self.decide(
            "method",
            self.method.title or name,
            self.method_reason if self.settings.method else reason,
        )

    def _explain_start(self) -> None:
        if (start := self.start) is None:
            return
        found = self.fingerprint.hounsfield
        if len(found) != len(start.hounsfield) or any(np.greater(start.hounsfield, found)):
            raise InputError(
                f"These scans have other channels or units than {start.title}. Start anew, with --fresh and "
                "no --start-from."
            )
        rows = start.rows(self.dataset.names)
        new = [name for name, label in self.dataset.names.classes.items() if label not in rows]
        reason = f"new to it: {', '.join(new)}" if new else "it knows every structure"
        self.decide("start", f"the weights, sizes and normalisation of {start.title}", reason)

    def _decide_validation(self) -> bool:
        cohort, settings = self.cohort, self.settings
        patients, needed, cases = len(cohort.patients), settings.min_validation_patients, self.validation
        if patients < needed:
            reason = f"{patients} labelled patients are too few to spare one (that takes {needed})"
        elif cohort.can_score(
            cohort.validation_splits(settings.folds, needed)[0]["val"] if cases is None else cases
        ):
            self.decide(
                "validation", "held-out patients choose what is kept", f"{patients} labelled patients"
            )
            return True
        elif not any(any(own.values()) for own in cohort.outlines.values()):
            reason = "strokes cannot score a result, as false structures lie where nobody drew"
        elif cases == []:
            reason = "every patient has trained in an earlier round, or cannot be spared"
        else:
            reason = "the patients that can be spared have too few slices to tell anything"
        self.decide("validation", "none: all cases train, and every planned stage is kept", reason)
        return False

    def _decide_structures(self) -> tuple[list[str], list[str], list[str]]:
        """The structures that are one piece in a stable place, that may be, and that get an expert."""
        names, settings = self.dataset.names, self.settings
        shapes = [facts.shapes for facts in self.fingerprint.labelled]
        verdicts = {name: judge(label, shapes) for name, label in names.classes.items()}
        compact = [name for name, verdict in verdicts.items() if verdict.compact]
        reasons = {name: verdict.reason for name, verdict in verdicts.items()}
        asks = (
            (self.method.reads == "pseudo_labels" or self.validates)
            and settings.largest_component
            and settings.compact is None
        )
        maybe_whole = [name for name, verdict in verdicts.items() if verdict.maybe_whole and asks]
        if settings.compact is not None:
            compact, reasons = names.select(settings.compact), dict.fromkeys(reasons, "set by you")
        experts = compact if settings.experts is None else names.select(settings.experts)
        drawn = [name for name, label in names.classes.items() if any(label in case for case in shapes)]
        if unfit := [name for name in experts if name not in compact or name not in drawn]:
            raise InputError(
                f"{', '.join(unfit)}: an expert needs an annotated structure that is in `compact`."
            )
        experts = [name for name in names.structures if name in experts and settings.atlas]
        experts = experts if self.method.trainer else []

        groups: dict[tuple[str, str], list[str]] = {}
        for name, reason in reasons.items():
            rules = ["atlas", "expert"] if name in experts else []
            rules += ["largest component"] if name in compact and settings.largest_component else []
            rules += ["largest component, if it turns out to be one piece"] * (name in maybe_whole)
            groups.setdefault(
                (", ".join(rules) or "no atlas, expert or largest component", reason), []
            ).append(name)
        for (choice, reason), members in groups.items():
            self.decide("structures", f"{', '.join(members)}: {choice}", reason)
        return compact, maybe_whole, experts

    def _decide_shares(self, kinds: dict[str, type["Stage"]]) -> dict[str, float]:
        shares = {
            section: kind.share(self, self.settings.section(section)) for section, kind in kinds.items()
        }
        for key in changed_keys(self.settings):
            if (section := key.removesuffix(".share")) in shares:
                shares[section] = self.settings.section(section).share
        if (
            self.start
            and self.experts
            and self.expert_worth == 1
            and self.start.knows_all(self.dataset.names)
            and all(kind.goes_on(self, self.start) for kind in kinds.values())
            # Between drawn slices the teacher has too much to add.
            and not self.cohort.partial
            and not any(key.endswith(".share") for key in changed_keys(self.settings))
        ):
            shares = {section: kinds[section].round_share or share for section, share in shares.items()}
            reason = f"they go on from their own weights, so they gain nothing from the {self.role}'s time"
            self.decide("shares", "the experts get most of the time", reason)
        return {section: share / sum(shares.values()) for section, share in shares.items()}

    def _explain_time(self, expected: float) -> None:
        reason = "no budget: a full nnU-Net-length run"
        if self.seconds < math.inf:
            reason = f"the {'budget' if self.budget else 'default budget'} is {format_duration(self.seconds)}"
            reason += ", too little for this data" if expected > 1.05 * self.seconds else ""
        self.decide("expected time", format_duration(expected), f"{reason}; on {self.hardware.name}")

    def _assemble(self, configurations: dict[str, Any], pipeline: Pipeline) -> Plans:
        stock = self.fingerprint.for_nnunet()
        reader = (
            "NibabelIOWithReorient" if self.dataset.ending in nifti.ENDINGS else "SimpleITKIOWithReorient"
        )
        content = {
            "dataset_name": self.dataset.folder.name,
            "plans_name": PLANS_NAME,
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
            "foreground_intensity_properties_per_channel": (self.start or self.fingerprint).intensities,
            "nnseg": pipeline.model_dump(),
        }
        # Through JSON, so that these plans equal the ones read back from the file.
        return Plans.parse(thawed(content), PLANS_NAME)
