import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

MODES = st.sampled_from(
    ["DEFAULT", "STRICT_ALIGN_CORNERS", "ALIGN_CORNERS", "OFFSET_CORNERS", "UNALIGN_CORNERS"]
)
SIZES = st.tuples(st.integers(1, 9), st.integers(1, 9))
FACTORS = st.tuples(*[st.sampled_from([1, 2, 3, 0.5, 0.75, 1.3, 2.6])] * 2)


def grid(mode, size, count):
    """The formulas in the documentation of resize_bilinear."""
    i = np.arange(count)
    aligned = i * (size - 1) / max(count - 1, 1)
    places = {
        "STRICT_ALIGN_CORNERS": aligned,
        "ALIGN_CORNERS": aligned if count > 1 else i + (size - 1) / 2,
        "DEFAULT": i * size / count,
        "OFFSET_CORNERS": (i + 0.5) * max(1, size - 1) / count,
        "UNALIGN_CORNERS": (i + 0.5) * size / count - 0.5,
    }
    return places[mode].clip(0, size - 1)


def interpolated(x, axis, places):
    return np.apply_along_axis(lambda row: np.interp(places, np.arange(len(row)), row), axis, x).astype(
        x.dtype
    )


@given(SIZES, SIZES, MODES, st.sampled_from([(2,), (1, 2), (2, 1, 2)]))
def test_resize_bilinear(sizes, counts, mode, lead):
    x = expected = normal(*lead, *sizes)
    for axis in (-2, -1):
        expected = interpolated(expected, axis, grid(mode, sizes[axis], counts[axis]))
    target = {"target_size_height": counts[0], "target_size_width": counts[1]}
    run_and_compare("resize_bilinear", expected, x=Input(x), sampling_mode=mode, **target)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=3), MODES, st.booleans(), st.booleans())
def test_resize(counts, mode, is_linear, at_run_time):
    is_linear = is_linear or mode not in ("DEFAULT", "UNALIGN_CORNERS")
    x = expected = normal(2, 3, 4, 5)
    for axis, count in enumerate(counts, 4 - len(counts)):
        places = grid(mode if is_linear else "UNALIGN_CORNERS", x.shape[axis], count or x.shape[axis])
        expected = interpolated(expected, axis, places if is_linear else np.floor(places + 0.5 + 1e-9))
    run_and_compare(
        "resize", expected, x=Input(x), shape=Input([7, *counts]) if at_run_time else [7, *counts],
        resized_dims=np.uint32(len(counts)), sampling_mode=mode,
        interpolation_mode="LINEAR" if is_linear else "NEAREST_NEIGHBOR",
    )  # fmt: skip


def test_a_nearest_element_that_nothing_specifies_is_refused():
    with pytest.raises(Mil2OnnxError, match="NEAREST_NEIGHBOR takes with ALIGN_CORNERS is unspecified"):
        run_and_compare(
            "resize", normal(5), x=Input(normal(3)), shape=[5], resized_dims=np.uint32(1),
            sampling_mode="ALIGN_CORNERS", interpolation_mode="NEAREST_NEIGHBOR",
        )  # fmt: skip


@given(SIZES, FACTORS, st.sampled_from([None, False, True]))
def test_upsampling_as_pytorch_does(sizes, factors, align_corners):
    counts = [int(np.float32(size) * np.float32(factor)) for size, factor in zip(sizes, factors)]
    assume(min(counts) > 0)
    x, mode = normal(1, 2, *sizes), "nearest" if align_corners is None else "bilinear"
    expected = interpolate(torch.tensor(x), counts, mode=mode, align_corners=align_corners).numpy()
    run_and_compare(
        "upsample_nearest_neighbor" if align_corners is None else "upsample_bilinear", expected, x=Input(x),
        scale_factor_height=factors[0], scale_factor_width=factors[1], align_corners=align_corners,
    )  # fmt: skip


def test_a_factor_that_coremltools_nudged_up_samples_as_the_size_would():
    x = normal(1, 1, 1, 4)
    expected = x[..., [0, 0, 1, 2, 2, 3]]
    run_and_compare("upsample_nearest_neighbor", expected, x=Input(x), scale_factor_width=6.0001 / 4)


@given(SIZES, SIZES)
def test_resize_nearest_neighbor_takes_the_pixel_under_each_centre(sizes, counts):
    x = normal(1, *sizes)
    rows, columns = ((2 * np.arange(n) + 1) * size // (2 * n) for size, n in zip(sizes, counts))
    target = {"target_size_height": counts[0], "target_size_width": counts[1]}
    run_and_compare("resize_nearest_neighbor", x[:, rows][..., columns], x=Input(x), **target)


def test_interpolating_integers_is_refused():
    with pytest.raises(Mil2OnnxError, match="unspecified"):
        run_and_compare("resize", [1, 1, 2], x=Input([1, 2]), shape=[3], resized_dims=np.uint32(1))
