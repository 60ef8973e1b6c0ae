"""Requests that a Python program holds: a data frame, an Arrow table, a Hugging Face data set, or any iterable."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import narwhals as nw
import pyarrow as pa

from keystitch.errors import UsageError, first_line

#: Takes some records and the position of the first, and returns the columns that their outputs add.
Answer = Callable[[list[dict[str, Any]], int], pa.Table]

_STREAMED_ROWS = 256


def is_of(value: Any, module: str, *classes: str) -> bool:
    """Return whether `value` is of one of a library's classes. A library that is not imported has no instances."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], one) for one in classes))


def _wrapped(requests: Any) -> Any:
    try:
        return nw.from_native(requests, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise UsageError(f"the table has two columns of one name ({first_line(error)})") from error


def _cells(column: nw.Series[Any]) -> list[Any]:
    """Return a column's cells, with None for each library's own kind of missing value."""
    return [
        None if is_null else cell for cell, is_null in zip(column.to_list(), column.is_null().to_list(), strict=True)
    ]


def _records(columns: Mapping[Any, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(map(str, columns), row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _new_names(own: Collection[Any], added: Collection[str]) -> dict[str, str]:
    """Return a name for each of the user's columns that has the name of an added one."""
    names = {}
    for column in (name for name in added if name in own):
        prefixed = ("input_" * count + column for count in itertools.count(1))
        names[column] = next(name for name in prefixed if name not in own)
    return names


def _frame_with_outputs(frame: nw.DataFrame[Any], answer: Answer, start: int = 0) -> nw.DataFrame[Any]:
    added = answer(_records({column.name: _cells(column) for column in frame.iter_columns()}), start)
    columns = nw.from_arrow(added, backend=frame.implementation).iter_columns()
    return frame.rename(_new_names(frame.columns, added.column_names)).with_columns(*columns)


def _batch_with_outputs(batch: pa.RecordBatch, answer: Answer, start: int = 0) -> pa.RecordBatch:
    table = _frame_with_outputs(_wrapped(pa.table(batch)), answer, start).to_native()
    return pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)


def _stream_with_outputs(stream: pa.RecordBatchReader, answer: Answer) -> pa.RecordBatchReader:
    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in stream:
            yield _batch_with_outputs(batch, answer, start)
            start += len(batch)

    empty = _batch_with_outputs(pa.RecordBatch.from_pylist([], stream.schema), answer)
    return pa.RecordBatchReader.from_batches(empty.schema, batches())


def _with_label_names(columns: Mapping[str, list[Any]], features: Any) -> dict[str, list[Any]]:
    """A class label is stored as a number, and a prompt needs its name."""
    names = {name: dict(enumerate(kind.names)) for name, kind in (features or {}).items() if hasattr(kind, "int2str")}
    return {name: list(map(names[name].get, cells)) if name in names else cells for name, cells in columns.items()}


def _dataset_with_outputs(dataset: Any, answer: Answer) -> Any:
    """The cells are read as they are stored, so no image or sound is decoded."""
    import datasets

    added = answer(_records(_with_label_names(dataset.with_format("arrow")[:].to_pydict(), dataset.features)), 0)
    dataset = dataset.rename_columns(_new_names(dataset.column_names, added.column_names))
    for name, kind in datasets.Features.from_arrow_schema(added.schema).items():
        dataset = dataset.add_column(name, added[name], feature=kind)
    return dataset


def _iterable_dataset_with_outputs(dataset: Any, answer: Answer) -> Any:
    import datasets

    def renamed(own: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
        return {new: own[old] for old, new in _new_names(own, added).items()} | dict(added)

    def further_columns(batch: Mapping[str, list[Any]], positions: list[int]) -> dict[str, Any]:
        return renamed(batch, answer(_records(_with_label_names(batch, known)), positions[0]).to_pydict())

    known, added = dataset.features, datasets.Features.from_arrow_schema(answer([], 0).schema)
    features = known and datasets.Features({**known, **renamed(known, added)})
    options = {"batched": True, "batch_size": _STREAMED_ROWS, "with_indices": True, "features": features}
    return dataset.with_format(None).map(further_columns, **options)


def with_outputs(table: Any, answer: Answer) -> Any:
    """Return a table of the same kind, with the outputs' columns after its own, or None for what is no table.

    A stream stays a stream. Its rows are answered when they are read.
    """
    if isinstance(table, pa.RecordBatch):
        return _batch_with_outputs(table, answer)
    if isinstance(table, pa.RecordBatchReader):
        return _stream_with_outputs(table, answer)
    if is_of(table, "datasets.arrow_dataset", "Dataset"):
        return _dataset_with_outputs(table, answer)
    if is_of(table, "datasets.iterable_dataset", "IterableDataset"):
        return _iterable_dataset_with_outputs(table, answer)
    if is_of(table, "datasets.dataset_dict", "DatasetDict", "IterableDatasetDict"):
        return type(table)({split: with_outputs(part, answer) for split, part in table.items()})
    if isinstance(frame := _wrapped(table), nw.LazyFrame):
        done = _frame_with_outputs(frame.collect(), answer)
        return (done.lazy() if done.implementation.is_polars() else done).to_native()
    return _frame_with_outputs(frame, answer).to_native() if isinstance(frame, nw.DataFrame) else None


def records_of(requests: Any) -> list[dict[str, Any]]:
    """Return a record for each mapping or list of keywords in an iterable, such as a list or a frame's column."""
    entries = _cells(column) if isinstance(column := _wrapped(requests), nw.Series) else requests
    if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
        raise UsageError('generate takes a table or a list of requests, such as [{"keywords": ["storm", "ferry"]}]')
    records = (entry if isinstance(entry, Mapping) else {"keywords": entry} for entry in entries)
    return [{str(key): record[key] for key in record} for record in records]
