"""The files beside label maps that say what their values mean, as the maps have no room for that."""

import json
from dataclasses import replace
from pathlib import Path

from nnseg_ext.data.colours import class_rgb
from nnseg_ext.data.files import read_json
from nnseg_ext.data.names import Names
from nnseg_ext.data.rounds import Round
from nnseg_ext.errors import InputError

NAMES, COLOUR_TABLE = "result_names.json", "result_colours.ctbl"
# nnU-Net leaves this beside its predictions.
NNUNET_NAMES = "dataset.json"


def legend_texts(names: Names) -> dict[str, str]:
    """By file: a names file, and 3D Slicer's colour table."""
    values = {name: list(own) if names.overlap else own[0] for name, own in names.structures.items()}
    lines = ["0 background 0 0 0 0"] + [
        " ".join(map(str, (names.structures[name][0], "_".join(name.split()), *class_rgb(label), 255)))
        for name, label in names.classes.items()
    ]
    return {NAMES: json.dumps(values, indent=2) + "\n", COLOUR_TABLE: "\n".join(lines) + "\n"}


def legend_file(label_map: Path) -> Path | None:
    drawn_for = Round.at(label_map.parent)
    ours, nnunets = label_map.with_name(NAMES), label_map.with_name(NNUNET_NAMES)
    if drawn_for and not ours.is_file():
        ours = drawn_for.folder / NAMES
    if ours.is_file():
        return ours
    # Other tools list their cases in a file of this name.
    content = read_json(nnunets) if nnunets.is_file() else None
    return nnunets if isinstance(content, dict) and isinstance(content.get("labels"), dict) else None


def in_own_values(names: Names, label_map: Path) -> tuple[Names, list[str]]:
    """`names`, with the values that a legend beside the label map gives them, and the structures it adds."""
    if (file := legend_file(label_map)) is None:
        return names, []
    legend = Names.read(file, overlap=True)
    meanings = names.match([(name,) for name in legend.structures], file)
    values = {name: tuple[int, ...]() for name in (*names.structures, "background", "ignore")}
    for name, own in legend.structures.items():
        values[meanings.get(name, "background")] += own
    taken = {value for own in legend.structures.values() for value in own}

    if all(set(values[name]) <= set(own) for name, own in names.structures.items()):
        # The two count alike, so values that only `names` knows keep their meaning.
        for name, own in names.structures.items():
            similar = [
                other
                for other in legend.structures
                if other not in meanings and legend.structures[other][0] in own
            ]
            if similar and not values[name]:
                raise InputError(
                    f"{file}: it has '{similar[0]}' where the names file has '{name}'. In the names file, "
                    f"list '{similar[0]}' as another name of '{name}', or under \"background\"."
                )
            values[name] = tuple(value for value in own if value in values[name] or value not in taken)
        values["background"] += tuple(set(names.background) - taken)
        values["ignore"] += tuple(set(names.unannotated) - taken - {0})
    background, ignored = values.pop("background"), values.pop("ignore")
    drawn = {value for own in values.values() for value in own}
    translated = replace(
        names,
        structures=values,
        background=tuple({*legend.background, *background} - drawn),
        unannotated=(*legend.unannotated, *ignored),
    )
    return translated, [name for name in legend.structures if name not in meanings]
