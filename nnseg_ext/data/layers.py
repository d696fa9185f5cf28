"""Several label files for one scan, each laid over the ones before it."""

from dataclasses import dataclass

import numpy as np

from nnseg_ext.data.labels import Labels, LabelSource
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume


@dataclass(frozen=True)
class Correction:
    """A label map that nnseg completed and a person then corrected. Every voxel of it counts."""

    source: LabelSource
    structures: tuple[str, ...]
    """Those that there were when it was written."""


def laid_over(earlier: Labels, later: Labels, names: Names) -> Labels:
    """The later labels win wherever they are annotated, except for structures that they did not annotate."""
    below, above, ignore = earlier.volume.voxels, later.volume.voxels, names.ignore
    unknown = set(earlier.not_annotated) & set(later.not_annotated)
    only_earlier, only_later = (set(each.not_annotated) - unknown for each in (later, earlier))
    shows_through = (above == 0) & np.isin(below, [names.classes[name] for name in only_earlier])
    classes = np.where((above == ignore) | shows_through, below, above)
    # A voxel is background only if it was looked at for every structure.
    unseen = ((below == ignore) & bool(only_earlier)) | ((above == ignore) & bool(only_later))
    notices = [*earlier.notices, *later.notices]
    if (unseen := unseen & (classes == 0)).any():
        classes[unseen] = ignore
        notices.append("slices that were drawn for some structures only teach those, and no background")
    if ((below != ignore) & (below != classes)).any():
        notices.append("its label files disagree, and the later one wins")
    not_annotated = [name for name in names.structures if name in unknown]
    return Labels(Volume(classes, later.volume.grid), not_annotated, notices)
