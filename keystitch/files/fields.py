"""The values of a request's fields, from the cells that hold them."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from keystitch.constraints.fields import is_blank
from keystitch.files.cells import flattened, printed_list, split_bans, split_keywords, split_triples, unescaped
from keystitch.files.number_formats import Shown
from keystitch.files.tables import column_key
from keystitch.files.values import MAYBE_MISSING, MISSING, WHOLE_FLOAT, whole

NUMBERED_KEYWORD = re.compile(r"(keywords?|kw)_?(\d{1,9})")
#: Among several columns of keywords, those that hold one each, and those that hold lists.
_NAME_COLUMN = re.compile(rf"(.*_)?(name|title|headline|brand|vendor)|product|{NUMBERED_KEYWORD.pattern}")
_LIST_COLUMN = re.compile(r".*(keywords|phrases|tags|terms|labels|topics|categories|features|attributes|list)")
_LIST_MARKS = re.compile(r"[|｜;；、\n\t]|^[\[{(].*[]})]$")
_NOT_SHOWN = re.compile(r"\x1b\[[0-9;]*m|\0")
#: In these fields, `None` or `N/A` may be meant as it stands.
_WORDS = ("avoid", "starts_with", "ends_with", "reference")


def is_from_ads(values: Mapping[str, Any]) -> bool:
    """Whether a row comes from an ad platform, which marks a keyword's match type with brackets or quotes."""
    return _has_ad_columns(tuple(values))


@functools.lru_cache(maxsize=64)
def _has_ad_columns(names: tuple[str, ...]) -> bool:
    return any(key == "keyword" or key.endswith("match_type") for key in map(column_key, names))


def is_total(values: Mapping[str, Any]) -> bool:
    """Whether a row is one of the totals that end an ad platform's report, such as `Total: Account, --, --, 67`."""
    label = next((cell for cell in values.values() if isinstance(cell, str) and cell != "--"), "")
    if not label.startswith("Total") or not re.match(r"Total(: | - |$)", label):
        return False
    match_types = [cell for name, cell in values.items() if column_key(name).endswith("match_type")]
    return any(is_blank(cell) or cell == "--" for cell in match_types) or (label != "Total" and "--" in values.values())


def plain_text(value: Any) -> Any:
    """Turn numbers into text, and drop colour codes and NUL padding, also inside lists."""
    if type(value) is str and value.isprintable():
        return value
    if isinstance(value, list | tuple):
        return [plain_text(entry) for entry in value]
    return _NOT_SHOWN.sub("", str(value)) if isinstance(value, str | int | float) and type(value) is not bool else value


def field_value(name: str, cell: Any, separator: str | None) -> Any:
    """Return what a cell says of any field but `keywords`, or None if it says nothing."""
    if is_blank(cell) or name == "id":
        return None if is_blank(cell) else whole(cell)
    if isinstance(cell, str) and (cell in MISSING or (cell in MAYBE_MISSING and name not in _WORDS)):
        return None
    if name == "avoid":
        return split_bans(plain_text(cell), separator) if type(cell) is str else flattened(cell)
    if name == "reference" and isinstance(cell, str) and cell.startswith("["):
        return printed_list(cell) or cell
    return split_triples(cell) if name == "relations" and isinstance(cell, str) else cell


def _holds_list(column: str, cell: str, separator: str | None) -> bool:
    """Whether a cell in one of several keyword columns is split. A comma parts it only in a column of lists."""
    is_list = separator or _LIST_COLUMN.fullmatch(column) or _LIST_MARKS.search(unescaped(cell))
    return bool(is_list) and not _NAME_COLUMN.fullmatch(column)


def may_hold_list(column: str, cell: Any, separator: str | None) -> bool:
    """Whether such a cell is kept whole although it has a comma, as `Paris, Texas` is in a column `city`."""
    has_comma = type(cell) is str and ", " in cell
    return has_comma and not _NAME_COLUMN.fullmatch(column) and not _holds_list(column, cell, separator)


def keywords_of(cells: Mapping[str, Any], separator: str | None, *, from_ads: bool) -> Any:
    """Return the keywords in a row's keyword columns. A cell that has two readings raises a `RowError`."""
    if len(cells) == 1 and type(only := next(iter(cells.values()))) is str and not is_blank(only):
        return split_keywords(plain_text(only), separator, from_ads=from_ads)
    filled = {column: whole(cell) for column, cell in cells.items() if not is_blank(cell)}
    present = {column: cell for column, cell in filled.items() if not (isinstance(cell, str) and cell in MISSING)}
    keywords: list[Any] = []
    for column, cell in (present or filled).items():  # a row that has only missing values is refused below
        if isinstance(cell, Shown):  # the comma in 1 May, 2026 parts nothing
            keywords.append(str(cell))
        elif isinstance(cell, str) or (isinstance(cell, float) and WHOLE_FLOAT.fullmatch(str(cell))):
            split = len(cells) == 1 or _holds_list(column, str(cell), separator)
            keywords += split_keywords(plain_text(cell), separator, split=split, from_ads=from_ads)
        elif len(cells) == 1:
            return cell
        else:
            keywords += cell if isinstance(cell, list) and not _NAME_COLUMN.fullmatch(column) else [cell]
    return keywords
