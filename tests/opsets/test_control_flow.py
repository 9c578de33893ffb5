import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from mil2onnx.options import TARGETS
from tests.programs import Converted, main_function

VECTOR = "tensor<fp32, [?]>"
LIST = "list<tensor<fp32, [?]>, ?>"


def floats(*values):
    return np.array(values, np.float32)


def loop(variables, initial, body, results, limit="n"):
    """Counts `i` up to the limit. `variables` has a {} for the suffix of each block's names."""
    return f"""int32 done, {variables.format("")} = while_loop(loop_vars = (int32(0), {initial}))
        (int32 i0, {variables.format("0")}) {{ bool go = less(x = i0, y = {limit}); }} -> (go)
        (int32 i, {variables.format("1")})
        {{ int32 j = add(x = i, y = int32(1)); {body} }} -> (j, {results});"""


def test_branches_may_differ_in_shape_and_return_outer_values():
    body = f"""{VECTOR} y = cond(pred = p)
        () {{ {VECTOR} twice = concat(values = (x, x), axis = int32(0)); }} -> (twice) () {{ }} -> (x);"""
    converted = Converted(main_function(f"bool p, {VECTOR} x", body, "y"))
    assert [converted.run(p=np.array(p), x=floats(1, 2))[0].tolist() for p in (True, False)] == [
        [1, 2, 1, 2],
        [1, 2],
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("turns", [0, 1, 3])
def test_a_loop_variable_may_grow(turns, target):
    grow = f"{VECTOR} e = mul(x = y1, y = fp32(2)); {VECTOR} g = concat(values = (x, e), axis = int32(0));"
    converted = Converted(
        main_function(f"int32 n, {VECTOR} x", loop(VECTOR + " y{0}", "x", grow, "g"), "done, y"),
        target=target,
    )
    done, y = converted.run(n=np.array(turns, np.int32), x=floats(1))
    assert (done, y.tolist()) == (turns, [2**k for k in range(turns + 1)])


def test_nested_loops_see_the_outer_counter():
    inner = loop("int32 t{0}", "s1", "int32 u = add(x = t1, y = int32(1));", "u", "k").replace(
        "done", "inner"
    )
    body = loop("int32 s{0}", "int32(0)", "int32 k = identity(x = j);" + inner, "t")
    assert Converted(main_function("int32 n", body, "s")).run(n=np.array(4, np.int32)) == [1 + 2 + 3 + 4]


def test_a_list_as_a_loop_variable_grows_and_learns_its_element_size():
    write = f"""fp32 f = cast(x = j, dtype = string("fp32")); {VECTOR} row = mul(x = x, y = f);
        {LIST} w = list_write(ls = rows1, index = i, value = row);"""
    body = f"""{LIST} empty = make_list(init_length = int32(1), elem_shape = (string("is0")));
        {loop(LIST + " rows{0}", "empty", write, "w")}
        int32 length = list_length(ls = rows);
        {VECTOR} second = list_read(ls = rows, index = int32(1));
        tensor<fp32, [2, ?]> picked = list_gather(ls = rows, indices = tensor<int32, [2]>([2, 0]));
        {LIST} longer = list_scatter(ls = rows, indices = tensor<int32, [2]>([4, 0]), value = picked);
        tensor<fp32, [3, ?]> last = list_gather(ls = longer, indices = tensor<int32, [3]>([0, 3, 4]));"""
    converted = Converted(main_function(f"int32 n, {VECTOR} x", body, "length, second, picked, last"))
    results = [result.tolist() for result in converted.run(n=np.array(3, np.int32), x=floats(1, 10))]
    assert results == [3, [2, 20], [[3, 30], [1, 10]], [[1, 10], [0, 0], [3, 30]]]


def test_state_written_in_a_branch_inside_a_loop():
    one = "tensor<fp32, [1]>"
    branch = f"""bool late = greater(x = i, y = int32(0));
        int32 c = cond(pred = late)
            () {{ {one} old = read_state(input = s); {one} new = mul(x = old, y = fp32(3));
                  write_state(input = s, data = new); }} -> (c1)
            () {{ }} -> (c1);"""
    body = loop("int32 c{0}", "n", branch, "c") + f"{one} y = read_state(input = s);"
    converted = Converted(main_function(f"int32 n, state<{one}> s", body, "y"))
    assert [output.name for output in converted.session.get_outputs()] == ["y", "s_out"]
    assert converted.run(n=np.array(3, np.int32), s=floats(2)) == [18, 18]


def test_a_name_from_a_block_is_not_visible_after_it():
    body = "fp32 a = cond(pred = p) () { fp32 t = relu(x = x); } -> (t) () { } -> (x); fp32 y = relu(x = t);"
    with pytest.raises(Mil2OnnxError, match="'t' is undefined"):
        Converted(main_function("bool p, fp32 x", body, "y"))
