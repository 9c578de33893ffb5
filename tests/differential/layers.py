"""The NeuralNetwork layer that means the same as each MIL op, by Apple's specification of the two.

A function takes the op's operands: a `Blob` for one that comes at run time, and an array for a constant. It
raises `InvalidError` where the layer has no form for them.
"""

from dataclasses import dataclass

import numpy as np

from tests.differential.reference import require
from tests.networks import edges, floats

IMAGE_LAYERS = {}  # The first layers, which work on the last three axes: channels, height and width.
ND_LAYERS = {}  # Those for any rank.


@dataclass(frozen=True)
class Blob:
    name: str
    shape: tuple
    dtype: np.dtype

    @property
    def ndim(self):
        return len(self.shape)


class Layer:
    """An input is a blob, a constant, or another layer."""

    def __init__(self, kind, /, *inputs, **fields):
        self.kind, self.inputs, self.fields = kind, inputs, fields


def _fixed(operand):
    require(not isinstance(operand, Blob))
    return np.asarray(operand).tolist()


def _weights(**arrays):
    return {field: floats(_fixed(array)) for field, array in arrays.items() if array is not None}


def _image(x):
    require(x.ndim == 4)
    return x


def _ranked(x):
    """A scalar has an axis in a network, which layers that count axes would see."""
    require(x.ndim)
    return x


def _floats(x):
    require(x.dtype.kind == "f")
    return x


def _in(table):
    def register(function):
        table[function.__name__.removeprefix("image_").removesuffix("_")] = function
        return function

    return register


def _pairs(names):
    """Each name is `both` or `op:layer`."""
    return [(name.split(":")[0], name.split(":")[-1]) for name in names.split()]


# The layers for images.


def _activation(kind):
    def layer(x, **settings):
        return Layer("activation", x, **{kind: {name: _fixed(value) for name, value in settings.items()}})

    return layer


def _unary(kind):
    def layer(x, **settings):
        require(kind not in ("INVERSE", "RSQRT") or settings["epsilon"])  # To the layer, 0 is unset.
        return Layer("unary", x, type=kind, **{name: _fixed(value) for name, value in settings.items()})

    return layer


def _of_images(kind):
    def layer(x, y):
        x, y = (y, x) if isinstance(y, Blob) else (x, y)
        _image(x)
        if isinstance(y, Blob) or kind in ("max", "min"):
            require(_image(y).shape == x.shape or (kind in ("add", "multiply") and y.shape[2:] == (1, 1)))
            return Layer(kind, x, y)
        require(y.ndim < 4 or y.shape[:-3] == (1,))
        if y.size == 1:
            return Layer(kind, x, alpha=y.item())
        shape = (1, 1, *y.shape)[-3:]
        require(shape in (x.shape[1:], (x.shape[1], 1, 1), (1, *x.shape[2:])))
        if kind == "add":
            return Layer("bias", x, shape=shape, **_weights(bias=y))
        return Layer("scale", x, shapeScale=shape, **_weights(scale=y))

    return layer


def _image_reduction(mode):
    def layer(x, axes=None, keep_dims=False):
        require(axes is not None and keep_dims)
        letters = "".join("NCHW"[axis] for axis in sorted(axes % _image(x).ndim))
        require(letters in ("CHW", "HW", "C", "H", "W"))
        if letters == "HW" and mode == "AVG":
            return Layer("pooling", x, type="AVERAGE", globalPooling=True, valid={})
        return Layer("reduce", x, mode=mode, axis=letters)

    return layer


def _window_padding(pad_type, pad):
    if pad_type.startswith("same"):
        return {"same": {"asymmetryMode": "BOTTOM_RIGHT_HEAVY" if pad_type == "same" else "TOP_LEFT_HEAVY"}}
    return {"valid": {"paddingAmounts": edges(*_fixed(pad))} if pad_type == "custom" else {}}


def _pooling(kind):
    def layer(
        x, kernel_sizes, strides, pad_type, pad=None, ceil_mode=False, exclude_padding_from_average=False
    ):
        require(not ceil_mode)
        return Layer(
            "pooling",
            _image(x),
            type=kind,
            kernelSize=_fixed(kernel_sizes),
            stride=_fixed(strides),
            avgPoolExcludePadding=bool(exclude_padding_from_average),
            **_window_padding(pad_type, pad),
        )

    return layer


def _convolution(is_transposed):
    def layer(x, weight, strides, dilations, groups, pad_type, pad=None, bias=None):
        first, second, *kernel = _image(weight).shape
        return Layer(
            "convolution",
            _image(x),
            outputChannels=second * int(groups) if is_transposed else first,
            kernelChannels=first if is_transposed else second,
            nGroups=int(groups),
            kernelSize=kernel,
            stride=_fixed(strides),
            dilationFactor=_fixed(dilations),
            isDeconvolution=is_transposed,
            hasBias=bias is not None,
            **_weights(weights=weight, bias=bias),
            **_window_padding(pad_type, pad),
        )

    return layer


