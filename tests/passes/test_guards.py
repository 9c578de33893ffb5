"""Programs that ONNX Runtime's optimiser would get wrong, and real patterns that it must still fuse."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from mil2onnx.options import TARGETS
from tests.programs import Converted, assert_close, main_function, normal, program, with_ranges


def check(source, expected, **feeds):
    for target in TARGETS:
        (actual,) = Converted(source, target=target, precision="source").run(**feeds)
        assert_close(actual, np.asarray(expected, actual.dtype), message=target)


def optimised_ops(source, folder, **options):
    settings = ort.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(folder / "optimised.onnx"), 4
    model = Converted(source, **options).model.SerializeToString()
    ort.InferenceSession(model, settings, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


def constant(name, array):
    array = np.asarray(array, float)
    return [
        f"{name}_flat[{array.size}] = identity(x={array.ravel().tolist()})",
        f"{name}{list(array.shape)} = reshape(x={name}_flat, shape={list(array.shape)})",
    ]


def norm(
    shape=(3, 3), centre=None, power=2.0, keeps=True, epsilon=(0.5,), flipped=False, scale=None, no_op=False
):
    """A written-out norm with a scale and a bias: its program, its input and its value."""
    x = normal(*shape)
    scale = np.arange(1.0, shape[-1] + 1) if scale is None else np.array(scale)
    mean = x.mean(-1, keepdims=True)
    c = {None: x, "x=x, y=u": x - mean, "x=u, y=x": mean - x}[centre]
    root = np.sqrt((c**power).mean(-1, keepdims=keeps) + epsilon)
    quotient = root / c if flipped else c / root
    y = quotient * scale + 2 * scale
    reduced = [*shape[:-1], 1] if keeps else list(shape[:-1])
    source = program(
        f"x{list(shape)}",
        "y",
        *constant("epsilon", epsilon),
        *constant("scale", scale),
        *constant("bias", 2 * scale),
        f"u{list(mean.shape)} = reduce_mean(x=x, axes=[-1], keep_dims=true)",
        f"c{list(shape)} = " + (f"sub({centre})" if centre else "identity(x=x)"),
        f"p{list(shape)} = pow(x=c, y={power})",
        f"m{reduced} = reduce_mean(x=p, axes=[-1], keep_dims={str(keeps).lower()})",
        f"v{reduced} = " + ("mul(x=m, y=1.0)" if no_op else "identity(x=m)"),
        f"e{list(root.shape)} = add(x=v, y=epsilon)",
        f"r{list(root.shape)} = sqrt(x=e)",
        f"n{list(quotient.shape)} = real_div({'x=r, y=c' if flipped else 'x=c, y=r'})",
        f"g{list(y.shape)} = mul(x=n, y=scale)",
        f"y{list(y.shape)} = add(x=g, y=bias)",
    )
    return source, x, y


@pytest.mark.parametrize("centre", [None, "x=x, y=u", "x=u, y=x"])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"power": 6.0},
        {"power": 6.0, "no_op": True},
        {"keeps": False},
        {"flipped": True},
        {"epsilon": (0.5, 1.0, 4.0)},
        {"scale": [3.0]},
        {"shape": (2, 1), "scale": [1.0, 2.0, 3.0]},
        {"shape": (1,), "scale": [[2.0], [3.0]]},
        {"shape": (3,), "scale": [[2.0], [3.0]]},
    ],
    ids=str,
)
def test_near_misses_of_norms(centre, change):
    source, x, y = norm(centre=centre, **change)
    check(source, y, x=x)


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_real_norms_are_fused(target, tmp_path):
    rms, layer = (optimised_ops(norm(centre=c)[0], tmp_path, target=target) for c in (None, "x=x, y=u"))
    assert rms == {"SimplifiedLayerNormalization": 1, "Add": 1}
    assert layer == {"LayerNormalization": 1}


def test_a_norm_of_a_sum_over_two_axes():
    a, b = normal(2, 3, 4), normal(2, 3, 4, seed=1)
    lines = "s[2, 3, 4] = add(x=a, y=b)", "y[2, 3, 4] = layer_norm(x=s, axes=[1, 2])"
    expected = torch.layer_norm(torch.tensor(a + b), [3, 4])
    check(program("a[2, 3, 4], b[2, 3, 4]", "y", *lines), expected, a=a, b=b)


@pytest.mark.parametrize("between", ["identity(x=q)", "add(x=q, y=0)", "mul(x=q, y=1)"])
def test_an_integer_inverse_is_rounded_before_the_product(between):
    lines = "q[4] = real_div(x=1, y=a)", f"r[4] = {between}", "y[4] = mul(x=b, y=r)"
    source = program("a[4], b[4]", "y", *lines, dtype="int32")
    check(source, [9, 0, -9, 0], a=np.int32([1, 2, -1, -4]), b=np.int32([9, 9, 9, 9]))


def test_an_integer_inverse_of_constants_that_only_the_runtime_folds():
    source = program(
        "x[3]",
        "y",
        "order[3] = argsort(x=[1, 5, 3], ascending=true)",
        "a[3] = add(x=order, y=1)",
        "q[3] = real_div(x=1, y=a)",
        "p[3] = mul(x=6, y=q)",
        "y[3] = add(x=x, y=p)",
        dtype="int32",
    )
    check(source, [7, 1, 1], x=np.int32([1, 1, 1]))


def test_a_remainder_of_one_by_a_flexible_size():
    source = program(
        "x[?]",
        "y",
        "size:int32[1] = shape(x=x)",
        "rest:int32[1] = mod(x=1, y=size)",
        "amounts:int32[2] = concat(values=(rest, size), axis=0)",
        "y[?] = pad(x=x, pad=amounts, mode='constant', constant_val=7.0)",
    )
    for length in (1, 3):
        check(source, np.pad(normal(length), (1 % length, length), constant_values=7), x=normal(length))


@pytest.mark.parametrize("one", [[1.0], [[[1.0]]]])
def test_a_float_inverse_keeps_its_axes_and_its_factor(one, tmp_path):
    a, b = normal(3), normal(3, seed=1)
    expected = np.array(one) / a * np.tanh(b)
    source = program(
        "a[3], b[3]",
        "y",
        *constant("one", one),
        "t[3] = tanh(x=b)",
        "same[3] = mul(x=t, y=1.0)",
        f"q{list(expected.shape)} = real_div(x=one, y=a)",
        f"y{list(expected.shape)} = mul(x=same, y=q)",
    )
    check(source, expected, a=a, b=b)
    assert "Mul" not in optimised_ops(source, tmp_path)


def test_an_inverse_in_another_precision_stays_on_core_ml():
    lines = "q:fp32[3] = inverse(x=a)", "h[3] = cast(x=q, dtype='fp16')", "y[3] = mul(x=b, y=h)"
    converted = Converted(program("a:fp32[3], b[3]", "y", *lines, dtype="fp16"), target="coreml")
    assert "Neg" not in converted.ops()  # Which the provider lacks.


def test_two_products_that_share_a_scaling():
    source = program(
        "x[2, 3, 3], w[2, 3, 3]",
        "y",
        "half[2, 3, 3] = mul(x=x, y=0.5)",
        "more[2, 3, 3] = mul(x=half, y=3.0)",
        "first[2, 3, 3] = matmul(x=more, y=w)",
        "y[2, 3, 3] = matmul(x=half, y=first)",
    )
    x, w = normal(2, 3, 3), normal(2, 3, 3, seed=1)
    check(source, x / 2 @ (1.5 * x @ w), x=x, w=w)


def test_a_constant_with_one_element_keeps_its_axes():
    lines = "p[1] = mul(x=x, y=[1.5])", "s[1] = sigmoid(x=p)", "y[1] = mul(x=x, y=s)"
    check(program("x[]", "y", *lines), [2 / (1 + np.exp(-3))], x=np.array(2, np.float32))


@pytest.mark.parametrize("bounds", [(4, -1, -1), (-3, 0, 1), (-2, 2, 1), (1, -1, 1), (-1, -6, -2), (1, 4, 2)])
@pytest.mark.parametrize("between", ["identity(x=r)", "add(x=r, y=0)"])
def test_gather_by_a_range_from_the_run(bounds, between):
    source = program(
        "x[5, 2], start:int32[], end:int32[]",
        "y",
        f"r:int32[?] = range_1d(start=start, end=end, step={bounds[2]})",
        f"at:int32[?] = {between}",
        "y[?, 2] = gather(x=x, indices=at, axis=0)",
    )
    x, (start, end) = normal(5, 2), (np.array(bound, np.int32) for bound in bounds[:2])
    check(source, x[np.arange(*bounds)], x=x, start=start, end=end)


def test_gather_by_positions_becomes_a_slice(tmp_path):
    source = program(
        "table[9, 2], x[?]",
        "y",
        "size:int32[1] = shape(x=x)",
        "count:int32[] = squeeze(x=size)",
        "at:int32[?] = range_1d(start=0, end=count, step=1)",
        "y[?, 2] = gather(x=table, indices=at, axis=0)",
    )
    ops = optimised_ops(with_ranges(source, x=[[1, 9]]), tmp_path)
    assert (ops["Slice"], ops["Range"]) == (1, 0)


def moved_batch(shape, perm, other, dtype, between="identity(x=t)"):
    """A transposed input times a constant: the program, the input and the value."""
    x, w = np.round(3 * normal(*shape)), np.round(2 * normal(*other))
    moved, y = list(x.transpose(perm).shape), x.transpose(perm) @ w
    source = program(
        f"x:{dtype}{list(shape)}",
        "y",
        *constant("w", w),
        f"t:{dtype}{moved} = transpose(x=x, perm={perm})",
        f"c{moved} = {between}",
        f"y{list(y.shape)} = matmul(x=c, y=w)",
        dtype="fp16" if between.startswith("identity") else "fp32",
    )
    return source, x.astype({"fp16": np.float16, "int32": np.int32}[dtype]), y


def test_a_moved_batch_before_a_product(tmp_path):
    """In a process of its own, as the fault is a crash."""
    cases = [
        moved_batch((3, 2, 5), [1, 0, 2], (5, 4), "fp16"),
        moved_batch((5, 2, 3), [1, 2, 0], (5,), "fp16"),
        moved_batch((3, 2, 2, 5), [1, 2, 0, 3], (2, 5, 4), "fp16"),
        moved_batch((3, 2, 5), [1, 0, 2], (4, 2, 5, 4), "fp16"),
        moved_batch((3, 2, 5), [1, 0, 2], (5, 4), "fp16", "cast(x=t, dtype='fp32')"),
        moved_batch((3, 2, 5), [1, 0, 2], (5, 4), "int32", "cast(x=t, dtype='fp32')"),
    ]
    for index, (source, x, y) in enumerate(cases):
        onnx.save(Converted(source, precision="source").model, tmp_path / f"{index}.onnx")
        np.savez(tmp_path / f"{index}.npz", x=x, y=y)
    script = f"""import numpy as np, onnxruntime as ort
