"""Support vector machines, which follow LIBSVM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F64, I32, Tensor

from ..builder import Builder
from ..registry import lowers
from .classes import class_labels, classified, logistic
from .values import as_result, dot_rows, feature_vector, matrix, repeat, vector, zeros

_LEAST_PROBABILITY = 1e-7  # Of a class within a pair.


def _against_dense(b: Builder, vectors: Sequence[Any], x: Tensor, is_distance: bool) -> Tensor:
    """The product of `x` and each vector, or the square of their distance."""
    rows = matrix([each.values for each in vectors], "support vectors")
    if not is_distance:
        return dot_rows(b, rows, x)
    dims.same(x.size, rows.shape[1], "the sizes of the input and of the support vectors")
    return b.ReduceSumSquare(b.Sub(rows, x), [1], keepdims=0)


def _against_sparse(b: Builder, vectors: Sequence[Any], x: Tensor, is_distance: bool) -> Tensor:
    shape = len(vectors), max(1, *(len(each.nodes) for each in vectors))
    indices, values = zeros(shape, I32), zeros(shape)
    for row, each in enumerate(vectors):
        for column, node in enumerate(each.nodes):
            if not 1 <= node.index <= dims.high(x.size):  # They count from 1.
                raise Mil2OnnxError(f"a support vector has feature {node.index}, and there is no such input")
            indices[row, column], values[row, column] = node.index - 1, node.value
    products = b.ReduceSum(b.Mul(b.Gather(x, indices), values), [1], keepdims=0)
    if not is_distance:
        return products
    squares = b.Add(b.ReduceSumSquare(x, keepdims=1), np.einsum("ij,ij->i", values, values))
    return b.Sub(squares, b.Mul(products, 2))


def _kernel_values(b: Builder, inputs: list[Tensor]) -> Tensor:
    """The kernel's value for the input and each support vector."""
    params, x = b.operation.params, feature_vector(b, inputs)
    kind = params.kernel.WhichOneof("kernel")
    if kind is None:
        raise Mil2OnnxError("it has no kernel")
    if params.sparseSupportVectors.vectors:
        values = _against_sparse(b, params.sparseSupportVectors.vectors, x, kind == "rbfKernel")
    else:
        values = _against_dense(b, params.denseSupportVectors.vectors, x, kind == "rbfKernel")
    kernel = getattr(params.kernel, kind)
    if kind == "linearKernel":
        return values
    if kind == "rbfKernel":
        return b.Exp(b.Mul(values, -kernel.gamma))
    values = b.Add(b.Mul(values, kernel.gamma), kernel.c)
    return b.Tanh(values) if kind == "sigmoidKernel" else b.Pow(values, float(kernel.degree))


@lowers("classic.supportVectorRegressor")
def support_vector_regressor(b: Builder, inputs: list[Tensor]) -> Tensor:
    params = b.operation.params
    coefficients = matrix([params.coefficients.alpha], "coefficients")
    return as_result(b, b.Sub(dot_rows(b, coefficients, _kernel_values(b, inputs)), params.rho))


@lowers("classic.supportVectorClassifier")
def support_vector_classifier(b: Builder, inputs: list[Tensor]) -> list[Tensor]:
    params = b.operation.params
    labels = class_labels(params)
    decisions = _decisions(b, _kernel_values(b, inputs), len(labels))
    if params.probA:
        return classified(b, labels, _probabilities(b, decisions, len(labels)))
    if len(b.operation.outputs) > 1:
        raise Mil2OnnxError("it has an output for probabilities, but not the parameters that give them")
    first_wins = b.cast(b.Greater(decisions, 0), F64)
    return classified(b, labels, b.ReduceSum(_by_pair(b, first_wins, len(labels)), [1], keepdims=0))


def _decisions(b: Builder, kernel_values: Tensor, classes: int) -> Tensor:
    """For each pair of classes, a value that is positive if it speaks for the first."""
    params = b.operation.params
    rho = vector(params.rho, classes * (classes - 1) // 2, "values of rho")
    coefficients = matrix([row.alpha for row in params.coefficients], "coefficients")
    counts = list(params.numberOfSupportVectorsPerClass)
    if (
        len(counts) != classes
        or min(counts) < 0
        or coefficients.shape != (classes - 1, sum(counts))
        or kernel_values.size != sum(counts)
    ):
        raise Mil2OnnxError("the numbers of its classes, support vectors and coefficients do not agree")
    membership = np.repeat(np.eye(classes), counts, axis=0)
    # Row r of the coefficients sets each support vector against the r-th of the classes other than its own.
    sums = b.reshape(b.Gemm(b.Mul(coefficients, kernel_values), membership), [-1])
    first, second = np.triu_indices(classes, 1)
    both = b.Add(b.Gather(sums, (second - 1) * classes + first), b.Gather(sums, first * classes + second))
    return b.Sub(both, rho)


def _by_pair(b: Builder, of_first: Tensor, classes: int) -> Tensor:
    """A matrix of each class's share against each other class, with zeros on its diagonal."""
    first, second = np.triu_indices(classes, 1)
    places = np.zeros((classes, classes), I32)
    places[first, second] = 1 + np.arange(len(first))
    places[second, first] = 1 + len(first) + np.arange(len(first))
    return b.Gather(b.Concat(np.zeros(1), of_first, b.Sub(1, of_first), axis=0), places)


def _probabilities(b: Builder, decisions: Tensor, classes: int) -> Tensor:
    params, pairs = b.operation.params, classes * (classes - 1) // 2
    slopes = vector(params.probA, pairs, "values of probA")
    offsets = vector(params.probB, pairs, "values of probB")
    of_first = logistic(b, b.Neg(b.Add(b.Mul(decisions, slopes), offsets)))
    of_first = b.Clip(of_first, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    if classes == 2:
        return b.Concat(of_first, b.Sub(1, of_first), axis=0)
    return _coupled(b, _by_pair(b, of_first, classes), classes)


def _coupled(b: Builder, pairwise: Tensor, classes: int) -> Tensor:
    """The probabilities p that best explain those of the pairs, by the second method of Wu, Lin and Weng.

    It minimises p'Qp one class at a time. LIBSVM stops well short of the minimum, so this stops there too.
    """
    diagonal = b.ReduceSumSquare(pairwise, [0], keepdims=0)
    q = b.Sub(b.Mul(np.eye(classes), diagonal), b.Mul(pairwise, b.transpose(pairwise, [1, 0])))

    def residuals(p: Tensor) -> Tensor:
        qp = b.ReduceSum(b.Mul(q, p), [1], keepdims=0)
        return b.Sub(b.ReduceSum(b.Mul(p, qp), keepdims=0), qp)

    def adjust_one(index: Tensor, p: Tensor) -> tuple[bool, list[Tensor]]:
        steps = b.Where(b.Equal(np.arange(classes), index), b.Div(residuals(p), diagonal), 0)
        p = b.Add(p, steps)
        return True, [b.Div(p, b.ReduceSum(p, keepdims=0))]

    def adjust_all(_: Tensor, p: Tensor) -> tuple[Tensor, list[Tensor]]:
        is_far = b.GreaterOrEqual(b.ReduceMax(b.Abs(residuals(p)), keepdims=0), 0.005 / classes)
        return is_far, [b.Where(is_far, repeat(b, classes, [p], adjust_one)[0], p)]

    return repeat(b, max(100, classes), [b.constant(np.full(classes, 1 / classes))], adjust_all)[0]
