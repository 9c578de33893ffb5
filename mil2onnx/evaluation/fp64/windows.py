"""Convolutions and pools, as one array operation for each place in the window."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from mil2onnx.mil.types import Array

Sizes = Sequence[int]


def _reach(kernel: Sizes, dilations: Sizes) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilations or [1] * len(kernel))]


def _cut(x: Array, spatial: Iterable[slice]) -> Array:
    return x[(slice(None), slice(None), *spatial)]


def _taps(x: Array, kernel: Sizes, strides: Sizes, dilations: Sizes) -> Iterator[Array]:
    """For each place in the window, a view of the elements that it meets as the window slides."""
    ones = [1] * len(kernel)
    spans = [size - reach + 1 for size, reach in zip(x.shape[2:], _reach(kernel, dilations))]
    for place in np.ndindex(*kernel):
        starts = np.multiply(place, dilations or ones)
        yield _cut(x, map(slice, starts, starts + spans, strides or ones))


def _padded(x: Array, pads: Sizes, value: float = 0) -> Array:
    if not any(pads):
        return x
    return np.pad(x, [(0, 0), (0, 0), *zip(pads, pads[x.ndim - 2 :])], constant_values=value)


def _with_bias(y: Array, bias: Array | None) -> Any:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _grouped_product(matrices: Array, x: Array) -> Any:
    """The channels of `x` times a matrix for each group: [groups, outputs, inputs]."""
    groups, outputs, inputs = matrices.shape
    columns = x.reshape(len(x), groups, inputs, math.prod(x.shape[2:]))
    y = matrices * columns if inputs == 1 else np.ascontiguousarray(matrices) @ columns
    return y.reshape(len(x), groups * outputs, *x.shape[2:])


def convolve(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    group: int = 1,
) -> Any:
    taps = _taps(_padded(x, pads), kernel_shape or weight.shape[2:], strides, dilations)
    matrices = np.moveaxis(weight.reshape(group, len(weight) // group, weight.shape[1], -1), -1, 0)
    return _with_bias(reduce(np.add, map(_grouped_product, matrices, taps)), bias)


def convolve_transposed(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    output_padding: Sizes = (),
    group: int = 1,
) -> Any:
    kernel, rank = kernel_shape or weight.shape[2:], x.ndim - 2
    sizes = np.subtract(x.shape[2:], 1) * (strides or 1) + _reach(kernel, dilations)
    y = np.zeros((len(x), weight.shape[1] * group, *sizes))
    matrices = weight.reshape(group, len(weight) // group, weight.shape[1], -1).transpose(3, 0, 2, 1)
    for matrix, tap in zip(matrices, _taps(y, kernel, strides, dilations)):
        tap += _grouped_product(matrix, x)  # It is a view of y.
    y, cuts = _padded(y, [*[0] * rank, *output_padding]), pads or [0] * 2 * rank
    return _with_bias(_cut(y, map(slice, cuts[:rank], np.subtract(y.shape[2:], cuts[rank:]))), bias)


def max_pool(x: Array, *, kernel_shape: Sizes, strides: Sizes = (), pads: Sizes = ()) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return reduce(np.maximum, _taps(_padded(x, pads, lowest), kernel_shape, strides, ()))


def average_pool(
    x: Array, *, kernel_shape: Sizes, strides: Sizes = (), pads: Sizes = (), count_include_pad: int = 0
) -> Any:
    def sums(values: Array) -> Array:
        """The sum of each window, taken one axis at a time, as a window may cover a whole picture."""
        steps, ones = strides or [1] * len(kernel_shape), [1] * len(kernel_shape)
        for axis, (size, step) in enumerate(zip(kernel_shape, steps)):
            window, stride = ([*ones[:axis], n, *ones[axis + 1 :]] for n in (size, step))
            values = reduce(np.add, _taps(values, window, stride, ()))
        return values

    return sums(_padded(x, pads)) / sums(_padded(np.ones((1, 1, *x.shape[2:])), pads, count_include_pad))
