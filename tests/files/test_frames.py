import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from keystitch import UsageError
from keystitch.files.frames import records_of
from keystitch.files.requests import Columns

TABLE = pa.table({"keywords": [["storm", "ferry"], ["rain"]], "max_words": [9, None], "avoid": [None, ["cheap"]]})
KINDS = {
    "arrow": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "pandas": TABLE.to_pandas,
    "nullable": lambda: TABLE.to_pandas().convert_dtypes(),
    "generator": lambda: iter(TABLE.to_pylist()),
    "polars": lambda: pytest.importorskip("polars").from_arrow(TABLE).lazy(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_gives_its_rows(kind):
    requests = [Columns().row(record, 0).request() for record in records_of(KINDS[kind]())]
    assert [(one.keywords, one.values.get("max_words"), one.values.get("avoid", ())) for one in requests] == [
        ((("storm",), ("ferry",)), 9, ()),
        ((("rain",),), None, ("cheap",)),
    ]


@pytest.mark.parametrize("lists", [[["storm", "ferry"]], np.array([["storm", "ferry"]]), pd.Series(["storm, ferry"])])
def test_any_other_entry_is_a_list_of_keywords(lists):
    [record] = records_of(lists)
    assert Columns().row(record, 0).fields["keywords"] == ["storm", "ferry"]


@pytest.mark.parametrize(
    "requests", ["storm", {"keywords": ["storm"]}, None, pd.DataFrame([[1, 2]], columns=["a", "a"])]
)
def test_what_is_no_list_of_requests_is_refused(requests):
    with pytest.raises(UsageError):
        records_of(requests)
