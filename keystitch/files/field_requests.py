"""A recipe's `fields` for one table: which columns they fill, and the request that each makes of a row."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from keystitch.config.fields import DECODE_KEYS, REQUEST_KEYS, FieldSettings
from keystitch.errors import RowError, UsageError
from keystitch.files import templates
from keystitch.files.cells import alternatives, split_bans
from keystitch.files.fields import keywords_of
from keystitch.files.requests import Row
from keystitch.files.tables import column_key, listed

#: Parts the names that a column has in different exports. In a placeholder, a last one that is empty makes it optional.
OR = "|"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, list | tuple):
        yield from (text for entry in value for text in _strings(entry))
    elif isinstance(value, str):
        yield value


def _request_of(field: FieldSettings) -> dict[str, Any]:
    return field.model_dump(include=set(REQUEST_KEYS), exclude_none=True)


def _placeholders(request: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for text in _strings([*request.values()]) for name in templates.columns_of(text)))


def _targets(name: str, field: FieldSettings) -> list[list[str]]:
    """Return the names that each of a field's columns may have."""
    numbers = [f" {number}" for number in range(1, field.count + 1)] if field.count > 1 else [""]
    return [[f"{one.strip()}{number}" for one in name.split(OR)] for number in numbers]


def named_columns(fields: Mapping[str, FieldSettings]) -> set[str]:
    """Return the keys of all columns that the fields may read or fill."""
    read = (one for field in fields.values() for name in _placeholders(_request_of(field)) for one in name.split(OR))
    filled = (one for name, field in fields.items() for names in _targets(name, field) for one in names)
    return set(map(column_key, (*read, *filled))) - {""}


def _shown(cell: Any) -> str:
    return templates.fill("{cell}", {"cell": cell})


_shown_text = functools.lru_cache(maxsize=1024)(_shown)


@dataclass(frozen=True)
class FieldColumn:
    name: str
    """As the table spells it."""
    field: str
    """Its field's key in the recipe. The columns of one field must have texts that differ."""
    settings: FieldSettings
    request: Mapping[str, Any]
    sources: Mapping[str, list[str]]
    """For each placeholder, the columns that the table has for it."""

    @property
    def decode_changes(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", include=set(DECODE_KEYS), exclude_unset=True)

    @functools.cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(column for columns in self.sources.values() for column in columns))

    def _keywords(self, entries: Any, found: Mapping[str, tuple[str, Any]], cells: Mapping[str, str]) -> Iterator[Any]:
        for entry in entries:
            if not isinstance(entry, str):
                yield [form for one in entry if (form := templates.fill(one, cells).strip())]
            elif entry.startswith("{") and entry[1:-1] in found:
                column, cell = found[entry[1:-1]]
                # With a second column, the name says whether a cell holds a list: `Tags` does, and `Title` does not.
                yield from keywords_of({column_key(column): cell, "": None}, None, from_ads=False)
            else:
                filled = templates.fill(entry, cells).strip()
                yield filled if templates.columns_of(entry) else alternatives(filled)

    def row(self, values: Mapping[str, Any], position: int, place: str) -> Row | None:
        """Return the request for a row's cells, or None if it leaves blank all that the text could be about."""
        filled = {name: [(one, values[one]) for one in ones if values.get(one)] for name, ones in self.sources.items()}
        found = {name: next(iter(pairs), ("", None)) for name, pairs in filled.items()}
        cells = {name: (_shown_text if isinstance(cell, str) else _shown)(cell) for name, (_, cell) in found.items()}
        subject = _placeholders({name: self.request.get(name) for name in ("keywords", "source", "instruction")})
        if subject and not any(map(cells.get, subject)):
            return None
        row = Row(position, {"keywords": []}, {}, place)
        for name, value in self.request.items():
            if name == "keywords":
                try:
                    value = list(filter(None, self._keywords(value, found, cells)))
                except RowError as error:
                    value = []
                    row.fail(f"keywords: {error}")
            elif name == "avoid":
                parts = ((one, templates.fill(one, cells)) for one in value)
                value = [ban for one, text in parts for ban in (split_bans(text) if text != one else [one])]
            elif isinstance(value, str):  # a line such as `Brand: {Vendor}` goes if its cells are blank
                lines = (line for line in value.split("\n") if not templates.blank_columns(line, cells))
                value = templates.fill("\n".join(lines) if name == "source" else value, cells).strip()
            if value not in ("", []):
                row.fields[name] = value
        stated = templates.columns_of(self.request.get("instruction", ""))
        row.facts = "\n".join(f"{found[name][0]}: {cells[name]}" for name in stated if cells[name]) or None
        return row


def field_columns(
    fields: Mapping[str, FieldSettings], defaults: Mapping[str, Any], names: Collection[str], place: str
) -> list[FieldColumn]:
    """Return the columns that the fields fill in a table with these `names`, in the order in which they are written.

    `defaults` are the request's keys for the fields that do not have them.
    """
    known, columns = {column_key(name): name for name in names}, list[FieldColumn]()
    for key, field in fields.items():
        request, sources = {**defaults, **_request_of(field)}, {}
        if not request.get("keywords") and not request.get("instruction"):
            raise UsageError(f"fields.{key}: needs an instruction or keywords")
        for name in _placeholders(request):
            sources[name] = [known[one] for one in map(column_key, name.split(OR)) if one in known]
            if not sources[name] and not name.endswith(OR):
                wanted = " or ".join(repr(one.strip()) for one in name.split(OR))
                raise UsageError(f"{place}: fields.{key} needs a column or earlier field {wanted} {listed(names)}.")
        for name, value in request.items():
            try:
                if not _placeholders({name: value}):
                    REQUEST_KEYS[name].parse(value, name)
            except RowError as error:
                raise UsageError(f"fields.{key}: {error}") from None
        for choices in _targets(key, field):
            name = next((known[one] for one in map(column_key, choices) if one in known), choices[0])
            if not name.strip() or any(name == other.name for other in columns):
                raise UsageError(f"fields.{key}: {f'another field fills {name!r} too' if name else 'needs a name'}")
            known[column_key(name)] = name
            columns.append(FieldColumn(name, key, field, request, sources))
    return columns
