"""Reading images at computed coordinates. In fp32, the one type that every provider's GridSample takes."""

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Tensor
from mil2onnx.spelling import require_choice

from .builder import Builder
from .registry import lowers

_SIGNED = "normalized_minus_one_to_one"
_COORDINATES = ("unnormalized", "normalized_zero_to_one", _SIGNED)


def _in_pixels(b: Builder, grid: Tensor, sizes: Tensor, mode: str, align_corners: bool) -> Tensor:
    if mode == "unnormalized":
        return grid
    fraction = b.Mul(b.Add(grid, 1), 0.5) if mode == _SIGNED else grid
    return b.Mul(fraction, b.Sub(sizes, 1)) if align_corners else b.Sub(b.Mul(fraction, sizes), 0.5)


def _mirrored(b: Builder, places: Tensor, sizes: Tensor, repeats_edge: bool) -> Tensor:
    """`places` reflected into the image, about the outer edges of its end pixels or their centres."""
    margin = 0.5 if repeats_edge else 0.0
    span = sizes if repeats_edge else b.Max(b.Sub(sizes, 1), 1)
    phase = b.Mod(b.Abs(b.Add(places, margin)), b.Mul(span, 2), fmod=1)
    return b.Sub(b.Min(phase, b.Sub(b.Mul(span, 2), phase)), margin)


@lowers("resample")
def resample(
    b: Builder,
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    sampling_mode, padding_mode, coordinates_mode = map(
        str.lower, (sampling_mode, padding_mode, coordinates_mode)
    )
    require_choice("sampling_mode", sampling_mode, ("bilinear", "nearest"))
    require_choice("padding_mode", padding_mode, ("constant", "border", "reflection", "symmetric"))
    require_choice("coordinates_mode", coordinates_mode, _COORDINATES)
    if x.rank != 4 or coordinates.rank != 4:
        raise Mil2OnnxError(f"x and coordinates must have rank 4, and are {x} and {coordinates}")
    dims.same(coordinates.shape[3], 2, "the last size of the coordinates and 2")
    batch = dims.same(x.shape[0], coordinates.shape[0], "the batch sizes")
    grid, mirrors = b.cast(coordinates, F32), padding_mode in ("reflection", "symmetric")
    if mirrors or sampling_mode == "nearest" or coordinates_mode != _SIGNED:
        sizes = b.tensor([x.shape[3], x.shape[2]], F32)
        places = _in_pixels(b, grid, sizes, coordinates_mode, align_corners)
        if sampling_mode == "nearest":  # Halves go away from zero; ONNX sends them to the even side.
            places = b.Mul(b.Sign(places), b.Floor(b.Add(b.Abs(places), 0.5)))
        places = _mirrored(b, places, sizes, padding_mode == "symmetric") if mirrors else places
        grid, align_corners = b.Sub(b.Div(b.Add(b.Mul(places, 2), 1), sizes), 1), False

    def sample(images: Tensor) -> Tensor:
        outside = "zeros" if padding_mode == "constant" else "border"
        how = {"mode": sampling_mode, "padding_mode": outside, "align_corners": align_corners}
        shape = batch, images.shape[1], *grid.shape[1:3]
        return b.emit("GridSample", [images, grid], how, [(F32, shape)])[0]

    result = sample(b.cast(x, F32))
    if padding_mode != "constant" or padding_value == 0:
        return result
    outside = b.Sub(1, sample(b.full([batch, 1, *x.shape[2:]], 1, F32)))
    # Rounding leaves a trace of "outside" everywhere, which a huge padding value would magnify.
    return b.Add(result, b.Where(b.Greater(outside, 1e-5), b.Mul(outside, padding_value), 0))


@lowers("affine", limits="The coordinates must be `normalized_minus_one_to_one`, as in coremltools.")
def affine(
    b: Builder,
    x: Tensor,
    transform_matrix: Tensor,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    require_choice("coordinates_mode", coordinates_mode.lower(), (_SIGNED,))
    if x.rank != 4 or transform_matrix.rank != 2 or min(output_height, output_width) < 1:
        raise Mil2OnnxError("it takes a batch of images, a [D, 6] matrix and a positive output size")

    def centres(count: int) -> Tensor:
        steps = b.Sub(b.cast(b.arange(count), F32), (count - 1) / 2)
        span = count - 1 if align_corners else count
        return b.Mul(steps, np.float32(2 / max(span, 1)))

    matrix = b.reshape(b.cast(transform_matrix, F32), [transform_matrix.shape[0], 1, 1, 2, 3])
    across, down, shift = (b.Gather(matrix, column, axis=4) for column in range(3))
    grid = b.Add(
        b.Mul(across, b.Unsqueeze(centres(output_width), [1])),
        b.Add(b.Mul(down, b.Unsqueeze(centres(output_height), [1, 2])), shift),
    )
    grid = b.Expand(grid, [x.shape[0], 1, 1, 1])
    return resample(b, x, grid, sampling_mode, padding_mode, padding_value, _SIGNED, align_corners)
