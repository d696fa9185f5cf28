"""Which settings can take effect. One that the network or the method has no use for is refused."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnseg_ext.planning.settings import Settings

WITH_IMAGENET = ("swin", "swin_light", "transunet")
WITH_WINDOW = ("swin", "swin_light")
NNUNETS_OWN = ("unet", "resenc", "unet2d")
PSEUDO_LABEL_KEYS = ("pseudo_weight", "pseudo_ce_weight", "handover")
# nnU-Net's own trainer takes just the network, the patch, the batch and the length.
_STOCK_RECIPE = {
    "optimizer": "sgd",
    "mirror": True,
    "deep_supervision": True,
    "augment": True,
    "schedule": "poly",
}
_STOCK_RECIPE |= {"distort": False, "cutout": False, "warmup": 0}
_NOT_FOR_STOCK = ("learning_rate", "head_learning_rate", "patience", "ce_weight", "foreground_share")


def refusals(settings: "Settings", given: Collection[str]) -> Iterator[str]:
    """For the keys that the user has `given`, such as `student.weights`."""
    for key in given:
        stage, _, name = key.partition(".")
        if not name:
            continue
        own = getattr(settings, stage)
        value, network = getattr(own, name), getattr(own, "network", "unet")
        if name == "weights" and value != "random" and network not in WITH_IMAGENET:
            reason = f"only {', '.join(WITH_IMAGENET)} start from a file, and this network is {network}"
        elif name == "window" and network not in WITH_WINDOW:
            reason = f"{network} has no window to set"
        elif name == "deep_supervision" and value and network not in NNUNETS_OWN:
            reason = f"{network} has no deep supervision"
        elif stage in ("teacher", "refiner") and name in (*PSEUDO_LABEL_KEYS, "consistency_weight"):
            reason = f"the {stage} learns from true labels alone"
        elif (stage, settings.method) == ("student", "nnunet") and (
            name in _NOT_FOR_STOCK or _STOCK_RECIPE.get(name, value) != value
        ):
            reason = "the method nnunet trains as nnU-Net does"
        else:
            continue
        yield f"Setting {key} would have no effect: {reason}. Leave it out."
