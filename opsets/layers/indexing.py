"""Reading and writing by index."""

from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.enums import enum_name

from .. import gather, scatter
from ..builder import Builder
from .fields import Params
from .integers import as_integers
from .registry import layer

_LIMITS = "`SCATTER_UPDATE` keeps any one of the updates to a repeated index."


def _mode(params: Params) -> str:
    return enum_name(params, "mode").removeprefix("SCATTER_").lower()


@layer("gather")
def gather_(b: Builder, params: Params, x: Tensor, indices: Tensor) -> Tensor:
    return gather.gather(b, x, as_integers(b, indices), params.axis)


@layer("gatherAlongAxis")
def gather_along_axis(b: Builder, params: Params, x: Tensor, indices: Tensor) -> Tensor:
    return gather.gather_along_axis(b, x, as_integers(b, indices), params.axis)


@layer("gatherND")
def gather_nd(b: Builder, params: Params, x: Tensor, indices: Tensor) -> Tensor:
    return gather.gather_nd(b, x, as_integers(b, indices))


@layer("scatter", limits=_LIMITS)
def scatter_(b: Builder, params: Params, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter.scatter(b, x, as_integers(b, indices), updates, params.axis, _mode(params))


@layer("scatterAlongAxis", limits=_LIMITS)
def scatter_along_axis(b: Builder, params: Params, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter.scatter_along_axis(b, x, as_integers(b, indices), updates, params.axis, _mode(params))


@layer("scatterND", limits=_LIMITS)
def scatter_nd(b: Builder, params: Params, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if indices.shape == (x.rank,):
        updates = b.reshape(updates, [])  # One element, which a network holds as a vector.
    return scatter.scatter_nd(b, x, as_integers(b, indices), updates, _mode(params))
