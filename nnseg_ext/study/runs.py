"""A study's runs: their plans, and the stages that they share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from nnseg_ext.data.files import digest
from nnseg_ext.errors import InputError
from nnseg_ext.planning.effects import NNUNETS_OWN
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.hardware import Hardware, RememberedHardware
from nnseg_ext.planning.plan import describe
from nnseg_ext.planning.planner import Planner
from nnseg_ext.planning.plans import ISOTROPIC, TEACHER, Plans
from nnseg_ext.planning.settings import Settings, load_settings
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.study.cohorts import Cohorts, Part
from nnseg_ext.study.spec import Variant, variants
from nnseg_ext.training.fold import Fold


@dataclass(frozen=True)
class Run:
    variant: Variant
    seed: int
    part: Part
    cohort: Cohort
    fold: Fold
    settings: Settings

    @property
    def stages(self) -> list[str]:
        return [TEACHER] if self.variant.method.stage == "teacher" else list(self.fold.stages)

    @property
    def own_seconds(self) -> float:
        """Expected, for what no earlier run trains."""
        plans = self.fold.plans
        seconds = {stage: plans.recipe(stage).expected_seconds for stage in self.fold.stages}
        own = [stage for stage in self.stages if self.fold.owner(stage) == plans.name]
        pseudo_labels = plans.pipeline.expected_seconds - sum(seconds.values()) if TEACHER in own else 0
        return sum(seconds[stage] for stage in own) + max(pseudo_labels, 0)


@dataclass
class RunPlanner:
    cohorts: Cohorts
    hardware: Hardware
    _owners: dict[str, str] = field(default_factory=dict)
    """From what a stage is made of to the first plans that train it."""

    def runs(self) -> Iterator[Run]:
        spec, workspace = self.cohorts.spec, self.cohorts.workspace
        hardware = RememberedHardware(self.hardware, self.cohorts.out / "work" / "speeds", anywhere=True)

        def planner(part: Part, fingerprint: Fingerprint, settings: Settings) -> Planner:
            return Planner(part.dataset, fingerprint, settings, hardware, spec.seconds, training_only=True)

        @cache
        def prepared(labels: Any, folds: int, index: int) -> tuple[Part, Fingerprint, dict[str, Any]]:
            part = self.cohorts.part(labels, folds, index)
            fingerprint = describe(part.dataset, workspace.preprocessed / part.dataset.folder.name)
            with workspace.activated():
                plans = planner(part, fingerprint, load_settings(spec.preset, spec.set)).plan()
            return part, fingerprint, plans.configuration(ISOTROPIC)

        for seed in spec.seeds:
            for variant in variants(spec):
                for index in range(variant.folds or 1):
                    part, fingerprint, common = prepared(variant.labels, variant.folds, index)
                    settings = self._settings(variant, seed, common)
                    try:
                        with workspace.activated():
                            own = planner(part, fingerprint, settings)
                            plans = own.plan()
                        if variant.method.stage == "teacher" and not plans.pipeline.taught:
                            raise InputError("It asks for the teacher, but there is nothing to pseudo-label.")
                    except InputError as error:
                        raise InputError(f"{variant.name}: {error}") from error
                    plans.content["plans_name"] = f"plans{digest([variant.name, seed])[:10]}"
                    fold = Fold(workspace, plans, 0 if spec.select else "all")
                    run = Run(variant, seed, part, own.cohort, fold, settings)
                    self._share(run, plans)
                    yield run

    def _settings(self, variant: Variant, seed: int, common: dict[str, Any]) -> Settings:
        """Unless it says otherwise, a method gets the study's common spacing, patch, bends and width."""
        spec = self.cohorts.spec
        preset, overrides = (
            variant.method.preset or spec.preset,
            [*spec.set, *variant.overrides, f"seed={seed}"],
        )
        own = load_settings(preset, overrides)
        network, sizes = own.student.network, common["architecture"]["arch_kwargs"]
        if variant.method.preset or network in ("swin", "unpadded") or len(common["patch_size"]) < 3:
            return own
        pinned = [
            f"spacing={common['spacing'][0]}",
            f"student.patch={common['patch_size']}",
        ]
        if own.method != "nnunet":
            pinned.append(f"student.distort={str(common['nnseg']['distort']).lower()}")
        if network in NNUNETS_OWN and "features_per_stage" in sizes:
            pinned.append(f"student.width={sizes['features_per_stage'][0]}")
        return load_settings(preset, [*pinned, *overrides])

    def _share(self, run: Run, plans: Plans) -> None:
        fold, configurations = run.fold, plans.content["configurations"]
        for name, own in configurations.items():
            if "data_identifier" in own:
                own["data_identifier"] = f"nnseg_{fold.store(name).signature}"
        lineages: dict[str, str] = {}
        for stage in run.stages:
            needs = [lineages[need] for need in fold.needs(stage)]
            taught = [plans.pipeline.unlabelled_limit, plans.pipeline.largest_component] * (
                TEACHER in fold.needs(stage)
            )
            lineages[stage] = digest(
                [
                    fold.dataset_name,
                    fold.stages[stage],
                    fold.settings_signature(stage),
                    fold.weights_signature(stage),
                    needs,
                    taught,
                ]
            )
            configurations[stage]["trained_by"] = self._owners.setdefault(lineages[stage], plans.name)
