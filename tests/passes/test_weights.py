import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import quantize_dynamic

import mil2onnx
from tests.examples import case, example
from tests.programs import Converted, snr
from tests.storage_forms import stored_weight_program


def test_an_fp16_table_is_widened_only_after_the_lookup():
    function, weights, feeds, expected = stored_weight_program("fp16", "Gather")
    converted = Converted([function], weights)
    assert [node.op_type for node in converted.model.graph.node] == ["Gather", "Cast"]
    np.testing.assert_array_equal(converted.run(**feeds)[0], expected)


@pytest.mark.parametrize("name", ["embedder", "tagger", "prologue", "joint", "decoder"])
def test_onnx_runtime_quantises_expanded_weights(name, tmp_path):
    dense, quantised = tmp_path / "dense.onnx", tmp_path / "quantised.onnx"
    mil2onnx.convert(example(name), dense, expand_weights=True)
    quantize_dynamic(dense, quantised)
    assert {"DequantizeLinear", "DynamicQuantizeLinear"} & {
        node.op_type for node in onnx.load(quantised).graph.node
    }
    inputs, expected = case(name)
    outputs = ort.InferenceSession(quantised, providers=["CPUExecutionProvider"]).run(list(expected), inputs)
    assert min(snr(got, want) for got, want in zip(outputs, expected.values(), strict=True)) > 15
