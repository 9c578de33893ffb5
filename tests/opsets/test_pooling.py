import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare


@given(st.data(), st.integers(1, 3), st.sampled_from(["max", "avg", "avg_excluding"]), st.booleans())
def test_pools_as_pytorch_does(data, rank, kind, ceil_mode):
    kernel = [data.draw(st.integers(1, 4)) for _ in range(rank)]
    strides = [data.draw(st.integers(1, size)) for size in kernel]
    pads = [data.draw(st.integers(0, size // 2)) for size in kernel]
    x = normal(2, 2, *(data.draw(st.integers(size, 7)) for size in kernel))
    how = {} if kind == "max" else {"count_include_pad": kind == "avg"}
    pool = getattr(torch.nn.functional, f"{kind[:3]}_pool{rank}d")
    expected = pool(torch.tensor(x), kernel, strides, pads, ceil_mode=ceil_mode, **how).numpy()
    if kind == "avg":  # Unlike PyTorch, Core ML divides by the whole kernel where a window overhangs.
        sums = torch.nn.functional.avg_pool3d(
            torch.tensor(x[(...,) + (None,) * (3 - rank)]),
            *(each + [unit] * (3 - rank) for each, unit in ((kernel, 1), (strides, 1), (pads, 0))),
            ceil_mode=ceil_mode,
            divisor_override=1,
        )
        expected = sums.numpy().reshape(expected.shape) / np.float32(np.prod(kernel))
    run_and_compare(
        f"{kind[:3]}_pool", expected, x=Input(x), kernel_sizes=kernel, strides=strides, pad_type="custom",
        pad=np.repeat(pads, 2).tolist(), ceil_mode=ceil_mode,
        exclude_padding_from_average=True if kind == "avg_excluding" else None,
    )  # fmt: skip


@given(
    st.data(),
    st.sampled_from(["max", "avg", "avg_excluding", "l2"]),
    st.sampled_from(["valid", "same", "same_lower", "custom"]),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(1, 9),
)
def test_uneven_padding(data, kind, pad_type, kernel, stride, size):
    total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
    custom = [data.draw(st.integers(0, kernel + 1 if kind in ("avg", "l2") else kernel - 1)) for _ in "ab"]
    pads = {"valid": [0, 0], "same": [total // 2, total - total // 2], "custom": custom}
    pads = pads.get(pad_type) or pads["same"][::-1]
    assume(size + sum(pads) >= kernel)
    x = normal(1, 2, size) - 3
    border = np.pad(x, [(0, 0), (0, 0), pads], constant_values=0 if kind in ("avg", "l2") else np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(border, kernel, -1)[:, :, ::stride]
    expected = {"max": np.nanmax, "l2": np.linalg.norm}.get(kind, np.nanmean)(windows, axis=-1)
    run_and_compare(
        f"{kind.partition('_')[0]}_pool", expected, x=Input(x), kernel_sizes=[kernel], strides=[stride],
        pad_type=pad_type, pad=custom, exclude_padding_from_average=True if kind == "avg_excluding" else None,
    )  # fmt: skip


def test_an_overhanging_average_is_what_core_ml_gives():
    """The values that coremltools' pull request 2844 reports from a Mac."""
    x = np.arange(49, dtype=np.float32).reshape(1, 1, 7, 7)
    expected = [[[[4, 7, 4.75], [25, 28, 15.25], [21.25, 22.75, 12]]]]
    window = {"kernel_sizes": [2, 2], "strides": [3, 3], "pad_type": "valid", "ceil_mode": True}
    run_and_compare("avg_pool", expected, x=Input(x), nodes=1, **window)


def test_a_ceil_mode_pool_is_one_node():
    x = normal(1, 1, 6, 6)
    expected = torch.max_pool2d(torch.tensor(x), 3, 2, ceil_mode=True).numpy()
    window = {"kernel_sizes": [3, 3], "strides": [2, 2], "pad_type": "valid", "ceil_mode": True}
    run_and_compare("max_pool", expected, x=Input(x), nodes=1, **window)


def test_a_kernel_of_the_wrong_rank_is_refused():
    with pytest.raises(Mil2OnnxError, match="kernel_sizes must be 2 positive"):
        run_and_compare(
            "max_pool", normal(1, 1, 2, 2), x=Input(normal(1, 1, 3, 3)), kernel_sizes=[2], pad_type="valid"
        )
