"""From a fingerprint, the hardware and a budget to plans, with a reason for each decision."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nnseg_ext.data.dataset import Dataset
from nnseg_ext.data.formats import nifti
from nnseg_ext.errors import InputError
from nnseg_ext.planning import plans
from nnseg_ext.planning.configurations import Configuration
from nnseg_ext.planning.effects import NNUNETS_OWN
from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.hardware import Hardware
from nnseg_ext.planning.overhead import (
    STAGE_SETUP_SECONDS,
    predict_seconds,
    pseudo_label_seconds,
    validation_seconds,
)
from nnseg_ext.planning.plans import (
    ISOTROPIC,
    LOCATOR,
    REFINER,
    TEACHER,
    Decision,
    Pipeline,
    Plans,
)
from nnseg_ext.planning.scheduler import SEMI_SUPERVISED, Scheduler
from nnseg_ext.planning.settings import (
    MethodName,
    Settings,
    StageSettings,
    changed_keys,
    format_duration,
)
from nnseg_ext.planning.sizing import Sized, Sizer
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.planning.start import Start
from nnseg_ext.planning.structures import judge
from nnseg_ext.planning.unused import unused_settings

CPU_BUDGET = 3600
# Shares of the budget: the most that pseudo-labelling gets, and what training expects and is assured.
PSEUDO_LABEL_SHARE, USUAL_TRAINING_SHARE, MIN_TRAINING_SHARE = 0.15, 0.85, 0.4
ROUND_SHARES = {TEACHER: 0.05, ISOTROPIC: 0.35, LOCATOR: 0.03, "experts": 0.57}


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
    training_only: bool = False
    """The budget is for training and pseudo-labels alone, as a comparison of methods needs."""
    start: Start | None = None
    """Trained networks to go on from."""
    can_validate: bool = True
    """False if the networks to go on from have trained on every labelled patient."""
    decisions: list[Decision] = field(default_factory=list)

    def plan(self) -> Plans:
        settings = self.settings
        method = self._decide_method()
        self._explain_start()
        validates = self._decide_validation()
        compact, experts = self._decide_structures()
        budget = self.budget or (math.inf if self.hardware.is_gpu else CPU_BUDGET)

        stages: dict[str, StageSettings] = {TEACHER: settings.teacher} if self._decide_teacher() else {}
        stages |= {ISOTROPIC: settings.student}
        stages |= {REFINER: settings.refiner} if settings.refine else {}
        stages |= {LOCATOR: settings.locator, "experts": settings.expert} if experts else {}
        shares = self._decide_shares(stages, experts)
        sized = self._size({name: share * budget * USUAL_TRAINING_SHARE for name, share in shares.items()})

        unlabelled = self._decide_unlabelled(sized.get(TEACHER), budget) if method in SEMI_SUPERVISED else []
        overhead = pseudo_label_seconds(sized, self.fingerprint, unlabelled, settings)
        if not self.training_only:
            overhead += self.spent + STAGE_SETUP_SECONDS * (len(sized) + len(experts))
        if validates and not self.training_only:
            overhead += validation_seconds(sized, self.fingerprint, bool(experts), settings)
        training = max(budget - overhead, budget * MIN_TRAINING_SHARE)
        scheduler = Scheduler(
            self.dataset, self.fingerprint, settings, self.hardware, method, self._decide, self.start
        )
        recipes = {
            name: scheduler.network(name, size, shares[name] * training, unlabelled)
            for name, size in sized.items()
        }
        if TEACHER in recipes:
            recipes[ISOTROPIC] = scheduler.trust_less(recipes[ISOTROPIC], recipes[TEACHER])
        configurations = {name: size.configuration for name, size in sized.items()}
        if settings.refine:
            recipes[REFINER] = scheduler.refiner(
                sized[ISOTROPIC], shares[REFINER] * training, recipes[ISOTROPIC]
            )
            configurations[REFINER] = {"inherits_from": ISOTROPIC}
        if experts:
            seconds = shares["experts"] * training
            for name, own, recipe in scheduler.experts(
                experts, sized[ISOTROPIC], seconds, recipes[ISOTROPIC]
            ):
                configurations[name], recipes[name] = own, recipe
        scheduler.explain_mirroring(recipes)
        if unused := unused_settings(settings, stages, method, validates):
            reason = "these plans have no stage, loss or validation for them"
            self._decide("unused settings", ", ".join(unused), reason)
        expected = overhead + sum(recipe.expected_seconds for recipe in recipes.values())
        self._explain_time(expected, budget)

        pipeline = Pipeline(
            seed=settings.seed,
            data_signature=self.dataset.signature(),
            method=method,
            validates=validates,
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
            {name: configurations[name] | {"nnseg": recipe.stored()} for name, recipe in recipes.items()},
            pipeline,
        )

    @cached_property
    def cohort(self) -> Cohort:
        return Cohort.of(self.fingerprint)

    def _decide(self, topic: str, choice: str, reason: str) -> None:
        self.decisions.append(Decision(topic=topic, choice=choice, reason=reason))

    @cached_property
    def method(self) -> MethodName:
        return self.settings.method or ("teacher_student" if self._has_unlabelled else "supervised")

    @property
    def _has_unlabelled(self) -> bool:
        return bool(self.cohort.unlabelled or self.cohort.partial)

    def _decide_method(self) -> MethodName:
        cohort, method, settings = self.cohort, self.method, self.settings
        reason = f"{len(cohort.unlabelled)} unlabelled scans, {len(cohort.partial)} partly labelled"
        if copies := len(self.fingerprint.unlabelled) - len(cohort.unlabelled):
            reason += f"; {copies} copies of other scans left out"
        if method in SEMI_SUPERVISED and not self._has_unlabelled:
            raise InputError(f"The method is {method}, but every slice of every scan is labelled.")
        if method == "nnunet" and settings.student.network not in NNUNETS_OWN:
            raise InputError("The method nnunet trains nnU-Net's own networks: unet, resenc or unet2d.")
        if method == "nnunet" and any(case.note.not_annotated for case in self.dataset.cases.values()):
            raise InputError("The method nnunet would learn unannotated structures as background.")
        if method == "classical" and settings.refine:
            raise InputError("The method classical has no network to refine.")
        choices = {"teacher_student": "teacher and student", "supervised": "supervised generalist"}
        self._decide(
            "method", choices.get(method, method), "set by you or the preset" if settings.method else reason
        )
        return method

    def _decide_teacher(self) -> bool:
        """Whether one is trained. Imported pseudo-labels take its place as far as they go."""
        dataset, cases = self.dataset, [*self.cohort.partial, *self.cohort.unlabelled]
        taught = self.method == "teacher_student"
        if not any(map(dataset.imported, dataset.cases)):
            return taught
        if not taught or not (count := sum(bool(dataset.imported(case)) for case in cases)):
            raise InputError(
                "The imported pseudo-labels would have no effect: they fill in scans that are not fully "
                "labelled, for the method teacher_student. Leave out --pseudo-labels."
            )
        needed = any(map(dataset.needs_teacher, cases))
        reason = (
            "a teacher adds the scans and structures that they lack"
            if needed
            else "they cover all, so no teacher is trained"
        )
        self._decide("pseudo-labels", f"imported for {count} of {len(cases)} scans", reason)
        return needed

    def _explain_start(self) -> None:
        if (start := self.start) is None:
            return
        found = np.all([facts.hounsfield for facts in self.fingerprint.cases], axis=0).tolist()
        if len(found) != len(start.hounsfield) or any(np.greater(start.hounsfield, found)):
            raise InputError(
                f"These scans have other channels or units than {start.title}. Start anew, with --fresh and "
                "no --start-from."
            )
        rows = start.rows(self.dataset.names)
        new = [name for name, label in self.dataset.names.classes.items() if label not in rows]
        reason = f"new to it: {', '.join(new)}" if new else "it knows every structure"
        self._decide("start", f"the weights, sizes and normalisation of {start.title}", reason)

    def _decide_validation(self) -> bool:
        patients, needed = len(self.cohort.patients), self.settings.min_validation_patients
        if patients < needed:
            reason = f"{patients} labelled patients are too few to spare one (that takes {needed})"
            self._decide("validation", "none: all cases train, and every planned stage is kept", reason)
        elif not self.can_validate:
            self._decide(
                "validation",
                "none: all cases train, and every planned stage is kept",
                "earlier rounds trained on every patient",
            )
        else:
            self._decide(
                "validation", "held-out patients choose what is kept", f"{patients} labelled patients"
            )
        return patients >= needed and self.can_validate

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
        experts = [] if self.method == "classical" else experts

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

    def _decide_shares(self, stages: dict[str, StageSettings], experts: list[str]) -> dict[str, float]:
        shares = {name: stage.share for name, stage in stages.items()}
        if (
            self.start
            and experts
            and self.start.has_all(self.dataset.names, experts, teacher=TEACHER in stages)
            # Between drawn slices the teacher has too much to add.
            and not self.cohort.partial
            and not any(key.endswith(".share") for key in changed_keys(self.settings))
        ):
            shares = {name: ROUND_SHARES.get(name, share) for name, share in shares.items()}
            reason = "they go on from their own weights, so they gain nothing from the generalist's time"
            self._decide("shares", "the experts get most of the time", reason)
        return {name: share / sum(shares.values()) for name, share in shares.items()}

    def _size(self, seconds: dict[str, float]) -> dict[str, Sized]:
        sizer = Sizer(
            self.dataset.folder.name,
            self.fingerprint,
            self.settings,
            self.hardware,
            channels=len(self.dataset.description["channel_names"]),
            classes=self.dataset.names.ignore,
            start=self.start,
        )
        sized = {TEACHER: sizer.teacher(seconds[TEACHER])} if TEACHER in seconds else {}
        sized[ISOTROPIC] = sizer.student(seconds[ISOTROPIC])
        if LOCATOR in seconds:
            sized[LOCATOR] = sizer.locator(seconds[LOCATOR], sized[ISOTROPIC])
        if self.method in SEMI_SUPERVISED and any(
            size.configuration["batch_size"] < 2 for name, size in sized.items() if name != TEACHER
        ):
            raise InputError("A batch needs 2 patches or more: one labelled, one unlabelled.")
        return sized

    def _decide_unlabelled(self, teacher: Sized | None, budget: float) -> list[CaseFacts]:
        pool = [facts for facts in self.fingerprint.unlabelled if facts.case.name in self.cohort.unlabelled]
        if teacher is None:
            return pool
        seconds = np.cumsum([predict_seconds(teacher, [facts], self.settings) for facts in pool])
        count = max(int(np.sum(seconds <= budget * PSEUDO_LABEL_SHARE)), 1)
        if count < len(pool):
            reason = f"more would take over {PSEUDO_LABEL_SHARE:.0%} of the budget"
            self._decide("pseudo-labels", f"{count} of {len(pool)} unlabelled scans", reason)
        return pool[:count]

    def _explain_time(self, expected: float, budget: float) -> None:
        reason = "no budget: a full nnU-Net-length run"
        if budget < math.inf:
            reason = f"the {'budget' if self.budget else 'default budget'} is {format_duration(budget)}"
            reason += ", too little for this data" if expected > 1.05 * budget else ""
        self._decide("expected time", format_duration(expected), f"{reason}; on {self.hardware.name}")

    def _assemble(self, configurations: dict[str, Configuration], pipeline: Pipeline) -> Plans:
        stock = self.fingerprint.for_nnunet()
        reader = (
            "NibabelIOWithReorient" if self.dataset.ending in nifti.ENDINGS else "SimpleITKIOWithReorient"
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
            "foreground_intensity_properties_per_channel": self.start.intensities
            if self.start
            else stock["foreground_intensity_properties_per_channel"],
            "nnseg": pipeline.model_dump(),
        }
        # Through JSON, so that these plans equal the ones read back from the file.
        return Plans(json.loads(json.dumps(content)), pipeline)
