"""How much of each organ of unseen patients lies in a model's atlas region, before the region grows.

    python benchmarks/atlas_coverage.py MODEL LABELS NAMES --images IMAGES

With IMAGES the locator places the regions. Without them the labels do, which tests the shapes alone.
"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import typer

from nnseg_ext.atlas.organs import find_organs
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import image_files, read_scan
from nnseg_ext.geometry.frame import Frame
from nnseg_ext.inference.folder import open_model
from nnseg_ext.inference.model import Experts, ScanCache
from nnseg_ext.inference.segmenter import Options
from nnseg_ext.networks.devices import choose_device
from nnseg_ext.planning.plans import LOCATOR


def main(model: Path, labels: Path, names: Path, images: Path | None = None) -> None:
    with open_model(model) as stored:
        trained, options = stored.trained, Options(choose_device(None), mirror=False)
        if trained.atlas is None or LOCATOR not in trained.configurations:
            raise typer.BadParameter(f"{model} has no atlas.")
        known, experts = trained.names, Experts(trained.segmenter(LOCATOR, options), trained.atlas, {})
    atlas, given, shares = experts.atlas, Names.read(names), defaultdict(list)
    as_known = np.array([0, *(known.classes.get(name, 0) for name in given.classes)], np.uint8)
    scans = image_files(images) if images else {}
    for case, file in image_files(labels).items():
        truth = given.read_labels(file)
        classes, frame = as_known[truth.voxels], Frame.of(truth.grid)
        if images:
            placements = experts.locate(ScanCache(read_scan([scans[case]]))).placements
        else:
            placements = atlas.place(find_organs(classes, frame, list(atlas.maps)))
        for label, share in atlas.coverage(placements, frame, classes).items():
            shares[label].append(100 * share)
    print("| Structure | Cases | Mean (%) | Least (%) |\n| --- | --: | --: | --: |")
    for name, label in known.classes.items():
        if found := shares[label]:
            print(f"| {name} | {len(found)} | {fmean(found):.1f} | {min(found):.1f} |")


if __name__ == "__main__":
    typer.run(main)
