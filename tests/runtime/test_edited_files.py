"""Where a user has edited a converted file, its graph outranks our metadata."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

import mil2onnx
from mil2onnx.interface import Interface
from mil2onnx.runtime.declared import interface_of
from tests.examples import ALL, case, example
from tests.programs import Converted, main_function, program

CHAIN = program("x[1, 3]", "z", "y[1, 3] = relu(x=x)", "z[1, 3] = add(x=y, y=10.0)")
VECTOR = "tensor<fp32, [2]>"
COUNTER = main_function(
    f"{VECTOR} x, state<{VECTOR}> s",
    f"{VECTOR} r = read_state(input = s); {VECTOR} y = add(x = r, y = x); write_state(input = s, data = y);",
    "y",
)


@pytest.fixture
def load(tmp_path):
    def session(model):
        onnx.save(model, tmp_path / "edited.onnx")
        return mil2onnx.Session(tmp_path / "edited.onnx", "cpu")

    return session


def rename(model, old, new):
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name = new if value.name == old else value.name
    for node in model.graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        node.output[:] = [new if name == old else name for name in node.output]


def results(session, **inputs):
    return {name: array.tolist() for name, array in session.run(inputs).items()}


def with_role(model, role):
    return next(port.name for port in interface_of(model).outputs if port.role == role)


@pytest.mark.parametrize("name", ALL)
def test_an_unedited_file_has_the_recorded_interface(name):
    model = Converted(example(name)).model
    assert interface_of(model) == Interface.from_metadata({e.key: e.value for e in model.metadata_props})


@pytest.mark.parametrize("by_identity", [False, True])
def test_renamed_ports_are_still_an_image_and_probabilities(by_identity, load):
    model, image = Converted(example("classifier")).model, Image.new("RGB", (40, 30), "red")
    session, scores = load(model), with_role(model, "probabilities")
    labels = session.top_labels(session.run({"image": image}))
    if by_identity:
        model.graph.node.insert(0, helper.make_node("Identity", ["photo"], ["image"]))
        model.graph.node.append(helper.make_node("Identity", [scores], ["scores"]))
        model.graph.input[0].name = "photo"
        next(value for value in model.graph.output if value.name == scores).name = "scores"
    else:
        rename(model, "image", "photo")
        rename(model, scores, "scores")
    session = load(model)
    outputs = session.run({"photo": image})
    assert "scores" in outputs
    assert session.top_labels(outputs) == labels


def test_scores_before_the_softmax_are_not_probabilities(load):
    model = Converted(example("classifier")).model
    output = next(value for value in model.graph.output if value.name == with_role(model, "probabilities"))
    output.name = next(node.input[0] for node in model.graph.node if node.op_type == "Softmax")
    session = load(model)
    assert session.top_labels(session.run(session.random_inputs())) is None


def test_added_and_removed_ports(load):
    model = Converted(CHAIN).model
    model.graph.input.append(helper.make_tensor_value_info("k", TensorProto.FLOAT, [1]))
    model.graph.node.append(helper.make_node("Mul", ["z", "k"], ["scaled"]))
    del model.graph.output[:]
    model.graph.output.extend([onnx.ValueInfoProto(name="y"), onnx.ValueInfoProto(name="scaled")])
    assert results(load(model), x=[[-1, 1, 2]], k=[2]) == {"y": [[0, 1, 2]], "scaled": [[20, 22, 24]]}


def test_a_cut_graph(load):
    whole = Converted(CHAIN).model
    model = onnx.utils.Extractor(whole).extract_model(["y"], ["z"])
    model.metadata_props.extend(whole.metadata_props)
    assert results(load(model), y=[[-1, 1, 2]]) == {"z": [[9, 11, 12]]}


def test_a_changed_type_and_a_freed_batch(load):
    model = Converted(CHAIN).model
    rename(model, "x", "floats")
    model.graph.node.insert(0, helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.INT64, ["n", 3]))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "n"
    del model.graph.value_info[:]
    session = load(model)
    assert results(session, x=[[-1, 1, 2], [3, 4, 5]]) == {"z": [[10, 11, 12], [13, 14, 15]]}
    made_up = session.random_inputs()["x"]
    assert (made_up.dtype, made_up.shape) == (np.int64, (1, 3))


def test_a_pinned_size(load):
    model, (inputs, expected) = Converted(example("embedder")).model, case("embedder")
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape):
            dim.dim_value = size
    session = load(model)
    assert {name: x.shape for name, x in session.random_inputs().items()} == {
        name: x.shape for name, x in inputs.items()
    }
    for name, array in session.run(inputs).items():
        np.testing.assert_allclose(array, expected[name], atol=0.02)


def test_a_changed_default(load):
    model = Converted(example("detector")).model
    stored = next(tensor for tensor in model.graph.initializer if tensor.name == "confidenceThreshold")
    above_any_score = np.full_like(onnx.numpy_helper.to_array(stored), 2)
    stored.CopyFrom(onnx.numpy_helper.from_array(above_any_score, stored.name))
    image = {"image": case("detector")[0]["image"]}
    unedited, session = mil2onnx.Session(example("detector"), "cpu"), load(model)
    assert unedited.detections(unedited.run(image))
    assert session.detections(session.run(image)) == []


def test_a_state_stays_one_only_while_it_has_its_output(load):
    model = Converted(COUNTER).model
    rename(model, "x", "step")
    session = load(model)
    assert [results(session, step=[1, 2])["y"] for _ in range(2)] == [[1, 2], [2, 4]]
    rename(model, "s_out", "present")
    session = load(model)
    assert session.interface.states == ()
    assert results(session, step=[1, 2], s=[5, 5]) == {"y": [6, 7], "present": [6, 7]}
