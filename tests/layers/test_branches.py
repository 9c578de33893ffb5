"""Branches and loops, against the same programs in Python."""

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.networks import array, assert_close, constant, converted, layer, network, runner


def branch(condition, taken, otherwise=()):
    return layer("branch", condition, "", ifBranch={"layers": taken}, elseBranch={"layers": otherwise})


def loop(body, count="", condition=(), **fields):
    if condition:
        fields |= {"conditionNetwork": {"layers": condition}, "conditionVar": condition[-1].output[0]}
    return layer("loop", count, "", bodyNetwork={"layers": body}, **fields)


def increase(name, amount=1):
    return [layer("add", name, f"new_{name}", alpha=amount), layer("copy", f"new_{name}", name)]


def jump_if(kind, blob, value):
    return [layer("equal", blob, "hit", alpha=value), branch("hit", [layer(kind, "", "")])]


def test_a_branch_overwrites_a_blob_or_makes_one():
    taken = [*increase("x", 10), layer("concatND", "x x", "z")]
    layers = [branch("c", taken, [layer("copy", "x", "z")]), layer("copy", "x", "y")]
    run = runner(network(layers, {"x": array(1), "c": array(1)}, "y z"))
    for c, y, z in ((-1, [11], [11, 11]), (1e-7, [1], [1])):
        outputs = run(x=1, c=c)
        assert (outputs["y"].tolist(), outputs["z"].tolist()) == (y, z)


@pytest.mark.parametrize(("most", "expected"), [(0, [8, 9]), (2, [5, 9])])
def test_a_while_loop_with_and_without_a_limit(most, expected):
    condition = [layer("lessThan", "x", "more", alpha=8)]
    layers = [loop(increase("x"), condition=condition, maxLoopIterations=most), layer("copy", "x", "y")]
    run = runner(network(layers, {"x": array(1)}))
    assert [run(x=x)["y"].item() for x in (3, 9)] == expected


@pytest.mark.parametrize("condition", [[], [layer("lessThan", "i", "more", alpha=5)]])
def test_break_and_continue(condition):
    body = [
        *increase("i"),
        *jump_if("loopContinue", "i", 2),
        layer("multiply", "i", "part", alpha=10),
        *jump_if("loopBreak", "i", 7),
        layer("add", "y part", "sum"),
        layer("copy", "sum", "y"),
    ]
    run = runner(
        network([constant("i", 0), constant("y", 0), loop(body, "n", condition)], {"n": array(1)}, "y i")
    )
    for n in (0, 2, 4, 20):
        i = y = 0
        for _ in range(n):
            if condition and i >= 5:
                break
            i += 1
            if i == 2:
                continue
            if i == 7:
                break
            y += 10 * i
        assert {name: value.item() for name, value in run(n=n).items()} == {"y": y, "i": i}


def test_a_break_leaves_only_the_inner_loop():
    inner = loop([*increase("j"), *increase("x"), *jump_if("loopBreak", "j", 3)], maxLoopIterations=2**40)
    layers = [loop([constant("j", 0), inner], maxLoopIterations=4), layer("copy", "x", "y")]
    assert runner(network(layers, {"x": array(1)}))(x=0)["y"] == 12


def test_blobs_that_grow_or_first_appear_in_a_loop():
    body = [
        layer("copy", "grown", "before"),
        layer("concatND", "grown x", "longer"),
        layer("copy", "longer", "grown"),
    ]
    layers = [layer("copy", "x", "grown"), loop(body, "n")]
    outputs = runner(network(layers, {"x": array(1, 2), "n": array(1)}, "grown before"))(x=[[1, 2]], n=3)
    assert_close(outputs["grown"], np.tile([1, 2], (4, 1)))
    assert_close(outputs["before"], np.tile([1, 2], (3, 1)))


def test_a_branch_that_is_never_taken_need_not_be_valid():
    layers = [
        constant("sizes", [1, 2]),
        layer("reduceMax", "sizes", "most"),
        layer("greaterThan", "most", "c", alpha=2),
    ]
    layers += [branch("c", [layer("transpose", axes=[3, 2])], [layer("copy")])]
    assert runner(network(layers, {"x": array(1)}))(x=4)["y"] == 4


def nested(wrap, depth):
    layers = increase("x")
    for _ in range(depth):
        layers = [wrap(layers)]
    return [*layers, layer("copy")]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("loopBreak", "", "")], "'my_loopBreak' at model.mlmodel, layer 1: .* body of a loop"),
        (
            [branch("x", [layer("expandDims", axes=[0])], [layer("copy")])],
            "'y.*' has rank 2 on one path and 1",
        ),
        ([branch("nothing", [layer("copy")])], "no earlier layer gives its condition"),
        (nested(lambda body: loop(body, "x"), 5), "loops are nested over the limit of 4"),
        (nested(lambda body: branch("x", body), 33), "nested"),
    ],
)
def test_refusals(layers, message):
    with pytest.raises(Mil2OnnxError, match=message):
        converted(network(layers, {"x": array(1)}))
