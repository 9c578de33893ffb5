"""The Core ML target and provider, on a stand-in that takes the real one's nodes and keeps its rules."""

import numpy as np
import onnx
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from mil2onnx.runtime.onnx_file import OnnxFile
from tests import decoders, detectors, encoders
from tests.coreml_stand_in import BrokenRuleError, CoreMLProvider
from tests.examples import ALL, case, example
from tests.programs import Converted, assert_close, normal, program, snr, with_ranges, write_program
from tests.rotary_decoder import HIDDEN, RotaryDecoder
from tests.stand_in import COREML, CPU

pytestmark = pytest.mark.filterwarnings("ignore:.*one flexible file")


class Deployed:
    """A file of the target in plain ONNX Runtime, with the provider's rules enforced on each call."""

    def __init__(self, source, **options):
        self.converted = Converted(source, **{"target": "coreml"} | options)
        self.provider = CoreMLProvider(self.converted.model)

    def run(self, **feeds):
        outputs = self.converted.run(**feeds)
        self.provider.check(feeds)
        return outputs


def causal(count, seen):
    return np.triu(np.full((count, seen), -np.inf, np.float32), seen - count + 1)[None, None]


@pytest.mark.parametrize("name", ALL)
def test_an_example_is_loaded_once_and_placed_as_forecast(name, fake):
    (inputs, expected), session = case(name), Session(example(name), "coreml")
    outputs = session.run(inputs)
    for key, want in expected.items():
        assert snr(outputs[key], want) > 35 if want.dtype.kind == "f" else (outputs[key] == want).all()
    (met,) = (load.core_ml for load in fake.loads)
    assert not met.inlined
    assert len(met.partitions) <= 2
    assert not [node for node in met.cpu_nodes if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul")]

    fake.providers = [CPU]
    shapes = {} if session.interface.states else {key: array.shape for key, array in inputs.items()}
    forecast = mil2onnx.inspect(example(name), "coreml", shapes=shapes).placement
    assert (forecast.partitions, forecast.nodes) == (len(met.partitions), sum(map(len, met.partitions)))
    assert sorted(node.op for node in forecast.cpu_nodes) == sorted(node.op for node in met.cpu_nodes)


def test_the_forecast_is_of_the_optimised_graph():
    lines = "p[1, 3, 4] = matmul(x=x, y=w)", "y[1, 3, 4] = add(x=p, y=[1.0, 2.0, 3.0, 4.0])"
    model = Converted(program("x[1, 3, 4], w[4, 4]", "y", *lines)).model
    (node, *_) = (node for node in mil2onnx.inspect(model, "coreml").placement.cpu_nodes if node.op == "Gemm")
    assert "not constant" in node.reason
    assert "Gemm" not in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("rotation", ["table", "computed"])
def test_a_decoder_is_one_partition_from_its_first_call_on(rotation, fake, tmp_path):
    decoder = RotaryDecoder(rotation=rotation, has_bias=True)
    session, seen = Session(decoder.write(tmp_path), "coreml"), 0
    for count in (3, 1, 2):
        seen += count
        feeds = {"x0": normal(1, count, HIDDEN, seed=seen), "mask": causal(count, seen)}
        assert snr(session.run(feeds)["x2"], decoder.step(**feeds)) > 90
    assert [len(load.core_ml.partitions) for load in fake.loads] == [1]


@pytest.mark.parametrize("layout", ["sliced", "read in steps", "positioned", "blended"])
def test_each_layout_of_cache_is_one_partition(layout, fake, tmp_path):
    rows, reference = 8, decoders.Reference(8)
    source = {
        "sliced": decoders.sliced(rows),
        "read in steps": decoders.sliced(rows, read=decoders.read_in_steps),
        "positioned": decoders.positioned(rows, 1),
        "blended": decoders.blended(rows),
    }[layout]
    session = Session(write_program(tmp_path, source), "coreml")
    for start in range(3):
        tokens, places = decoders.new_tokens(1, start), np.arange(rows)
        mask = np.where(places <= start, 0, -np.inf).astype(np.float32)[None, None, None]
        if layout == "positioned":
            feeds = tokens | {"position": [start]}
        elif layout == "blended":
            feeds = tokens | {"where": np.float32(places == start).reshape(1, 1, rows, 1)}
        else:
            feeds, mask = {"qkv": np.concatenate([*tokens.values()], 1), "pick": [0]}, mask[..., : start + 1]
        assert snr(session.run(feeds | {"mask": mask})["q2"], reference.step(tokens, mask, start)) > 90
    for name, array in session.get_state().items():
        layers = reference.caches[name[:7]]
        np.testing.assert_allclose(array, layers[int(name[7:])][None] if name[7:] else layers, atol=1e-6)
    assert [len(load.core_ml.partitions) for load in fake.loads] == [1]


@pytest.mark.parametrize("pooling", ["weighted sum", "masked maximum", "chosen tokens"])
def test_a_flexible_encoder_is_one_partition(pooling):
    file = Deployed(encoders.encoder(pooling, is_flexible=True))
    feeds = {"x0": normal(1, 5, encoders.HIDDEN), "mask": normal(1, 1, 1, 5), "weights": normal(1, 5, 1)}
    assert_close(file.run(**feeds)[0], encoders.encoded(pooling, **feeds), 1e-4)
    assert len(file.provider.partitions) == 1


@pytest.mark.parametrize("per_class", [False, True])
def test_suppression_may_find_nothing(per_class, tmp_path):
    file = Deployed(detectors.compiled_detector(tmp_path, per_class))
    thresholds = {"iou": np.float64([detectors.IOU]), "least": np.float64([detectors.LEAST])}
    for name in detectors.SCENES:
        scores, boxes = detectors.scene(name)
        kept = detectors.kept_by_stage(scores, boxes, per_class)
        for got, rows in zip(file.run(scores=scores, boxes=boxes, **thresholds), (scores, boxes)):
            assert_close(got, rows[kept])


def test_a_detector_is_compiled_once_whether_it_is_checked_or_not(fake):
    inputs = case("detector")[0] | {"confidenceThreshold": 2.0}
    for no_check in (False, True):
        assert not Session(example("detector"), "coreml", no_check=no_check).run(inputs)["confidence"].size
    first, second = (load.options["ModelCacheDirectory"] for load in fake.loads)
    assert first == second


EMPTY = {
    "found": (
        [
            "c:bool[?] = greater(x=x, y=9.0)",
            "i:int32[?, 1] = non_zero(x=c)",
            "e[?] = gather_nd(x=x, indices=i)",
        ],
        lambda x, _: x[x > 9],
    ),
    "tail": (["e[?] = slice_by_index(x=x, begin=[3], end=[0], end_mask=[true])"], lambda x, _: x[3:]),
    "counted": (["e[?] = slice_by_index(x=x, begin=[0], end=n)"], lambda x, n: x[: n[0]]),
}


@pytest.mark.parametrize("kind", EMPTY)
def test_no_empty_tensor_reaches_the_provider(kind):
    lines, part = EMPTY[kind]
    ending = "s[?] = sin(x=e)", "r[?] = tanh(x=x)", "y[?] = concat(values=(r, s), axis=0)"
    source = with_ranges(program("x[?], n:int32[1]", "y", *lines, *ending), x=[[1, 8]])
    file = Deployed(source)
    empty = {"x": np.float32([1, 2, 3]), "n": np.int32([0])}
    for feeds in (empty, {"x": np.float32([1, 20, 3, 4, 50]), "n": np.int32([2])}):
        assert_close(file.run(**feeds)[0], np.hstack([np.tanh(feeds["x"]), np.sin(part(*feeds.values()))]))
    assert "Tanh" in [node.op for partition in file.provider.partitions for node in partition]
    with pytest.raises(BrokenRuleError, match="zero elements"):
        Deployed(source, target="portable").run(**empty)


def test_an_input_whose_range_starts_at_zero_may_be_empty():
    lines = "j[?] = concat(values=(past, x), axis=0)", "y[?] = sin(x=j)"
    file = Deployed(with_ranges(program("past[?], x[?]", "y", *lines), past=[[0, 8]], x=[[1, 8]]))
    assert_close(file.run(past=normal(0), x=normal(2))[0], np.sin(normal(2)))
    assert len(file.provider.partitions) == 1


@pytest.mark.parametrize("size", ["4", "?"])
@pytest.mark.parametrize("indices", ["i", "[-1, 0, -4]"])
def test_no_negative_index_reaches_the_provider(indices, size):
    source = program(
        f"x[{size}], i:int32[3]", "y", "a[?] = sin(x=x)", f"y[3] = gather(x=a, indices={indices})"
    )
    file, x, places = Deployed(source), normal(4), np.int32([-1, 0, -4])
    assert_close(file.run(x=x, i=places)[0], np.sin(x)[places])
    with pytest.raises(BrokenRuleError, match="negative index"):
        Deployed(source, target="portable").run(x=x, i=places)


@pytest.mark.parametrize("index", [-5, -8, 4])
def test_an_index_out_of_range_stays_so(index, tmp_path):
    source = write_program(tmp_path, program("x[4], i:int32[1]", "y", "y[1] = gather(x=x, indices=i)"))
    with pytest.raises(Mil2OnnxError, match="failed on these inputs"):
        Session(source, "cpu", target="coreml").run({"x": normal(4), "i": [index]})


def test_an_endless_bound_fits_32_bits():
    lines = [
        "k:int32[] = reduce_argmax(x=w, axis=0)",
        "p[3, 4] = matmul(x=x, y=z)",
        "from:int32[2] = concat(values=(k, int32(1)), axis=0)",
        "to:int32[2] = concat(values=(int32(0), k), axis=0)",
        "y[?, ?] = slice_by_index(x=p, begin=from, end=to, end_mask=[true, false])",
    ]
    file = Deployed(program("x[3, 3], z[3, 4], w[3]", "y", *lines))
    (y,) = file.run(x=normal(3, 3), z=normal(3, 4), w=np.float32([0, 1, 2]))
    assert_close(y, (normal(3, 3) @ normal(3, 4))[2:, 1:2])


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (4,)])
@pytest.mark.parametrize("op", ["linear(x=x, weight=w, bias=b)", "matmul(x=x, y=w)"])
def test_weights_are_not_written_into_the_program_s_text(op, shape):
    w, b, x = normal(4, 4), normal(4), normal(*shape)
    lines = [
        f"f[16] = identity(x={w.ravel().tolist()})",
        "w[4, 4] = reshape(x=f, shape=[4, 4])",
        f"b[4] = identity(x={b.tolist()})",
        f"p{list(shape)} = {op}",
        f"y{list(shape)} = add(x=b, y=p)",
    ]
    source = program(f"x{list(shape)}", "y", *lines)
    file = Deployed(source)
    assert_close(file.run(x=x)[0], (x @ w.T + b if "linear" in op else x @ w) + b)
    assert (file.provider.inlined, file.provider.cpu_nodes) == ([], [])
    assert Deployed(source, target="portable").provider.inlined or len(shape) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((1, -1, 12), (1, -1, 3, 4)),
        ((2, 3, -1, 2), (6, -1, 1, 2)),
        ((-1, 4, 6), (-1, 3, 8)),
        ((2, 6, 2, -1), (2, 2, 2, 3, -1)),
        ((2, 2, 3, 4, -1), (12, 2, 2, -1)),
    ],
)
def test_the_provider_takes_a_flexible_reshape(old, new):
    before, after = (str(list(shape)).replace("-1", "?") for shape in (old, new))
    file = Deployed(program(f"x{before}", "y", f"y{after} = reshape(x=x, shape={list(new)})"))
    x = normal(5 * -int(np.prod(old))).reshape(old)
    assert_close(file.run(x=x)[0], x.reshape(new))
    assert not file.provider.cpu_nodes


