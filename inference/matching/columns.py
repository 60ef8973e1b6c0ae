"""Records of arrays, in which a search keeps the states of a whole batch.

A record is a named tuple. It holds either one entry's values, or for each field an array with a row for each entry.
A field's annotation gives the type of that array. Lists become rows that are padded with zeros.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np

Record = TypeVar("Record", bound=Any)

Bools = Annotated[Any, np.bool_, 1]
Ints = Annotated[Any, np.int64, 1]
Floats = Annotated[Any, np.float64, 1]
Objects = Annotated[Any, np.object_, 1]
BoolRows = Annotated[Any, np.bool_, 2]
IntRows = Annotated[Any, np.int64, 2]
FloatRows = Annotated[Any, np.float64, 2]
ObjectRows = Annotated[Any, np.object_, 2]

#: Odd multipliers that mix several columns into one hash.
_MIXERS = np.random.default_rng(0).integers(1 << 62, size=256) * 2 + 1


def padded(lists: Sequence[Sequence[Any]], dtype: Any, filler: Any = 0) -> Any:
    """Return the lists as the rows of a matrix, which has at least one column."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    rows = np.full((len(lists), lengths.max(initial=1)), filler, dtype)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.fromiter(itertools.chain.from_iterable(lists), dtype)
    return rows


def fitted(rows: Any, width: int, filler: Any = 0) -> Any:
    """Return a matrix cut or padded to this many columns."""
    if rows.shape[1] >= width:
        return rows[:, :width]
    wider = np.full((len(rows), width), filler, rows.dtype)
    wider[:, : rows.shape[1]] = rows
    return wider


def stack(entries: Sequence[Record]) -> Record:
    """Return one record of arrays for several entries."""
    columns = []
    for annotation, values in zip(type(entries[0]).__annotations__.values(), zip(*entries, strict=True), strict=True):
        if not hasattr(annotation, "__metadata__"):  # a record within the record
            columns.append(stack(values))
            continue
        dtype, dimensions = annotation.__metadata__
        columns.append(padded(values, dtype) if dimensions == 2 else np.fromiter(values, dtype, len(values)))
    return entries[0]._make(columns)


def unstack(record: Record) -> list[Record]:
    columns = (unstack(column) if isinstance(column, tuple) else column.tolist() for column in record)
    return list(map(record._make, zip(*columns, strict=True)))


def take(record: Record, indices: Ints) -> Record:
    return record._make([take(one, indices) if isinstance(one, tuple) else one.take(indices, 0) for one in record])


def concatenate(records: Sequence[Record]) -> Record:
    def joined(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return concatenate(parts)
        if parts[0].ndim == 2:
            width = max(part.shape[1] for part in parts)
            parts = [fitted(part, width) for part in parts]
        return np.concatenate(parts)

    return records[0] if len(records) == 1 else records[0]._make(map(joined, zip(*records, strict=True)))


def put(table: Record | None, indices: Ints, record: Record) -> Record:
    """Write `record` into these rows of `table`, and return the table, which grows as far as it must."""
    size, columns = int(indices.max()) + 1, []
    for column, new in zip(table or take(record, indices[:0]), record, strict=True):
        if isinstance(new, tuple):
            columns.append(put(column, indices, new))
            continue
        if len(column) < size:
            column = np.concatenate((column, np.zeros((size - len(column), *column.shape[1:]), column.dtype)))
        if new.ndim == 2:
            width = max(column.shape[1], new.shape[1])
            column, new = fitted(column, width), fitted(new, width)
        column[indices] = new
        columns.append(column)
    return record._make(columns)


def where(flags: Bools, function: Callable[..., Any], *arguments: Any, otherwise: Any = False) -> Any:
    """Return `function` of the flagged entries' arguments, and `otherwise` for the rest, whose type the array has.

    This is how a rule that reads a text is applied: arrays flag the few entries for which it could matter.
    """
    results = np.zeros(len(flags), bool) if otherwise is False else np.full(len(flags), otherwise)
    if len(flagged := flags.nonzero()[0]):
        values = map(function, *[argument[flagged].tolist() for argument in arguments])
        results[flagged] = np.fromiter(values, results.dtype, len(flagged))
    return results


def is_given(column: Objects) -> Bools:
    """Return where a column of objects is not None."""
    return column != None  # noqa: E711 - NumPy compares each entry


def hashes(*columns: Any) -> Ints:
    """Return a 64-bit hash of each entry. A column holds integers, objects, or rows of booleans."""

    def as_integers(column: Any) -> Ints:
        if column.dtype == object:
            return np.fromiter(map(hash, column), np.int64, len(column))
        return column @ _MIXERS[: column.shape[1]] if column.ndim == 2 else column

    return functools.reduce(lambda mixed, column: mixed * _MIXERS[-1] + column, map(as_integers, columns))
