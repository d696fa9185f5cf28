"""The model folder that `nnseg train` writes, and that needs nothing else to predict."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.files import read_json, require_version, staged, visible_entries, write_json
from nnseg_ext.data.names import Names
from nnseg_ext.errors import InputError
from nnseg_ext.inference.model import Composition, Experts, Model
from nnseg_ext.inference.segmenter import Options, Segmenter, Weights
from nnseg_ext.inference.stock import StockModel, finished_folds
from nnseg_ext.planning.plans import LOCATOR, Plans, expert_configuration

FORMAT_VERSION = 1
MANIFEST, PLANS, ATLAS = "model.json", "plans.json", "atlas.safetensors"

WeightSource = Callable[[str], Weights]
"""From a configuration's name to its trained weights."""


def assemble(
    plans: Plans,
    names: Names,
    parts: Composition,
    weights: WeightSource,
    atlas: Atlas | None,
    options: Options,
) -> Model:
    def segmenter(configuration: str) -> Segmenter:
        return Segmenter(plans, configuration, weights(configuration), options)

    experts = None
    if atlas is not None:
        networks = {names.classes[organ]: segmenter(expert_configuration(organ)) for organ in parts.experts}
        experts = Experts(segmenter(LOCATOR), atlas, networks)
    return Model(names, plans.pipeline.hounsfield, segmenter(parts.base), experts, parts.largest_component)


def check_destination(folder: Path, origin: str | None) -> None:
    """A model may go into a new or empty folder, or over the result of the same training."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose another --out.")
    manifest = folder / MANIFEST
    if visible_entries(folder) and not (manifest.is_file() and read_json(manifest).get("origin") == origin):
        raise InputError(f"{folder} holds another model or other files. Choose another --out, or move them.")


def save_model(
    folder: Path,
    plans: Plans,
    names: Names,
    parts: Composition,
    weights: WeightSource,
    atlas: Atlas | None,
    origin: str,
    report: dict[str, Any],
) -> None:
    """The manifest claims the folder first and gets its composition last, so a cut-off save can be redone."""
    manifest = {"format_version": FORMAT_VERSION, "origin": origin, "names": names.to_json()}
    write_json(folder / MANIFEST, manifest)
    for name in (parts.base, *([LOCATOR] if atlas else []), *map(expert_configuration, parts.experts)):
        # nnU-Net's networks hold some layers under two names, and safetensors refuses shared memory.
        tensors = {key: value.clone().contiguous() for key, value in weights(name).items()}
        with staged(folder / "weights" / f"{name}.safetensors") as draft:
            draft.write_bytes(safetensors.torch.save(tensors))
    if atlas:
        atlas.save(folder / ATLAS)
    shareable = plans.pipeline.model_copy(
        update={"teacher_weights": Path(plans.pipeline.teacher_weights).name}
    )
    write_json(folder / PLANS, plans.content | {"nnseg": shareable.model_dump()})
    write_json(folder / MANIFEST, manifest | {"composition": parts.model_dump(), "report": report})


def load_model(folder: Path, options: Options) -> Model | StockModel:
    """Open a folder from `nnseg train`, or one from `nnUNetv2_train`."""
    if not (folder / MANIFEST).is_file():
        if finished_folds(folder):
            return StockModel(folder, options)
        raise InputError(f"{folder} is no model: it has neither {MANIFEST} nor a finished nnU-Net fold.")
    manifest = read_json(folder / MANIFEST)
    require_version(manifest.get("format_version"), FORMAT_VERSION, folder / MANIFEST)
    if "composition" not in manifest:
        raise InputError(f"{folder} was not written to its end. Repeat the command that made it.")
    plans = Plans.parse(read_json(folder / PLANS), folder / PLANS)
    try:
        return assemble(
            plans,
            Names.parse(manifest["names"]),
            Composition.model_validate(manifest["composition"]),
            lambda name: safetensors.torch.load_file(folder / "weights" / f"{name}.safetensors"),
            Atlas.load(folder / ATLAS) if plans.pipeline.experts else None,
            options,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{folder}: a file is missing or damaged ({error}). Copy the folder again."
        ) from error
