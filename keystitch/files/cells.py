"""Lists in one cell or one line, as people type them and as programs print them."""

import ast
import contextlib
import html
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import regex

from keystitch.errors import RowError
from keystitch.files.values import MAYBE_MISSING, MISSING, WHOLE_FLOAT

_NUMBER_WITH_COMMA = r"(?=\d)(?<!\d,?)(?:\d{1,3}(?:,\d{2,3})*,\d{3}|\d{1,3},\d+|\d+,\d\d?)(?!,?\d)"
_ENTITY_NAMES = r"amp|nbsp|quot|apos|[lg]t|reg|trade|copy|deg|euro|pound|szlig|[lr][sd]quo|[nm]dash|#x?[\da-fA-F]{1,6}"
_ENTITY_NAMES += r"|[a-zA-Z](?:acute|grave|circ|uml|tilde|cedil|ring|slash)"
#: In order of precedence. The semicolon of HTML's `&amp;` is no mark, nor is a comma after a backslash.
_MARKS = (r"\n", r"\t", r"[|｜]", rf"[；؛]|;(?<!&(?:{_ENTITY_NAMES});)", r"[，、،]|(?<!\\),")
_QUOTED = r"""(?:["“„«「][^"“”„«»「」]{1,400}["”“»」]|['‘][^,;|]{1,400}['’])"""


def _splitter(mark: str) -> regex.Pattern[str]:
    """A mark does not count inside a number, or inside an entry that is quoted as a whole."""
    quoted = rf"(?={_QUOTED})(?<=(?:^|{mark}) *){_QUOTED}(?= *(?:{mark}|$))"
    number = rf"|{_NUMBER_WITH_COMMA}" if "," in mark else ""
    return regex.compile(rf"(?:{quoted}{number})(*SKIP)(*FAIL)|{mark}")


_SPLITTERS = list(map(_splitter, _MARKS))
#: Negative keywords from an ad platform also stand side by side: `[cheap sofa] "second hand" -free`.
_BETWEEN_NEGATIVES = r"""(?<=[]"]) (?=-?[["])|(?<=\S) (?=-[\p{L}["])"""
_BAN_SPLITTER = _splitter("|".join((*_MARKS, _BETWEEN_NEGATIVES)))
_PHRASE_SPLITTER = _splitter("|".join((*_MARKS[:-1], r"(?<!\\),(?! +\S)")))
_WRAPPED = re.compile(r"[,;|] *\r?\n")
_UNCLEAR_COMMA = regex.compile(r"(?<!\d,?)\d+,\d\d?(?!,?\d)")
_EXACT_MATCH = re.compile(r"\[[^][]+\]")
_BROAD_MATCH = re.compile(r"(?<!\S)\+[^\W\d]")
#: A bullet, or a negative keyword's minus.
_BULLET = re.compile(r"""^(?:[-•*] +|-(?=[^\W\d]|[\["]))""")
_ENTITY = re.compile(rf"&(?:{_ENTITY_NAMES});")
_IS_QUOTED = regex.compile(_QUOTED).fullmatch
_ANY_MARK = re.compile("[\n\t|｜;；؛,，、،]")
_BRACKETED = re.compile(r"\[[^][]*\]|\{[^{}]*\}|\([^()]*\)")
_PRINTED = re.compile(r"""\[\s*[]['"\d(-]|(c?\(|\{)\s*['"(]|\[?(np\.\w+|array|list)\(""")
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[])]|(?<![\w.])(-?\d[\d.]*))\s*,?""")
#: Most cells are plain words, which none of the rules below would touch.
_BARE = re.compile(r"\w[\w -]*")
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


def unescaped(text: str) -> str:
    """Undo a shop export's escapes: `Bath &amp; Body`, and a backslash before a comma."""
    text = text.replace("\\,", ",")
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def _parts(text: str, separator: str | None) -> list[str]:
    if separator:
        return re.split(rf"(?<!\\){re.escape(separator)}|\n", text)
    if _WRAPPED.search(text):  # a list that goes on in the next line
        return [entry for line in text.split("\n") for entry in _parts(line, None)]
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
    is_list = is_list or (len(parts) > 1 and all(map(_IS_QUOTED, parts)))

    def unquoted(part: str) -> str:
        """Other quotes than `"` may belong to the keyword, as in `'n'`."""
        is_quoted = _IS_QUOTED(part) and (is_list or part[0] == '"' or len(_parts(part[1:-1], None)) > 1)
        return part[1:-1] if is_quoted else part

    return [alternatives(unescaped(unquoted(part))) for part in parts]


