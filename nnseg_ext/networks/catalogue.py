"""Each network in one entry: how it is built, sized, started and optimised."""

from dataclasses import dataclass, replace
from typing import Literal

from nnseg_ext.networks import unpadded_unet
from nnseg_ext.networks.configuration import Configuration

SWIN_T, R50_VIT = "swin_tiny_patch4_window7_224.ms_in1k", "vit_base_r50_s16_224.orig_in21k"
REVISIONS = {SWIN_T: "4cc3a7275b50b53a7bec45f32c236ebe64227cff"}


@dataclass(frozen=True)
class Sizes:
    """What a network with a fixed number of levels can take. Its class gets `size` and `width`."""

    edge_multiple: int
    longest_edge: int
    """At least. Normalising takes more than one voxel at the bottom."""
    width_multiple: int
    published_width: int


@dataclass(frozen=True)
class Unpadded:
    """A network that gives nothing for the rim of its patch. Its class gets `width`."""

    halo: int
    patch: tuple[int, int, int]
    edges: range


@dataclass(frozen=True)
class NetworkSpec:
    path: str
    """Of its class. A model may name no other, as that could be a function that runs code."""
    layout: Sizes | Unpadded | Literal["plain", "residual"]
    """The last two are nnU-Net's own, which its planner lays out and which have deep supervision."""
    dimensions: int = 3
    stages: tuple[str, ...] = ("student",)
    """Those that may choose it."""
    transformer: bool = False
    """A U-Net's learning rate would derail it."""
    teacher_optimizer: Literal["muon", "adamw"] = "adamw"
    """nnU-Net's SGD makes Swin networks diverge."""
    imagenet: str | None = None
    """The timm model that it can start from."""
    window: bool = False
    extra: str | None = None
    """The optional package that it needs."""

    @property
    def is_nnunets(self) -> bool:
        return isinstance(self.layout, str)


_NNUNET, _OWN = "dynamic_network_architectures.architectures.unet", "nnseg_ext.networks"
_SWIN = NetworkSpec(
    f"{_OWN}.swin_unet.SwinUNet", Sizes(32, 32, 3, 96), 2, ("teacher", "student"), True, "adamw", SWIN_T, True
)
_TEACHER = replace(_SWIN, stages=("teacher",))


def _monai(name: str, sizes: Sizes) -> NetworkSpec:
    return NetworkSpec(f"{_OWN}.transformers3d.{name}", sizes, transformer=True, extra="monai")


NETWORKS = {
    "unet": NetworkSpec(f"{_NNUNET}.PlainConvUNet", "plain"),
    "resenc": NetworkSpec(f"{_NNUNET}.ResidualEncoderUNet", "residual"),
    "unet2d": NetworkSpec(f"{_NNUNET}.PlainConvUNet", "plain", dimensions=2),
    "unpadded": NetworkSpec(
        f"{_OWN}.unpadded_unet.UnpaddedUNet",
        Unpadded(unpadded_unet.HALO, (116, 132, 132), unpadded_unet.EDGES),
    ),
    "swin_light": replace(_TEACHER, path=f"{_OWN}.swin_light.LightSwinUNet", teacher_optimizer="muon"),
    "swin": _SWIN,
    "transunet": replace(
        _TEACHER,
        path=f"{_OWN}.transunet.TransUNet",
        layout=Sizes(16, 32, 3, 96),
        imagenet=R50_VIT,
        window=False,
    ),
    "utnet": NetworkSpec(f"{_OWN}.utnet.UTNet", Sizes(16, 32, 4, 32), 2, ("teacher",), transformer=True),
    "swin3d": _monai("SwinUNet3D", Sizes(32, 32, 3, 96)),
    "swinunetr": _monai("SwinUNETR", Sizes(32, 64, 12, 48)),
    "unetr": _monai("UNETR", Sizes(16, 16, 1, 16)),
}


def network_name(configuration: Configuration) -> str | None:
    """None for a class that is not in the catalogue."""
    own = configuration.architecture.network_class_name, len(configuration.patch_size)
    names = [name for name, spec in NETWORKS.items() if spec.path == own[0]]
    return max(names, key=lambda name: NETWORKS[name].dimensions == own[1], default=None)


def is_nnunets(configuration: Configuration) -> bool:
    return (name := network_name(configuration)) is not None and NETWORKS[name].is_nnunets