for index in range({len(cases)}):
    case = np.load(f"{{index}}.npz")
    session = ort.InferenceSession(f"{{index}}.onnx", providers=["CPUExecutionProvider"])
    assert np.array_equal(session.run(None, {{"x": case["x"]}})[0], case["y"]), index"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("shape", "perm"), [([3, 3], [1, 0]), ([2, 3, 3], [0, 2, 1])])
def test_a_transpose_before_a_product_with_a_vector(shape, perm):
    x, v = normal(*shape), normal(3)
    lines = f"t{shape} = transpose(x=x, perm={perm})", f"y{shape[:-1]} = matmul(x=t, y=v)"
    check(program(f"x{shape}, v[3]", "y", *lines), x.transpose(perm) @ v, x=x, v=v)


def test_transposes_and_biases_are_fused_into_products(tmp_path):
    scores = program("q[2, 3, 4], k[2, 3, 4]", "y", "y[2, 3, 3] = matmul(x=q, y=k, transpose_y=true)")
    assert optimised_ops(scores, tmp_path) == {"FusedMatMul": 1}
    layer = program(
        "x[3, 2, 4]",
        "y",
        *constant("w", normal(2, 4)),
        "t[2, 3, 4] = transpose(x=x, perm=[1, 0, 2])",
        "y[2, 3, 2] = linear(x=t, weight=w, bias=[1.0, 2.0])",
        dtype="fp16",
    )
    ops = optimised_ops(layer, tmp_path, precision="source")
    assert (ops["Gemm"], ops["Add"]) == (1, 0)