def _without_match_type(entry: str) -> str:
    """Drop an ad platform's marks from `[exact match]` and `+broad +match`."""
    if _EXACT_MATCH.fullmatch(entry):
        return entry[1:-1].strip()
    return re.sub(r"(?<!\S)\+(?=\w)", "", entry) if _BROAD_MATCH.search(entry) else entry


def _unclear(cell: str, reading: str) -> RowError:
    example = json.dumps([cell], ensure_ascii=False)[:80]
    return RowError("invalid_request", f"{cell[:60]!r} may be {reading}. If it is meant as it stands, write {example}.")


def split_keywords(cell: str, separator: str | None = None, *, split: bool = True, from_ads: bool = False) -> list[Any]:
    """Read a cell's keywords, or without `split` its one keyword. A cell that has two readings raises a `RowError`."""
    cell = cell.strip()
    if cell in MISSING or cell in MAYBE_MISSING:
        raise _unclear(cell, "a missing value, whose cell should be empty")
    if _BARE.fullmatch(cell):
        return [cell]
    if WHOLE_FLOAT.fullmatch(cell):
        raise _unclear(cell, f"{cell[:-2]}, of which a data frame has made a float")
    if (entries := printed_list(cell)) is not None:
        return entries if split else [entries]
    entries = split_cell(cell, separator) if split else [alternatives(unescaped(cell))]
    is_tight = "," in cell and len(entries) > 1 and not separator and not re.search(r", |[\n\t|;]", cell)
    if is_tight and (number := _UNCLEAR_COMMA.search(cell)):
        advice = "Put a space after the commas that part keywords, or use `|`."
        raise RowError("invalid_request", f"{number[0]!r} may be one number or two keywords. {advice}")
    for entry in () if from_ads else entries:
        if isinstance(entry, str) and _EXACT_MATCH.fullmatch(entry) and entry == entry.lower():  # but `[NAME]` stays
            raise _unclear(entry, f"an ad platform's exact match for {entry[1:-1]!r}")
    return [
        _without_match_type(entry) if isinstance(entry, str) and (from_ads or entry[:1] != "[") else entry
        for entry in entries
    ]


def flattened(value: Any) -> list[Any]:
    """Return the entries of a list of bans, in which alternatives are all banned."""
    entries = value if isinstance(value, list | tuple) else [value]
    if set(map(type, entries)) == {str}:  # as a rule, and then each of a thousand bans needs no look
        return list(entries)
    return [ban for entry in entries for ban in (entry if isinstance(entry, list | tuple) else [entry])]


def _ban(entry: str) -> str | list[str]:
    entry = _BULLET.sub("", entry)
    return alternatives(unescaped(_without_match_type(entry[1:-1].strip() if _IS_QUOTED(entry) else entry)))


def split_bans(cell: str, separator: str | None = None, *, is_phrase: bool = False) -> list[Any]:
    """Read a cell's bans. Every mark parts them, since a list that was taken for one phrase would ban nothing.

    With `is_phrase`, a comma before a space is no mark.
    """
    if (entries := printed_list(cell := cell.strip())) is not None:
        return flattened(entries)
    if _BRACKETED.fullmatch(cell) and _ANY_MARK.search(cell):
        cell = cell[1:-1]
    splitter = _PHRASE_SPLITTER if is_phrase else _BAN_SPLITTER
    parts = _parts(cell, separator) if separator else splitter.split(cell)
    return flattened([_ban(part.strip()) for part in parts if part.strip()])


def join_cell(entries: Sequence[str | Sequence[str]], split: Callable[[str], list[Any]] = split_keywords) -> str:
    """Return the plainest cell that `split` reads as `entries`."""
    plain = [entry if isinstance(entry, str) else entry[0] if len(entry) == 1 else list(entry) for entry in entries]
    for mark in (", ", " | "):
        cell = mark.join(entry if isinstance(entry, str) else " / ".join(entry) for entry in plain)
        with contextlib.suppress(RowError):
            if split(cell) == plain:
                return cell
    return json.dumps(plain, ensure_ascii=False)


def split_line(line: str, separator: str | None = None) -> list[Any]:
    """As a cell, or at spaces if the line has no other mark."""
    entries = split_keywords(line, separator)
    has_marks = len(_parts(line := line.strip(), None)) > 1 or printed_list(line) or _IS_QUOTED(line) or "\\," in line
    if separator or has_marks or len(entries) != 1:
        return entries
    text = entries[0] if isinstance(entries[0], str) else " / ".join(entries[0])
    return list(map(alternatives, re.split(r"(?<![/\s])\s+(?![/\s])", text)))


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
