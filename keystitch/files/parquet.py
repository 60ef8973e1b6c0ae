"""Users' Parquet files. Runs and dictionaries let a few bytes stand for gigabytes, so sizes are counted first."""

import os
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.files.tables import Header

#: A file may expand to this many times its size, and in any case to so many bytes.
MAX_EXPANSION, FREE_BYTES = 10_000, 128_000_000
_VALUE_BYTES, _ROW_BYTES = 8, 32
_BATCH_ROWS, _BATCH_BYTES = 1024, 32_000_000
#: Above this size the limit is beyond any job's input, and counting the texts would only cost time.
_COUNTED_FILE_BYTES = 64_000_000


def _expanded_bytes(array: pa.Array) -> int:
    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.ExtensionArray):
        return _expanded_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_expanded_bytes, array.flatten()))
    return _expanded_bytes(array.values) if hasattr(array, "values") else array.nbytes


def _sizes(file: IO[bytes], size: int) -> Iterator[tuple[int, int]]:
    """Rows and their bytes: first what the footer declares, and then the texts, with no repeated one spelt out."""
    metadata = pq.read_metadata(file)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [(metadata.schema.column(at), group.column(at)) for group in groups for at in range(group.num_columns)]
    declared = (one.total_uncompressed_size + one.num_values * max(_VALUE_BYTES, kind.length) for kind, one in chunks)
    yield metadata.num_rows, sum(declared) + _ROW_BYTES * metadata.num_rows
    texts = {kind.path for kind, _ in chunks if kind.physical_type == "BYTE_ARRAY" and size < _COUNTED_FILE_BYTES}
    # Delta encodings and extension types cannot be read as dictionaries, so their batches are small.
    extensions = tuple(field.name for field in pq.read_schema(file) if "extension<" in str(field.type))
    spelt = {kind.path for kind, one in chunks if "DELTA" in str(one.encodings) or kind.path.startswith(extensions)}
    table = pq.ParquetFile(file, metadata=metadata, read_dictionary=list(texts - spelt))
    for columns, rows in ((texts - spelt, 65_536), (texts & spelt, 16)):  # each batch copies its whole dictionary
        for batch in table.iter_batches(rows, columns=list(columns), use_threads=False) if columns else ():
            yield len(batch), sum(map(_expanded_bytes, batch.columns))


def _batch_rows(path: str, file: IO[bytes]) -> int:
    """As many as are safe to hold at once."""
    size, total, safe = file.seek(0, os.SEEK_END), 0, _BATCH_ROWS
    for rows, expanded in _sizes(file, size):
        if (total := total + expanded) > (room := max(FREE_BYTES, MAX_EXPANSION * size)):
            raise UsageError(f"{path}: expands to more than {room:,} bytes, the limit for its size")
        safe = min(safe, 1 + rows * _BATCH_BYTES // (expanded + 1))
    return safe


def parquet_rows(path: str, header: Header | None = None) -> Iterator[dict[str, Any]]:
    try:
        with storage.reading(path) as file:
            table = pq.ParquetFile(file)
            if header:
                header.check_header(table.schema_arrow.names, path)
            for batch in table.iter_batches(_batch_rows(path, file)):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the store has failed, not the file
            raise
        raise UsageError(f"{path}: not a readable Parquet file ({first_line(error)})") from error
