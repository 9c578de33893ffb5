"""`torch.roll` along a flexible axis, in the forms that coremltools 9.0 writes."""

import numpy as np
import pytest

from tests.networks import constant, flexible, layer, network, runner
from tests.programs import Converted, normal, program


def roll_program(shift):
    return program(
        "x[?]",
        "y",
        "sizes:int32[1] = shape(x=x)",
        "size:int32[] = squeeze(x=sizes)",
        f"rest:int32[] = mod(x={shift}, y=size)",
        "start:int32[] = sub(x=size, y=rest)",
        "tail:int32[?] = range_1d(start=start, end=size, step=1)",
        "head:int32[?] = range_1d(start=0, end=start, step=1)",
        "order:int32[?] = concat(values=(tail, head), axis=0)",
        "is_plain:bool[?] = greater_equal(x=order, y=0)",
        "wrapped:int32[?] = add(x=order, y=size)",
        "indices:int32[?] = select(cond=is_plain, a=order, b=wrapped)",
        "narrow:int16[?] = cast(x=indices, dtype='int16')",
        "y[?] = gather(x=x, indices=narrow, axis=0)",
    )


@pytest.mark.parametrize("shift", [-2, -8, 3])
def test_a_program_rolls_as_pytorch_does(shift):
    converted = Converted(roll_program(shift))
    assert any("torch.roll" in notice for notice in converted.report.notices) == (shift < 0)
    for x in map(normal, (1, 2, 5)):
        np.testing.assert_array_equal(converted.run(x=x)[0], np.roll(x, shift))


def test_a_pinned_shape_rolls_too():
    (y,) = Converted(roll_program(-2), shapes={"x": (5,)}).run(x=normal(5))
    np.testing.assert_array_equal(y, np.roll(normal(5), -2))


@pytest.mark.parametrize(("output", "expected"), [("rest", -2), ("start", 7), ("order", np.arange(7))])
def test_a_remainder_with_another_use_is_core_mls(output, expected):
    (y,) = Converted(roll_program(-2), outputs=[output]).run(x=normal(5))
    np.testing.assert_array_equal(y, expected)


def test_a_network_rolls_as_pytorch_does():
    layers = [
        layer("getShape", "x", "size"),
        constant("shift", -2),
        layer("modBroadcastable", "shift size", "rest"),
        layer("activation", "rest", "negated", linear={"alpha": -1}),
        layer("add", "negated size", "start"),
        layer("rangeDynamic", "size start", "tail", stepSizeValue=1),
        layer("rangeDynamic", "start", "head", stepSizeValue=1),
        layer("concatND", "tail head", "order"),
        layer("gather", "x order"),
    ]
    run = runner(network(layers, {"x": flexible((1, 9))}))
    for x in map(normal, (1, 2, 5)):
        np.testing.assert_array_equal(run(x=x)["y"], np.roll(x, -2))
