"""`quantize` with `calibrate`: convolutions on bytes, judged against PyTorch in plain ONNX Runtime."""

import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mil2onnx
from mil2onnx.passes.grids import Tally
from models.printer import WeightWriter
from tests.examples import EXAMPLES, case, cli, example
from tests.programs import Converted, Input, Weight, normal, program, run_op, snr, stored, write_program

INT8 = {"target": "cpu", "quantize": "int8"}
PHOTOS = EXAMPLES / "samples/photos"
SHAPE = "[1, 16, 8, 8]"


def saved(folder, arrays):
    (folder := folder / "samples").mkdir(exist_ok=True)
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    return folder


def images(count, seed=0):
    return list(normal(count, 1, 16, 8, 8, seed=seed))


def network(folder, weights, *lines):
    """A model from `x` to `y`, whose lines can name the weights."""
    writer = WeightWriter()
    constants = [
        f"{name}{list(array.shape)} = const()[val = WEIGHT_{name}]" for name, array in weights.items()
    ]
    text = program(f"x{SHAPE}", "y", *constants, *lines)
    for name, array in weights.items():
        text = text.replace(f"WEIGHT_{name}]", stored(writer, array, "fp32") + "]")
    return write_program(folder, text, writer)


def conv(x, weight, **details):
    return F.conv2d(torch.as_tensor(x), torch.as_tensor(weight), **details)


def said(converted):
    return "\n".join(converted.report.notices)


@pytest.mark.parametrize(
    ("size", "weight", "groups", "stride"),
    [
        ((32, 9, 9), (32, 32, 3, 3), 1, 1),
        ((3, 9, 9), (16, 3, 3, 3), 1, 2),
        ((32, 9, 9), (32, 1, 3, 3), 32, 1),
        ((5, 9, 9), (5, 1, 5, 5), 5, 2),
        ((4, 9, 9), (8, 1, 3, 3), 4, 1),
        ((1, 9, 9), (1, 1, 3, 3), 1, 1),
        ((16, 9, 9), (6, 8, 1, 1), 2, 1),
        ((6, 30), (7, 6, 5), 1, 2),
        ((6, 30), (6, 1, 5), 6, 1),
        ((2, 5, 5, 5), (4, 2, 3, 3, 3), 1, 1),
    ],
)
@pytest.mark.parametrize("saturates", [False, True])
def test_a_convolution_runs_on_bytes(size, weight, groups, stride, saturates, tmp_path):
    """Large activations against large weights of one sign are what saturates on x86 without VNNI."""
    (x, *samples), weight, bias = normal(13, 1, *size), normal(*weight), normal(weight[0])
    if saturates:
        x, samples, weight = (1 - np.square(each) / 50 for each in (x, samples, weight))
    function = (F.conv1d, F.conv2d, F.conv3d)[len(size) - 2]
    expected = function(*map(torch.as_tensor, (x, weight, bias)), stride, groups=groups).numpy()
    (got,), converted = run_op(
        "conv",
        [expected],
        options={**INT8, "calibrate": saved(tmp_path, samples)},
        x=Input(x),
        weight=Weight(weight),
        bias=bias,
        groups=groups,
        strides=[stride] * (len(size) - 1),
    )
    assert converted.ops()["QLinearConv"] == 1
    assert snr(got, expected) > (35 if saturates else 25)
    assert "no effect" not in said(converted)


