"""Changing the height and width of images."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Tensor

from .builder import Builder
from .registry import lowers


@lowers("upsample_nearest_neighbor")
def upsample_nearest_neighbor(
    b: Builder, x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    if x.rank < 3 or min(scale_factor_height, scale_factor_width) <= 0:
        raise Mil2OnnxError("x needs a rank of at least 3, and the scale factors must be positive")
    scales = [1.0] * (x.rank - 2) + [float(scale_factor_height), float(scale_factor_width)]
    return b.Resize(
        x, None, scales, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