def _batchnorm(x, epsilon, gamma=None, beta=None, **statistics):
    """Without statistics it is an instance norm."""
    channels = _image(x).shape[1]
    gamma, beta = np.ones(channels) if gamma is None else gamma, np.zeros(channels) if beta is None else beta
    modes = {"computeMeanVar": not statistics, "instanceNormalization": not statistics}
    weights = _weights(gamma=gamma, beta=beta, **statistics)
    return Layer("batchnorm", x, channels=channels, epsilon=_fixed(epsilon), **modes, **weights)


def _upsample(x, scale_factor_height, scale_factor_width, align_corners=None):
    factors = [_fixed(scale_factor_height), _fixed(scale_factor_width)]
    require(not any(factor % 1 for factor in factors))
    grid = "ALIGN_CORNERS_TRUE" if align_corners else "ALIGN_CORNERS_FALSE"
    modes = {"mode": "NN"} if align_corners is None else {"mode": "BILINEAR", "linearUpsampleMode": grid}
    return Layer("upsample", _image(x), scalingFactor=list(map(int, factors)), **modes)


def _reorganized(mode):
    return lambda x, **size: Layer("reorganizeData", _image(x), mode=mode, blockSize=_fixed(*size.values()))


_ACTIVATIONS = """elu:ELU leaky_relu:leakyReLU linear_activation:linear relu:ReLU scaled_tanh:scaledTanh
    sigmoid sigmoid_hard:sigmoidHard softplus softsign tanh thresholded_relu:thresholdedReLU"""
_MODES = "l1_norm:L1 l2_norm:L2 max:MAX mean:AVG min:MIN prod:PROD sum:SUM sum_square:SUMSQUARE"
IMAGE_LAYERS |= {
    **{op: _activation(kind) for op, kind in _pairs(_ACTIVATIONS)},
    **{op: _unary(op.upper()) for op in ("abs", "exp", "inverse", "log", "rsqrt", "sqrt", "threshold")},
    **{op: _of_images(kind) for op, kind in _pairs("add mul:multiply maximum:max minimum:min")},
    **{f"reduce_{op}": _image_reduction(mode) for op, mode in _pairs(_MODES)},
    **{op: _pooling(kind) for op, kind in _pairs("avg_pool:AVERAGE l2_pool:L2 max_pool:MAX")},
    **{op: _reorganized(op.upper()) for op in ("depth_to_space", "pixel_shuffle", "space_to_depth")},
    "batch_norm": _batchnorm,
    "conv": _convolution(is_transposed=False),
    "conv_transpose": _convolution(is_transposed=True),
    "crop": lambda x, crop_height, crop_width: Layer(
        "crop", _image(x), cropAmounts=edges(*_fixed(crop_height), *_fixed(crop_width))
    ),
    "identity": lambda x: Layer("activation", x, linear={"alpha": 1}),
    "instance_norm": _batchnorm,
    "l2_norm": lambda x, epsilon: Layer("l2normalize", x, epsilon=_fixed(epsilon)),
    "local_response_norm": lambda x, size, **settings: Layer(
        "lrn", _image(x), localSize=_fixed(size), **{name: _fixed(value) for name, value in settings.items()}
    ),
    "prelu": lambda x, alpha: Layer("activation", _image(x), PReLU=_weights(alpha=alpha)),
    "square": lambda x: Layer("unary", x, type="POWER", alpha=2),
    "upsample_bilinear": _upsample,
    "upsample_nearest_neighbor": _upsample,
}


@_in(IMAGE_LAYERS)
def image_concat(values, axis, interleave=False):
    require(axis % _image(values[0]).ndim == 1 and not interleave and len(values) > 1)
    return Layer("concat", *values)


@_in(IMAGE_LAYERS)
def image_softmax(x, axis):
    require(axis % _image(x).ndim == 1)
    return Layer("softmax", x)


@_in(IMAGE_LAYERS)
def image_pad(x, pad, mode, constant_val):
    require(len(_fixed(pad)) <= 4)
    kind = {"constant": "constant", "reflect": "reflection", "replicate": "replication"}[mode]
    how = {kind: {"value": _fixed(constant_val)} if mode == "constant" else {}}
    return Layer("padding", _image(x), paddingAmounts=edges(*[0, 0, *_fixed(pad)][-4:]), **how)


@_in(IMAGE_LAYERS)
def image_resize_bilinear(x, target_size_height, target_size_width, sampling_mode):
    require(sampling_mode == "STRICT_ALIGN_CORNERS")
    size = [_fixed(target_size_height), _fixed(target_size_width)]
    mode = {"samplingMethod": "STRICT_ALIGN_ENDPOINTS_MODE"}
    return Layer("resizeBilinear", _image(x), targetSize=size, mode=mode)


