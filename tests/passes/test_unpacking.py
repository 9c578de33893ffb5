import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.programs import Converted, snr
from tests.storage_forms import FORMS, READERS, Writer, stored_weight_program


class BitShift(OpRun):
    """As OpenVINO computes it, in floats that it then rounds and saturates. OpenCV wants a scalar shift."""

    def _run(self, x, shift, direction):
        factor = 2.0 ** shift.item()
        return (np.rint(x * factor if direction == "LEFT" else x / factor).clip(0, 255).astype(x.dtype),)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_right_however_a_runtime_shifts(form):
    function, weights, feeds, expected = stored_weight_program(form, "Gemm")
    converted = Converted([function], weights)
    assert snr(converted.run(**feeds)[0], expected) > 100
    assert snr(ReferenceEvaluator(converted.model, new_ops=[BitShift]).run(None, feeds)[0], expected) > 100


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", ["blockwise-int4-offsets", "palette-3", "palette-6-rows", "sparse"])
def test_in_openvino_where_it_is_installed(form, reader):
    core = pytest.importorskip("openvino").Core()
    function, weights, feeds, expected = stored_weight_program(form, reader)
    model = core.read_model(Converted([function], weights).model.SerializeToString())
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert snr(compiled(feeds)[0], expected) > 100


def test_weights_share_one_table():
    writer = Writer()
    for name in "abc":
        data, scale = writer.integers("int4", (20, 20)), writer.floats((20, 1))
        writer.op("constexpr_blockwise_shift_scale", (name, "fp16", (20, 20)), data=data, scale=scale)
    graph = Converted([writer.function([], list("abc"))], writer.weights).model.graph
    assert [list(tensor.dims) for tensor in graph.initializer].count([256, 2]) == 1
