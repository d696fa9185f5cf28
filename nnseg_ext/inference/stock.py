"""A model folder that nnU-Net's own trainer wrote: of one fold or several, with regions or as a cascade."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from pydantic import ValidationError

from nnseg_ext.data.dataset import user_names
from nnseg_ext.data.files import read_json
from nnseg_ext.data.names import Names
from nnseg_ext.data.volumes import Volume
from nnseg_ext.errors import InputError
from nnseg_ext.geometry.grid import Grid, axis_directions, whole
from nnseg_ext.geometry.resampling import CPU
from nnseg_ext.inference.checkpoints import finished_folds, read_checkpoint
from nnseg_ext.inference.labelling import Claim, Receiver, spread
from nnseg_ext.inference.model import Evidence, Model
from nnseg_ext.inference.segmenter import Options, Segmenter
from nnseg_ext.inference.typical import Typical
from nnseg_ext.inference.window import Network
from nnseg_ext.networks.catalogue import NETWORKS
from nnseg_ext.networks.configuration import Configuration
from nnseg_ext.planning.catalogue import graph
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.preprocessing import Prepared

# What nnU-Net calls the residual encoder when it reads plans from before its version 2.3.
_OLD_RESENC = "dynamic_network_architectures.architectures.residual_unet.ResidualEncoderUNet"
_RESAMPLERS = ("resample_data_or_seg_to_shape", "resample_torch_fornnunet")
# Structures in Hounsfield units reach below this somewhere. Offset, rescaled and PET values never do.
HOUNSFIELD_EVIDENCE = -20
# A scan like the training scans has at least this share of its voxels in their structures' range.
FAMILIAR_SHARE = 1e-4


class StockModel:
    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.checkpoints = folder, finished_folds(folder)
        self.typical: dict[str, Typical] = {}
        try:
            self._load(
                read_json(folder / "dataset.json"), PlansManager(read_json(folder / "plans.json")), options
            )
        except (KeyError, TypeError, RuntimeError, ValidationError) as error:
            raise InputError(
                f"{folder}: its files are damaged, or not nnU-Net's ({error!r}). Copy it again."
            ) from error
        except InputError as error:
            raise InputError(f"{folder}: {error}") from error

    def _load(self, description: dict[str, Any], plans: PlansManager, options: Options) -> None:
        folds = [read_checkpoint(file) for file in self.checkpoints]
        name = folds[0]["init_args"]["configuration"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected old nnU-Net plans")
            manager = plans.get_configuration(name)
        entries, intensities = manager.configuration, plans.foreground_intensity_properties_per_channel
        if entries["architecture"]["network_class_name"] == _OLD_RESENC:
            entries["architecture"]["network_class_name"] = NETWORKS["resenc"].path
        configuration = Configuration.model_validate(entries)
        ours = (
            graph(Plans.parse(plans.plans, "plans.json"))
            if "made_from" in folds[0]["init_args"].get("nnseg", {})
            else {}
        )
        if name in ours and len(ours[name].weights_to_predict(name)) > 1:
            raise InputError("this stage cannot run alone, as it needs an earlier one's result.")

        self.regions, self.intensities = _regions(description), intensities
        self.names = (
            Names.parse(self.regions, "dataset.json", overlap=True)
            if self.regions
            else user_names(description)
        )
        self.ranges = {
            channel: intensities[str(channel)]
            for channel, scheme in enumerate(configuration.normalization_schemes)
            if scheme == "CTNormalization"
        }
        self.hounsfield = plans.plans.get("nnseg", {}).get("hounsfield") or [
            channel in self.ranges and self.ranges[channel]["min"] < HOUNSFIELD_EVIDENCE
            for channel in range(len(configuration.normalization_schemes))
        ]
        self.axes, self.orientation = plans.transpose_forward, "RAS"
        self.orient: Callable[[str], None] | None = (
            None if "Reorient" in plans.plans["image_reader_writer"] else self._orient
        )

        earlier = _earlier_stage(self.folder, manager.previous_stage_name, options)
        values = sorted({value for own in self.regions.values() for value in own}) or list(
            self.names.classes.values()
        )
        self.segmenter = Segmenter.of(
            configuration,
            intensities,
            len(self.regions) or self.names.ignore,
            [fold["network_weights"] for fold in folds],
            options,
            folds[0].get("inference_allowed_mirroring_axes") or (),
            further_channels=len(values) if earlier else 0,
        )
        if self.regions:
            window = self.segmenter.window
            self.segmenter = replace(
                self.segmenter,
                window=replace(
                    window, networks=[partial(_with_background, each) for each in window.networks]
                ),
            )
        if earlier:
            if entries["resampling_fn_seg"] not in _RESAMPLERS:
                raise InputError(f"The plans name {entries['resampling_fn_seg']}. Use nnUNetv2_predict.")
            self.checkpoints += earlier.checkpoints
            self.segmenter = _Cascade(
                self.segmenter.preprocessor, self.segmenter.window, earlier, manager, values
            )

    def _orient(self, orientation: str) -> None:
        self.orientation = orientation

    def segment(
        self,
        scan: Volume,
        structures: Sequence[str] | None = None,
        receive: Receiver | None = None,
        evidence: Evidence | None = None,
    ) -> np.ndarray:
        self._check_values(scan)
        # The network knows the axis order of the files that it trained on, and of its plans.
        order = Grid(nib.affines.from_matvec(axis_directions(self.orientation)), (1, 1, 1))
        voxels = order.to_stored(scan.voxels).T.transpose(0, *(axis + 1 for axis in self.axes))
        spacing = np.array(scan.grid.spacing)[np.argsort(order.stored_axes)][::-1][self.axes]

        def upright(values: np.ndarray) -> np.ndarray:
            return order.from_stored(values.transpose(np.argsort(self.axes)).T)

        as_trained = Volume(voxels, Grid(np.diag([*spacing[::-1], 1]), voxels.shape[:0:-1]))
        turned = (lambda name, values: receive(name, upright(values))) if receive else None
        classes = self.segment_as_stored(as_trained, structures, turned, evidence)
        if evidence and evidence.probability is not None:
            evidence.probability = upright(evidence.probability)
        return upright(classes)

    def segment_as_stored(
        self,
        scan: Volume,
        structures: Sequence[str] | None = None,
        receive: Receiver | None = None,
        evidence: Evidence | None = None,
    ) -> np.ndarray:
        if not self.regions:
            return Model(self.names, self.hounsfield, self.segmenter).segment(
                scan, structures, receive, evidence
            )
        # Each region is painted over the ones before it, where it is more likely than not.
        prepared, wanted = self.segmenter.prepare(scan), structures or list(self.regions)
        box, classes = whole(prepared.frame.shape), np.zeros(scan.grid.shape, np.uint8)
        kept = {label for name in wanted for label in self.names.members(name)}
        probability = np.zeros(scan.grid.shape, np.float32)
        for name, logits in zip(
            self.regions, self.segmenter.window.logits(prepared.image, box)[1:], strict=True
        ):
            (fine,), target = prepared.frame.to_scan(logits[None], box)
            label = self.names.classes[name]
            classes[target][inside := (fine > 0).numpy()] = label if label in kept else 0
            probability[target][inside] = fine[fine > 0].sigmoid().numpy()
            if receive and name in wanted:
                receive(name, spread([Claim(label, target, fine.sigmoid().numpy())], scan.grid.shape))
        if evidence:
            evidence.probability = probability
        return classes

    def _check_values(self, scan: Volume) -> None:
        """nnU-Net clips a CT to the training structures' range, which leaves nothing of another scale."""
        for channel, known in self.ranges.items():
            values, low, high = (
                scan.voxels[channel, ::2, ::2, ::2],
                known["percentile_00_5"],
                known["percentile_99_5"],
            )
            if not self.hounsfield[channel] and np.mean((values >= low) & (values <= high)) < FAMILIAR_SHARE:
                raise InputError(
                    f"its values run from {values.min():g} to {values.max():g}, but the model was trained on "
                    f"structures from {low:g} to {high:g}. Export it on that scale, such as Hounsfield units "
                    "without offset."
                )


