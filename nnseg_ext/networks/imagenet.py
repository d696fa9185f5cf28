"""ImageNet weights, for a network with a `start_from_imagenet` that takes the timm model."""

import os
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timm
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from torch import nn

from nnseg_ext.data.files import stamp
from nnseg_ext.errors import InputError
from nnseg_ext.networks.catalogue import REVISIONS


def check_weights(model: str, file: Path) -> None:
    """Refuse a file that is not for this timm model, before any stage has trained."""
    _check(model, file, stamp(file))


@cache
def _check(model: str, file: Path, _stamp: str) -> None:
    _read(model, file, channels=3)


def _read(model: str, file: Path, channels: int) -> nn.Module:
    try:
        return timm.create_model(
            model, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, in_chans=channels
        )
    except Exception as error:  # What timm raises depends on what the file holds.
        raise InputError(
            f"{file}: not the weights of timm/{model} ({' '.join(str(error).split())[:200]})."
        ) from error


def load_imagenet(network: nn.Module, model: str, source: str) -> None:
    """`imagenet` is downloaded once and then read from the cache. Any other source is a file."""
    channels = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d)).in_channels
    trained = _read(model, download(model) if source == "imagenet" else Path(source), channels)
    network.start_from_imagenet(trained)  # type: ignore[operator]


def download(model: str) -> Path:
    """A file that is in the cache takes no request."""
    source: dict[str, Any] = {
        "repo_id": f"timm/{model}",
        "filename": "model.safetensors",
        "revision": REVISIONS.get(model),
    }
    if isinstance(cached := try_to_load_from_cache(**source), str):
        return Path(cached)
    try:
        # The download must report nothing about this machine. The hub read its variable when it was imported.
        with (
            patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"),
            patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True),
        ):
            return Path(hf_hub_download(**source))
    except Exception as error:  # The hub's error types depend on which HTTP library it uses.
        raise InputError(
            f"The ImageNet weights could not be downloaded ({type(error).__name__}). Fetch "
            f"model.safetensors from https://huggingface.co/timm/{model} on another machine and plan with "
            "--set teacher.weights=FILE. To train from random weights, use --set teacher.weights=random."
        ) from error
