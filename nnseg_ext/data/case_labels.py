"""All the label files of one case, as one annotation."""

from collections.abc import Mapping
from dataclasses import replace

from nnseg_ext.data.annotation import Annotation
from nnseg_ext.data.labels import Labels, LabelSource, read_label_map, read_labels
from nnseg_ext.data.layers import laid_over
from nnseg_ext.data.names import Names
from nnseg_ext.data.round_labels import read_round_labels
from nnseg_ext.data.sources import SourceCase, Sources
from nnseg_ext.data.sparse import annotated_layers, drawn_slices, keep_every_nth_slice
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid


def read_label_maps(case: SourceCase, names: Names, sources: Sources) -> dict[LabelSource, Labels | None]:
    """The part of `read_annotation` that needs no scan, and so can run while that is read."""
    return {
        each: read_label_map(each, names, sources.orientation)
        for each in case.labels
        if each not in case.rounds
    }


def read_annotation(
    case: SourceCase,
    grid: Grid,
    names: Names,
    sources: Sources,
    label_maps: Mapping[LabelSource, Labels | None] | None = None,
) -> tuple[Annotation, list[str]]:
    """On the scan's `grid`. Also gives the notices for the user."""
    layers, orientation, unread = list[Labels](), sources.orientation, dict(label_maps or {})
    if correction := case.correction:
        labels = read_labels(correction.source, names.as_in_results, grid, orientation=orientation)
        labels = replace(
            labels, not_annotated=[n for n in names.structures if n not in correction.structures]
        )
        layers.append(labels.with_note(replace(case.note, not_annotated=[]), names, correction.source))
    plain = [source for source in case.labels if source not in case.rounds]
    if len(plain) > 1 and isinstance(case.slices, dict):
        raise InputError(
            f"{sources.slices}: it lists slices by plane or structure for a case with several label files, "
            f"and cannot say which are in {plain[1]}. Join the files, or use --sparse."
        )
    for source in case.labels:
        if asked := case.rounds.get(source):
            labels = read_round_labels(source, asked, names, grid, orientation)
            layers.append(labels.with_note(case.note, names, source))
            continue
        labels = read_labels(source, names, grid, True, orientation, unread.pop(source, None))
        labels = labels.with_note(case.note, names, source)
        own = annotated_layers(labels, names, source, sources.sparse, case.slices)
        if len(plain) > 1 and isinstance(case.slices, list) and layers:
            # The list is for all files, so a later one's empty slices must not wipe an earlier one's.
            own[0].volume.voxels[~drawn_slices(own[0].volume.voxels, names.ignore)] = names.ignore
        layers += own
    annotation, notices = laid_over(layers, names)
    if sources.keep_every:
        keep_every_nth_slice(
            Volume(annotation.codes, layers[-1].volume.grid), sources.keep_every, names.ignore
        )
    return annotation, notices
