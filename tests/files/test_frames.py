import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from keystitch import Generator, UsageError
from keystitch.files.frames import records_of
from keystitch.files.requests import Columns
from support.stand_in import serving

TABLE = pa.table(
    {
        "sku": ["007", "008", "009"],
        "keywords": [["storm", "ferry"], ["rain"], None],
        "max_words": [9, None, None],
        "text": ["mine", None, "mine too"],
    }
)
ADDED = ["text", "spans", "score", "error", "error_code", "rejected_text", "method", "model"]


def library(name):
    return pytest.importorskip(name)


def from_rows(dataset):
    return pa.Table.from_pylist(list(dataset))


#: How each kind is made from Arrow, and turned back.
KINDS = {
    "arrow": (lambda table: table, pa.table),
    "batch": (lambda table: pa.RecordBatch.from_pylist(table.to_pylist(), table.schema), pa.table),
    "stream": (lambda table: table.to_reader(2), pa.table),
    "pandas": (pa.Table.to_pandas, pa.Table.from_pandas),
    "nullable": (lambda table: table.to_pandas().convert_dtypes(), pa.Table.from_pandas),
    "polars": (lambda table: library("polars").from_arrow(table), lambda frame: frame.to_arrow()),
    "lazy": (lambda table: library("polars").from_arrow(table).lazy(), lambda frame: frame.collect().to_arrow()),
    "datasets": (lambda table: library("datasets").Dataset(table), lambda data: data.with_format("arrow")[:]),
    "streaming": (lambda table: library("datasets").Dataset(table).to_iterable_dataset(), from_rows),
}


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def generator(server):
    return Generator.load("tiny", server=server.url)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_comes_back_as_the_same_kind_with_the_outputs_of_a_list(generator, kind):
    make, to_arrow = KINDS[kind]
    result = generator.generate(given := make(TABLE))
    assert isinstance(result, type(given))
    rows, expected = to_arrow(result).to_pylist(), generator.generate(TABLE.to_pylist())
    assert [row["text"] for row in rows] == ["We saw storm and ferry.", "We saw rain.", None]
    for name in ("sku", "input_text", *ADDED):
        assert [row[name] for row in rows] == [row[name] for row in expected]
    if kind != "streaming":
        assert list(rows[0])[:5] == ["sku", "keywords", "max_words", "input_text", "text"]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "streaming"])
def test_an_empty_table_gets_the_same_columns(generator, kind):
    make, to_arrow = KINDS[kind]
    empty, whole = (to_arrow(generator.generate(make(table))) for table in (TABLE.slice(0, 0), TABLE))
    assert (len(empty), empty.column_names) == (0, whole.column_names)


def test_a_pandas_frame_keeps_its_index_and_types_and_is_not_changed(generator):
    frame = pd.DataFrame({"keywords": ["rain", "storm, ferry"], 7: pd.Categorical(["a", "b"])}, index=["z", "z"])
    before, result = frame.copy(), generator.generate(frame)
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(result.iloc[:, :2], before)
    assert result["text"].to_list() == ["We saw rain.", "We saw storm and ferry."]


def test_a_data_set_keeps_its_splits_features_and_selection(server):
    datasets = library("datasets")
    data = datasets.Dataset.from_dict({"keywords": ["rain", "storm", "ferry"], "kind": [0, 1, 1]})
    data = data.cast_column("kind", datasets.ClassLabel(names=["boot", "coat"])).select([2, 0])
    generator = Generator.load("tiny", server=server.url, template="Describe a {kind}.", grounded=False)
    result = generator.generate(datasets.DatasetDict(train=data))["train"]
    assert list(result["text"]) == ["We saw ferry.", "We saw rain."]
    assert result.features["kind"] == data.features["kind"] and "Describe a coat." in str(server.calls[-2:])


@pytest.mark.parametrize("kind", ["stream", "streaming"])
def test_a_stream_is_answered_only_as_it_is_read(generator, server, kind):
    calls, result = len(server.calls), generator.generate(KINDS[kind][0](TABLE))
    assert len(server.calls) == calls
    next(iter(result))
    assert len(server.calls) > calls


def test_a_lazy_generator_loads_its_weights_when_it_needs_them(random_model):
    generator = Generator.load(random_model(), lazy=True, verify=False, max_tokens=8, beam=1)
    assert generator.usage == {} and "_writer" not in vars(generator)
    assert "storm" in generator.generate([["storm"]])[0]["text"]


@pytest.mark.parametrize("lists", [[["storm", "ferry"]], np.array([["storm", "ferry"]]), pd.Series(["storm, ferry"])])
def test_any_other_entry_is_a_list_of_keywords(lists):
    [record] = records_of(lists)
    assert Columns().row(record, 0).fields["keywords"] == ["storm", "ferry"]


@pytest.mark.parametrize(
    "requests", ["storm", {"keywords": ["storm"]}, None, pd.DataFrame([[1, 2]], columns=["a", "a"])]
)
def test_what_is_no_list_of_requests_is_refused(generator, requests):
    with pytest.raises(UsageError):
        generator.generate(requests)


def test_actors_are_only_for_a_ray_dataset(generator):
    with pytest.raises(UsageError, match="for a Ray Dataset"):
        generator.generate(TABLE, actors=2)
