"""The rows of a long table run in batches, and give what they give alone."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Session
from mil2onnx.media import row_runs
from mil2onnx.runtime.engine import Engine
from tests.specifications import DOUBLE, STRING, array, model, pipeline, save

ROWS = 300
AREAS = np.random.default_rng(0).integers(0, 1000, ROWS) / 4
TOWNS = np.random.default_rng(1).choice(["Ely", "Rye"], ROWS)
COLUMNS = [{"inputColumn": "towns", "inputDimensions": 2}, {"inputColumn": "area", "inputDimensions": 1}]
PRICES = pipeline(
    {"area": DOUBLE, "town": STRING},
    {"price": DOUBLE},
    model(
        "oneHotEncoder", {"town": STRING}, {"towns": array(2)}, stringCategories={"vector": ["Ely", "Rye"]}
    ),
    model("featureVectorizer", {"towns": array(2), "area": DOUBLE}, {"x": array(3)}, inputList=COLUMNS),
    model("glmRegressor", {"x": array(3)}, {"price": DOUBLE}, weights=[{"value": [0, 500, 2]}], offset=[1]),
)
EXPECTED = 500 * (TOWNS == "Rye") + 2 * AREAS + 1


@pytest.fixture
def table(tmp_path):
    (tmp_path / "rows.csv").write_text("area,town\n" + "\n".join(map("{},{}".format, AREAS, TOWNS)))
    return tmp_path / "rows.csv"


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """Makes a short table count as a long one, and lists the rows of each call."""
    monkeypatch.setattr(row_runs, "_FEWEST_ROWS_FOR_BATCHES", 100)
    monkeypatch.setattr(row_runs, "_BLOCK_ROWS", 128)
    monkeypatch.setattr(row_runs, "_MOST_SECONDS_A_ROW", np.inf)
    found, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: (found.append(len(given[1]["area"])), run(*given))[1])
    return found


@pytest.mark.filterwarnings("error::mil2onnx.Mil2OnnxWarning")
@pytest.mark.parametrize(
    ("options", "batches"), [(None, [128, 128, 44]), ({"batch": "any"}, [128, 128, 44]), ({}, [])]
)
def test_a_source_or_a_batched_file_runs_rows_together(options, batches, table, sizes, tmp_path):
    path = save(PRICES, tmp_path)
    if options is not None:
        path = mil2onnx.convert(path, tmp_path, **options).path
    np.testing.assert_array_equal(Session(path, "cpu").run(table)["price"], EXPECTED[:, None])
    assert [size for size in sizes if size > 1] == batches


@pytest.mark.filterwarnings("ignore:.*unused columns")
def test_an_input_for_all_rows_joins_the_batch(table, sizes, tmp_path):
    output = tmp_path / "out.npy"
    mil2onnx.run(save(PRICES, tmp_path), {"town": "Rye"}, inputs_file=table, output=output, ep="cpu")
    np.testing.assert_array_equal(np.load(output).ravel(), 2 * AREAS + 501)
    assert 128 in sizes


def test_batches_that_round_differently_are_not_used(table, tmp_path, monkeypatch):
    run = Engine.run

    def off_by_a_bit_in_the_last_batch(*given):
        prices = run(*given)["price"]
        return {"price": np.nextafter(prices, 0) if len(prices) == 44 else prices}

    monkeypatch.setattr(Engine, "run", off_by_a_bit_in_the_last_batch)
    np.testing.assert_array_equal(
        Session(save(PRICES, tmp_path), "cpu").run(table)["price"].ravel(), EXPECTED
    )


@pytest.mark.filterwarnings("ignore:.*does not know 'York'")
def test_a_row_that_fails_in_a_batch_is_named(table, tmp_path):
    table.write_text(table.read_text() + "\n1,York\n2,Ely")
    with pytest.raises(Mil2OnnxError, match="line 302: .*not a category"):
        Session(save(PRICES, tmp_path), "cpu").run(table)
