import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.programs import Input, normal, run_op

X = normal(3, 4, 2)


@pytest.mark.parametrize("flexible", [False, "unbounded"])
def test_gather_nd_gets_no_negative_coordinate(flexible):
    indices = np.int32([[0, -1], [-3, 2], [2, -4]])
    expected = X[indices[:, 0], indices[:, 1]]
    (actual,), converted = run_op(
        "gather_nd", [expected], flexible=flexible, x=Input(X), indices=Input(indices)
    )
    np.testing.assert_array_equal(actual, expected)
    (node,) = (node for node in converted.model.graph.node if node.op_type == "GatherND")
    (given,) = ReferenceEvaluator(converted.model).run([node.input[1]], {"x": X, "indices": indices})
    assert given.tolist() == [[0, 3], [0, 2], [2, 0]]


def test_a_coordinate_before_the_start_still_fails_the_run():
    with pytest.raises(InvalidArgument):
        run_op("gather_nd", [X[0, :1]], x=Input(X), indices=Input(np.int32([[-4, 0]])))
