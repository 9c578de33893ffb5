"""The casts to 16 bits that coremltools puts around gathers do not wrap large values."""

import numpy as np
import pytest

from tests.programs import Converted, program


@pytest.mark.parametrize("narrow", ["int16", "uint16"])
@pytest.mark.parametrize("shapes", [{}, {"x": (1, 70_000)}])
def test_a_size(narrow, shapes):
    text = program(
        "x[1, ?]",
        "y",
        "s:int32[2] = shape(x=x)",
        f"n:{narrow}[2] = cast(x=s, dtype='{narrow}')",
        f"g:{narrow}[1] = gather(x=n, indices=[1], axis=0)",
        f"q:{narrow}[] = squeeze(x=g)",
        "y:int32[] = cast(x=q, dtype='int32')",
    )
    assert Converted(text, shapes=shapes).run(x=np.zeros((1, 70_000), np.float32))[0] == 70_000


def test_an_index():
    lines = "n:int16[1] = cast(x=i, dtype='int16')", "y[1] = gather(x=x, indices=n, axis=0)"
    feeds = {"x": np.arange(50_000, dtype=np.float32), "i": np.int32([40_000])}
    assert Converted(program("x[?], i:int32[1]", "y", *lines)).run(**feeds)[0] == 40_000


def test_the_indices_of_topk():
    lines = (
        "v[1], n:uint16[1] = topk(x=x, k=1, output_indices_dtype='uint16')",
        "y:int32[1] = cast(x=n, dtype='int32')",
    )
    converted = Converted(program("x[?]", "v, y", *lines))
    assert [each.item() for each in converted.run(x=np.arange(70_000, dtype=np.float32))] == [69_999, 69_999]
    assert converted.ops()["TopK"] == 1


def test_other_readers_of_a_16_bit_value_see_it_wrapped():
    lines = (
        "n:int16[1] = cast(x=x, dtype='int16')",
        "back:int32[1] = cast(x=n, dtype='int32')",
        "g:int16[1] = gather(x=n, indices=[0], axis=0)",
    )
    x = np.int32([40_000])
    assert Converted(program("x:int32[1]", "back, g", *lines)).run(x=x) == [x.astype(np.int16)] * 2
