"""Synthetic abdominal CT, for the demo and the tests."""

import json
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.volumes import Volume, write_volume
from nnseg_ext.geometry.grid import Grid

# Name: value, HU, centre and radii in mm towards the right, the front and the head. Later ones lie on top.
ORGANS = {
    "liver": (6, 115, (62, 12, 62), (68, 68, 56)),
    "spleen": (1, 135, (-88, -30, 62), (32, 38, 42)),
    "kidney_right": (2, 185, (64, -44, -28), (25, 25, 46)),
    "kidney_left": (3, 185, (-64, -44, -18), (25, 25, 46)),
    "pancreas": (11, 85, (-26, 20, 18), (52, 17, 17)),
    "gallbladder": (4, 0, (56, 56, 16), (20, 22, 24)),
    "aorta": (8, 250, (-17, -18, 5), (14, 14, 115)),
    "inferior_vena_cava": (9, 155, (22, -14, 0), (15, 14, 105)),
}
BOWEL_VALUE, BOWEL_HU, BOWEL_RADIUS = 20, 45, 12
NAMES = Names.parse({**{name: organ[0] for name, organ in ORGANS.items()}, "bowel": BOWEL_VALUE})


def make_phantom(seed: int, spacing: float = 4.0) -> tuple[Volume, Volume]:
    """A scan and its labels, in the values of `NAMES`. Pose, size, view and spacing follow the seed."""
    random = np.random.default_rng(seed)
    voxel = spacing * random.uniform(0.9, 1.1) * np.array([1, 1, random.uniform(1, 1.3)])
    shape = np.round(random.uniform((320, 250, 270), (360, 290, 330)) / voxel).astype(int)
    corner = random.uniform(-10, 10, 3) - voxel * (shape - 1) / 2
    grid = Grid(nib.affines.from_matvec(np.diag(voxel), corner), tuple(shape.tolist()))

    world = np.moveaxis(np.indices(shape), 0, -1) * voxel + corner
    pose = Rotation.from_euler("xyz", random.uniform(-6, 6, 3), degrees=True).as_matrix()
    body = world @ pose / random.uniform(0.92, 1.08)

    def inside(centre: np.ndarray | tuple[float, ...], radii: np.ndarray | tuple[float, ...]) -> np.ndarray:
        return (((body - centre) / radii) ** 2).sum(axis=-1) <= 1

    image = np.full(shape, -1000.0)
    labels = np.zeros(shape, np.uint8)
    image[inside((0, 0, 0), (150, 112, np.inf))] = 30
    image[trunk := inside((0, 0, 0), (138, 100, np.inf))] = -95
    image[inside((0, -60, 0), (20, 20, np.inf))] = 500

    bowel = np.zeros(shape, bool)
    bowel[trunk] = (
        KDTree(_bowel_path(random)).query(body[trunk], distance_upper_bound=BOWEL_RADIUS)[0] < np.inf
    )
    image[bowel], labels[bowel] = BOWEL_HU, BOWEL_VALUE
    for value, hounsfield, centre, radii in ORGANS.values():
        organ = trunk & inside(centre + random.normal(0, 3, 3), radii * random.uniform(0.9, 1.1, 3))
        image[organ], labels[organ] = hounsfield + random.normal(0, 4), value

    image += random.normal(0, 10, shape)
    return Volume(grid.from_stored(image.astype(np.int16))[None], grid), Volume(
        grid.from_stored(labels), grid
    )


def _bowel_path(random: np.random.Generator) -> np.ndarray:
    """Points along loops that wind down the belly, with a break that leaves two pieces."""
    along = np.linspace(0, 1, 900)
    along = along[np.abs(along - random.uniform(0.4, 0.6)) > 0.06]
    turns, phases = 2 * np.pi * along * random.uniform(1.8, 2.4), random.uniform(0, 2 * np.pi, 3)
    right = 78 * np.sin(turns + phases[0])
    front = 40 + 20 * np.sin(2.3 * turns + phases[1])
    return np.stack([right, front, -42 - 62 * along + 20 * np.sin(4 * turns + phases[2])], axis=1)


@dataclass(frozen=True)
class Phantoms:
    sources: Sources
    names: Path
    test_images: Path
    test_labels: Path

    @classmethod
    def at(cls, folder: Path) -> "Phantoms":
        names, unlabeled = folder / "names.json", next(folder.glob("unlabeled"), None)
        sources = Sources(
            folder / "images", folder / "labels", names, unlabeled, slices=folder / "slices.json"
        )
        return cls(sources, names, folder / "test_images", folder / "test_labels")


def write_cohort(
    folder: Path, full: int, sparse: int, unlabelled: int, test: int, spacing: float = 4.0, every: int = 6
) -> Phantoms:
    """Write phantoms as a user would bring them. Sparse ones are labelled on one slice in `every`."""
    roles = ["full"] * full + ["sparse"] * sparse + ["unlabelled"] * unlabelled + ["test"] * test
    slices = {}
    for seed, role in enumerate(roles):
        scan, labels = make_phantom(seed, spacing)
        name = f"phantom{seed:02d}"
        prefix = "test_" if role == "test" else ""
        images = "unlabeled" if role == "unlabelled" else f"{prefix}images"
        write_volume(folder / images / f"{name}.nii.gz", scan.voxels[0], scan.grid)
        if role == "sparse":
            drawn = np.arange(len(labels.voxels)) % every == seed % every
            labels.voxels[~drawn] = 0
            slices[name] = np.flatnonzero(drawn).tolist()
        if role != "unlabelled":
            write_volume(folder / f"{prefix}labels" / f"{name}.nii.gz", labels.voxels, labels.grid)
    values = {name: group[0] for name, group in NAMES.structures.items()}
    (folder / "names.json").write_text(json.dumps(values, indent=2))
    (folder / "slices.json").write_text(json.dumps(slices))
    return Phantoms.at(folder)
