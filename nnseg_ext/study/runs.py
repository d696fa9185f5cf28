"""A study's runs: their plans, and the stages that they share."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from nnseg_ext.data.files import digest
from nnseg_ext.errors import InputError
from nnseg_ext.networks.catalogue import NETWORKS, Unpadded, is_nnunets
from nnseg_ext.planning.catalogue import METHODS
from nnseg_ext.planning.fingerprint import Fingerprint
from nnseg_ext.planning.hardware import Hardware, RememberedHardware
from nnseg_ext.planning.plan import describe
from nnseg_ext.planning.planner import Planner
from nnseg_ext.planning.plans import ISOTROPIC, TEACHER, Plans
from nnseg_ext.planning.settings import Settings, load_settings
from nnseg_ext.planning.splits import Cohort
from nnseg_ext.stages.base import Stage
from nnseg_ext.study.cohorts import Cohorts, Part
from nnseg_ext.study.spec import Variant, variants
from nnseg_ext.training.fold import Fold


@dataclass(frozen=True)
class StudyRun:
    variant: Variant
    seed: int
    part: Part
    cohort: Cohort
    fold: Fold
    settings: Settings

    @property
    def stages(self) -> dict[str, Stage]:
        stages = self.fold.stages
        return {TEACHER: stages[TEACHER]} if self.variant.method.stage == "teacher" else stages

    @property
    def shared(self) -> list[Stage]:
        """Those that an earlier run trains."""
        return [stage for stage in self.stages.values() if stage.owner != self.fold.plans.name]

    @property
    def own_seconds(self) -> float:
        """Expected, for what no earlier run trains."""
        plans = self.fold.plans
        seconds = {name: recipe.expected_seconds for name, recipe in plans.recipes.items()}
        own = self.stages.keys() - {stage.name for stage in self.shared}
        pseudo_labels = plans.pipeline.expected_seconds - sum(seconds.values()) if TEACHER in own else 0
        return sum(seconds.get(name, 0) for name in own) + max(pseudo_labels, 0)


@dataclass
class RunPlanner:
    cohorts: Cohorts
    hardware: Hardware
    _owners: dict[str, str] = field(default_factory=dict)
    """From what a stage is made of to the first plans that train it."""

    def runs(self) -> Iterator[StudyRun]:
        spec, workspace = self.cohorts.spec, self.cohorts.workspace
        hardware = RememberedHardware(self.hardware, self.cohorts.out / "work" / "speeds", anywhere=True)

        def planner(part: Part, fingerprint: Fingerprint, settings: Settings) -> Planner:
            return Planner(part.dataset, fingerprint, settings, hardware, spec.seconds, training_only=True)

        @cache
        def prepared(labels: Any, folds: int, index: int) -> tuple[Part, Fingerprint, Plans]:
            part = self.cohorts.part(labels, folds, index)
            fingerprint = describe(part.dataset, workspace.preprocessed / part.dataset.folder.name)
            with workspace.activated():
                plans = planner(part, fingerprint, load_settings(spec.preset, spec.set)).plan()
            return part, fingerprint, plans

        for seed in spec.seeds:
            for variant in variants(spec):
                for index in range(variant.folds or 1):
                    part, fingerprint, common = prepared(variant.labels, variant.folds, index)
                    settings = self._settings(variant, seed, common)
                    try:
                        with workspace.activated():
                            own = planner(part, fingerprint, settings)
                            plans = own.plan()
                        if variant.method.stage == "teacher" and TEACHER not in plans.configurations:
                            raise InputError("It asks for the teacher, but there is nothing to pseudo-label.")
                    except InputError as error:
                        raise InputError(f"{variant.name}: {error}") from error
                    fold = Fold(workspace, plans, 0 if spec.select else "all")
                    yield self._share(StudyRun(variant, seed, part, own.cohort, fold, settings))

    def _settings(self, variant: Variant, seed: int, plans: Plans) -> Settings:
        """Unless it says otherwise, a method gets the study's spacing, patch, deformation and width."""
        spec, common = self.cohorts.spec, plans.configurations[ISOTROPIC]
        preset, overrides = (
            variant.method.preset or spec.preset,
            [*spec.set, *variant.overrides, f"seed={seed}"],
        )
        own = load_settings(preset, overrides)
        network = NETWORKS[own.section("student").network]
        # Slice networks and the unpadded U-Net size their patches in ways of their own.
        own_patch = isinstance(network.layout, Unpadded) or (
            network.dimensions == 2 and not network.is_nnunets
        )
        if variant.method.preset or own_patch or len(common.patch_size) < 3:
            return own
        pinned = [f"student.patch={list(common.patch_size)}"]
        pinned += [f"spacing={common.spacing[0]}"] * (len(set(common.spacing)) == 1)
        if not (own.method and METHODS[own.method].stock_recipe):
            pinned.append(f"student.distort={str(plans.recipes[ISOTROPIC].distort).lower()}")
        if network.is_nnunets and is_nnunets(common):
            pinned.append(f"student.width={common.width}")
        return load_settings(preset, [*pinned, *overrides])

    def _share(self, run: StudyRun) -> StudyRun:
        """The run with plans of its own name, which point to the data and the stages of earlier runs."""
        fold, content = run.fold, run.fold.plans.to_json()
        name = content["plans_name"] = f"plans{digest([run.variant.name, run.seed])[:10]}"
        for configuration, own in content["configurations"].items():
            if "data_identifier" in own:
                own["data_identifier"] = f"nnseg_{fold.store(configuration).signature}"
        lineages: dict[str, str] = {}
        for stage in run.stages.values():
            needs = [lineages[need] for need in stage.needs]
            lineage = lineages[stage.name] = digest([fold.dataset_name, stage.identity(), needs])
            if stage.trains:
                content["configurations"][stage.name]["trained_by"] = self._owners.setdefault(lineage, name)
        return replace(run, fold=replace(fold, plans=Plans.parse(content, name)))
