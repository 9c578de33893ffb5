import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mil2onnx import Session
from tests.examples import example
from tests.programs import Converted, normal, program, write_program

SPANS = st.integers(0, 3).flatmap(lambda start: st.tuples(st.just(start), st.integers(start + 1, 4)))
LAYERS = st.sampled_from([(0, 1), (1, 2), (2, 3), (0, 2), (-2, -1)])


def test_each_cache_is_copied_once():
    assert Converted(example("llm")).ops()["ScatterND"] == 2


@given(
    st.lists(st.tuples(LAYERS, SPANS, LAYERS, SPANS | st.none()), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_any_writes_and_reads_agree_with_numpy(steps, same_span, at_run_time):
    """Overlapping and repeated writes, and reads of other regions, are the near misses."""
    cache, inputs, lines, expected = normal(3, 4, 2), ["c0[3, 4, 2]"], [], []
    feeds = {"c0": cache.copy()}
    for i, (layer, span, read_layer, read_span) in enumerate(steps):
        span = steps[0][1] if same_span else span
        read_layer, read_span = (read_layer, read_span) if read_span else (layer, (0, span[1]))
        update = feeds[f"u{i}"] = normal(layer[1] - layer[0], span[1] - span[0], 2, seed=i + 1)
        cache[slice(*layer), slice(*span)] = update
        expected.append(cache[slice(*read_layer), slice(*read_span)].copy())
        start, end = (f"p{value}" if at_run_time else f"int32({value})" for value in span)
        read_end = end if read_span[1] == span[1] else f"int32({read_span[1]})"
        inputs.append(f"u{i}[{len(update)}, ?, 2]")
        lines += [
            f"b{i}:int32[3] = concat(values=(int32({layer[0]}), {start}, int32(0)), axis=0)",
            f"e{i}:int32[3] = concat(values=(int32({layer[1]}), {end}, int32(2)), axis=0)",
            f"c{i + 1}[3, 4, 2] = slice_update(x=c{i}, update=u{i}, begin=b{i}, end=e{i})",
            f"l{i}[?, 4, 2] = slice_by_index(x=c{i + 1}, "
            f"begin=[{read_layer[0]}, 0, 0], end=[{read_layer[1]}, 4, 2])",
            f"f{i}:int32[3] = concat(values=(int32(3), {read_end}, int32(2)), axis=0)",
            f"r{i}[?, ?, 2] = slice_by_index(x=l{i}, begin=[0, {read_span[0]}, 0], end=f{i})",
        ]
    inputs += [f"p{value}:int32[]" for value in range(5)]
    feeds |= {f"p{value}": np.array(value, np.int32) for value in range(5)}
    outputs = ", ".join([*(f"r{i}" for i in range(len(steps))), f"c{len(steps)}"])
    np.testing.assert_equal(
        Converted(program(", ".join(inputs), outputs, *lines)).run(**feeds), [*expected, cache]
    )


def test_an_update_that_runs_past_the_end_fails():
    line = "y[4] = slice_update(x=x, update=u, begin=b, end=e)"
    converted = Converted(program("x[4], u[2], b:int32[1], e:int32[1]", "y", line))
    with pytest.raises(Exception, match="ScatterND"):
        converted.run(x=normal(4), u=normal(2), b=np.array([3], np.int32), e=np.array([5], np.int32))


def test_a_blend_of_one_row_whose_number_is_flexible(tmp_path):
    source = program(
        "new[?, 4], chosen[128, 1], state<tensor<fp32, [128, 4]>> cache",
        "y",
        "old[128, 4] = read_state(input=cache)",
        "rest[128, 1] = sub(x=1.0, y=chosen)",
        "kept[128, 4] = mul(x=old, y=rest)",
        "added[128, 4] = mul(x=new, y=chosen)",
        "blended[128, 4] = add(x=kept, y=added)",
        "y[?, 4] = relu(x=new)",
    ).replace("} ->", "write_state(input = cache, data = blended);\n} ->")
    session, expected = Session(write_program(tmp_path, source), "cpu"), np.zeros((128, 4), np.float32)
    for position, rows in enumerate([1, 1, 128]):
        new = normal(rows, 4, seed=position)
        session.run({"new": new, "chosen": np.float32(np.arange(128) == position)[:, None]})
        expected[position] = new[position % rows]
    np.testing.assert_array_equal(session.get_state()["cache"], expected)
