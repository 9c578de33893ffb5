"""A prediction for each row of a table, and inputs that are text or dictionaries."""

import csv
import json
import re

import numpy as np
import onnx
import pytest

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from mil2onnx.interface import Interface, Port
from tests.examples import cli
from tests.media import echo_session

pytestmark = pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")


def echoing(folder, *ports):
    """An ONNX file that gives each input back as NAME_out."""
    outputs = [Port(**vars(port) | {"name": f"{port.name}_out", "default": None}) for port in ports]
    nodes = [onnx.helper.make_node("Identity", [x.name], [y.name]) for x, y in zip(ports, outputs)]

    def declared(port):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return onnx.helper.make_tensor_value_info(port.name, element, port.shape)

    graph = onnx.helper.make_graph(nodes, "echo", list(map(declared, ports)), list(map(declared, outputs)))
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)])
    interface = Interface(inputs=ports, outputs=tuple(outputs), target="portable", precision="fp32")
    onnx.helper.set_model_props(model, interface.to_metadata())
    onnx.save(model, folder / "echo.onnx")
    return folder / "echo.onnx"


@pytest.fixture
def houses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return echoing(
        tmp_path,
        Port(name="living area", dtype="float64", shape=(1,)),
        Port(name="id", dtype="int64", shape=(1,)),
        Port(name="town", dtype="object", shape=(1,), categories=("Bonn", "Oslo")),
    )


def table(folder, text, encoding="utf-8"):
    (folder / "rows.csv").write_bytes(text.encode(encoding))
    return folder / "rows.csv"


def test_columns_go_by_name_and_text_stays_text(houses, tmp_path):
    table(tmp_path, 'Houses\nTown;price;ID;Living_Area\n007;1;9007199254740993;80,5\n"=A1;\x1b";2;-4;\n')
    result = cli("run", houses, "--inputs", "rows.csv", "-o", "out.csv")
    assert "unused columns: price" in result.stderr
    assert result.stdout.splitlines()[2].split() == ["1", "80.5", "9007199254740993", "007"]
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["row", "living area_out", "id_out", "town_out"],
        ["1", "80.5", "9007199254740993", "007"],
        ["2", "nan", "-4", "'=A1;\\x1b"],
    ]
    cli("run", houses, "--inputs", "rows.csv", "-i", "town=New York?", "-o", "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["town_out"], saved["id_out"]) == ([["New York?"]] * 2, [[2**53 + 1], [-4]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,town\n1,a", "line 1: no column is named living area"),
        ("1,2,3", "line 1: it needs a header"),
        ("id,town,living area", "no row follows"),
        ("id,town,living area,id\n1,a,2,3", "two columns are named 'id'"),
        ("id,town,living area\n1,a,2\n,a,2", "line 3: in column 1, a number is missing"),
        ("id,town,living area\n1,a,2\n1,a,2,5", "line 3: it has 4 columns"),
        ('id,town,living area\n1,a,2\n1,"a,2\n1,a,2', "line 3: a quote is not closed"),
        ("id;town;living area\n1;1,5;1.250", "line 2: '1.250' could mean 1.250 or 1250"),
        ("id,town,living area\n1.5,a,2", "line 2: input 'id' is int64"),
    ],
)
def test_a_bad_table_names_its_line(text, message, houses, tmp_path):
    with pytest.raises(Mil2OnnxError, match=re.escape(message)):
        Session(houses, "cpu").run(table(tmp_path, text))


@pytest.mark.parametrize(
    "text", ["1,2\n3,4", "a,b\n1,2\n3,4", "x_1,x_0\n2,1\n4,3", 'x\n"[[1, 2]]"\n"[[3, 4]]"']
)
def test_an_array_takes_several_columns(text, tmp_path):
    assert echo_session(tmp_path, "1, 2").run(table(tmp_path, text))["y"].tolist() == [[[1, 2]], [[3, 4]]]