PAD = "p[1, 1, 4, 4] = pad(x=x, pad=[1, 0, 0, 1], mode='constant', constant_val=0.0)"


def test_zeros_before_a_pool_count():
    x = -abs(normal(1, 1, 3, 3))
    pool = "y[1, 1, 3, 3] = max_pool(x=p, kernel_sizes=[2, 2], strides=[1, 1], pad_type='valid')"
    expected = torch.max_pool2d(torch.nn.functional.pad(torch.tensor(x), [0, 1, 1, 0]), 2, 1)
    check(program("x[1, 1, 3, 3]", "y", PAD, pool), expected, x=x)


@pytest.mark.parametrize("is_weight", [True, False])
def test_zeros_before_a_convolution(is_weight, tmp_path):
    x, other = normal(1, 1, 3, 3), normal(1, 1, 4, 4)
    convolution = f"y[1, 1, 1, 1] = conv({'x=other, weight=p' if is_weight else 'x=p, weight=other'})"
    source = program("x[1, 1, 3, 3], other[1, 1, 4, 4]", "y", PAD, convolution)
    check(source, [[[[(np.pad(x[0, 0], [(1, 0), (0, 1)]) * other).sum()]]]], x=x, other=other)
    assert optimised_ops(source, tmp_path)["Pad"] == is_weight


