"""Which settings can take effect."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from nnseg_ext.networks.catalogue import NETWORKS
from nnseg_ext.planning.catalogue import METHODS, MethodSpec, stage_types

if TYPE_CHECKING:
    from nnseg_ext.planning.settings import Settings

PSEUDO_LABEL_KEYS = ("pseudo_weight", "pseudo_ce_weight", "handover")
# nnU-Net's own trainer takes just the network, the patch, the batch and the length.
_AS_NNUNET = {"augment": True, "schedule": "poly", "distort": False, "cutout": False, "warmup": 0}
_NOT_FOR_STOCK = ("learning_rate", "head_learning_rate", "patience", "ce_weight", "foreground_share")


def refusals(settings: "Settings", given: Collection[str]) -> Iterator[str]:
    """For the `given` keys, such as `student.weights`, that the network or the method has no use for."""
    taught = {kind.section for kind in stage_types() if kind.takes_pseudo_labels}
    stock = METHODS[settings.method].stock_recipe if settings.method else {}
    for key in given:
        stage, _, name = key.partition(".")
        if not name:
            continue
        own = settings.section(stage)
        value, spec = getattr(own, name), NETWORKS[network := getattr(own, "network", "unet")]
        if name == "weights" and value != "random" and not spec.imagenet:
            pretrained = ", ".join(each for each, other in NETWORKS.items() if other.imagenet)
            reason = f"only {pretrained} start from a file, and this network is {network}"
        elif name == "window" and not spec.window:
            reason = f"{network} has no window to set"
        elif name == "deep_supervision" and value and not spec.is_nnunets:
            reason = f"{network} has no deep supervision"
        elif stage == "final" and name not in ("share", "learning_rate"):
            reason = "the final training goes on with each network's own settings"
        elif stage not in taught and name in (*PSEUDO_LABEL_KEYS, "consistency_weight"):
            reason = f"the {stage} learns from true labels alone"
        elif (
            stage == "student"
            and stock
            and (name in _NOT_FOR_STOCK or {**_AS_NNUNET, **stock}.get(name, value) != value)
        ):
            reason = f"the method {settings.method} trains as nnU-Net does"
        else:
            continue
        yield f"Setting {key} would have no effect: {reason}. Leave it out."


def unused(
    given: Collection[str], sections: Collection[str], method: MethodSpec, validates: bool
) -> list[str]:
    """The keys that one data set's plans have no use for. No error, as other data may need them."""
    idle = {
        **dict.fromkeys(PSEUDO_LABEL_KEYS, method.reads != "pseudo_labels"),
        "consistency_weight": not method.reads,
        "patience": not validates,
    }
    return [
        key
        for key in given
        for stage, _, name in [key.partition(".")]
        if (name and (stage not in sections or idle.get(name)))
        or (key == "experts" and "expert" not in sections)
    ]
