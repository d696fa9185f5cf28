"""The model that `nnseg train` writes. It needs nothing else to predict, as a folder or as an archive."""

import json
import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32
from pydantic import ValidationError
from safetensors import SafetensorError

from nnseg_ext.atlas.atlas import Atlas
from nnseg_ext.data.artifacts import checksum
from nnseg_ext.data.files import (
    Readable,
    digest,
    read_json,
    require_version,
    visible_entries,
)
from nnseg_ext.data.names import Names
from nnseg_ext.data.outputs import Output, set_aside
from nnseg_ext.errors import InputError, enough_memory
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.checkpoints import fold_folders
from nnseg_ext.inference.model import Composition, Experts, Model, Predictor
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.inference.typical import Typical
from nnseg_ext.inference.weights_file import packed, unpacked
from nnseg_ext.networks.build import Weights
from nnseg_ext.planning.catalogue import graph
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, Plans

log = logging.getLogger(__name__)

# Version 1 held each tensor under all its names, and reads the same way.
FORMAT_VERSION = 2
MANIFEST, PLANS, DESCRIPTION = "model.json", "plans.json", "dataset.json"
ATLAS, CARD = "atlas.safetensors", "model_card.md"
# Weights hardly shrink, so an archive that unpacks to this many times its size is no model.
MAX_EXPANSION = 20


@dataclass(frozen=True)
class Trained:
    """All that a model is made of."""

    plans: Plans
    names: Names
    parts: Composition
    weights: Callable[[str], Sequence[Weights]]
    """From a configuration's name to the weights of each fold."""
    atlas: Atlas | None
    typical: Mapping[str, Typical] = field(default_factory=dict)
    loaded: dict[object, Any] = field(default_factory=dict)
    """The networks that were built so far. Models with the same weights can share them."""

    @property
    def configurations(self) -> list[str]:
        """Even where they lost, the generalist stays for `export --stock` and the locator for the atlas."""
        return self.networks_of([self.parts.base, ISOTROPIC, *[LOCATOR] * bool(self.plans.pipeline.experts)])

    def networks_of(self, stages: Sequence[str]) -> list[str]:
        """The configurations that these stages and the model's experts predict with."""
        kinds, names = graph(self.plans), [*stages, *map(self.plans.expert_configuration, self.parts.experts)]
        return list(dict.fromkeys(own for name in names for own in kinds[name].weights_to_predict(name)))

    def segmenter(self, configuration: str, options: Options) -> Segmenter:
        if (key := (configuration, options)) not in self.loaded:
            self.loaded[key] = Segmenter.planned(
                self.plans, configuration, self.weights(configuration), options
            )
        return self.loaded[key]

    def model(self, options: Options, organs: Sequence[str] | None = None) -> Model:
        """With `organs`, it is for those alone, and the others' experts are not read."""
        plans, parts, experts = self.plans, self.parts, None
        if self.atlas is not None and (parts.experts or parts.skips):
            networks = {}
            for organ in parts.experts:
                if not organs or organ in self.names.select(organs):
                    expert = self.segmenter(plans.expert_configuration(organ), options)
                    expert.window.move(CPU)
                    networks[self.names.classes[organ]] = expert
            experts = Experts(self.segmenter(LOCATOR, replace(options, mirror=False)), self.atlas, networks)
        if (key := (parts.base, options, "base")) not in self.loaded:
            self.loaded[key] = graph(plans)[parts.base].load(self, parts.base, options)
        base = self.loaded[key]
        skips = parts.skips and not options.exact
        return Model(
            self.names,
            plans.pipeline.hounsfield,
            base,
            experts,
            parts.largest_component,
            skips,
            self.typical,
            parts.checks_locator,
        )


def weights_name(configuration: str, fold: object) -> str:
    return f"weights/{configuration}.fold_{fold}.safetensors"