@pytest.mark.parametrize("orders", [[(0, 2, 3, 1)], [(0, 3, 1, 2)], [(0, 3, 1, 2), (0, 3, 1, 2)]])
def test_a_linear_resize_of_a_transposed_image(orders):
    x = normal(2, 3, 4, 5)
    image, lines = x, []
    for i, order in enumerate(orders):
        image = np.abs(image.transpose(order))
        lines += [
            f"t{i}{list(image.shape)} = transpose(x=x{i}, perm={list(order)})",
            f"x{i + 1}{list(image.shape)} = abs(x=t{i})",
        ]
    expected = torch.nn.functional.interpolate(
        torch.tensor(image), (7, 6), mode="bilinear", align_corners=True
    ).numpy()
    how = "target_size_height=7, target_size_width=6, sampling_mode='STRICT_ALIGN_CORNERS'"
    lines.append(f"y{list(expected.shape)} = resize_bilinear(x=x{len(orders)}, {how})")
    check(program(f"x0{list(x.shape)}", "y", *lines), expected, x0=x)


@pytest.mark.parametrize("returned", ["t", "p"])
def test_an_output_between_a_product_and_its_transposes(returned):
    x, w = normal(3, 2), normal(4, 3, seed=1)
    source = program(
        "x[3, 2]",
        f"{returned}, y",
        *constant("w", w),
        "t[2, 3] = transpose(x=x, perm=[1, 0])",
        "p[2, 4] = linear(x=t, weight=w)",
        "y[4, 2] = transpose(x=p, perm=[1, 0])",
    )
    for target in TARGETS:
        middle, y = Converted(source, target=target).run(x=x)
        assert_close(middle, x.T if returned == "t" else x.T @ w.T)
        assert_close(y, w @ x)


def test_a_product_after_a_moved_batch_and_two_casts_that_undo_each_other():
    source = program(
        "x[1, 4, 2, 3], w[1, 1, 1, 3, 5], v[4, 3, 1, 5]",
        "y, z",
        "t[4, 2, 1, 3] = transpose(x=x, perm=[1, 2, 0, 3])",
        "half:fp16[4, 2, 1, 3] = cast(x=t, dtype='fp16')",
        "full[4, 2, 1, 3] = cast(x=half, dtype='fp32')",
        "y[1, 4, 2, 1, 5] = matmul(x=full, y=w)",
        "z[4, 2, 1, 5] = einsum(equation='nchw,nwhu->nchu', values=(full, v))",
    )
    x, w = normal(1, 4, 2, 3, dtype=np.float16).astype(np.float32), normal(1, 1, 1, 3, 5)
    y, _ = Converted(source, precision="source").run(x=x, w=w, v=normal(4, 3, 1, 5))
    assert_close(y, x.transpose(1, 2, 0, 3) @ w)


