"""Cutting regions out of images."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I64, Tensor
from mil2onnx.spelling import require_choice

from .builder import Builder
from .registry import lowers
from .resize import SAMPLING_MODES

_BOX_MODES = (
    "CORNERS_HEIGHT_FIRST",
    "CORNERS_WIDTH_FIRST",
    "CENTER_SIZE_HEIGHT_FIRST",
    "CENTER_SIZE_WIDTH_FIRST",
)
_LIMITS = (
    "Each sampling mode applies `resize_bilinear`'s formula to the box, as the specification says. "
    "Apple's tests cover only `ALIGN_CORNERS` with boxes given by their corners."
)


@lowers("crop")
def crop(b: Builder, x: Tensor, crop_height: Sequence[int], crop_width: Sequence[int]) -> Tensor:
    if x.rank < 3 or len(crop_height) != 2 or len(crop_width) != 2 or min(*crop_height, *crop_width) < 0:
        raise Mil2OnnxError("x needs a rank of at least 3, and each axis two amounts that are not negative")
    ends = [-after if after else 2**31 - 1 for _, after in (crop_height, crop_width)]
    return b.Slice(x, [crop_height[0], crop_width[0]], ends, [x.rank - 2, x.rank - 1], [1, 1])


def _positions(b: Builder, start: Tensor, end: Tensor, count: int, mode: str) -> Tensor:
    """For each box, `count` places from `start` to `end`, which may lie before it."""
    span, steps = b.Abs(b.Sub(end, start)), b.cast(b.arange(count), F32)
    if mode == "OFFSET_CORNERS":
        offsets = b.Mul(b.Max(span, 1), b.Div(b.Add(steps, 0.5), count))
    elif mode == "UNALIGN_CORNERS":
        offsets = b.Sub(b.Mul(b.Add(span, 1), b.Div(b.Add(steps, 0.5), count)), 0.5)
    elif mode == "DEFAULT":
        offsets = b.Mul(b.Add(span, 1), b.Div(steps, count))
    else:
        offsets = b.Mul(
            span, 0.5 if mode == "ALIGN_CORNERS" and count == 1 else b.Div(steps, max(count - 1, 1))
        )
    places = b.Add(start, b.Mul(offsets, b.Sign(b.Sub(end, start))))
    return b.Min(b.Max(places, b.Min(start, end)), b.Max(start, end))


def _neighbours(b: Builder, places: Tensor, size: Dim) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """The pixels on either side of each place with their shares, and whether it is in the image."""
    clamped = b.Min(b.Max(places, 0), size - 1)
    below = b.Floor(clamped)
    share, index = b.Sub(clamped, below), b.cast(below, I64)
    return [(index, b.Sub(1, share)), (b.Min(b.Add(index, 1), size - 1), share)], b.Equal(clamped, places)


def _crops(
    b: Builder,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    counts: tuple[int, int],
    normalized: bool,
    scale: float,
    box_mode: str,
    sampling_mode: str,
    pad_value: float,
) -> Tensor:
    """Cuts the boxes out as [N, M, C, height, width]. `images`, [N or 1, M], has each box's images."""
    require_choice("box_coordinate_mode", box_mode, _BOX_MODES)
    require_choice("sampling_mode", sampling_mode, SAMPLING_MODES)
    if x.rank != 4 or min(counts) < 1:
        raise Mil2OnnxError(f"{x} cannot be resized to {list(counts)}: it takes a batch of images")
    batch, channels, height, width = x.shape
    columns = b.split(b.Mul(b.cast(boxes, F32), scale), [1] * 4, 1)
    axes = []
    for axis, (size, count) in enumerate(zip((height, width), counts)):
        first_column = 1 - axis if box_mode.endswith("WIDTH_FIRST") else axis
        start, end = columns[first_column], columns[first_column + 2]
        if box_mode.startswith("CENTER"):
            start, end = b.Sub(start, b.Mul(end, 0.5)), b.Add(start, b.Mul(end, 0.5))
        if normalized:
            start, end = b.Mul(start, size - 1), b.Mul(end, size - 1)
        places = b.Unsqueeze(_positions(b, start, end, count, sampling_mode), [1, 3 - axis])
        axes.append(_neighbours(b, places, size))
    (rows, rows_inside), (cells, cells_inside) = axes
    # Picking pixels from one list spares a copy of the image for each box.
    pixels = b.reshape(b.transpose(x, [0, 2, 3, 1]), [batch * height * width, channels])
    tops = b.Unsqueeze(b.Mul(b.cast(images, I64), height), [2, 3])
    first, *rest = (
        b.Mul(
            b.cast(b.Gather(pixels, b.Add(b.Mul(b.Add(tops, row), width), cell)), F32),
            b.Unsqueeze(b.Mul(row_share, cell_share), [4]),
        )
        for row, row_share in rows
        for cell, cell_share in cells
    )
    for corner in rest:
        first = b.Add(first, corner)
    return b.move_axis(b.Where(b.Unsqueeze(b.And(rows_inside, cells_inside), [4]), first, pad_value), 4, 2)


@lowers("crop_resize", limits=_LIMITS)
def crop_resize_rois(
    b: Builder,
    x: Tensor,
    roi: Tensor,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Tensor:
    if x.rank != 4:
        raise Mil2OnnxError(f"it takes a batch of images, not {x}")
    if roi.rank != 5 or roi.shape[2] not in (4, 5):
        raise Mil2OnnxError(f"roi must be [N, 1, 4, 1, 1] or [N, 1, 5, 1, 1], and is {roi}")
    boxes, images = b.reshape(roi, [roi.shape[0], roi.shape[2]]), b.Unsqueeze(b.arange(x.shape[0]), [0])
    if roi.shape[2] == 5:
        images, boxes = b.split(boxes, [1, 4], 1)
    how = normalized_coordinates, spatial_scale, box_coordinate_mode, sampling_mode, pad_value
    return _crops(b, x, boxes, images, (target_height, target_width), *how)


@lowers("crop_resize", since="ios17", limits=_LIMITS)
def crop_resize(
    b: Builder,
    x: Tensor,
    boxes: Tensor,
    box_indices: Tensor | None = None,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Tensor:
    if boxes.rank != 2 or (box_indices and box_indices.rank != 1):
        raise Mil2OnnxError(f"boxes must be [N, 4] and box_indices [N]; boxes is {boxes}")
    images = box_indices or b.arange(boxes.shape[0])
    dims.same(images.size, boxes.shape[0], "the numbers of boxes and of their indices")
    how = normalized_coordinates, spatial_scale, box_coordinate_mode, sampling_mode, pad_value
    return b.Squeeze(_crops(b, x, boxes, b.Unsqueeze(images, [1]), (target_height, target_width), *how), [1])
