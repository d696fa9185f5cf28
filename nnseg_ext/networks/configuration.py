"""One configuration of an nnU-Net plans file, with what it inherits filled in."""

from statistics import geometric_mean
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from nnseg_ext.data.frozen import Strict, frozen

ExpertStart = Literal["generalist", "new_head", "random"]


class Architecture(Strict):
    network_class_name: str
    arch_kwargs: Any
    imports: tuple[str, ...] = Field(alias="_kw_requires_import")
    """The arguments that name a class."""


class Expert(Strict):
    organ: str
    label: int
    start: ExpertStart


class Configuration(Strict):
    """Entries that only nnU-Net reads pass through in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    architecture: Architecture
    patch_size: tuple[int, ...]
    spacing: tuple[int | float, ...]
    """A 2D configuration names two, and keeps the native slices."""
    normalization_schemes: tuple[str, ...]
    use_mask_for_norm: tuple[bool, ...]
    preprocessor_name: str
    batch_size: int = 2
    median_image_size_in_voxels: tuple[int | float, ...] = ()
    data_identifier: str = ""
    halo: int = 0
    """Voxels on each side of a patch for which the network gives nothing."""
    expert: Expert | None = None

    @model_validator(mode="before")
    @classmethod
    def _freeze(cls, content: Any) -> Any:
        return frozen(content)

    @property
    def width(self) -> int:
        arguments = self.architecture.arch_kwargs
        return arguments.get("width") or arguments["features_per_stage"][0]

    @property
    def voxel_edge(self) -> float:
        """In mm: that of a cube as large as its voxel."""
        return round(geometric_mean(self.spacing), 6)

    @property
    def resolution(self) -> str:
        edges = self.spacing if len(set(self.spacing)) > 1 else self.spacing[:1]
        return f"{' x '.join(f'{mm:g}' for mm in edges)} mm"

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def updated(self, **entries: Any) -> "Configuration":
        return Configuration.model_validate(self.to_json() | entries)
