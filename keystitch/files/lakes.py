"""Tables that are folders of files: Delta Lake, and Hive's partitions.

A Delta table is named by the file of its newest commit. That fixes the snapshot for every worker of a job, and the
file's digest changes whenever the table does.
"""

import contextlib
import fnmatch
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.files.tables import Header, Record

DELTA_LOG = "_delta_log"
#: For a store whose endpoint the user gave as http.
STORAGE_OPTIONS = {"allow_http": "true"}
_COMMIT = re.compile(r"(.*)/_delta_log/(\d{20})\.json")
_PARTITION = re.compile(r"([^=]+)=(.*)")
#: What marks the folder of a table whose files are more than its current rows.
_MARKS = {DELTA_LOG: "Delta", ".hoodie": "Hudi", "_versions": "Lance"}


def table_folder(path: str) -> str | None:
    """Return the folder of the Delta table that `path` stands for, or None for any other file."""
    return commit[1] if (commit := _COMMIT.fullmatch(path)) else None


def partition_columns(path: str) -> dict[str, str | None]:
    """Return the columns that the folders above a file give it, as in `market=uk/part-0.parquet`."""
    folders = list(itertools.takewhile(bool, map(_PARTITION.fullmatch, reversed(path.split("/")[:-1]))))
    values = {unquote(folder[1]): unquote(folder[2]) for folder in reversed(folders) if folder}
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in values.items()}


def _table_format(folder: str) -> str | None:
    names = storage.children(folder)
    if "metadata" in names and any(".metadata.json" in name for name in storage.children(f"{folder}/metadata")):
        return "Iceberg"
    return (
        "Paimon"
        if {"manifest", "snapshot", "schema"} <= set(names)
        else next(filter(None, map(_MARKS.get, names)), None)
    )


def _folders_above(path: str, given: str) -> Iterator[str]:
    """Yield the folders that may be a file's table. Above the `given` one, only a table's layout is followed."""
    while (folder := path.rpartition("/")[0]) and not folder.endswith("/"):
        yield folder
        is_inside = folder.startswith(f"{given}/") or fnmatch.fnmatch(folder, f"{given}/*")
        if not (is_inside or re.fullmatch(r"[^=]+=.*|data|_delta_log|\w\w", storage.name(folder))):
            return
        path = folder


@contextlib.contextmanager
def _opened(folder: str, version: int | None = None) -> Iterator[Any]:
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        yield DeltaTable(folder, version, STORAGE_OPTIONS)
    except DeltaError as error:
        raise UsageError(f"{folder}: this Delta table cannot be read ({first_line(error)})") from error


def newest_commit(folder: str) -> str:
    with _opened(folder) as table:
        return f"{folder}/{DELTA_LOG}/{table.version():020}.json"


def with_snapshots(pattern: str, paths: Sequence[str]) -> list[str]:
    """Put each Delta table in place of its files, which `pattern` has found. Other table formats are refused."""
    given, found = storage.absolute(pattern), dict[str, None]()

    @functools.cache
    def snapshot(folder: str) -> str | None:
        try:
            kind = _table_format(folder)
        except PermissionError:  # a file may be readable in a folder that cannot be listed
            return None
        if kind is None:
            return None
        if kind != "Delta":
            raise UsageError(f"{folder}: {kind} tables cannot be read. Export the current rows as Parquet or Delta.")
        if not (f"{folder}/".startswith(f"{given}/") or fnmatch.fnmatch(f"{folder}/", f"{given}/*")):
            raise UsageError(f"{pattern}: is part of a Delta table, and may hold deleted rows. Name {folder} instead.")
        return newest_commit(folder)

    for path in paths:
        tables = () if table_folder(path) and path == given else map(snapshot, _folders_above(path, given))
        found[next(filter(None, tables), path)] = None
    return list(found)


def data_bytes(path: str) -> int:
    """Return the size of a file, or of the current files of the Delta table that it stands for."""
    if not (commit := _COMMIT.fullmatch(path)):
        return storage.size(path)
    with _opened(commit[1], int(commit[2])) as table:
        return sum(table.get_add_actions().column("size_bytes").to_pylist())


def read_delta(commit: str, header: Header) -> Iterator[Record]:
    """Yield the rows of a snapshot, oldest file first. The library's own scan keeps no order, and a job needs one."""
    import pyarrow as pa

    from keystitch.files.parquet import parquet_rows

    folder, _, version = commit.removesuffix(".json").rpartition("/_delta_log/")
    with _opened(folder, int(version)) as table:
        schema, mapping = table.schema(), table.metadata().configuration.get("delta.columnMapping.mode", "none")
        files = pa.table(table.get_add_actions()).to_pylist()
        uris, masks = pa.table(table.deletion_vectors()).columns
    vectors = dict(zip(map(unquote, uris.to_pylist()), masks, strict=True))
    if mapping == "id" or (mapping == "name" and schema.to_json().count('"type":"struct"') > 1):
        raise UsageError(f"{folder}: a Delta table cannot be read if its columns are mapped by id, or inside a struct")
    stored = {one.name: one.metadata.get("delta.columnMapping.physicalName", one.name) for one in schema.fields}
    header.check_header(list(stored), folder)
    numbers = itertools.count(1)
    for file in sorted(files, key=lambda file: (file["modification_time"], file["path"])):
        path = unquote(file["path"])
        vector: list[bool] = next((kept.as_py() for uri, kept in vectors.items() if uri.endswith(path)), [])
        rows = parquet_rows(storage.absolute(path) if "://" in path else storage.join(folder, path))
        for row in itertools.compress(rows, itertools.chain(vector, itertools.repeat(True))):
            values = {name: row.get(physical) for name, physical in stored.items()}
            yield Record(f"row {next(numbers)}", values | (file.get("partition") or {}))
