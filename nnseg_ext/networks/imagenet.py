"""ImageNet weights for the Swin U-Net and TransUNet."""

import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timm
from huggingface_hub import constants, hf_hub_download
from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table
from timm.models.swin_transformer import SwinTransformerBlock
from torch import nn

from nnseg_ext.data.files import stamp
from nnseg_ext.errors import InputError
from nnseg_ext.networks.swin_unet import SwinDecoder, SwinUNet
from nnseg_ext.networks.transunet import TransUNet

SWIN, HYBRID = "swin_tiny_patch4_window7_224.ms_in1k", "vit_base_r50_s16_224.orig_in21k"


def check_weights(network: str, file: Path) -> None:
    """Refuse a file that is not for this network, before any stage has trained."""
    _check(HYBRID if network == "transunet" else SWIN, file, stamp(file))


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


def load_imagenet(network: SwinUNet | TransUNet, source: str) -> None:
    """`imagenet` is downloaded once and then read from the cache. Any other source is a file."""
    model = SWIN if isinstance(network, SwinUNet) else HYBRID
    channels = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d)).in_channels
    trained = _read(model, _download(model) if source == "imagenet" else Path(source), channels)
    if isinstance(network, SwinUNet):
        _start_swin(network, trained)
    else:
        _start_transunet(network, trained)


def _download(model: str) -> Path:
    try:
        # The download must report nothing about this machine. The hub read its variable when it was imported.
        with (
            patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"),
            patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True),
        ):
            return Path(hf_hub_download(f"timm/{model}", "model.safetensors"))
    except Exception as error:  # The hub's error types depend on which HTTP library it uses.
        raise InputError(
            f"The ImageNet weights could not be downloaded ({type(error).__name__}). Fetch "
            f"model.safetensors from https://huggingface.co/timm/{model} on another machine and plan with "
            "--set teacher.weights=FILE. To train from random weights, use --set teacher.weights=random."
        ) from error


def _start_transunet(network: TransUNet, hybrid: Any) -> None:
    network.resnet.load_state_dict(hybrid.patch_embed.backbone.state_dict())
    network.embed.load_state_dict(hybrid.patch_embed.proj.state_dict())
    network.blocks.load_state_dict(hybrid.blocks.state_dict())
    network.norm.load_state_dict(hybrid.norm.state_dict())
    network.positions.data.copy_(resample_abs_pos_embed(hybrid.pos_embed.data[:, 1:], network.grid, None, 0))


def _start_swin(network: SwinUNet, swin: Any) -> None:
    """The encoder from Swin-T's first blocks at each level, and a Swin decoder from the same blocks."""
    network.encoder.embed.load_state_dict(swin.patch_embed.state_dict())
    network.encoder.norm.load_state_dict(swin.norm.state_dict())
    for merge, stage in zip(network.encoder.merges, swin.layers, strict=True):
        merge.load_state_dict(stage.get_submodule("downsample").state_dict())
    mirrored = [network.decoder.levels] if isinstance(network.decoder, SwinDecoder) else []
    for levels in (network.encoder.levels, *mirrored):
        for level, stage in zip(levels, swin.layers, strict=False):
            for block, source in zip(
                level.children(), stage.get_submodule("blocks").children(), strict=False
            ):
                _copy_block(source, block)


def _copy_block(source: nn.Module, block: nn.Module) -> None:
    assert isinstance(block, SwinTransformerBlock)
    weights, table = source.state_dict(), "attn.relative_position_bias_table"
    # timm's interpolation warns about its own way of indexing.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        shape = block.attn.relative_position_bias_table.shape
        weights[table] = resize_rel_pos_bias_table(weights[table], block.window_size, shape)
    block.load_state_dict(weights)
