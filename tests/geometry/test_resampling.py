import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet, resample_torch_simple
from scipy import ndimage

from nnseg_ext.errors import InputError
from nnseg_ext.geometry.resampling import Interpolation, resample_labels

# Odd lengths, as a nearest neighbour exactly between two voxels is a matter of rounding.
shapes = st.tuples(*[st.integers(1, 20).map(lambda half: 2 * half + 1)] * 3)
spacings = st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 1, 5)])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (resample_data_or_seg_to_shape, {"order": 3, "order_z": 0, "force_separate_z": None}),
        (resample_data_or_seg_to_shape, {"order": 1, "order_z": 0, "force_separate_z": None}),
        (resample_torch_fornnunet, {"force_separate_z": False}),
    ],
)
@given(shape=shapes, new_shape=shapes, spacing=spacings)
def test_values_are_nnunets(function, options, shape, new_shape, spacing):
    new_shape = [length + 2 * (length == old) for length, old in zip(new_shape, shape, strict=True)]
    voxels = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32).clip(-1, 1)
    planned = Interpolation.planned({"f": function.__name__, "f_kwargs": options}, "f", spacing, (1, 1, 1))
    threads = {"num_threads": torch.get_num_threads()} if function is resample_torch_fornnunet else {}
    expected = function(voxels, new_shape, spacing, (1, 1, 1), **options, **threads)
    np.testing.assert_allclose(planned.resample(voxels, new_shape), expected, atol=1e-4)


@given(shapes, shapes)
def test_labels_are_nnunets(shape, new_shape):
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(5, *shape)), (0, 2, 2, 2))
    classes = smooth.argmax(axis=0).astype(np.uint8)
    expected = resample_torch_simple(classes[None].astype(np.int16), new_shape, True, torch.get_num_threads())
    assert np.mean(resample_labels(classes, new_shape) == expected[0]) > 0.998


def test_an_unknown_resampler_is_refused_by_name():
    with pytest.raises(InputError, match="my_own"):
        Interpolation.planned({"f": "my_own", "f_kwargs": {}}, "f", (1, 1, 1), (2, 2, 2))
