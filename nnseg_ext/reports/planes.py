"""Slices with coloured labels, the way radiologists view them: the patient's right on the left."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from scipy import ndimage

from nnseg_ext.data.volumes import Volume, in_hounsfield_units

PICTURE_PIXELS = 420
SOFT_TISSUE_HU = (-160, 240)
FILL_OPACITY = 0.35
# What lies at the left and at the top of the axial, coronal and sagittal picture.
_SIDES = (("R", "A"), ("R", "S"), ("A", "S"))


def palette(colours: Sequence[str]) -> np.ndarray:
    """(label, RGB) from 0 to 255, with black for label 0."""
    return np.array([ImageColor.getrgb(colour) for colour in ("black", *colours)], float)


def three_planes(
    scan: Volume,
    labels: np.ndarray,
    colours: Sequence[str],
    point: Sequence[int],
    heat: np.ndarray | None = None,
) -> list[Image.Image]:
    """Axial, coronal and sagittal views through a point, at one scale.

    Label k gets an outline in `colours[k - 1]`, and a fill that is even or follows `heat`, from 0 to 1.
    """
    window = grey_window(scan)
    return [plane_picture(scan, labels, colours, axis, point[axis], window, heat) for axis in range(3)]


def grey_window(scan: Volume) -> tuple[float, float]:
    if in_hounsfield_units(scan)[0]:
        return SOFT_TISSUE_HU
    low, high = np.percentile(scan.voxels[0, ::2, ::2, ::2], (1, 99))
    return low, high


def plane_picture(
    scan: Volume,
    labels: np.ndarray,
    colours: Sequence[str],
    axis: int,
    index: int,
    window: tuple[float, float],
    heat: np.ndarray | None = None,
) -> Image.Image:
    """One of those views, across z, y or x."""
    extent, (low, high) = np.multiply(scan.grid.shape, scan.grid.spacing), window
    height, width = (
        np.maximum(np.delete(extent, axis) * PICTURE_PIXELS / extent.max(), 1).astype(int).tolist()
    )

    def view(volume: np.ndarray, method: Image.Resampling = Image.Resampling.BILINEAR) -> np.ndarray:
        plane = np.moveaxis(volume, axis, 0)[index, ::-1, ::-1].astype(np.float32)
        return np.asarray(Image.fromarray(plane).resize((width, height), method))

    grey = 255 * ((view(scan.voxels[0]) - low) / max(high - low, 1e-6)).clip(0, 1)[..., None]
    shown = view(labels, Image.Resampling.NEAREST).astype(int)
    fill = FILL_OPACITY if heat is None else 2 * FILL_OPACITY * view(heat)
    outline = ndimage.maximum_filter(shown, 3) != ndimage.minimum_filter(shown, 3)
    opacity = (np.where(outline, 0.9, fill) * (shown > 0))[..., None]
    picture = Image.new("RGB", (PICTURE_PIXELS, PICTURE_PIXELS))
    blended = Image.fromarray((grey * (1 - opacity) + palette(colours)[shown] * opacity).astype(np.uint8))
    picture.paste(blended, ((PICTURE_PIXELS - width) // 2, (PICTURE_PIXELS - height) // 2))
    for text, place in zip(_SIDES[axis], ((10, PICTURE_PIXELS // 2), (PICTURE_PIXELS // 2, 12)), strict=True):
        ImageDraw.Draw(picture).text(
            place, text, "white", font(16), "mm", stroke_width=2, stroke_fill="black"
        )
    return picture


def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