# The layers for any rank.


def _plain(kind):
    return lambda x, y=None: Layer(kind, x) if y is None else Layer(kind, x, y)


def _reduction(kind):
    def layer(x, axes=None, keep_dims=False):
        where = {"reduceAll": True} if axes is None else {"axes": _fixed(axes)}
        return Layer(kind, _ranked(x), keepDims=bool(keep_dims), **where)

    return layer


def _arg_extreme(kind):
    return lambda x, axis, keep_dims: Layer(kind, x, axis=_fixed(axis), removeDim=not keep_dims)


def _scatter(kind):
    def layer(data, indices, updates, mode, **axis):
        where = {name: _fixed(value) for name, value in axis.items()}
        return Layer(kind, data, _ranked(indices), updates, mode=f"SCATTER_{mode.upper()}", **where)

    return layer


_PLAIN = """acos asin atan atanh ceil cos cosh erf exp2 floor round sign sin sinh tan tanh identity:copy equal
    not_equal:notEqual less:lessThan less_equal:lessEqual greater:greaterThan greater_equal:greaterEqual
    logical_and:logicalAnd logical_not:logicalNot logical_or:logicalOr logical_xor:logicalXor"""
_BROADCASTING = "add floor_div:floorDiv maximum:max minimum:min mod mul:multiply pow sub:subtract"
_REDUCTIONS = """l1_norm:L1 l2_norm:L2 log_sum:LogSum log_sum_exp:LogSumExp max:Max mean:Mean min:Min
    prod:Prod sum:Sum sum_square:SumSquare"""
_SCATTERS = "scatter scatter_along_axis:scatterAlongAxis scatter_nd:scatterND"
ND_LAYERS |= {
    **{op: _plain(kind) for op, kind in _pairs(_PLAIN)},
    **{op: _plain(f"{kind}Broadcastable") for op, kind in _pairs(_BROADCASTING)},
    **{f"reduce_{op}": _reduction(f"reduce{kind}") for op, kind in _pairs(_REDUCTIONS)},
    **{op: _scatter(kind) for op, kind in _pairs(_SCATTERS)},
    "argsort": lambda x, axis, ascending: Layer(
        "argSort", x, axis=int(axis % x.ndim), descending=not ascending
    ),
    "band_part": lambda x, lower, upper: Layer("matrixBandPart", x, numLower=int(lower), numUpper=int(upper)),
    "clamped_relu": lambda x, alpha, beta: Layer("clampedReLU", x, alpha=_fixed(alpha), beta=_fixed(beta)),
    "clip": lambda x, alpha, beta: Layer("clip", x, minVal=_fixed(alpha), maxVal=_fixed(beta)),
    "cumsum": lambda x, axis, exclusive, reverse: Layer(
        "cumSum", x, axis=int(axis), excludeFinalSum=bool(exclusive), reverse=bool(reverse)
    ),
    "expand_dims": lambda x, axes: Layer("expandDims", _ranked(x), axes=_fixed(axes)),
    "fill": lambda shape, value: Layer("fillDynamic", shape, value=float(_fixed(value))),
    "fill_like": lambda ref_tensor, value: Layer("fillLike", ref_tensor, value=float(_fixed(value))),
    "flatten2d": lambda x, axis: Layer("flattenTo2D", x, axis=int(axis)),
    "gather_along_axis": lambda x, indices, axis: Layer("gatherAlongAxis", x, indices, axis=int(axis)),
    "gather_nd": lambda x, indices: Layer("gatherND", x, indices),
    "gelu": lambda x, mode: Layer("gelu", x, mode=mode),
    "non_zero": lambda x: Layer("whereNonZero", x),
    "range_1d": lambda start, end, step: Layer("rangeDynamic", end, start, step),
    "real_div": lambda x, y: Layer("divideBroadcastable", _floats(x), y),
    "reduce_argmax": _arg_extreme("argMax"),
    "reduce_argmin": _arg_extreme("argMin"),
    "relu6": lambda x: Layer("clampedReLU", x, alpha=0, beta=6),
    "reverse": lambda x, axes: Layer("reverse", x, reverseDim=[i in axes % x.ndim for i in range(x.ndim)]),
    "reverse_sequence": lambda x, lengths, seq_axis, batch_axis: Layer(
        "reverseSeq", x, lengths, sequenceAxis=int(seq_axis), batchAxis=int(batch_axis)
    ),
    "select": lambda cond, a, b: Layer("whereBroadcastable", cond, a, b),
    "shape": lambda x: Layer("getShape", _ranked(x)),
    "sliding_windows": lambda x, axis, size, stride: Layer(
        "slidingWindows", x, axis=int(axis), windowSize=int(size), step=int(stride)
    ),
    "softmax": lambda x, axis: Layer("softmaxND", x, axis=int(axis)),
    "squeeze": lambda x, axes: Layer("squeeze", x, axes=_fixed(axes)),
    "stack": lambda values, axis: Layer("stack", *map(_ranked, values), axis=int(axis)),
    "topk": lambda x, k, axis, ascending: Layer(
        "topK", x, K=int(k), axis=int(axis), useBottomK=bool(ascending)
    ),
    "transpose": lambda x, perm: Layer("transpose", _ranked(x), axes=_fixed(perm % x.ndim)),
}


