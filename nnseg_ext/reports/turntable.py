"""Shaded surface views of a label map, from all around the body's long axis."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from nnseg_ext.geometry.grid import bounding_box
from nnseg_ext.reports.planes import PICTURE_PIXELS, palette

FRAMES = 12
EDGE_VOXELS = 170
AMBIENT = 0.25


def render(labels: np.ndarray, spacing: Sequence[float], colours: Sequence[str]) -> list[Image.Image]:
    """The first frame is from the front. An empty map gives no frames."""
    box = bounding_box(labels > 0)
    if box is None:
        return []
    extent = np.multiply(labels[box].shape, spacing)
    # Cubic voxels, of a size at which the box fits the picture at every angle.
    voxel = max(extent[0], np.hypot(*extent[1:])) / (EDGE_VOXELS - 6)
    centres = [np.arange(voxel / 2, mm, voxel) / step for mm, step in zip(extent, spacing, strict=True)]
    solid = np.pad(labels[box][np.ix_(*(along.astype(int) for along in centres))], 2)

    filled = solid > 0
    points = np.argwhere(filled & ~ndimage.binary_erosion(filled, np.ones((3, 3, 3))))
    # Smoothing over about one source voxel keeps thick slices from showing as stairs.
    smooth = ndimage.gaussian_filter(filled.astype(np.float32), np.clip(np.divide(spacing, voxel), 1.2, 6))
    normals = np.stack(
        [smooth[tuple((points + s).T)] - smooth[tuple((points - s).T)] for s in np.eye(3, dtype=int)], 1
    )
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-6)
    tints = palette(colours)[solid[tuple(points.T)]]
    z, y, x = (points - (np.array(solid.shape) - 1) / 2).T

    frames = []
    for angle in np.linspace(0, 2 * np.pi, FRAMES, endpoint=False):
        cosine, sine = np.cos(angle), np.sin(angle)
        rows, columns = (
            np.floor(EDGE_VOXELS / 2 - along).astype(int) for along in (z, x * cosine - y * sine)
        )
        light = AMBIENT + (1 - AMBIENT) * np.abs(normals[:, 1] * cosine + normals[:, 2] * sine)
        nearest_first = np.argsort(-(y * cosine + x * sine))
        pixels, first = np.unique((rows * EDGE_VOXELS + columns)[nearest_first], return_index=True)
        canvas = np.zeros((EDGE_VOXELS**2, 3), np.uint8)
        canvas[pixels] = (tints * light[:, None])[nearest_first[first]]
        picture = Image.fromarray(canvas.reshape(EDGE_VOXELS, EDGE_VOXELS, 3))
        frames.append(picture.resize((PICTURE_PIXELS, PICTURE_PIXELS), Image.Resampling.BICUBIC))
    return frames
