"""Requests that a Python program holds: a data frame, an Arrow table, or any iterable."""

from collections.abc import Iterable, Mapping
from typing import Any

from keystitch.errors import UsageError, first_line


def _entries(requests: Any) -> Iterable[Any]:
    """Return a table's rows or a column's cells, with None for each library's own kind of missing value."""
    import narwhals as nw
    import pyarrow as pa

    if isinstance(requests, pa.RecordBatch | pa.RecordBatchReader):
        requests = pa.table(requests)
    try:
        data = nw.from_native(requests, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise UsageError(f"the table has two columns of one name ({first_line(error)})") from error

    def cells(column: nw.Series[Any]) -> list[Any]:
        return [
            None if is_null else cell
            for cell, is_null in zip(column.to_list(), column.is_null().to_list(), strict=True)
        ]

    if isinstance(data, nw.LazyFrame):
        data = data.collect()
    if isinstance(data, nw.DataFrame):
        return (dict(zip(data.columns, row, strict=True)) for row in zip(*map(cells, data.iter_columns()), strict=True))
    return cells(data) if isinstance(data, nw.Series) else requests


def records_of(requests: Any) -> list[dict[str, Any]]:
    """Return a record for each row of a table, or for each mapping or list of keywords in an iterable."""
    entries = requests if isinstance(requests, list | tuple) else _entries(requests)
    if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
        raise UsageError('generate takes a table or a list of requests, such as [{"keywords": ["storm", "ferry"]}]')
    records = (entry if isinstance(entry, Mapping) else {"keywords": entry} for entry in entries)
    return [{str(key): record[key] for key in record} for record in records]