def _with_background(network: Network, tiles: torch.Tensor) -> torch.Tensor:
    """Puts a background logit of 0 before the regions', so a tile is empty where all lie far below it."""
    logits = network(tiles)
    return torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1)


@dataclass(frozen=True, eq=False)
class _Cascade(Segmenter):
    """Also sees an earlier stage's labels, as one channel for each of their `values`."""

    earlier: StockModel
    manager: ConfigurationManager
    values: list[int]

    def prepare(self, scan: Volume, home: torch.device = CPU) -> Prepared:
        prepared, classes = super().prepare(scan, home), self.earlier.segment_as_stored(scan)
        frame, labels = (
            prepared.frame,
            self.earlier.names.decode(classes) if self.earlier.regions else classes,
        )
        cropped = labels[frame.crop][None].astype(np.int16)
        resampled = self.manager.resampling_fn_seg(
            cropped, frame.shape, scan.grid.spacing, self.manager.spacing
        )
        masks = (
            torch.as_tensor(resampled).to(home) == torch.tensor(self.values, device=home)[:, None, None, None]
        )
        return Prepared(torch.cat([prepared.image, masks.to(prepared.image.dtype)]), frame)


def _regions(description: Mapping[str, Any]) -> dict[str, list[int]]:
    """In the network's order, each with the value that it is painted in first. Empty for plain labels."""
    labels = {
        name: np.ravel(values).tolist() for name, values in description["labels"].items() if name != "ignore"
    }
    if all(len(values) == 1 for values in labels.values()):
        return {}
    regions = {name: values for name, values in labels.items() if any(values)}
    if len(painted := description.get("regions_class_order") or ()) != len(regions):
        raise InputError("its dataset.json needs a regions_class_order, with one value for each region.")
    return {
        name: list(dict.fromkeys([own, *values]))
        for (name, values), own in zip(regions.items(), painted, strict=True)
    }


def _earlier_stage(folder: Path, configuration: str | None, options: Options) -> StockModel | None:
    if configuration is None:
        return None
    folder = folder.resolve()
    expected = folder.with_name(f"{folder.name.rpartition('__')[0]}__{configuration}")
    found = [expected] if expected.is_dir() else list(folder.parent.glob(f"*{configuration}"))
    if len(found) != 1 or found[0] == folder:
        raise InputError(
            f"this cascade starts from its stage {configuration}. Put that model beside it, as {expected}."
        )
    return StockModel(found[0], options)
