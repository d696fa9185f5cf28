"""Swin-Unet (Cao et al., 2021): a Swin encoder, and its mirror image as the decoder."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import PatchEmbed, resize_rel_pos_bias_table
from timm.models.swin_transformer import PatchMerging, SwinTransformerBlock
from torch import nn
from torch.nn import functional

TOKEN_SIZE = 4
HEADS = (3, 6, 12, 24)
BLOCKS_PER_LEVEL = 2
SIZE_MULTIPLE = TOKEN_SIZE * 2 ** (len(HEADS) - 1)


class PatchExpanding(nn.Module):
    """(batch, h, w, width) to (batch, h * factor, w * factor, out_width)."""

    def __init__(self, width: int, out_width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.expand = nn.Linear(width, factor * factor * out_width, bias=False)
        self.norm = nn.LayerNorm(out_width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return _tile(self.cells(tokens))

    def cells(self, tokens: torch.Tensor) -> torch.Tensor:
        """(batch, h, w, factor, factor, out_width): each token's share of the finer grid."""
        return self.norm(self.expand(tokens).unflatten(-1, (self.factor, self.factor, -1)))


def _tile(cells: torch.Tensor) -> torch.Tensor:
    return cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _level(
    level: int, width: int, size: Sequence[int], window: int, drop_path: float, blocks: int = BLOCKS_PER_LEVEL
) -> nn.Sequential:
    rows, columns = (-(-length // (TOKEN_SIZE * 2**level)) for length in size)
    return nn.Sequential(
        *(
            SwinTransformerBlock(
                width * 2**level,
                input_resolution=(rows, columns),
                num_heads=HEADS[level],
                window_size=window,
                shift_size=window // 2 if block % 2 else 0,
                dynamic_mask=True,
                drop_path=drop_path * level / (len(HEADS) - 1),
            )
            for block in range(blocks)
        )
    )


class SwinEncoder(nn.Module):
    def __init__(
        self,
        channels: int,
        width: int,
        size: Sequence[int],
        window: int,
        drop_path: float,
        depths: Sequence[int] = (BLOCKS_PER_LEVEL,) * len(HEADS),
    ) -> None:
        super().__init__()
        levels = range(len(HEADS))
        self.embed = PatchEmbed(None, TOKEN_SIZE, channels, width, nn.LayerNorm, output_fmt="NHWC")
        self.merges = nn.ModuleList(
            PatchMerging(width * 2 ** (level - 1)) if level else nn.Identity() for level in levels
        )
        self.levels = nn.ModuleList(
            _level(level, width, size, window, drop_path, depths[level]) for level in levels
        )
        self.norm = nn.LayerNorm(width * 2 ** levels[-1])

    def forward(self, slices: torch.Tensor) -> list[torch.Tensor]:
        """Each level's tokens, finest first."""
        tokens, skips = self.embed(slices), []
        for merge, level in zip(self.merges, self.levels, strict=True):
            tokens = level(merge(tokens))
            skips.append(tokens)
        return [*skips[:-1], self.norm(tokens)]


class SwinDecoder(nn.Module):
    def __init__(self, classes: int, width: int, size: Sequence[int], window: int, drop_path: float) -> None:
        super().__init__()
        levels = range(len(HEADS) - 1)
        widths = [width * 2**level for level in levels]
        self.expansions = nn.ModuleList(PatchExpanding(2 * each, each, 2) for each in widths)
        self.joins = nn.ModuleList(nn.Linear(2 * each, each) for each in widths)
        self.levels = nn.ModuleList(_level(level, width, size, window, drop_path) for level in levels)
        self.norm = nn.LayerNorm(width)
        self.to_pixels = PatchExpanding(width, width, TOKEN_SIZE)
        # nnU-Net's -pretrained_weights leaves out the layers of this name.
        self.seg_layers = nn.ModuleList([nn.Linear(width, classes)])

    def forward(self, skips: list[torch.Tensor]) -> torch.Tensor:
        tokens = skips[-1]
        for level in reversed(range(len(self.levels))):
            joined = torch.cat([self.expansions[level](tokens), skips[level]], dim=-1)
            tokens = self.levels[level](self.joins[level](joined))
        # Classifying before tiling moves a few logits per pixel through memory, not all its features.
        return _tile(self.seg_layers[0](self.to_pixels.cells(self.norm(tokens)))).permute(0, 3, 1, 2)


class SwinUNet(nn.Module):
    """(batch, channel, h, w) of any size to logits of that size.

    `size` is the size it trains on: a level smaller than the window gets a smaller window. It has one
    output, and accepts `deep_supervision` because nnU-Net passes that to every network.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        size: Sequence[int] = (224, 224),
        width: int = 96,
        window: int = 7,
        drop_path: float = 0.1,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder = self.parts(input_channels, num_classes, width, size, window, drop_path)

    def parts(
        self, channels: int, classes: int, width: int, size: Sequence[int], window: int, drop_path: float
    ) -> tuple[SwinEncoder, nn.Module]:
        sizes = (width, size, window, drop_path)
        return SwinEncoder(channels, *sizes), SwinDecoder(classes, *sizes)

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        rows, columns = slices.shape[-2:]
        padded = functional.pad(slices, (0, -columns % SIZE_MULTIPLE, 0, -rows % SIZE_MULTIPLE))
        return self.decoder(self.encoder(padded))[..., :rows, :columns]

    @staticmethod
    def initialize(module: nn.Module) -> None:
        """nnU-Net applies this to each layer of a new network."""
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, PatchExpanding):
            # Start as plain enlargement. Otherwise each of a token's pixels must learn the task for itself.
            cells = module.expand.weight.data.unflatten(0, (module.factor**2, -1))
            cells[1:] = cells[0]

    def start_from_imagenet(self, swin: Any) -> None:
        """The encoder from Swin-T's first blocks at each level, and a Swin decoder from the same blocks."""
        self.encoder.embed.load_state_dict(swin.patch_embed.state_dict())
        self.encoder.norm.load_state_dict(swin.norm.state_dict())
        for merge, stage in zip(self.encoder.merges, swin.layers, strict=True):
            merge.load_state_dict(stage.get_submodule("downsample").state_dict())
        mirrored = [self.decoder.levels] if isinstance(self.decoder, SwinDecoder) else []
        for levels in (self.encoder.levels, *mirrored):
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
