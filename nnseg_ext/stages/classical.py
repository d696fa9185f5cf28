"""The method without a network: every structure's atlas map and usual intensities."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.atlas.build import AtlasCase, build_atlas
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Box
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.labelling import Claim, Labelling, Receiver, fuse, spread
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.planning.plans import ISOTROPIC
from nnseg_ext.planning.preprocessing import Prepared, Preprocessor
from nnseg_ext.progress import track
from nnseg_ext.stages.atlas import atlas_cases, organs_of
from nnseg_ext.stages.base import Planned, Stage
from nnseg_ext.stages.student import Student, StudentSettings

if TYPE_CHECKING:
    from nnseg_ext.inference.folder import Trained
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.plans import Plans
    from nnseg_ext.planning.sizing import Sized

MIN_DEVIATION = 0.05


class Classical(Stage):
    """It takes the generalist's place, with its settings and its grid."""

    title, section, settings_type = "generalist", "student", StudentSettings
    is_base = has_atlas = True

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        return planner.method.trainer is None

    @classmethod
    def size(cls, planner: Planner, given: StudentSettings, seconds: float) -> Sized:
        return Student.size(planner, given, seconds)

    @classmethod
    def plan(cls, planner: Planner, given: StudentSettings, seconds: float) -> Planned:
        size = planner.sized["student"]
        planner.decide("atlases", size.configuration.resolution, "the spacing that a network would get")
        recipe = planner.scheduler.network(ISOTROPIC, given, size, seconds, patches=1)
        yield (
            ISOTROPIC,
            size.configuration.to_json(),
            recipe.model_copy(update={"expected_seconds": 0, "mirror_axes": ()}),
        )

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        return [] if Student.names(plans) else [ISOTROPIC]

    @classmethod
    def load(cls, trained: Trained, name: str, options: Options) -> AtlasLabeller:
        assert trained.atlas is not None
        return AtlasLabeller(
            Preprocessor(trained.plans.configurations[name], trained.plans.intensities), trained.atlas
        )

    def atlas(self, device: torch.device) -> Atlas:
        fold = self.fold
        if not (complete := atlas_cases(fold)[0]):
            raise InputError("The method classical needs scans that are labelled on every slice.")
        cases, intensities = [], defaultdict(list)
        for name in track(complete, "Atlas"):
            case = fold.store(ISOTROPIC).load(name)
            organs, image = organs_of(case, list(fold.dataset.names.classes.values())), case.image[0]
            cases.append(AtlasCase(organs, organs, trusted=True))
            for label, voxels in case.structures.items():
                intensities[label].append(image[tuple(voxels.T)])
        spacing = fold.plans.configurations[ISOTROPIC].voxel_edge
        usual = {
            label: np.array([np.median(values := np.concatenate(samples)), max(values.std(), MIN_DEVIATION)])
            for label, samples in intensities.items()
        }
        return replace(build_atlas(cases, spacing, slack=spacing), intensities=usual)


@dataclass(frozen=True)
class AtlasLabeller:
    preprocessor: Preprocessor
    atlas: Atlas
    device: torch.device = CPU

    def prepare(self, scan: Volume, home: torch.device = CPU) -> Prepared:
        return self.preprocessor.prepare(scan)

    def labelling(
        self,
        prepared: Prepared,
        box: Box | None,
        wanted: dict[int, str],
        soft: bool,
        receive: Receiver | None,
    ) -> Labelling:
        """It looks at the first channel only."""
        from nnseg_ext.atlas.classical import segment_organs  # Loads parts of SciPy that are slow to.

        frame, claims = prepared.frame, []
        for outline in segment_organs(prepared.image[0].numpy(), frame, self.atlas):
            if outline.label in wanted:
                fine, target = frame.to_scan(torch.from_numpy(outline.probability)[None], outline.box)
                claims.append(Claim(outline.label, target, fine[0].numpy()))
        if receive:
            for label, name in wanted.items():
                receive(name, spread((claim for claim in claims if claim.label == label), frame.scan_shape))
        fuse(result := Labelling.empty(frame.scan_shape), (), claims)
        return result
