"""What each MIL op means, in NumPy and PyTorch. Floats are fp64 here, and integers int64."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

OPS = {}


class InvalidError(Exception):
    """The program has no defined result on these values."""


def require(condition):
    if not condition:
        raise InvalidError


def op(function):
    OPS[function.__name__.removesuffix("_")] = function
    return function


def _torch(function, *arrays, **options):
    return function(*(None if x is None else torch.tensor(x.copy()) for x in arrays), **options).numpy()


def _per_channel(values, x):
    require(values.shape == x.shape[1:2])
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _unary(function):
    return lambda x: function(x)


def _binary(function):
    return lambda x, y: function(x, y)


def _same_in_numpy(wrap, names):
    """Each name is `mil` or `mil:numpy`."""
    for name in names.split():
        OPS[name.split(":")[0]] = wrap(getattr(np, name.split(":")[-1]))


_same_in_numpy(
    _unary,
    """abs acos:arccos asin:arcsin atan:arctan atanh:arctanh ceil cos cosh exp exp2 floor logical_not
    round:rint sign sin sinh sqrt square tan tanh""",
)
_same_in_numpy(
    _binary,
    """add equal greater greater_equal less less_equal logical_and logical_or logical_xor maximum minimum
    not_equal sub:subtract""",
)
OPS |= {
    "clamped_relu": lambda x, alpha, beta: np.minimum(np.where(x < 0, alpha * x, x), beta),
    "clip": lambda x, alpha, beta: np.minimum(np.maximum(x, alpha), beta),
    "const": lambda val: val,
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "erf": lambda x: _torch(torch.erf, x),
    "identity": lambda x: x,
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "linear_activation": lambda x, alpha, beta: alpha * x + beta,
    "prelu": lambda x, alpha: np.where(x < 0, _per_channel(alpha, x) * x, x),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "scaled_tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sigmoid": _sigmoid,
    "sigmoid_hard": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "threshold": lambda x, alpha: np.maximum(x, alpha),
    "thresholded_relu": lambda x, alpha: np.where(x < alpha, 0, x),
}


@op
def log(x, epsilon):
    # NaN rejects the program, but where only rounding causes it, the other elements still count.
    return np.log(np.where(x + epsilon > 1e-30, x + epsilon, np.nan))


@op
def gelu(x, mode):
    if mode == "SIGMOID_APPROXIMATION":
        return x * _sigmoid(1.702 * x)
    return _torch(functional.gelu, x, approximate="none" if mode == "EXACT" else "tanh")


@op
def mul(x, y):
    """In a mask, `0 * -inf` is read as 0. Nothing else is infinite."""
    return np.where((x == 0) | (y == 0), 0, x * y)


@op
def real_div(x, y):
    require(y.all())
    return x / y if x.dtype.kind == "f" else np.trunc(x / y).astype(np.int64)


@op
def floor_div(x, y):
    require(y.all())
    return np.floor(x / y).astype(x.dtype)


@op
def mod(x, y):
    """The remainder with the sign of the dividend, as Core ML gives it."""
    require(y.all())
    return np.fmod(x, y)


@op
def pow_(x, y):
    require(x.dtype.kind == "f" or (y >= 0).all())
    return np.power(x, y)


@op
def cast(x, dtype):
    if dtype == "bool":
        return x != 0
    return x.astype(np.float64 if dtype.startswith("fp") else np.int64)


@op
def quantize(input, scale, zero_point, output_dtype):
    bounds = np.iinfo(output_dtype)
    return np.clip(np.rint(input / scale) + zero_point, bounds.min, bounds.max).astype(np.int64)


@op
def dequantize(input, scale, zero_point):
    return (input - zero_point) * scale


@op
def constexpr_blockwise_shift_scale(data, scale, offset=None):
    block = np.ones([size // count for size, count in zip(data.shape, scale.shape)])
    return (data - (0 if offset is None else np.kron(offset, block))) * np.kron(scale, block)


@op
def constexpr_lut_to_dense(indices, lut):
    """With a palette of scalars for each group of rows."""
    palettes = lut.reshape(len(lut), -1)
    return np.take_along_axis(palettes, indices.reshape(len(lut), -1), 1).reshape(indices.shape)


@op
def constexpr_sparse_to_dense(nonzero_data, mask):
    dense = np.zeros(mask.shape)
    dense[mask != 0] = nonzero_data
    return dense


# Reductions and rankings.


def _reduction(function):
    def reduce(x, axes=None, keep_dims=False):
        axis = None if axes is None else tuple(axes)
        return function(x, axis=axis, keepdims=bool(keep_dims))

    return reduce


def _product(x, **how):
    """Whatever the order of the factors, no partial product may leave the range of the type."""
    require(np.prod(np.maximum(np.abs(x), 1.0), **how).max() < 1e4)
    return np.prod(x, **how)


OPS |= {
    "reduce_argmax": lambda x, axis, keep_dims: np.argmax(x, int(axis), keepdims=bool(keep_dims)),
    "reduce_argmin": lambda x, axis, keep_dims: np.argmin(x, int(axis), keepdims=bool(keep_dims)),
    "reduce_l1_norm": _reduction(lambda x, **how: np.abs(x).sum(**how)),
    "reduce_l2_norm": _reduction(lambda x, **how: np.sqrt((x * x).sum(**how))),
    "reduce_log_sum": _reduction(lambda x, **how: np.log(x.sum(**how))),
    "reduce_log_sum_exp": _reduction(np.logaddexp.reduce),
    "reduce_max": _reduction(np.max),
    "reduce_mean": _reduction(np.mean),
    "reduce_min": _reduction(np.min),
    "reduce_prod": _reduction(_product),
    "reduce_sum": _reduction(np.sum),
    "reduce_sum_square": _reduction(lambda x, **how: (x * x).sum(**how)),
    "non_zero": lambda x: np.argwhere(x),
}


@op
def cumsum(x, axis, exclusive, reverse):
    x = np.moveaxis(x, axis, 0)
    sums = np.cumsum(x[::-1] if reverse else x, 0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[::-1] if reverse else sums, 0, axis)


@op
def argsort(x, axis, ascending):
    return np.argsort(x if ascending else -x, int(axis), kind="stable")


@op
def topk(x, k, axis, ascending):
    indices = np.take(argsort(x, axis, ascending), range(k), axis)
    return [np.take_along_axis(x, indices, int(axis)), indices]


@op
def softmax(x, axis):
    powers = np.exp(x - x.max(int(axis), keepdims=True))
    return powers / powers.sum(int(axis), keepdims=True)


# Products and normalisations.


@op
def matmul(x, y, transpose_x=False, transpose_y=False):
    return (x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y)


@op
def linear(x, weight, bias=0):
    return x @ weight.T + bias


@op
def einsum(values, equation):
    left, right = values
    require(left.shape[-1] == right.shape[-3] and left.shape[-2] == right.shape[-2])
    return np.einsum(equation, left, right)


@op
def scaled_dot_product_attention(query, key, value, attn_mask=None):
    scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    return softmax(scores, -1) @ value


def _standardized(x, axes, epsilon, round_mean):
    return (x - round_mean(x.mean(axes, keepdims=True))) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@op
def layer_norm(x, axes, epsilon, gamma=None, beta=None, round_mean=np.asarray):
    axes = tuple(axes % x.ndim)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    result = _standardized(x, axes, epsilon, round_mean) * (1 if gamma is None else gamma.reshape(shape))
    return result if beta is None else result + beta.reshape(shape)


def _scaled_channels(x, gamma, beta):
    x = x if gamma is None else x * _per_channel(gamma, x)
    return x if beta is None else x + _per_channel(beta, x)


@op
def instance_norm(x, epsilon, gamma=None, beta=None, round_mean=np.asarray):
    require(math.prod(x.shape[2:]) > 1)  # As PyTorch does. Of one element, only magnified rounding is left.
    return _scaled_channels(_standardized(x, tuple(range(2, x.ndim)), epsilon, round_mean), gamma, beta)


@op
def batch_norm(x, mean, variance, epsilon, gamma=None, beta=None):
    require(3 <= x.ndim <= 5)
    standard = (x - _per_channel(mean, x)) / np.sqrt(_per_channel(variance, x) + epsilon)
    return _scaled_channels(standard, gamma, beta)


@op
def l2_norm(x, epsilon):
    return x / np.sqrt((x * x).sum((-3, -2, -1), keepdims=True) + epsilon)


@op
def local_response_norm(x, size, alpha, beta, k):
    settings = {"size": int(size), "alpha": float(alpha), "beta": float(beta), "k": float(k)}
    return _torch(functional.local_response_norm, x, **settings)


def _recurrence(step, x, states, output_sequence):
    require(all(len(state) == x.shape[1] for state in states))
    sequence = []
    for row in x:
        states = step(row, *states)
        sequence.append(states[0])
    return [np.stack(sequence if output_sequence else sequence[-1:]), *states]


@op
def rnn(x, initial_h, weight_ih, weight_hh, bias, output_sequence):
    def step(row, hidden):
        return [np.tanh(row @ weight_ih.T + hidden @ weight_hh.T + bias)]

    return _recurrence(step, x, [initial_h], output_sequence)


@op
def lstm(x, initial_h, initial_c, weight_ih, weight_hh, bias, output_sequence):
    def step(row, hidden, cell):
        admit, keep, emit, news = np.split(row @ weight_ih.T + hidden @ weight_hh.T + bias, 4, 1)
        cell = _sigmoid(keep) * cell + _sigmoid(admit) * np.tanh(news)
        return [_sigmoid(emit) * np.tanh(cell), cell]

    return _recurrence(step, x, [initial_h, initial_c], output_sequence)


# Windows and images.


def _padding(pad_type, pad, sizes, reaches, strides):
    """Before and after each spatial axis."""
    if pad_type in ("valid", "custom"):
        return pad.reshape(-1, 2) if pad_type == "custom" else np.zeros((len(sizes), 2), int)
    sizes = np.array(sizes)
    total = np.maximum((-(-sizes // strides) - 1) * strides + reaches - sizes, 0)
    before = total // 2 if pad_type == "same" else total - total // 2
    return np.stack([before, total - before], 1)


@op
def conv(x, weight, strides, dilations, groups, pad_type, pad=None, bias=None):
    require(x.ndim == weight.ndim)
    reaches = (np.array(weight.shape[2:]) - 1) * dilations + 1
    x = np.pad(x, [(0, 0), (0, 0), *_padding(pad_type, pad, x.shape[2:], reaches, strides)])
    settings = {"stride": strides.tolist(), "dilation": dilations.tolist(), "groups": int(groups)}
    return _torch(getattr(functional, f"conv{x.ndim - 2}d"), x, weight, bias, **settings)


@op
def conv_transpose(x, weight, strides, dilations, groups, pad_type, pad=None, bias=None):
    require(x.ndim == weight.ndim)
    settings = {"stride": strides.tolist(), "dilation": dilations.tolist(), "groups": int(groups)}
    whole = _torch(getattr(functional, f"conv_transpose{x.ndim - 2}d"), x, weight, bias, **settings)
    cuts = _padding(pad_type, pad, x.shape[2:], None, strides)
    require((cuts.sum(1) < whole.shape[2:]).all())
    return whole[..., *(slice(before, -after or None) for before, after in cuts)]


def _windows(x, kernel_sizes, strides, pad_type, pad=None, ceil_mode=False):
    """The elements of each window along a new last axis, with NaN for those outside x."""
    border = _padding(pad_type, pad, x.shape[2:], kernel_sizes, strides).copy()
    room = x.shape[2:] + border.sum(1) - kernel_sizes
    require((room >= 0).all())
    if ceil_mode:
        last_start = -(-room // strides) * strides
        is_dropped = (last_start >= x.shape[2:] + border[:, 0]) & border.any(1)
        border[:, 1] += np.where(is_dropped, 0, last_start - room)
        require(not (is_dropped & (last_start == room)).any())
    x = np.pad(x, [(0, 0), (0, 0), *border], constant_values=np.nan)
    windows = sliding_window_view(x, kernel_sizes, tuple(range(2, x.ndim)))
    windows = windows[:, :, *(slice(None, None, stride) for stride in strides)]
    windows = windows.reshape(*windows.shape[: x.ndim], -1)
    require(not np.isnan(windows).all(-1).any())
    return windows


@op
def max_pool(x, **where):
    return np.nanmax(_windows(x, **where), -1)


@op
def avg_pool(x, exclude_padding_from_average, **where):
    windows = _windows(x, **where)
    return np.nanmean(windows, -1) if exclude_padding_from_average else np.nan_to_num(windows).mean(-1)


@op
def l2_pool(x, **where):
    return np.sqrt(np.nansum(_windows(x, **where) ** 2, -1))


@op
def upsample_nearest_neighbor(x, scale_factor_height, scale_factor_width):
    return x.repeat(scale_factor_height, -2).repeat(scale_factor_width, -1)


@op
def resize_bilinear(x, target_size_height, target_size_width, sampling_mode):
    size = int(target_size_height), int(target_size_width)
    require(min(size) > 0)
    aligns = {"STRICT_ALIGN_CORNERS": True, "UNALIGN_CORNERS": False}[sampling_mode]
    images = x.reshape(1, -1, *x.shape[-2:])
    resized = _torch(functional.interpolate, images, size=size, mode="bilinear", align_corners=aligns)
    return resized.reshape(*x.shape[:-2], *size)


@op
def upsample_bilinear(x, scale_factor_height, scale_factor_width, align_corners):
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS"
    # Simulated rounding may leave a factor just short of its value, which must not lose a row.
    sizes = x.shape[-2] * scale_factor_height + 0.01, x.shape[-1] * scale_factor_width + 0.01
    return resize_bilinear(x, *sizes, mode)


@op
def crop(x, crop_height, crop_width):
    return x[..., crop_height[0] : -crop_height[1] or None, crop_width[0] : -crop_width[1] or None]


@op
def depth_to_space(x, block_size):
    batch, _, height, width = x.shape
    blocks = x.reshape(batch, block_size, block_size, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, -1, height * block_size, width * block_size)


@op
def space_to_depth(x, block_size):
    require(x.shape[2] % block_size == x.shape[3] % block_size == 0)
    offsets = np.ndindex(block_size, block_size)
    return np.concatenate([x[..., row::block_size, column::block_size] for row, column in offsets], 1)


@op
def pixel_shuffle(x, upscale_factor):
    return _torch(functional.pixel_shuffle, x, upscale_factor=int(upscale_factor))


@op
def pixel_unshuffle(x, downscale_factor):
    return _torch(functional.pixel_unshuffle, x, downscale_factor=int(downscale_factor))


# Ops that make tensors, or only move their elements.

OPS |= {
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "fill_like": lambda ref_tensor, value: np.full(ref_tensor.shape, value),
    "flatten2d": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), -1),
    "gather": lambda x, indices, axis: np.take(x, indices, int(axis)),
    "gather_nd": lambda x, indices: x[*np.moveaxis(indices, -1, 0)],
    "reverse": lambda x, axes: np.flip(x, tuple(axes)),
    "shape": lambda x: np.array(x.shape, np.int64),
    "squeeze": lambda x, axes: np.squeeze(x, tuple(axes)),
    "stack": lambda values, axis: np.stack(values, int(axis)),
    "transpose": lambda x, perm: x.transpose(perm),
}


@op
def fill(shape, value):
    require(math.prod(shape.tolist()) < 1e5)
    return np.full(shape, value)


@op
def range_1d(start, end, step):
    require(step != 0)
    return np.arange(start, end, step)


@op
def one_hot(indices, one_hot_vector_size, axis, on_value, off_value):
    require(one_hot_vector_size > 0)
    is_hot = indices[..., None] == np.arange(one_hot_vector_size)
    return np.moveaxis(np.where(is_hot, on_value, off_value), -1, axis)


@op
def reshape(x, shape):
    require((shape >= -1).all() and (shape.all() or len(shape) == x.ndim))
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


@op
def tile(x, reps):
    require(reps.shape == (x.ndim,) and (reps >= 0).all() and x.size * math.prod(reps.tolist()) < 1e5)
    return np.tile(x, reps)


@op
def concat(values, axis, interleave=False):
    values = [np.atleast_1d(value) for value in values]
    joined = np.concatenate(values, int(axis))
    return np.stack(values, int(axis) % joined.ndim + 1).reshape(joined.shape) if interleave else joined


@op
def split(x, axis, num_splits=None, split_sizes=None):
    if split_sizes is None:
        return np.split(x, int(num_splits), int(axis))
    require(split_sizes.sum() == x.shape[axis] and (split_sizes > 0).all())
    return np.split(x, np.cumsum(split_sizes)[:-1], int(axis))


@op
def pad(x, pad, mode, constant_val):
    amounts = np.concatenate([np.zeros(2 * x.ndim - len(pad), int), pad]).reshape(-1, 2)
    if mode == "constant":
        return np.pad(x, amounts, constant_values=constant_val)
    require((amounts.max(1) < x.shape).all() and not amounts[:-2].any())
    return np.pad(x, amounts, "reflect" if mode == "reflect" else "edge")


@op
def band_part(x, lower, upper):
    x = x if lower < 0 else np.triu(x, -int(lower))
    return x if upper < 0 else np.tril(x, int(upper))


@op
def sliding_windows(x, axis, size, stride):
    starts = np.arange(0, x.shape[axis] - size + 1, stride)
    require(len(starts))
    return np.take(x, starts[:, None] + np.arange(size), int(axis))


@op
def reverse_sequence(x, lengths, seq_axis, batch_axis):
    result = np.moveaxis(x, (batch_axis, seq_axis), (0, 1)).copy()
    require(lengths.max() <= result.shape[1])
    for row, length in zip(result, lengths, strict=True):
        row[:length] = row[:length][::-1].copy()
    return np.moveaxis(result, (0, 1), (batch_axis, seq_axis))


def _python_index(begin, end, stride=None, begin_mask=None, end_mask=None, squeeze_mask=None):
    index = []
    for axis, (start, stop) in enumerate(zip(begin, end, strict=True)):
        start = None if begin_mask is not None and begin_mask[axis] else start
        stop = None if end_mask is not None and end_mask[axis] else stop
        if squeeze_mask is not None and squeeze_mask[axis]:
            index.append(start or 0)
        else:
            index.append(slice(start, stop, None if stride is None else stride[axis]))
    return tuple(index)


@op
def slice_by_index(x, begin, **where):
    require(len(begin) == x.ndim)
    return x[_python_index(begin, **where)]


@op
def slice_by_size(x, begin, size):
    begin = np.where(begin < 0, begin + x.shape, begin)
    end = np.where(size == -1, x.shape, begin + size)
    require((begin >= 0).all() and (begin < end).all() and (end <= x.shape).all())
    return x[_python_index(begin, end)]


@op
def slice_update(x, update, begin, **where):
    require(slice_by_index(x, begin, **where).shape == update.shape)
    result = x.copy()
    result[_python_index(begin, **where)] = update
    return result


def _along_axis(x, indices, axis):
    """The NumPy index that pairs each of `indices` with its own place on the other axes."""
    require(np.array_equal(np.delete(x.shape, axis), np.delete(indices.shape, axis)))
    index = list(np.indices(indices.shape))
    index[axis] = indices
    return tuple(index)


@op
def gather_along_axis(x, indices, axis):
    return x[_along_axis(x, indices, axis)]


def _scattered(data, updates, mode, index):
    places = np.arange(data.size).reshape(data.shape)[index]
    require(places.shape == updates.shape)
    result = data.copy()
    if mode == "update":
        require(len(np.unique(places)) == places.size)
        result[index] = updates
    else:
        combine = {"add": np.add, "sub": np.subtract, "max": np.maximum, "min": np.minimum}[mode]
        combine.at(result, index, updates)
    return result


@op
def scatter(data, indices, updates, axis, mode):
    return _scattered(data, updates, mode, (*[slice(None)] * (axis % data.ndim), indices))


@op
def scatter_along_axis(data, indices, updates, axis, mode):
    return _scattered(data, updates, mode, _along_axis(data, indices, axis))


@op
def scatter_nd(data, indices, updates, mode):
    return _scattered(data, updates, mode, tuple(np.moveaxis(indices, -1, 0)))
