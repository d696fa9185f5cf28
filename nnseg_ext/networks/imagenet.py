"""ImageNet weights for the Swin U-Net."""

import pickle
import warnings
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from timm.layers import resize_rel_pos_bias_table
from timm.models.swin_transformer import SwinTransformer, SwinTransformerBlock
from torch import nn

from nnseg_ext.errors import InputError
from nnseg_ext.networks.swin_unet import SwinUNet

MODEL = "swin_tiny_patch4_window7_224.ms_in1k"
WIDTH = 96


def weights_file(source: str) -> Path:
    """`imagenet` is downloaded once and then read from the cache. Anything else is a path."""
    if source != "imagenet":
        return Path(source)
    try:
        return Path(hf_hub_download(f"timm/{MODEL}", "model.safetensors"))
    except Exception as error:  # The hub's error types depend on which HTTP library it uses.
        raise InputError(
            f"The teacher's ImageNet weights could not be downloaded ({type(error).__name__}). Fetch "
            f"model.safetensors from https://huggingface.co/timm/{MODEL} on another machine and plan with "
            "--set teacher.weights=FILE. To train from random weights, use --set teacher.weights=random."
        ) from error


def load_imagenet(network: SwinUNet, file: Path) -> None:
    """Start the encoder from Swin-T's first blocks at each level, and the decoder from the same blocks."""
    channels = network.encoder.embed.proj.in_channels
    try:
        swin = timm.create_model(
            MODEL, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, in_chans=channels
        )
    except (OSError, RuntimeError, KeyError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise InputError(f"{file}: not the weights of timm/{MODEL} ({str(error)[:200]}).") from error
    assert isinstance(swin, SwinTransformer)
    network.encoder.embed.load_state_dict(swin.patch_embed.state_dict())
    network.encoder.norm.load_state_dict(swin.norm.state_dict())
    for merge, stage in zip(network.encoder.merges, swin.layers, strict=True):
        merge.load_state_dict(stage.get_submodule("downsample").state_dict())
    for levels in (network.encoder.levels, network.decoder.levels):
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
