"""The locator: a coarse U-Net that tells the atlas where the organs are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nnseg_ext.planning.plans import LOCATOR
from nnseg_ext.planning.settings import (
    NetworkSettings,
    Spacing,
)
from nnseg_ext.stages.base import Planned
from nnseg_ext.stages.network import NetworkStage
from nnseg_ext.stages.student import with_room_for_unlabelled

if TYPE_CHECKING:
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.sizing import Sized

# As the generalist's ladder of sizes, and the share of a median scan that a patch must show.
LADDER = ((8, 24**3, 0), (8, 32**3, 400), (16, 32**3, 800), (16, 48**3, 2000), (16, 64**3, 4000))
MIN_VIEW = 0.25


class LocatorSettings(NetworkSettings):
    spacing: Spacing | None = None


class Locator(NetworkStage):
    title = section = "locator"
    configuration, trainer = LOCATOR, "nnUNetTrainerLocator"
    settings_type, round_share, takes_pseudo_labels = LocatorSettings, 0.03, True

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        return bool(planner.experts)

    @classmethod
    def share(cls, planner: Planner, given: LocatorSettings) -> float:
        return given.share * planner.expert_worth**0.5

    @classmethod
    def size(cls, planner: Planner, given: LocatorSettings, seconds: float) -> Sized:
        finest = 2 * planner.sized["student"].configuration.voxel_edge
        rungs = planner.sizer.unet_rungs(LOCATOR, given, given.spacing, LADDER, MIN_VIEW, finest)
        return with_room_for_unlabelled(
            planner, planner.sizer.choose(LOCATOR, given, given.spacing, rungs, seconds)
        )

    @classmethod
    def plan(cls, planner: Planner, given: LocatorSettings, seconds: float) -> Planned:
        size = planner.sized[cls.title]
        patches = size.scan_tiles(
            planner.fingerprint.labelled + planner.unlabelled, planner.settings.tile_step
        )
        recipe = planner.scheduler.network(LOCATOR, given, size, seconds, patches)
        planner.scheduler.explain(f"locator ({LOCATOR})", given, size, recipe)
        yield LOCATOR, size.configuration.to_json(), recipe
