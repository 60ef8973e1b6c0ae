"""The types of the user's own columns, which are known only once every row has been seen."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs
from keystitch.files.tables import Renamed

MAX_PASSED_COLUMNS = 1000


def _widen(known: pa.DataType, values: list[Any]) -> pa.DataType:
    """A column that mixes types becomes text."""
    try:
        schemas = [pa.schema({"column": kind}) for kind in (known, pa.array(values).type)]
        wider = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except outputs.ARROW_ERRORS:
        return pa.string()
    return pa.string() if "struct<>" in str(wider) else wider  # Parquet has no empty struct


def declared_types(paths: Sequence[str]) -> dict[str, pa.DataType]:
    """Return the types of the columns, where all inputs are Parquet files that agree on them."""
    schemas = []
    for path in paths:
        if not path.endswith(".parquet"):
            return {}
        with storage.reading(path) as file:
            schemas.append(pq.read_schema(file))
    return {} if any(schema != schemas[0] for schema in schemas) else {field.name: field.type for field in schemas[0]}


class ColumnTypes:
    def __init__(self) -> None:
        self.types: dict[str, pa.DataType] = {}
        self._formats: dict[str, str] = {}

    def add(self, rows: Sequence[Mapping[str, Any]], place: str) -> None:
        names = dict.fromkeys(name for row in rows for name in row)
        if len(names.keys() | self.types) > MAX_PASSED_COLUMNS:
            raise UsageError(f"{place}: the rows so far have more than {MAX_PASSED_COLUMNS} different columns")
        for name in names:
            self.types[name] = _widen(self.types.get(name, pa.null()), [row.get(name) for row in rows])

    def add_formats(self, formats: Mapping[str, str]) -> None:
        """A column keeps its number format if all its cells agree on it."""
        self._formats |= {name: one if self._formats.get(name, one) == one else "" for name, one in formats.items()}

    def schema(self, declared: Mapping[str, pa.DataType], out: str) -> pa.Schema:
        notes = {
            name: {outputs.NUMBER_FORMAT: one} for name, one in self._formats.items() if one not in ("", "General")
        }
        for name in self.types if out.lower().endswith((".csv", ".tsv", ".xlsx")) else ():
            if isinstance(name, Renamed):
                notes[name] = notes.get(name, {}) | {outputs.HEADER: name.header}
        types = self.types | dict(declared)
        return pa.schema([pa.field(name, kind, metadata=notes.get(name)) for name, kind in types.items()])