SHIFTS, GAINS = normal(16), 1 + normal(16) ** 2
BETWEEN = {
    "relu": (["b = relu(x=a)"], F.relu),
    "clip": (["b = clip(x=a, alpha=-0.5, beta=1.5)"], lambda a: a.clamp(-0.5, 1.5)),
    "relu6": (["s = clip(x=a, alpha=-9.0, beta=1.0)", "b = relu(x=s)"], lambda a: a.clamp(0, 1)),
    "pad": (
        [
            "p[1, 16, 9, 9] = pad(x=a, pad=[0, 1, 1, 0], mode='constant', constant_val=0.0)",
            "b = max_pool(x=p, kernel_sizes=[2, 2], strides=[1, 1], pad_type='valid')",
        ],
        lambda a: F.max_pool2d(F.pad(a, (1, 0, 0, 1)), 2, 1),
    ),
    "leaky": (["b = leaky_relu(x=a, alpha=0.2)"], lambda a: F.leaky_relu(a, 0.2)),
    "silu": (["s = sigmoid(x=a)", "b = mul(x=a, y=s)"], F.silu),
    "hardswish": (["s = sigmoid_hard(x=a, alpha=0.16666667, beta=0.5)", "b = mul(x=a, y=s)"], F.hardswish),
    "residual": (
        ["c = conv(x=a, weight=v)", "s = add(x=a, y=c)", "b = relu(x=s)"],
        lambda a: F.relu(a + conv(a, normal(16, 16, 1, 1, seed=2) / 4)),
    ),
    "norm": (
        [
            "s = batch_norm(x=a, mean=m, variance=g, gamma=g, beta=m)",
            "t = mul(x=0.5, y=s)",
            "b = add(x=t, y=k)",
        ],
        lambda a: (
            F.batch_norm(a, *map(torch.as_tensor, (SHIFTS, GAINS, GAINS, SHIFTS))) / 2
            + torch.as_tensor(SHIFTS)[:, None, None]
        ),
    ),
    "pool": (
        ["b = max_pool(x=a, kernel_sizes=[3, 3], strides=[1, 1], pad_type='same')"],
        lambda a: F.max_pool2d(a, 3, 1, 1),
    ),
    "gate": (
        ["s[1, 16, 1, 1] = reduce_mean(x=a, axes=[2, 3], keep_dims=true)", "b = mul(x=a, y=s)"],
        lambda a: a * a.mean((2, 3), keepdim=True),
    ),
    "halves": (
        [
            "p[1, 8, 8, 8], q[1, 8, 8, 8] = split(x=a, num_splits=2, axis=1)",
            "b = concat(values=(q, p), axis=1, interleave=false)",
        ],
        lambda a: a.roll(8, 1),
    ),
    "resized": (
        [
            "p[1, 16, 4, 4] = slice_by_size(x=a, begin=[0, 0, 1, 2], size=[1, 16, 4, 4])",
            "b = upsample_nearest_neighbor(x=p, scale_factor_height=2, scale_factor_width=2)",
        ],
        lambda a: F.interpolate(a[..., 1:5, 2:6], scale_factor=2),
    ),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_lies_between_convolutions_stays_on_bytes(name, tmp_path):
    (lines, function), (x, *samples) = BETWEEN[name], images(25)
    weights = {"w": normal(16, 16, 1, 1) / 4, "v": normal(16, 16, 1, 1, seed=2) / 4}
    weights |= {"m": SHIFTS, "g": GAINS, "k": SHIFTS[:, None, None]}
    lines = ["a = conv(x=x, weight=w)", *lines, "y = conv(x=b, weight=v)"]
    source = network(tmp_path, weights, *(re.sub(r"^(\w) =", rf"\1{SHAPE} =", line) for line in lines))
    converted = Converted(source, calibrate=saved(tmp_path, samples), **INT8)
    assert snr(converted.run(x=x)[0], conv(function(conv(x, weights["w"])), weights["v"]).numpy()) > 24
    assert converted.ops()["QuantizeLinear"] == converted.ops()["DequantizeLinear"] == 1


def test_the_worst_layers_stay_in_floats(tmp_path):
    """One channel between the middle layers is so large that 8 bits leave nothing of the others."""
    weights = {name: normal(16, 16, 1, 1, seed=seed) / 4 for seed, name in enumerate(["p", "q", "r", "s"])}
    weights["q"][0] *= 1000
    weights["r"][:, 0] /= 1000
    steps = zip("xabc", "abcy", weights)
    source = network(tmp_path, weights, *(f"{y}{SHAPE} = conv(x={x}, weight={w})" for x, y, w in steps))
    x, *samples = images(9)
    converted, expected = Converted(source, calibrate=saved(tmp_path, samples), **INT8), x
    for weight in weights.values():
        expected = conv(expected, weight).numpy()
    assert snr(converted.run(x=x)[0], expected) > 24
    assert re.search("put 2 convolutions in 8 bits.*too inexact in 8 bits: (b, c|c, b)", said(converted))
    assert "left 2 convolutions in floats" in said(converted)


def test_a_float_layer_between_two_on_bytes_keeps_its_weights(tmp_path):
    """ONNX Runtime would round them with one scale, which leaves nothing of the small ones."""
    weights = {name: normal(16, 16, 1, 1, seed=seed) / 4 for seed, name in enumerate(["p", "q", "r"])}
    weights["p"][0] = 0
    weights["q"][0] *= 1000
    lines = ["a = conv(x=x, weight=p)", "b = conv_transpose(x=a, weight=q)", "y = conv(x=b, weight=r)"]
    source = network(tmp_path, weights, *(line.replace(" =", f"{SHAPE} =", 1) for line in lines))
    x, *samples = images(9)
    converted = Converted(source, calibrate=saved(tmp_path, samples), **INT8)
    middle = F.conv_transpose2d(conv(x, weights["p"]), torch.as_tensor(weights["q"]))
    assert snr(converted.run(x=x)[0], conv(middle, weights["r"]).numpy()) > 24
    assert converted.ops()["QLinearConv"] == 2


def test_an_error_that_grows_after_the_last_layer_counts(tmp_path):
    """The layer's result is large, and the output is what little is left of it."""
    weights = {"w": normal(16, 16, 1, 1), "k": np.full(16, 500, np.float32)}
    lines = f"a{SHAPE} = conv(x=x, weight=w, bias=k)", f"y{SHAPE} = softmax(x=a, axis=1)"
    source = network(tmp_path, weights, *lines)
    assert "too inexact" in said(Converted(source, calibrate=saved(tmp_path, images(8)), **INT8))


def test_samples_and_inputs_may_have_any_size(tmp_path):
    weight, x = normal(8, 4, 3), normal(2, 4, 50)
    samples = saved(tmp_path, [normal(1, 4, length) for length in range(40, 48)])
    expected = F.conv1d(torch.as_tensor(x), torch.as_tensor(weight)).numpy()
    how = {"flexible": True, "options": {**INT8, "calibrate": samples}}
    (got,), converted = run_op("conv", [expected], x=Input(x), weight=Weight(weight), **how)
    assert snr(got, expected) > 25
    assert converted.ops()["QLinearConv"] == 1


def test_a_model_with_state_has_its_layers_ranked_too(tmp_path):
    weights, writer = normal(16, 16, 1, 1) / 4, WeightWriter()
    text = program(
        f"x{SHAPE}, STATE",
        "y",
        "w[16, 16, 1, 1] = const()[val = WEIGHT]",
        "k[16] = const()[val = BIAS]",
        f"old{SHAPE} = read_state(input=s)",
        f"a{SHAPE} = conv(x=x, weight=w)",
        f"b{SHAPE} = add(x=a, y=old)",
        "WRITE = write_state(input=s, data=b)",
        f"new{SHAPE} = read_state(input=s)",
        f"c{SHAPE} = conv(x=new, weight=w, bias=k)",
        f"y{SHAPE} = softmax(x=c, axis=1)",
    )
    text = text.replace("STATE", f"state<tensor<fp32, {SHAPE}>> s").replace("WRITE = ", "")
    for name, array in {"WEIGHT": weights, "BIAS": np.full(16, 500, np.float32)}.items():
        text = text.replace(name, stored(writer, array, "fp32"))
    converted = Converted(text, writer, calibrate=saved(tmp_path, images(8)), **INT8)
    assert re.search("put 1 convolution in 8 bits.*too inexact in 8 bits: c", said(converted))


@pytest.fixture
def layer(tmp_path):
    return network(tmp_path, {"w": normal(16, 16, 1, 1)}, f"y{SHAPE} = conv(x=x, weight=w)")


def test_the_error_is_that_on_the_file_that_was_held_out(layer, tmp_path):
    samples = images(3)
    samples[1] *= 3  # Calibrating on it too would hide that it is clipped.
    converted = Converted(layer, calibrate=saved(tmp_path, samples), **INT8)
    real = snr(converted.run(x=samples[1])[0], conv(samples[1], normal(16, 16, 1, 1)).numpy())
    assert real < 15
    assert float(re.search(r"on 1 file .* y ([\d.]+) dB", said(converted))[1]) == pytest.approx(real, abs=0.1)


def test_one_file_gives_no_error(layer, tmp_path):
    converted = Converted(layer, calibrate=saved(tmp_path, images(1)) / "0.npy", **INT8)
    assert converted.ops()["QLinearConv"] == 1
    assert "needs a second file" in said(converted)


@pytest.mark.parametrize("fill", [0, np.nan])
def test_samples_that_give_no_range_leave_the_layer_in_floats(fill, layer, tmp_path):
    converted = Converted(layer, calibrate=saved(tmp_path, [x * fill for x in images(3)]), **INT8)
    assert "left 1 convolution in floats" in said(converted)


def test_a_rare_outlier_is_clipped():
    tally = Tally()
    tally.add(np.append(np.random.default_rng(0).random(4_000_000), 3))
    grid = tally.grid()
    assert grid.zero == 0
    assert 1 <= grid.scale * 255 < 2.9


@pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")
@pytest.mark.parametrize("pattern", ["", "*.npy"])
def test_the_cache_notices_other_samples(pattern, layer, tmp_path):
    def run(scale):
        steps, x = [], images(1, seed=1)[0] * scale
        how = {"calibrate": tmp_path / "samples" / pattern, "progress": lambda what, *_: steps.append(what)}
        got = mil2onnx.Session(layer, "cpu", quantize="int8", **how).run({"x": x})["y"]
        assert snr(got, conv(x, normal(16, 16, 1, 1)).numpy()) > 25
        return "Calibrating" in steps

    saved(tmp_path, images(8))
    assert [run(1), run(1)] == [True, False]
    saved(tmp_path, [x * 100 for x in images(8)])
    assert run(100)


@pytest.mark.parametrize(
    "command",
    [
        "convert --target cpu --fit stretch --verify",
        "convert --target cpu --batch 2",
        "verify --ep cpu",
        "bench --ep cpu --runs 1",
        "run --ep cpu --random-inputs",
    ],
)
def test_commands_take_photos(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PHOTOS, "photos [1]")
    name, *rest = command.split()
    done = cli(name, example("classifier"), *rest, "--quantize", "int8", "--calibrate", "photos [1]")
    assert ("the inputs are from wide.png" in done.stdout + done.stderr) == ("verify" in command)


def test_a_model_in_memory_is_calibrated():
    with pytest.warns(mil2onnx.Mil2OnnxWarning):
        model = mil2onnx.to_model(example("classifier"), calibrate=PHOTOS, **INT8)
    assert "QLinearConv" in {node.op_type for node in model.graph}


@pytest.mark.parametrize("name", ["embedder", "llm", "joint"])
def test_files_that_name_the_inputs(name, tmp_path):
    for index in range(2):
        np.savez(tmp_path / f"{index}.npz", **case(name)[0])
    converted = Converted(example(name), calibrate=tmp_path, **INT8)
    assert "that it was not calibrated on" in said(converted)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("classifier", {"calibrate": PHOTOS, "quantize": None}, "only with `quantize`"),
        ("classifier", {"fit": "crop"}, "only with `calibrate`"),
        ("classifier", {"calibrate": ""}, "cannot be empty"),
        ("classifier", {"calibrate": PHOTOS / "absent"}, "no folder, pattern or file"),
        ("classifier", {"calibrate": PHOTOS / "*.jpg"}, "no file matches"),
        ("classifier", {"calibrate": EXAMPLES / "samples/hum.flac"}, "cannot use .*hum.flac"),
        ("joint", {"calibrate": PHOTOS / "*.png"}, "needs an .npz"),
    ],
)
def test_wrong_samples(name, options, message, tmp_path):
    with pytest.raises(mil2onnx.Mil2OnnxError, match=message):
        mil2onnx.convert(example(name), tmp_path, **INT8 | options)
    assert not list(tmp_path.iterdir())
