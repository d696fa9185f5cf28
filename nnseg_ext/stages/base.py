"""What a stage declares. Job order, staleness, sharing, the model folder and the report follow from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from nnseg_ext.planning.settings import StageSettings

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    import torch

    from nnseg_ext.atlas.atlas import Atlas
    from nnseg_ext.data.volumes import Volume
    from nnseg_ext.inference.folder import Trained
    from nnseg_ext.inference.model import Labeller
    from nnseg_ext.inference.segmenter import Options
    from nnseg_ext.planning.planner import Planner
    from nnseg_ext.planning.plans import Plans, Recipe
    from nnseg_ext.planning.sizing import Sized
    from nnseg_ext.planning.start import Start
    from nnseg_ext.stages.network import NetworkStage
    from nnseg_ext.training.fold import Fold

Planned = Iterator[tuple[str, dict[str, Any], "Recipe"]]
"""Configurations: each one's name, its entries in the plans, and its recipe."""


@dataclass(frozen=True, eq=False)
class View:
    """Labels over a scan, in three planes through a point."""

    caption: str
    scan: Volume
    classes: np.ndarray
    point: Sequence[int]
    opacity: np.ndarray | None = None


@dataclass(frozen=True)
class Section:
    """A stage's part of the training report."""

    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1
    views: Sequence[View] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    """One stage of one fold. This kind trains no network, and works only when a later stage needs it."""

    fold: Fold
    name: str

    title: ClassVar[str]
    """What the user calls it."""
    section: ClassVar[str | None] = None
    """Of the settings. A stage with one gets a share of the budget, and plans configurations."""
    settings_type: ClassVar[type[StageSettings]] = StageSettings
    round_share: ClassVar[float | None] = None
    """Its share in a round where every stage goes on from its own weights."""
    takes_pseudo_labels: ClassVar[bool] = False
    trains: ClassVar[bool] = False
    is_base: ClassVar[bool] = False
    """Whether it can label every structure in a model. Without validation, the last such stage does."""
    has_atlas: ClassVar[bool] = False

    # Planning.

    @classmethod
    def is_wanted(cls, planner: Planner) -> bool:
        return True

    @classmethod
    def share(cls, planner: Planner, given: Any) -> float:
        """Of the budget, unless the user sets one. All are scaled to add up to 1. `given` is its section."""
        return given.share

    @classmethod
    def size(cls, planner: Planner, given: Any, seconds: float) -> Sized:
        """Its network and grid for about that long. By default the generalist's."""
        return planner.sized["student"]

    @classmethod
    def reserve(cls, planner: Planner) -> float:
        """The seconds that it takes outside training. All networks are sized by now."""
        return 0

    @classmethod
    def plan(cls, planner: Planner, given: Any, seconds: float) -> Planned:
        raise NotImplementedError

    @classmethod
    def goes_on(cls, planner: Planner, start: Start) -> bool:
        """Whether `start` lacks none of its weights."""
        return True

    # What follows from the plans alone, and so also holds for a stored model.

    @classmethod
    def names(cls, plans: Plans) -> list[str]:
        """Of the stages of this kind that the plans have."""
        raise NotImplementedError

    @classmethod
    def reads_unlabelled(cls, plans: Plans, name: str) -> bool:
        """Whether unlabelled scans are preprocessed onto its grid."""
        return cls.takes_pseudo_labels

    @classmethod
    def weights_to_predict(cls, name: str) -> list[str]:
        """The configurations whose weights a model must hold to use this stage."""
        return []

    @classmethod
    def load(cls, trained: Trained, name: str, options: Options) -> Labeller:
        return trained.segmenter(name, options)

    # Its work.

    @property
    def role(self) -> str:
        return self.title

    @property
    def needs(self) -> list[str]:
        """The stages whose results it reads."""
        return []

    @property
    def owner(self) -> str:
        """The plans that make it. In a study, others with an equal stage use their result."""
        return self.fold.plans.name

    @property
    def record(self) -> Path:
        """For the store of artifacts."""
        return self.fold.records / self.name

    def identity(self) -> Any:
        """All that decides its result, beside the data and the stages that it needs."""
        return None

    def result(self) -> dict[str, Any]:
        """Changes with its result, by the words that tell the user so. Later stages' keys hold it."""
        return self.needed_results()

    def needed_results(self) -> dict[str, Any]:
        return {what: value for need in self.needs for what, value in self.fold.stages[need].result().items()}

    def needed_networks(self) -> Iterator[NetworkStage]:
        """Those that it reads, itself or through stages that train none."""
        for need in self.needs:
            stage = self.fold.stages[need]
            yield from [self.fold.networks[need]] if stage.trains else stage.needed_networks()

    def is_current(self) -> bool:
        """Otherwise it works, whether or not a later stage needs it."""
        return True

    def fetch(self) -> None:
        """Download what its work needs, before that is queued: a cluster's nodes are often offline."""

    def shards(self, width: int) -> int:
        """Into how many jobs its work splits, where `width` can run at once."""
        return 1

    def work(self, shard: int, shards: int, device: torch.device) -> None:
        """It must do no harm when it is run again."""
        self.atlas(device)

    def atlas(self, device: torch.device) -> Atlas | None:
        return None

    def seconds(self) -> float:
        """How long its work took, where that counts as training."""
        return 0

    def report(self, device: torch.device) -> Section | None:
        return None
