"""Several label files for one scan, each laid over the ones before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.data.labels import Labels, LabelSource
from nnseg_ext.data.names import Names


@dataclass(frozen=True)
class Correction:
    """A label map that nnseg completed and a person then corrected. Every voxel of it counts."""

    source: LabelSource
    structures: tuple[str, ...]
    """Those that there were when it was written."""


def laid_over(layers: Sequence[Labels], names: Names) -> tuple[Annotation, list[str]]:
    """Each file wins whatever it decided. Also gives the notices for the user."""
    annotation, *later = (
        Annotation.of(each.volume.voxels, names.ignore, [names.classes[name] for name in each.not_annotated])
        for each in layers
    )
    notices = [notice for each in layers for notice in each.notices]
    for layer in later:
        annotation, disagree = annotation.under(layer)
        notices += ["its label files disagree, and the later one wins"] * disagree
    if annotation.partial:
        notices.append("slices that were drawn for some structures only say nothing about the others")
    if overlapped := [
        name for name, label in names.classes.items() if any(label in e.overlapped for e in layers)
    ]:
        notices.append(
            f"a voxel in two structures goes to the smaller, so these lose some: {', '.join(overlapped)}"
        )
    return annotation, list(dict.fromkeys(notices))
