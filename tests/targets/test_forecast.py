import pytest

from mil2onnx.placement.views import SHAPE_ARITHMETIC
from tests.examples import COMPILED, case, example
from tests.programs import Converted, forecast, program


def pinned(name, target):
    return Converted(example(name), target=target, shapes={k: v.shape for k, v in case(name)[0].items()})


@pytest.mark.parametrize("name", COMPILED)
def test_core_ml_gets_all_the_heavy_work_in_few_pieces(name):
    placement = forecast(pinned(name, "coreml").model, "coreml")
    assert 1 <= placement.partitions <= 3
    assert not [
        node
        for node in placement.cpu_nodes
        if any(word in node.op for word in ("Conv", "Mat", "Gemm", "Softmax", "Norm"))
    ]


@pytest.mark.parametrize("name", [*COMPILED, "llm"])
def test_cuda_gets_all_but_shape_arithmetic(name):
    assert {
        node.reason for node in forecast(Converted(example(name), target="cuda").model, "cuda").cpu_nodes
    } <= {SHAPE_ARITHMETIC}
    assert not forecast(pinned(name, "cuda").model, "cuda").cpu_nodes


def test_cuda_fuses_attention_and_normalisation():
    ops = pinned("tagger", "cuda").ops()
    assert (ops["MultiHeadAttention"], ops["SkipLayerNormalization"], ops["Softmax"]) == (1, 2, 0)


@pytest.mark.parametrize(("operand", "partitions"), [("a", 2), ("x", 1)])
@pytest.mark.parametrize("ep", ["coreml", "cuda"])
def test_only_a_cpu_node_in_the_middle_splits_the_graph(ep, operand, partitions):
    source = program("x[4]", "y", "a[4] = relu(x=x)", f"b[4] = atan(x={operand})", "y[4] = add(x=a, y=b)")
    placement = forecast(Converted(source).model, ep)
    assert (placement.is_forecast, placement.nodes, placement.partitions) == (True, 2, partitions)
    assert [(node.name, node.op) for node in placement.cpu_nodes] == [("b", "Atan")]


@pytest.mark.parametrize(
    ("inputs", "line", "reason"),
    [
        ("x:int32[4]", "y:int32[4] = add(x=x, y=1)", "int32"),
        ("x[?, 4]", "y[?] = reshape(x=x, shape=[-1])", "flexible"),
        ("x[1, 1, 4]", "y[1, 1, 3] = max_pool(x=x, kernel_sizes=[2], pad_type='valid')", "rank 4"),
        ("x[1, 1, 20000], w[1, 1, 1]", "y[1, 1, 20000] = conv(x=x, weight=w)", "16384"),
        ("x[4]", "y[6] = pad(x=x, pad=[1, 1], mode='replicate')", "edge"),
        ("x[1, 1, 1, 1, 1, 2]", "y[1, 1, 1, 1, 1, 2] = relu(x=x)", "rank is over 5"),
    ],
)
def test_core_ml_s_reasons(inputs, line, reason):
    (node,) = forecast(Converted(program(inputs, "y", line)).model, "coreml").cpu_nodes
    assert reason in node.reason


def test_core_ml_drops_a_partition_of_only_trivial_ops():
    lines = "a[2, 4] = relu(x=x)", "b[2, 4] = atan(x=a)", "y[4, 2] = transpose(x=b, perm=[1, 0])"
    placement = forecast(Converted(program("x[2, 4]", "y", *lines)).model, "coreml")
    assert (placement.nodes, placement.partitions) == (1, 1)
    assert "trivial" in placement.cpu_nodes[-1].reason
