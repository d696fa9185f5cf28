import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_simple

from nnseg_ext.geometry.frame import Frame
from nnseg_ext.geometry.grid import whole

IGNORE = 3
shapes = st.tuples(*[st.integers(1, 14)] * 3)


def frame(scan, own):
    return Frame(scan, (1, 1, 1), whole(scan), own)


@given(shapes, shapes)
def test_way_back_is_nnunets_linear_interpolation(scan, own):
    values = torch.randn(2, *own, generator=torch.Generator().manual_seed(0))
    expected = resample_torch_simple(values, scan, num_threads=torch.get_num_threads())
    fine, box = frame(scan, own).to_scan(values, whole(own))
    assert box == whole(scan)
    torch.testing.assert_close(fine, expected, atol=1e-5, rtol=0)

    part = tuple(slice(length // 3, length) for length in own)
    fine, box = frame(scan, own).to_scan(values[(slice(None), *part)], part)
    torch.testing.assert_close(fine, expected[(slice(None), *box)], atol=1e-4, rtol=0)


@given(st.sets(st.integers(0, 59), min_size=1), st.integers(5, 120), st.integers(0, 2))
def test_no_annotated_slice_is_lost_along_any_axis(drawn, depth, axis):
    classes = np.full((60, 4, 4), IGNORE, np.uint8)
    classes[list(drawn)] = 1
    classes = np.moveaxis(classes, 0, axis)
    own = tuple(depth if index == axis else 4 for index in range(3))
    resampled = np.moveaxis(frame(classes.shape, own).labels_from_scan(classes, IGNORE), axis, 0)
    kept = np.flatnonzero((resampled == 1).all(axis=(1, 2)))
    gaps = np.abs((kept[:, None] + 0.5) / depth - (np.array(list(drawn)) + 0.5) / 60)
    assert gaps.min(axis=0).max() <= 0.5 / depth + 1e-9
    assert gaps.min(axis=1).max() <= max(0.5 / depth, 0.5 / 60) + 1e-9


def test_collisions_are_counted():
    annotated = np.isin(np.arange(50), [0, 2, 20, 40])
    assert frame((50, 1, 1), (10, 1, 1)).slice_collisions(annotated) == 1
