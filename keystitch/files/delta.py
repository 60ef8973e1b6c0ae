"""A Delta table as a job's output. Each job or update replaces its rows in one commit, so the history stays."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import KeystitchError, first_line
from keystitch.files import lakes
from keystitch.storage import claims, fences

SUFFIX = ".delta"
#: Delta's integers are signed, so an unsigned one needs the next size.
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
}


def _exists(out: str) -> bool:
    return storage.is_folder(storage.join(out, lakes.DELTA_LOG))


def is_table(out: str) -> bool:
    """Return whether an output is a Delta table. A folder of shards from an earlier release may have any name."""
    return _exists(out) or (out.lower().endswith(SUFFIX) and not storage.exists(storage.join(out, claims.FILE)))


def digest(out: str) -> str | None:
    """Return a digest that changes with every commit, or None while the table has none."""
    has_commit = any(name.endswith(".json") for name in storage.children(storage.join(out, lakes.DELTA_LOG)))
    return storage.file_digest(lakes.newest_commit(out)) if has_commit else None


def _storable(kind: pa.DataType) -> pa.DataType:
    """Return a type that Delta has and that holds the same values. A duration becomes a count of its unit."""
    types = pa.types
    if types.is_struct(kind):
        return pa.struct([field.with_type(_storable(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_storable(kind.key_type), _storable(kind.item_type))
    if types.is_nested(kind):
        return pa.list_(_storable(kind.value_type))
    if types.is_null(kind) or types.is_time(kind) or types.is_decimal256(kind):
        return pa.string()
    return pa.int64() if types.is_duration(kind) else _WIDER.get(kind, kind)


def _schema(schema: pa.Schema) -> pa.Schema:
    """Delta's names ignore case, so the user's `Model` beside the output's `model` becomes `input_Model`."""
    taken, fields = set[str](), []
    for field in schema:
        name = field.name
        while name.lower() in taken:
            name = f"input_{name}"
        taken.add(name.lower())
        fields.append(pa.field(name, _storable(field.type)))
    return pa.schema(fields)


@contextlib.contextmanager
def writing(out: str) -> Iterator[IO[bytes]]:
    """Yield a file for Parquet, whose rows then replace the table's. Its partitions and properties are kept."""
    from deltalake import DeltaTable, write_deltalake
    from deltalake.exceptions import DeltaError

    with tempfile.TemporaryFile() as file:
        yield file
        rows, held = pq.ParquetFile(file), fences.current()
        schema = _schema(rows.schema_arrow)

        def batches() -> Iterator[pa.RecordBatch]:
            yield from (batch.rename_columns(schema.names).cast(schema) for batch in rows.iter_batches(8192))
            with fences.enforcing(held):  # The library reads on a thread of its own, and commits right after this.
                fences.check()

        fences.check()
        try:
            table = DeltaTable(out, storage_options=lakes.STORAGE_OPTIONS) if digest(out) else None
            write_deltalake(
                table or out,
                pa.RecordBatchReader.from_batches(schema, batches()),
                mode="overwrite",
                schema_mode="overwrite",
                partition_by=(table and table.metadata().partition_columns) or None,
                storage_options=lakes.STORAGE_OPTIONS,
            )
        except DeltaError as error:
            raise KeystitchError(f"{out}: the Delta table cannot be written ({first_line(error)})") from error
