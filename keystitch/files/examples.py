"""Worked examples for a prompt: requests, each with the text that answers it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from keystitch.errors import RowError, UsageError
from keystitch.files.requests import Columns, Row, find_requests, read_rows
from keystitch.files.tables import column_key
from keystitch.requests.request import FIELDS, read_field

MAX_EXAMPLES = 64


def _rows(entries: Sequence[str | Mapping[str, Any]], columns: Columns) -> Iterator[Row]:
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, str):
            rows = read_rows(find_requests([entry]), columns)
            if (first := next(rows, None)) is None:
                raise UsageError(f"{entry}: no examples in it")
            yield from (first, *itertools.islice(rows, MAX_EXAMPLES))
        else:  # it has its fields under their own names
            own = Columns(template=None if "instruction" in entry else columns.template, defaults=columns.defaults)
            yield own.row(entry, number, f"example {number}")


def read_examples(
    entries: Sequence[str | Mapping[str, Any]], columns: Columns, instruction: str | None
) -> tuple[dict[str, Any], ...]:
    """Files are read here, so that a job's identity has their content and its workers need not see them."""
    examples: list[dict[str, Any]] = []
    defaults = {"instruction": instruction} if instruction else {}
    answers = () if "text" in map(column_key, columns.named) else ("text", "input_text")
    for row in _rows(entries, replace(columns, defaults=defaults)):
        if len(examples) == MAX_EXAMPLES:
            raise UsageError(f"{row.place}: a prompt takes at most {MAX_EXAMPLES} examples")
        texts = (value for name, value in row.extra.items() if column_key(name) in answers)
        row.fields.setdefault("reference", next(texts, None))
        try:
            if not any(row.request().references):
                raise UsageError(f"{row.place}: an example needs its answer, as `text` or `reference`")
        except RowError as error:
            raise UsageError(str(error)) from None
        examples.append({name: value for name in FIELDS if name != "id" and (value := read_field(row.fields, name))})
    return tuple(examples)