def test_integers_through_relu_and_clip():
    source = program("x[3]", "y", "r[3] = relu(x=x)", "y[3] = clip(x=r, alpha=-2, beta=4)", dtype="int32")
    check(source, [0, 3, 4], x=np.int32([-5, 3, 9]))


@pytest.mark.parametrize(("narrow", "wide"), [("fp16", "fp32"), ("int16", "int32")])
def test_a_branch_reads_a_cast_that_undoes_another(narrow, wide):
    body = f"""{wide} w = cast(x = n, dtype = string("{wide}")); {wide} same = add(x = w, y = {wide}(0));
        {narrow} c = cast(x = same, dtype = string("{narrow}"));
        {narrow} y = cond(pred = p) () {{ }} -> (c) () {{ {narrow} z = sign(x = c); }} -> (z);"""
    n = np.array(3, narrow.replace("fp", "float"))
    check(main_function(f"{narrow} n, bool p", body, "y"), n, n=n, p=np.array(True))


def test_gelu_whose_half_is_also_read():
    x = np.float32([-1.5, 0.3, 2])
    gelu = torch.nn.functional.gelu(torch.tensor(x), approximate="tanh").numpy()
    lines = (
        "scaled[3] = mul(x=x, y=0.044715)",
        "square[3] = mul(x=scaled, y=x)",
        "factor[3] = add(x=square, y=1.0)",
        "linear[3] = mul(x=x, y=0.7978845608)",
        "inner[3] = mul(x=linear, y=factor)",
        "curve[3] = tanh(x=inner)",
        "gate[3] = add(x=curve, y=1.0)",
        "half[3] = mul(x=0.5, y=x)",
        "g[3] = mul(x=half, y=gate)",
        "y[3] = maximum(x=g, y=half)",
    )
    check(program("x[3]", "y", *lines), np.maximum(gelu, x / 2), x=x)


def test_gelu_of_a_scalar():
    x = np.array(0.7, np.float32)
    expected = torch.nn.functional.gelu(torch.tensor(x), approximate="tanh").numpy()
    source = program("x[]", "y", "g[] = gelu(x=x, mode='TANH_APPROXIMATION')", "y[] = abs(x=g)")
    check(source, expected, x=x)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    ("op", "scale", "size"), [("real_div", 0.0, 1), ("mul", 1e-20, 1e20), ("mul", 0.01, 3e19)]
)
def test_a_scale_stays_before_its_product(op, scale, size, width):
    x, w = np.float32([[1, -1], [2, 1]])[:, :width] * size, np.float32([[1, 2], [3, 1]])[:width] * size
    lines = f"s[2, {width}] = {op}(x=x, y={scale})", "y[2, 2] = matmul(x=s, y=w)"
    with np.errstate(all="ignore"):
        expected = (x * np.float32(scale) if op == "mul" else x / np.float32(scale)) @ w
    check(program(f"x[2, {width}], w[{width}, 2]", "y", *lines), expected, x=x, w=w)


def test_a_scale_that_adds_an_axis_stays_before_its_product():
    x = np.float32([[1, -1], [2, 1]]) * 1e20
    scale = "tensor<fp32, [1, 1, 1]>([[[1e-20]]])"
    source = program("x[2, 2]", "y", f"s[1, 2, 2] = mul(x=x, y={scale})", "y[1, 2, 2] = matmul(x=x, y=s)")
    check(source, x @ (x[None] * np.float32(1e-20)), x=x)


def test_a_tiny_divisor_is_not_inverted():
    x = np.float32([[1e-15, 0], [0, 2e-15]])
    source = program("x[2, 2]", "y", "p[2, 2] = matmul(x=x, y=x)", "y[2, 2] = real_div(x=p, y=1e-39)")
    check(source, x @ x / np.float32(1e-39), x=x)


def test_a_row_that_is_repeated_no_times():
    lines = "t[1, 3] = tanh(x=x)", "r[0, 3] = tile(x=t, reps=[0, 1])"
    source = program("x[1, 3]", "y", *lines, "y[3] = reduce_sum(x=r, axes=[0])")
    check(source, np.zeros(3), x=normal(1, 3))
