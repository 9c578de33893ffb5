"""Convolutions, pools and resizing, with the ops that runtimes fold into them."""

from functools import partial

import numpy as np

from tests.differential.draft import per_run, size_from
from tests.differential.moves import attempt
from tests.differential.moves.elements import activated
from tests.differential.moves.layout import padded
from tests.differential.reference import require


def _image(g, ranks=(3, 4, 4, 4, 5)):
    if g.chance(0.6):
        return g.pick(ranks=ranks, fixed=[1])
    # From 8 or 16 channels on, ONNX Runtime lays images out in blocks of channels.
    spatial = [size_from(per_run(g.size()) + g.choice(0, 2)) for _ in range(g.choice(*ranks) - 2)]
    channels = g.choice(3, 4, 6, 8, 16, 16, 18, 32) if len(spatial) < 3 else 2
    x = g.input([g.choice(1, 2, g.size()), channels, *spatial])
    return g.slice(x, 2, g.between(0, per_run(spatial[0]) - 1, run_time=1), None) if g.chance(0.2) else x


def convolved(g, x, kind="conv", keeps_shape=False):
    count, channels = x.rank - 2, x.shape[1]
    groups = g.choice(1, 1, 1, channels, 2 if channels % 2 == 0 else 1)
    filters = channels if keeps_shape else groups * g.choice(1, 1, 2, 3, 16 if groups < 3 else 1)
    kernel = g.choice([1] * count, [3] * count, g.integers(1, 3, count))
    lead = (filters, channels // groups) if kind == "conv" else (channels, filters // groups)
    pad_types = ("valid", "custom", "custom", "same", "same_lower") if kind == "conv" else ("valid", "custom")
    pad_type = "same" if keeps_shape else g.choice(*pad_types)
    return g.apply(
        kind,
        x=x,
        weight=g.weight(*lead, *kernel) if kind != "conv" or g.chance(0.93) else g.input([*lead, *kernel]),
        bias=g.maybe(g.normal(filters)),
        strides=[1] * count if keeps_shape or g.chance(0.6) else g.integers(1, 3, count),
        dilations=g.usually([1] * count, g.integers(1, 2, count)),
        groups=groups,
        pad_type=pad_type,
        pad=g.integers(0, 2, 2 * count) if pad_type == "custom" else None,
    )


def pooled(g, x):
    count, kind = x.rank - 2, g.choice("max_pool", "max_pool", "avg_pool", "avg_pool", "l2_pool")
    kernel = [g.choice(1, 2, 2, 3, 3) for _ in range(count)]
    pad_type = g.choice("valid", "custom", "custom", "same", "same_lower")
    ceil_mode = count < 3 and kind != "l2_pool" and pad_type in ("valid", "custom") and g.chance(0.6)
    before, after = ([g.integer(0, size // 2) for size in kernel] for _ in range(2))
    pad = np.stack([before, before if ceil_mode else after], 1).ravel()
    return g.apply(
        kind,
        x=x,
        kernel_sizes=kernel,
        strides=g.integers(1, 3, count),
        pad_type=pad_type,
        pad=pad if pad_type == "custom" else None,
        ceil_mode=ceil_mode,
        exclude_padding_from_average=g.chance() if kind == "avg_pool" else None,
    )


def _affine(g, channels):
    return {"gamma": g.maybe(g.normal(channels)), "beta": g.maybe(g.normal(channels))}


def batch_normalized(g, x):
    statistics = {"mean": g.normal(x.shape[1]), "variance": np.abs(g.normal(x.shape[1])) + 0.1}
    return g.batch_norm(x, epsilon=g.choice(1e-5, 0.1), **statistics, **_affine(g, x.shape[1]))


def _per_channel(g, x):
    shape = [x.shape[1], *[1] * (x.rank - 2)]
    return g.parameter(x, g.choice(shape, [1, *shape], [], [1]))


def upsampled(g, x):
    height, width = g.choice((2, 2), (1, 2), (3, 1), (2, 3), (1, 1))
    if g.chance(0.55):
        return g.upsample_nearest_neighbor(x, scale_factor_height=height, scale_factor_width=width)
    if g.chance(0.3):
        mode = g.choice("STRICT_ALIGN_CORNERS", "UNALIGN_CORNERS")
        size = {"target_size_height": g.integer(1, 7), "target_size_width": g.integer(1, 7)}
        return g.resize_bilinear(x, sampling_mode=mode, **size)
    height, width = g.usually((height, width), (1.5, 0.5), (0.5, 0.5))
    factors = {"scale_factor_height": np.float32(height), "scale_factor_width": np.float32(width)}
    return g.upsample_bilinear(x, align_corners=g.chance(), **factors)


def _followed(g, x):
    """By one of the ops that usually follow a convolution."""
    if not (3 <= x.rank <= 5 and isinstance(x.shape[1], int)):
        return x
    match g.integer(0, 11):
        case 0:
            return batch_normalized(g, x)
        case 1:
            return x + _per_channel(g, x)
        case 2:
            return x * _per_channel(g, x)
        case 3:
            return x + g.choice(g.tensor(x.shape), g.partner(x))
        case 4:
            return g.binary(g.choice("add", "add", "mul"), x, convolved(g, x, keeps_shape=True))
        case 5:
            return pooled(g, x)
        case 6:
            return g.concat(values=[x, convolved(g, x, keeps_shape=True)], axis=g.usually(1, 0, -1))
        case 7:  # Squeeze and excitation.
            means = g.reduce_mean(x, axes=list(range(2, x.rank)), keep_dims=True)
            return g.binary(g.usually("mul", "add"), x, g.sigmoid(convolved(g, means, keeps_shape=True)))
        case 8:
            return upsampled(g, x) if g.chance() else g.transpose(x, perm=[0, *range(2, x.rank), 1])
    return activated(g, x)


def convolution(g):
    x = _image(g)
    x = padded(g, x, g.usually(x.rank - 2, 1)) if g.chance(0.25) else x
    x = convolved(g, x, g.choice("conv", "conv", "conv", "conv", "conv_transpose"))
    for _ in range(g.integer(0, 3)):
        x = _followed(g, x)


def pool(g):
    x = _image(g)
    x = padded(g, x, g.usually(x.rank - 2, x.rank)) if g.chance(0.4) else x
    x = pooled(g, x)
    if g.chance(0.3):
        _followed(g, x)


def upsampling(g):
    x = _image(g, (3, 4, 4))
    if x.rank == 3 and g.chance(0.7):  # How coremltools resizes a sequence.
        factors = dict(zip(("scale_factor_height", "scale_factor_width"), g.shuffled([1, 2])))
        axes = g.usually([3], [2]) if factors["scale_factor_width"] == 1 else g.usually([2], [3])
        x = g.squeeze(g.upsample_nearest_neighbor(g.expand_dims(x, axes=axes), **factors), axes=axes)
    else:
        x = upsampled(g, x)
    if g.chance(0.6):
        convolved(g, x)


def _normalized(g, x):
    match g.integer(0, 5):
        case 0:
            return batch_normalized(g, x)
        case 1:
            return g.l2_norm(x, epsilon=g.choice(1e-6, 0.01))
        case 2:
            return g.local_response_norm(x, size=g.integer(1, 4), alpha=0.1, beta=0.75, k=1.0)
        case 3:
            return g.prelu(x, alpha=g.normal(x.shape[1]))
    affine = _affine(g, x.shape[1]) if g.chance(0.3) else {}
    x = g.instance_norm(x, epsilon=g.choice(1e-5, 0.01), **affine)
    style = [g.choice(1, x.shape[0]), x.shape[1], *[1] * (x.rank - 2)]  # As in AdaIN.
    for kind in g.usually(["mul", "add"], ["add", "mul"], ["add"], []):
        x = g.binary(kind, x, g.tensor(style) if g.chance(0.8) else g.partner(x))
    return x


def normalization(g):
    _normalized(g, _image(g, (3, 4)))


def blocks(g):
    height, width = (size_from(per_run(g.size()) * 2) for _ in range(2))
    x = g.pick(ranks=[4]) if g.chance() else g.input([g.size(), g.choice(1, 4, 8), height, width])
    match g.integer(0, 5):
        case 0:
            g.depth_to_space(x, block_size=2)
        case 1:
            g.space_to_depth(x, block_size=2)
        case 2:
            g.pixel_shuffle(x, upscale_factor=2)
        case 3:
            g.pixel_unshuffle(x, downscale_factor=np.uint32(2))
        case 4:
            g.crop(x, crop_height=g.integers(0, 1, 2), crop_width=g.integers(0, 1, 2))
        case _:  # YOLO's way to write space_to_depth.
            starts = g.shuffled([(0, 0), (0, 1), (1, 0), g.usually((1, 1), (0, 0))])
            end = g.usually(None, 2)
            regions = [g.region(4, {2: (row, end), 3: (column, None)}) for row, column in starts]
            parts = [g.slice_by_index(x, stride=[1, 1, 2, 2], **region) for region in regions]
            g.concat(values=parts, axis=g.usually(1, 0, -1))


def image_layers(g):
    """Layers on one image, as the oldest networks have them."""
    spatial = [size_from(per_run(g.size()) + g.choice(0, 2, 4)) for _ in range(2)]
    x = g.input([1, g.choice(1, 3, 4, 6, 8, 16), *spatial])
    steps = (
        *(_followed, _followed, _followed, convolved, convolved, pooled, upsampled, _normalized),
        lambda g, x: convolved(g, x, "conv_transpose"),
        lambda g, x: padded(g, x, 2),
        lambda g, x: g.softmax(x, axis=1),
        lambda g, x: g.binary(g.choice("maximum", "minimum", "add", "mul"), x, activated(g, x)),
    )
    for _ in range(g.integer(1, 6)):
        x = attempt(g, [partial(step, x=x) for step in steps]) or x


def wide_convolution(g):
    """Large enough for Winograd's method. It is slow, so most draws make an ordinary one."""
    if g.chance(0.93):
        return convolution(g)
    length = size_from(per_run(g.size(flexible=1)) * g.choice(1, 9) + g.choice(0, 63))
    x, weight = g.input([g.choice(1, 2), 512, length]), g.normal(512, 512, g.usually(3, 2)) / 40
    steps = {"strides": [g.usually(1, 2)], "dilations": [g.usually(1, 2)], "groups": 1}
    operands = {"weight": weight, "bias": g.maybe(g.normal(512))}
    return g.conv(x, pad_type="custom", pad=g.integers(0, 2, 2), **operands, **steps)


def _hard_activation(g, x):
    """Hardswish, its gate or a clamp, in one of the ways that exports spell them."""
    three, sixth = g.usually(3.0, 2.0), g.usually(1 / 6, 0.125)
    match g.integer(0, 6):
        case 0 | 1:
            x = g.thresholded_relu(x, alpha=-three)
            return x * g.sigmoid_hard(x, alpha=sixth, beta=g.usually(0.5, 0.75))
        case 2:
            return x * g.relu6(x + three) * sixth
        case 3:
            gate = g.clip(x + three, alpha=g.usually(0.0, 1.0), beta=g.usually(6.0, 4.0)) / 6.0
            return x * gate if g.chance() else gate
        case 4:
            return g.clamped_relu(x, alpha=g.usually(0.0, 0.5), beta=g.number())
        case 5:
            return g.minimum(g.maximum(x, y=g.number()), y=g.number())
    return g.prelu(x, alpha=g.usually(np.full(x.shape[1], 0.25), g.normal(x.shape[1])))


def mobile_block(g):
    def layer(x, width=4):
        require(x.rank == 4)
        plain = {"strides": [1, 1], "dilations": [1, 1], "groups": 1, "pad_type": "valid"}
        return g.conv(x, weight=g.weight(width, x.shape[1], 1, 1), bias=g.maybe(g.normal(width)), **plain)

    x = _hard_activation(g, layer(g.input([g.size(), 3, g.size(), g.size()]) * 3.0))
    if g.chance():  # Squeeze and excitation.
        x = x * g.usually(g.sigmoid(layer(g.reduce_mean(x, axes=[2, 3], keep_dims=True))), x)
    layer(x) + x if g.chance(0.2) else layer(x)


MOVES = [mobile_block, *[convolution] * 5, *[pool, upsampling, normalization] * 2, blocks, wide_convolution]
