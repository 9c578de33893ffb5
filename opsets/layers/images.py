"""Blobs of rank 5 as batches of images.

ONNX's image ops take rank 4. A layer merges the sequence and batch axes, and parts them again after it.
The next layer's merging cancels that, so a run of such layers has no reshape between them.
"""

import functools
from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Shape
from mil2onnx.graph.nodes import Tensor
from mil2onnx.graph.simplify import RESHAPES

from ..builder import Builder
from .fields import Params
from .registry import LayerFunction


def require_rank(x: Tensor, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise Mil2OnnxError(f"it needs a rank of {wanted}, and its input is {x}")


def merged(b: Builder, x: Tensor) -> Tensor:
    """`x` as [images, channels, height, width], with its leading axes merged."""
    require_rank(x, 3)
    if x.rank == 5 and x.shape[0] == 1:
        return b.Squeeze(x, [0])
    return b.reshape(x, [dims.product(x.shape[:-3]), *x.shape[-3:]])


def parted(b: Builder, images: Tensor, leading: Shape) -> Tensor:
    """The reverse of `merged`."""
    if leading == (1, images.shape[0]):
        return b.Unsqueeze(images, [0])
    return b.reshape(images, [*leading, *images.shape[1:]])


def on_images(function: LayerFunction) -> LayerFunction:
    """Decorates a layer that takes its first input, and gives its results, with rank 4."""

    @functools.wraps(function)
    def lowering(b: Builder, params: Params, x: Tensor, *others: Tensor) -> list[Tensor]:
        return _parted_results(b, function(b, params, merged(b, x), *others), x.shape[:-3])

    return lowering


def within_images(function: LayerFunction) -> LayerFunction:
    """Decorates a layer that treats each image alone at any rank, so that a run of rank 4 goes on."""

    @functools.wraps(function)
    def lowering(b: Builder, params: Params, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
        leadings = {x.shape[:2] for x in inputs} - {(1, 1)}
        if any(x.rank != 5 for x in inputs) or len(leadings) > 1 or not any(map(_was_parted, inputs)):
            return function(b, params, *inputs)
        results = function(b, params, *(merged(b, x) for x in inputs))
        return _parted_results(b, results, leadings.pop() if leadings else (1, 1))

    return lowering


def _was_parted(x: Tensor) -> bool:
    reshape = x.made_by(*RESHAPES)
    return reshape is not None and reshape[0].rank < x.rank


def _parted_results(b: Builder, produced: Tensor | Sequence[Tensor], leading: Shape) -> list[Tensor]:
    results = [produced] if isinstance(produced, Tensor) else produced
    for result, variable in zip(results, b.operation.outputs):
        if result.node is not None and not result.name:  # It is what the file will hold of the blob.
            result.name = variable.name
    return [parted(b, result, leading) for result in results]