def check_destination(folder: Path, origin: str | None) -> None:
    """A model may go into a new or empty folder, or follow an earlier result of the same training."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose another --out.")
    manifest = folder / MANIFEST
    if visible_entries(folder) and not (manifest.is_file() and read_json(manifest).get("origin") == origin):
        raise InputError(f"{folder} holds another model or other files. Choose another --out, or move them.")


def save_model(
    output: Output, trained: Trained, facts: dict[str, Any], description: dict[str, Any], card: str
) -> None:
    """`facts` has the `origin`, the `folds` and the `runs` of the training, and its `report`.

    The manifest claims the folder first and gets its composition last, so a cut-off save can be redone.
    """
    folder = output.folder
    check_destination(folder, facts["origin"])
    earlier = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    parts = trained.parts.model_dump(exclude=set() if trained.parts.checks_locator else {"checks_locator"})
    if "composition" in earlier and (earlier["runs"], earlier["composition"]) != (facts["runs"], parts):
        log.warning(f"The model from before that change is now {set_aside(folder.resolve())}")
        earlier = {}

    def write_json(name: str, content: Any) -> None:
        output.write_text(name, json.dumps(content, indent=2) + "\n")

    manifest, checksums = {"format_version": FORMAT_VERSION, "names": trained.names.to_json(), **facts}, {}
    if not earlier:
        write_json(MANIFEST, manifest)
    for name in trained.configurations:
        for fold, weights in zip(facts["folds"], trained.weights(name), strict=True):
            content = packed(weights, half=trained.plans.configurations[name].expert is not None)
            checksums[weights_name(name, fold)] = crc32(content)
            with output.writing(weights_name(name, fold)) as draft:
                draft.write_bytes(content)
    if trained.atlas:
        with output.writing(ATLAS) as draft:
            trained.atlas.save(draft)
            checksums[ATLAS] = crc32(draft.read_bytes())
    write_json(PLANS, trained.plans.shareable())
    # A data set's description can also list its files, or its authors' notes.
    shared = ("channel_names", "labels", "file_ending", "numTraining", "nnseg")
    write_json(DESCRIPTION, {key: description[key] for key in shared if key in description})
    output.write_text(CARD, card)
    typical = {name: own.model_dump() for name, own in trained.typical.items()}
    write_json(MANIFEST, manifest | {"checksums": checksums, "typical": typical, "composition": parts})


@dataclass(frozen=True)
class Stored:
    root: Readable
    manifest: dict[str, Any]
    trained: Trained


@contextmanager
def open_model(source: Path) -> Iterator[Stored]:
    """An archive is read where it lies, so nothing in it is ever written to a disk."""
    try:
        if source.is_dir():
            yield _read(source, source)
            return
        with zipfile.ZipFile(source) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_EXPANSION * source.stat().st_size:
                raise InputError(f"{source} is no model: it unpacks to over {MAX_EXPANSION} times its size.")
            yield _read(zipfile.Path(archive), source)
    except (FileNotFoundError, SafetensorError, zipfile.BadZipFile, KeyError, ValidationError) as error:
        raise InputError(
            f"{source}: a file is missing or damaged ({error}). Copy the model again."
        ) from error


def _read(root: Readable, source: Path) -> Stored:
    if not (root / MANIFEST).is_file():
        raise InputError(f"{source} is no model from `nnseg train` or `nnseg export`: it has no {MANIFEST}.")
    manifest = read_json(root / MANIFEST)
    if (version := manifest.get("format_version")) != 1:
        require_version(version, FORMAT_VERSION, source)
    if "composition" not in manifest:
        raise InputError(f"{source} was not written to its end. Repeat the command that made it.")
    plans = Plans.parse(read_json(root / PLANS), source)

    def checked(name: str) -> bytes:
        content = (root / name).read_bytes()
        if (checksum := manifest.get("checksums", {}).get(name)) is not None and checksum != crc32(content):
            raise InputError(
                f"{source}: a file is missing or damaged ({name} is not as it was saved). Copy the model "
                "again."
            )
        return content

    def weights(name: str) -> list[Weights]:
        return [unpacked(checked(weights_name(name, fold))) for fold in manifest["folds"]]

    atlas = None
    if any(kind.has_atlas for kind in graph(plans).values()):
        checked(ATLAS)
        atlas = Atlas.load(root / ATLAS)
    parts = Composition.model_validate(manifest["composition"])
    typical = {name: Typical.model_validate(own) for name, own in manifest.get("typical", {}).items()}
    return Stored(
        root, manifest, Trained(plans, Names.parse(manifest["names"]), parts, weights, atlas, typical)
    )


def load_model(source: Path, options: Options, organs: Sequence[str] | None = None) -> tuple[Predictor, str]:
    """Open a model of ours or a folder from `nnUNetv2_train`. Also gives a hash that tells it from others."""
    if fold_folders(source):
        from nnseg_ext.inference.stock import StockModel  # Loads nnU-Net's readers, which is slow.

        model = StockModel(source, options)
        return model, digest(list(map(checksum, model.checkpoints)))
    if source.is_dir() and not (source / MANIFEST).is_file():
        raise InputError(f"{source} is no model: it has neither {MANIFEST} nor a fold of nnU-Net's.")
    with open_model(source) as stored, enough_memory(source, "Free some, or add --device cpu."):
        return stored.trained.model(options, organs), digest(stored.manifest)