@_in(ND_LAYERS)
def cast(x, dtype):
    if dtype == "bool":
        return Layer("notEqual", x, alpha=0)
    require(dtype == "fp32" or x.dtype.kind != "f")
    return Layer("copy", x)


@_in(ND_LAYERS)
def concat(values, axis, interleave=False):
    return Layer("concatND", *values, axis=int(axis), interleave=bool(interleave))


@_in(ND_LAYERS)
def gather(x, indices, axis):
    gathered = Layer("gather", x, indices, axis=int(axis))
    return gathered if indices.ndim or x.ndim == 1 else Layer("squeeze", gathered, axes=[int(axis % x.ndim)])


@_in(ND_LAYERS)
def layer_norm(x, axes, epsilon, gamma=None, beta=None):
    require(gamma is not None and sorted(axes % x.ndim) == list(range(x.ndim - len(axes), x.ndim)))
    weights = _weights(gamma=gamma, beta=np.zeros(gamma.shape) if beta is None else beta)
    return Layer("layerNormalization", x, normalizedShape=gamma.shape, eps=_fixed(epsilon), **weights)


@_in(ND_LAYERS)
def linear(x, weight, bias=None):
    (outputs, inputs), fields = (
        weight.shape,
        {"hasBias": bias is not None, **_weights(weights=weight, bias=bias)},
    )
    if x.ndim <= 2:
        return Layer("innerProduct", x, inputChannels=inputs, outputChannels=outputs, **fields)
    sizes = {"weightMatrixFirstDimension": inputs, "weightMatrixSecondDimension": outputs}
    return Layer("batchedMatmul", x, **sizes, **fields)


@_in(ND_LAYERS)
def matmul(x, y, transpose_x=False, transpose_y=False):
    require(min(x.ndim, y.ndim) > 1)
    return Layer("batchedMatmul", x, y, transposeA=bool(transpose_x), transposeB=bool(transpose_y))


@_in(ND_LAYERS)
def one_hot(indices, one_hot_vector_size, axis, on_value, off_value):
    values = {"onValue": _fixed(on_value), "offValue": _fixed(off_value)}
    require(isinstance(indices, Blob))
    return Layer("oneHot", indices, one_hot_vector_size, axis=int(axis), **values)


@_in(ND_LAYERS)
def pad(x, pad, mode, constant_val):
    require(mode == "constant")
    amounts = [*[0] * 2 * x.ndim, *_fixed(pad)][-2 * x.ndim :]
    return Layer("constantPad", x, padAmounts=amounts, value=_fixed(constant_val))


@_in(ND_LAYERS)
def reshape(x, shape):
    if isinstance(shape, Blob):
        return Layer("reshapeDynamic", _ranked(x), shape)
    kind = "reshapeStatic" if (shape > 0).all() else "rankPreservingReshape"
    require(kind == "reshapeStatic" or len(shape) == x.ndim)
    return Layer(kind, x, targetShape=_fixed(shape))


@_in(ND_LAYERS)
def slice_by_index(x, begin, end, stride=None, begin_mask=None, end_mask=None, squeeze_mask=None):
    masks = {"beginMasks": begin_mask, "endMasks": end_mask, "squeezeMasks": squeeze_mask}
    fields = {name: [False] * x.ndim if mask is None else _fixed(mask) for name, mask in masks.items()}
    fields["strides"] = [1] * x.ndim if stride is None else _fixed(stride)
    if isinstance(begin, Blob) or isinstance(end, Blob):
        return Layer("sliceDynamic", x, begin, end, **fields)
    return Layer("sliceStatic", x, beginIds=_fixed(begin), endIds=_fixed(end), **fields)


@_in(ND_LAYERS)
def split(x, axis, num_splits=None, split_sizes=None):
    parts = {"numSplits": int(num_splits)} if split_sizes is None else {"splitSizes": _fixed(split_sizes)}
    return Layer("splitND", x, axis=int(axis), **parts)


@_in(ND_LAYERS)
def tile(x, reps):
    return Layer("tile", x, reps) if isinstance(reps, Blob) else Layer("tile", x, reps=_fixed(reps))
