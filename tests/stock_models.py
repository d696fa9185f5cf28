"""Tiny model folders in nnU-Net's own format, with random weights."""

import json
import warnings

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

SCAN = (ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(22, 20, 14)), 1.5) * 1500).astype(
    np.int16
)
AFFINE = np.diag([-2.0, -2, 3, 1])


def _configuration(network, spacing):
    """As nnU-Net wrote them before it named a network's class."""
    resampling = {}
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        resampling |= {
            f"resampling_fn_{kind}": "resample_data_or_seg_to_shape",
            f"resampling_fn_{kind}_kwargs": options,
        }
    return resampling | {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [16, 16, 16],
        "spacing": [spacing] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "UNet_class_name": network,
        "UNet_base_num_features": 4,
        "unet_max_num_features": 8,
        "n_conv_per_stage_encoder": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "num_pool_per_axis": [1, 1, 1],
        "pool_op_kernel_sizes": [[1, 1, 1], [2, 2, 2]],
        "conv_kernel_sizes": [[3, 3, 3]] * 2,
    }


def write_stock_model(
    root,
    name="3d_fullres",
    labels=None,
    reader="NibabelIOWithReorient",
    network="PlainConvUNet",
    half=False,
    lowest=-200,
    **more,
):
    """`more` goes into its dataset.json."""
    folder = root / f"nnUNetTrainer__nnUNetPlans__{name}"
    description = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, **(labels or {"liver": 1, "spleen": 2})},
        "file_ending": ".nii.gz",
        **more,
    }
    intensities = {
        "mean": lowest + 200,
        "std": 100,
        "min": lowest,
        "percentile_00_5": lowest,
        "percentile_99_5": lowest + 400,
    }
    plans = {
        "image_reader_writer": reader,
        "transpose_forward": [2, 0, 1],
        "transpose_backward": [1, 2, 0],
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {
            "3d_lowres": _configuration(network, 4),
            "3d_fullres": _configuration(network, 2.5),
            "3d_cascade_fullres": _configuration(network, 2.5) | {"previous_stage": "3d_lowres"},
        },
    }
    (folder / "fold_0").mkdir(parents=True)
    for file, content in {"plans.json": plans, "dataset.json": description}.items():
        (folder / file).write_text(json.dumps(content))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        manager = PlansManager(plans)
        configuration = manager.get_configuration(name)
        sizes = (
            determine_num_input_channels(manager, configuration, description),
            manager.get_label_manager(description).num_segmentation_heads,
        )
        built = nnUNetTrainer.build_network_architecture(manager, configuration, *sizes, False)
    for head in built.decoder.seg_layers:
        # Every class wins somewhere.
        head.weight.data = 4 * (head.weight.data - head.weight.data.mean(dim=1, keepdim=True))
        head.bias.data.zero_()
    checkpoint = {
        "network_weights": (built.half() if half else built).state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": name},
        "inference_allowed_mirroring_axes": (0,),
    }
    torch.save(checkpoint, folder / "fold_0/checkpoint_final.pth")
    return folder