def test_a_column_of_sentences_is_not_split(tmp_path):
    session = Session(echoing(tmp_path, Port(name="text", dtype="object", shape=(1,))), "cpu")
    for text in ("text\nyes, a; b\nno, c; d", 'text\n"yes, a; b"\n"no, c; d"'):
        assert session.run(table(tmp_path, text))["text_out"].ravel().tolist() == ["yes, a; b", "no, c; d"]


def test_a_row_of_empty_cells_keeps_its_place_or_is_refused(houses, tmp_path):
    with pytest.raises(Mil2OnnxError, match="line 2: in column 1, a number is missing"):
        Session(houses, "cpu").run(table(tmp_path, "id,town,living area\n,,\n1,a,2"))
    session = Session(echoing(tmp_path, *(Port(name=n, dtype="float64", shape=(1,)) for n in "ab")), "cpu")
    with pytest.warns(Mil2OnnxWarning, match="go in as NaN"):
        result = session.run(table(tmp_path, "a,b\n1,2\n,\n\n3,4\n,\n"))["a_out"]
    np.testing.assert_array_equal(result, [[1], [np.nan], [3]])


def test_a_batch_of_dictionaries(tmp_path):
    session = Session(
        echoing(tmp_path, Port(name="x", dtype="float64", shape=("n", 2), keys=("a", "b"))), "cpu"
    )
    assert session.run({"x": [{"b": 1}, {"a": 2}]})["x_out"].tolist() == [[0, 1], [2, 0]]


def test_made_up_text_is_a_known_category(houses):
    assert Session(houses, "cpu").random_inputs()["town"].item() in ("Bonn", "Oslo")