@pytest.mark.parametrize("part", [slice(0, 2, 1), slice(2, 5, 1), slice(-2, 6, 1), slice(5, 0, -2)])
def test_the_provider_takes_a_slice_of_a_flexible_tensor(part):
    bounds = f"begin=[0, {part.start}], end=[0, {part.stop}], stride=[1, {part.step}], end_mask=[true, false]"
    file = Deployed(program("x[?, 6]", "y", f"y[?, ?] = slice_by_index(x=x, {bounds})"))
    assert_close(file.run(x=normal(3, 6))[0], normal(3, 6)[:, part])
    assert not file.provider.cpu_nodes


@pytest.mark.parametrize(("steps", "chosen"), [(8, "coreml"), (9, "cpu")])
def test_auto_passes_over_the_provider_where_the_forecast_is_bad(steps, chosen, fake, tmp_path, recwarn):
    lines = [(f"a{i}[4] = sin(x=x{i})", f"x{i + 1}[4] = atan(x=a{i})") for i in range(steps)]
    source = write_program(tmp_path, program("x0[4]", f"x{steps}", *sum(lines, ())))
    fake.providers = [COREML, CPU]
    assert Session(source).provider == chosen
    assert [load.provider for load in fake.loads] == [COREML if chosen == "coreml" else CPU]
    warned = [str(each.message) for each in recwarn if each.category is Mil2OnnxWarning]
    for messages in (warned, mil2onnx.inspect(source, "coreml").notices):
        assert any("in 9 partitions" in each for each in messages) == (chosen == "cpu")
    assert Session(source, "coreml").provider == "coreml"


def test_an_edited_graph_does_not_share_what_was_compiled_for_the_file(tmp_path):
    file = OnnxFile.at(mil2onnx.convert(example("detector"), tmp_path, target="coreml").path)
    models = [onnx.load(file.path), file.probed(["boxes"]).read(), file.probed(["scores"]).read()]
    keys = {entry.value for model in models for entry in model.metadata_props if "CACHE_KEY" in entry.key}
    assert len(keys) == 3
