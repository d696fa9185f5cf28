"""What counts as a label in a file that a person saved for a round."""

from dataclasses import replace

import numpy as np

from nnseg_ext.data.labels import Labels, LabelSource, read_labels, unnamed_drawing
from nnseg_ext.data.names import Names
from nnseg_ext.data.rounds import CHECKED, SKIP, TASKS, Assignment
from nnseg_ext.data.slice_lists import Slice, slice_mask, upright_slice
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import PLANES, Grid, plane_box

# A structure that is this many voxels long where two slices cross does not end on both sides of that line.
CROSSING_VOXELS = 10


def read_round_labels(
    source: LabelSource, asked: Assignment, names: Names, grid: Grid, orientation: str | None
) -> Labels:
    """The listed slices whole, and elsewhere the voxels that the person drew. `grid` is the scan's."""
    names, known = names.as_in_results, asked.round.structures
    if unnamed := [
        name for name in unnamed_drawing(source, names, grid, orientation) if name not in (known or ())
    ]:
        raise InputError(
            f"{source}: the segment '{unnamed[0]}' is none of {', '.join(names.structures)}. Give it its "
            'name back, or list it in the names file: as another name of a structure, or under "background".'
        )
    labels = read_labels(source, names, grid, orientation=orientation)
    classes = labels.volume.voxels
    slices = {
        upright_slice(task.axis, task.index, grid, f"{asked.round.folder / TASKS}: {asked.case}"): task
        for task in asked.tasks
    }
    counted = [each for each, task in slices.items() if task.status != SKIP]
    listed = slice_mask(counted, grid.shape)
    further = (classes > 0) & (classes != names.ignore) & ~listed
    for each, proposal in proposed_classes(asked, names, grid).items():
        further[plane_box(*each)] &= classes[plane_box(*each)] != proposal
    classes = np.where(listed | further, classes, np.uint8(names.ignore))

    for each in counted:
        if slices[each].status != CHECKED and (label := _missing_class(classes, each, counted, names.ignore)):
            raise InputError(
                f"{source}: nothing is drawn on the {PLANES[each[0]]} slice {slices[each].index}, though "
                f"{list(names.structures)[label - 1]} is beside it. Is it really empty? In {TASKS}, give it "
                f"the status {CHECKED} if so, and {SKIP} if not."
            )
    # An empty segment is absent from the slices if the round asked for it.
    wanted = (
        set(names.match([(name,) for name in known], source).values()) if known else set(names.structures)
    )
    unknown = [name for name in labels.not_annotated if name not in wanted]
    unknown += [name for name, label in names.classes.items() if name not in wanted and label not in classes]
    notices = [f"only the drawn voxels count outside the slices in {TASKS}"] * bool(further.any())
    return replace(
        labels,
        volume=Volume(classes, grid),
        not_annotated=list(dict.fromkeys(unknown)) if counted or further.any() else list(names.structures),
        notices=labels.notices + notices,
        overlapped={},
    )


def proposed_classes(asked: Assignment, names: Names, grid: Grid) -> dict[Slice, np.ndarray]:
    """What the round proposed for a case, as classes of `names`."""
    known, planes = asked.round.structures or [], asked.round.proposed(asked.case)
    meanings = names.match([(name,) for name in known], asked.round.folder)
    table = np.array([0, *(names.classes.get(meanings.get(name, ""), 0) for name in known)], np.uint8)
    for (axis, index), plane in planes.items():
        if index >= grid.shape[axis] or np.any(np.delete(plane.shape, axis) != np.delete(grid.shape, axis)):
            raise InputError(f"{asked.round.folder}: it was made for another scan called {asked.case}.")
    return {each: table[plane] for each, plane in planes.items()}


def _missing_class(classes: np.ndarray, own: Slice, counted: list[Slice], ignore: int) -> int | None:
    """For a slice with nothing drawn on it, a class that the other slices say is there."""
    axis, index = own
    box = plane_box(axis, index)
    crossed = slice_mask([each for each in counted if each[0] != axis], classes[box].shape)
    plane = classes[box] * (classes[box] != ignore)
    if plane[~crossed].any():
        return None
    on_lines = np.bincount(plane[crossed], minlength=ignore)[1:]
    if on_lines.max() >= CROSSING_VOXELS:
        return int(on_lines.argmax()) + 1
    drawn = [at for each, at in counted if each == axis and classes[plane_box(axis, at)][~crossed].any()]
    below, above = [at for at in drawn if at < index], [at for at in drawn if at > index]
    if not (below and above):
        return None
    first, second = (classes[plane_box(axis, at)] for at in (max(below), min(above)))
    shared = first[(first == second) & (first > 0) & (first != ignore)]
    return int(np.bincount(shared).argmax()) if shared.size else None