@pytest.mark.parametrize("absent_is_nan", [False, True])
def test_a_dictionary_in_every_form(absent_is_nan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = Port(name="x", dtype="float64", shape=(3,), keys=(7, 8, 9), absent_is_nan=absent_is_nan)
    model, absent = echoing(tmp_path, port), np.nan if absent_is_nan else 0
    session = Session(model, "cpu")
    np.testing.assert_array_equal(session.run({"x": {9: 2, 7: 1, 5: 4}})["x_out"], [1, absent, 2])
    (tmp_path / "bare.json").write_text('{"9": 2}')
    (tmp_path / "named.json").write_text('{"x": {"9": 2}}')
    for flags in (
        ["-i", "x=bare.json"],
        ["-i", "x=named.json"],
        ["--inputs", "named.json"],
        ["--inputs", "bare.json"],
        ["-i", "x={9: 2}"],
    ):
        cli("run", model, *flags, "-o", "out.json")
        assert json.loads((tmp_path / "out.json").read_text()) == {"x_out": {"9": 2}}
    for text in ("9,7\n2,\n,1", 'x\n"{""9"": 2}"\n"{7: 1}"'):
        result = session.run(table(tmp_path, text))["x_out"]
        np.testing.assert_array_equal(result, [[absent, absent, 2], [1, absent, absent]])
    with pytest.warns(Mil2OnnxWarning, match="none of its keys"):
        session.run({"x": {"seven": 1}})
    with pytest.raises(Mil2OnnxError, match="needs a number for 7"):
        session.run({"x": {7: "one"}})


def one_input(folder, dtype, **options):
    categories = options.pop("categories", ())
    return Session(
        echoing(folder, Port(name="x", dtype=dtype, shape=(1,), categories=categories)), "cpu", **options
    )


@pytest.mark.parametrize(
    "text",
    [
        "18_24",
        "+44",
        "5 # stars",
        "~",
        "true",
        "1.0",
        "[1]",
        "-",
        ".",
        "./",
        "*.csv",
        "rows.csv",
        "out.json",
        "/dev/null",
        "",
    ],
)
def test_a_string_input_gets_what_was_typed(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(tmp_path, "content")
    (tmp_path / "out.json").write_text("{}")
    model = echoing(tmp_path, Port(name="x", dtype="object", shape=(1,)))
    cli("run", model, "-i", f"x={text}", "-o", "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == {"x_out": [text]}


@pytest.mark.parametrize(
    ("dtype", "text", "values"),
    [
        ("float64", "x\r\n1\r\n\r\n3\r\n\r\n", [1, np.nan, 3]),
        ("float64", "x\r\r\n1\r\r\n3\r\r\n", [1, 3]),
        ("float64", "host,x\n192.168.100.200,1.250\n10.0.0.1,3.125", [1.25, 3.125]),
        ("float64", 'tags,x\n"1,2",1.25\n"3,4",3', [1.25, 3]),
        ("float64", "day;x\n24.12;1.250\n25.12;0,5\nday;x\n26.12;NA", [1250, 0.5, np.nan]),
        ("float64", "name,x\na,1\nb,2\nSubtotal,3\nc,4\nd,5\nSubtotal,9\nTOTAL:,12", [1, 2, 4, 5]),
        ("float64", "name,x\nShell,1\nBP,2\nTotal,7", [1, 2, 7]),
        ("float64", "name,x\nShell,1\nBP,2\nTotal,3\nBP,4\nTotal,5", [1, 2, 3, 4, 5]),
        ("float64", "x\n1\n2\n3", [1, 2, 3]),
        ("int64", "x\n9007199254740993\n1.0", [2**53 + 1, 1]),
        ("object", 'x\nletter\nx\n\n""\nline', ["letter", "x", "", "", "line"]),
        ("object", 'n, x\n1, " a " \n2,  b c \n3,"d\r\n""e"""', [" a ", "b c", 'd\r\n"e"']),
    ],
)
def test_each_row_has_one_prediction(dtype, text, values, tmp_path):
    result = one_input(tmp_path, dtype).run(table(tmp_path, text))
    np.testing.assert_equal(result["x_out"].ravel().tolist(), values)


def test_an_array_keeps_its_empty_rows_and_loses_its_totals(tmp_path):
    session = echo_session(tmp_path, "2")
    with pytest.warns(Mil2OnnxWarning, match="totals are left out, on line 5"):
        result = session.run(table(tmp_path, "a,b\n1,2\n,\n3,4\nTotal,6"))
    np.testing.assert_array_equal(result["y"], [[1, 2], [np.nan, np.nan], [3, 4]])


def test_a_model_that_knows_categories_with_spaces_gets_them(tmp_path):
    session = one_input(tmp_path, "object", categories=(" Private", " State"))
    assert session.run(table(tmp_path, "age, x\n39, Private"))["x_out"].item() == " Private"


@pytest.mark.parametrize(
    ("text", "encoding"), [("Łódź", "cp1250"), ("東京", "shift_jis"), ("Zürich", "mac_roman")]
)
def test_an_encoding_is_never_guessed(text, encoding, tmp_path):
    session = one_input(tmp_path, "object")
    assert session.run(table(tmp_path, f"note,x\n{text},plain", encoding))["x_out"].item() == "plain"
    rows = table(tmp_path, f"x\nplain\n{text}", encoding)
    with pytest.raises(Mil2OnnxError, match="line 3: .*`encoding`"):
        session.run(rows)
    assert one_input(tmp_path, "object", encoding=encoding).run(rows)["x_out"][1] == text
    (tmp_path / "a.json").write_bytes(f'{{"x": "{text}"}}'.encode(encoding))
    assert (
        "--encoding" in cli("run", tmp_path / "echo.onnx", "--inputs", tmp_path / "a.json", status=1).stderr
    )


def test_the_json_of_a_long_table_has_every_row(tmp_path):
    model = echoing(tmp_path, Port(name="x", dtype="int64", shape=(1,)))
    rows = table(tmp_path, "x\n" + "\n".join(map(str, range(1001))))
    steps = json.loads(cli("run", model, "--inputs", rows, "--json").stdout)["steps"]
    assert steps == [{"row": n + 1, "values": {"x_out": n}, "labels": None} for n in range(1001)]
