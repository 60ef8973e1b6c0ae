"""Lists in one cell or one line, as people type them and as programs print them."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

import regex

#: In order of precedence. HTML's `&amp;` has no mark.
#: The last is a comma of any script, unless it groups the thousands of a number.
_MARKS = (
    r"\n",
    r"\t",
    r"[|｜]",
    r"[；؛]|;(?<!&(?:amp|nbsp|quot|apos|#\d{1,6});)",
    r"[，、،]|(?<!\d),|,(?!\d{3}(?!\d))|(?<=\d{4}),",
)
_QUOTED = r"""(?:["“„«「][^"“”„«»「」]{1,400}["”“»」]|['‘][^,;|]{1,400}['’])"""
#: A mark does not count inside an entry that is quoted as a whole.
_SPLITTERS = [
    regex.compile(rf"(?={_QUOTED})(?<=(?:^|{mark}) *){_QUOTED}(?= *(?:{mark}|$))(*SKIP)(*FAIL)|{mark}")
    for mark in _MARKS
]
_IS_QUOTED = regex.compile(_QUOTED).fullmatch
_ANY_MARK = re.compile("[\n\t|｜;；؛,，、،]")
_BRACKETED = re.compile(r"\[[^][]*\]|\{[^{}]*\}|\([^()]*\)")
_PRINTED = re.compile(r"""\[\s*[]['"\d(-]|(c?\(|\{)\s*['"(]|\[?(np\.\w+|array|list)\(""")
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[])]|(?<![\w.])(-?\d[\d.]*))\s*,?""")
_OR = re.compile(r"\s/\s")


def alternatives(keyword: str) -> str | list[str]:
    """`swim / swam` is any one of the two."""
    choices = [choice.strip() for choice in _OR.split(keyword.strip())]
    return choices if len(choices) > 1 else choices[0]


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Constant() | ast.Name("nan" | "NA"):
            return None
        case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.Call(ast.Name("c"), items):
            return list(map(_literal, items))
        case ast.Call(args=[wrapped]):  # array([...], dtype=object), np.str_('a')
            return _literal(wrapped)
    raise ValueError


def printed_list(cell: str) -> list[Any] | None:
    """As JSON, Python, NumPy or R prints one. Numbers stay as they are written."""
    if not _PRINTED.match(cell := cell.strip()):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(cell, parse_float=str), list) else None
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        source = _ITEM.sub(lambda item: (repr(item[2]) if item[2] else item[1]) + ",", cell)  # NumPy prints no commas
        value = _literal(ast.parse(source.removesuffix(","), mode="eval").body)
        return value if isinstance(value, list) else None
    return None


def _parts(text: str, separator: str | None) -> list[str]:
    if separator:
        return text.split(separator)
    splitters = _SPLITTERS if _ANY_MARK.search(text) else ()
    return next((parts for splitter in splitters if len(parts := splitter.split(text)) > 1), [text])


def split_cell(cell: str, separator: str | None = None) -> list[Any]:
    """A printed list, or else entries parted by the first of these that the cell has: new line, tab, `|`, `;`, `,`."""
    if (entries := printed_list(cell)) is not None:
        return entries
    cell = cell.strip()
    inner = _parts(cell[1:-1], separator) if _BRACKETED.fullmatch(cell) else []
    is_list = len(inner) > 1 or bool(inner and _IS_QUOTED(inner[0]))  # but `{name}` is a keyword
    parts = [part.strip() for part in (inner if is_list else _parts(cell, separator)) if part.strip()]
    quoted = [bool(_IS_QUOTED(part)) for part in parts]
    is_list = is_list or (len(parts) > 1 and all(quoted))
    return [
        alternatives(part[1:-1] if has_quotes and (is_list or len(_parts(part[1:-1], None)) > 1) else part)
        for part, has_quotes in zip(parts, quoted, strict=True)
    ]


def join_cell(entries: Sequence[str | Sequence[str]]) -> str:
    """The plainest cell that `split_cell` reads as `entries`."""
    plain = [entry if isinstance(entry, str) else entry[0] if len(entry) == 1 else list(entry) for entry in entries]
    shown = [entry if isinstance(entry, str) else " / ".join(entry) for entry in plain]
    cells = (mark.join(shown) for mark in (", ", " | "))
    return next((cell for cell in cells if split_cell(cell) == plain), json.dumps(plain, ensure_ascii=False))


def split_line(line: str, separator: str | None = None) -> list[Any]:
    """As a cell, or at spaces if the line has no other mark."""
    if (entries := split_cell(line, separator)) != [alternatives(line)] or separator:
        return entries
    return list(map(alternatives, re.split(r"(?<![/\s])\s+(?![/\s])", line.strip())))


def split_triple(text: str) -> list[str]:
    """`head | label | dependent`, or just three words."""
    return [part.strip() for part in text.split("|")] if "|" in text else text.split()


def split_triples(cell: str) -> list[Any]:
    """A printed list, WebNLG's `<H> head <R> label <T> tail` any number of times, or triples parted by `;` or lines."""
    if cell.lstrip().startswith("<H>"):
        return [[part.strip() for part in re.split("<R>|<T>", triple)] for triple in cell.split("<H>")[1:]]
    if cell.lstrip().startswith("["):
        return split_cell(cell)
    return [split_triple(part) for part in re.split("[;\n]", cell) if part.strip()]
