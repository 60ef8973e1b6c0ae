"""An instruction that is built from a row's columns. Only names are filled in, and only once."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from keystitch.constraints.fields import is_blank
from keystitch.files.tables import column_key
from keystitch.files.values import MISSING, WHOLE_FLOAT
from keystitch.text.display import as_plain_text

_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def columns_of(template: str) -> list[str]:
    return [name for name in _PART.findall(template) if name]


def problem_with(template: str, columns: Iterable[str]) -> str | None:
    known = {column_key(name): name for name in columns}
    unknown = [name for name in columns_of(template) if column_key(name) not in known]
    return f"the template names no column {unknown[0]!r} (found: {', '.join(known.values())})." if unknown else None


def _shown(value: Any) -> str:
    if type(value) is not str:
        if isinstance(value, list | tuple):
            return ", ".join(map(_shown, value))
        if isinstance(value, Mapping):
            return "; ".join(f"{key}: {_shown(entry)}" for key, entry in value.items())
    if is_blank(value) or (text := str(value)) in MISSING or text == "nan":
        return ""
    is_whole = WHOLE_FLOAT.fullmatch(text) and len(text) > len("99.0")  # but a version 2.0 stays
    return text[:-2] if is_whole else as_plain_text(text) if "<" in text or "&" in text else text


def blank_columns(template: str, values: Mapping[str, Any]) -> list[str]:
    """Return the template's columns if the row leaves all of them blank."""
    columns = columns_of(template)
    return [] if any(fill(f"{{{name}}}", values) for name in columns) else list(dict.fromkeys(columns))


def fill(template: str, values: Mapping[str, Any]) -> str:
    cells = {column_key(name): value for name, value in values.items()}
    return _PART.sub(lambda part: _shown(cells.get(column_key(part[1]))) if part[1] else part[0][0], template)


def facts(template: str, values: Mapping[str, Any]) -> str:
    """Return a line for each of the template's columns that the row fills, as `name: Fjell Parka`."""
    cells = ((name, fill(f"{{{name}}}", values)) for name in dict.fromkeys(columns_of(template)))
    return "\n".join(f"{name}: {cell}" for name, cell in cells if cell)
