"""Choosing the rows of an output that a reviewer gets to see, and finding what is wrong or doubtful in each."""

import ast
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.constraints.base import Violation
from keystitch.constraints.fields import is_blank
from keystitch.errors import UsageError
from keystitch.evaluation.review import Finding, Item, Review, Status, write_page
from keystitch.evaluation.systems import Answer, Output, OutputRow
from keystitch.files import decisions, reviews, templates
from keystitch.files.ledger import APPROVED
from keystitch.files.requests import Row
from keystitch.files.tables import column_key
from keystitch.inference.revision import faults, words
from keystitch.requests.request import Request
from keystitch.runtime import console
from keystitch.text import languages, numbers
from keystitch.text.mentions import Span

MOST_ROWS = 20_000
#: With so many words that its facts lack, a text is doubtful. One is enough if it is a colour, a material or a promise.
_DOUBTFUL_NEW_WORDS = 3
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)+'|"(?:[^"\\]|\\.)+")""")
_NEXT_WARNING = re.compile(r"; (?=[\w-]+: |its row has changed|near-duplicate of )")
#: The words of a fact's label, such as `priceRange`.
_IN_CAMEL_CASE = re.compile(r"\b[a-z]+(?=[A-Z])|[A-Z](?<=[a-z].)[a-z]+")
_TWIN = "near-duplicate of "


class _Cells(NamedTuple):
    """The columns that an output has added to a row. One that it lacks is empty."""

    text: str
    error: str
    error_code: str
    rejected_text: str
    field: str
    review: str
    note: str
    warning: str
    text_id: str

    @property
    def is_as_written(self) -> bool:
        """Whether the job has checked this very text."""
        named = reviews.TextId.parse(self.text_id)
        return bool(named and named.text == reviews.shown_digests(self.text, "", "")[0])

    @property
    def verdict(self) -> str:
        return decisions.REVIEWS.get(self.review.strip().casefold(), "")

    @property
    def is_flagged(self) -> bool:
        return not self.text or bool(self.warning)


def _own_columns(output: Output) -> Sequence[str]:
    return output.summary.get("own_columns", ()) if output.summary else ()


def _template(output: Output) -> str | None:
    return output.summary["job"].get("decode", {}).get("template") if output.summary else None


@functools.lru_cache(maxsize=16)
def _headers(columns: tuple[str, ...], own: tuple[str, ...], *, may_have_fields: bool) -> list[str]:
    """Return the column of each of a `_Cells`' values. A spreadsheet's user may have changed its letter case."""
    ours = {**reviews.column_names(own), "field": "field" if may_have_fields else ""}
    typed = {column_key(column): column for column in columns if column not in own}
    return [name if name in columns else typed.get(name, "") for name in (ours.get(one, one) for one in _Cells._fields)]


def _cells(output: Output, row: OutputRow) -> _Cells:
    headers = _headers(tuple(row.cells), tuple(_own_columns(output)), may_have_fields=not output.summary)
    return _Cells(*("" if is_blank(cell := row.cells.get(name)) or not name else str(cell) for name in headers))


def _quoted_spans(message: str, text: str) -> list[Span]:
    """An output stores no span for a fault, but its message quotes the passage."""
    for literal in _QUOTED.findall(message):
        with contextlib.suppress(SyntaxError, ValueError):
            start = text.index(passage := ast.literal_eval(literal))
            return [(start, start + len(passage))]
    return []


def _recorded(cells: _Cells, text: str, violations: Sequence[Violation]) -> Iterator[Finding]:
    """Yield the row's error and warnings, each with the place in `text` that it is about."""
    messages = [] if cells.text else [(cells.error_code or "failed", cells.error or "there is no text")]
    for message in filter(None, _NEXT_WARNING.split(cells.warning)):
        messages.append(("near-duplicate" if message.startswith(_TWIN) else message.partition(": ")[0], message))
    for cause, message in messages:
        spans = [one.span for one in violations if one.span and one.message in message]
        if cause == "cut_off" and text.strip():
            spans = [(len(text.rstrip()) - len(text.split()[-1]), len(text.rstrip()))]
        yield Finding(cause, message, spans or _quoted_spans(message, text))


def _new_words(request: Request, text: str) -> list[re.Match[str]]:
    """Return the words of an English text that may claim something, and that its facts lack."""
    evidence = " ".join([request.evidence, *_IN_CAMEL_CASE.findall(request.evidence)])
    new = set(words.new_claims(text, evidence)) if request.facts else set()
    if not new or not languages.is_english(text, request.language):
        return []
    return [word for word in re.finditer(r"[^\W\d_]+(?:['’][a-z]+)?", text) if word[0] in new]


def _doubts(answer: Answer, request: Request, text: str, new_words: Sequence[re.Match[str]]) -> Iterator[Finding]:
    """Yield what a person should look at in a text that keeps its rules. No model is asked."""
    if request.facts and any(map(str.isdigit, text)):
        given = numbers.Facts([request.evidence, request.instruction or ""], request.language)
        if spans := list(given.unsupported(text)):
            listed = ", ".join(text[start:end] for start, end in spans)
            yield Finding("new numbers", f"the facts do not have {listed}", spans)
    stems = {words.stem(word[0]) for word in new_words}
    if len(stems) >= _DOUBTFUL_NEW_WORDS or stems & words.CHECKABLE:
        listed = ", ".join(dict.fromkeys(word[0] for word in new_words))
        yield Finding("new words", f"the facts do not have {listed}", [word.span() for word in new_words])
    if unmet := answer.noted("relations_unmet"):
        yield Finding("relations", f"{len(unmet)} of its relations were not found in it", [])


def _shown_value(value: Any) -> str:
    return " · ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _asked(request: Request, template: str | None) -> list[tuple[str, str]]:
    """Return what the row asks for, apart from its facts. An instruction from a template would only repeat those."""
    parts = {
        "instruction": None if template else request.instruction,
        "keywords": request.describe() if request.own_keywords or request.relations else None,
        **request.values,
    }
    return [(name, _shown_value(value)) for name, value in parts.items() if value]


def _item(output: Output, row: OutputRow, position: int) -> Item:
    cells, answer = _cells(output, row), output.answer(row, position)
    text, template = cells.text or cells.rejected_text, _template(output)
    request = answer.request and replace(
        answer.request, template_facts=Row(position, {}, dict(row.cells)).template_facts(template)
    )
    is_checked = cells.is_as_written and not cells.is_flagged
    violations = list(request.violations(text)) if request and text and not is_checked else []
    no_answer = faults.answer_faults(request, text) if request and cells.error_code == faults.RULE else ()
    findings = list(_recorded(cells, text, [*violations, *no_answer]))
    for violation in violations if not (cells.is_as_written and cells.text) else ():
        if not any(violation.message in finding.message for finding in findings):
            findings.append(Finding(violation.rule, violation.message, [violation.span] if violation.span else []))
    new_words = _new_words(request, text) if request else []
    if request and not findings and cells.verdict != APPROVED:
        findings += _doubts(answer, request, text, new_words)
    if not request and not findings:
        findings.append(Finding("invalid_request", str(answer.error), []))
    status: Status = "failed" if not cells.text else "doubtful" if findings else "passed"
    return {
        "id": answer.id,
        "text_id": cells.text_id,
        "field": cells.field,
        "status": status,
        "text": text,
        "findings": findings,
        "keyword_spans": list(filter(None, answer.spans or (request.locate(text) if request else ()))),
        "new_word_spans": [word.span() for word in new_words],
        "request": _asked(request, template) if request else [],
        "facts": (request.facts if request else row.cells.get("source")) or "",
        "twin": cells.warning.partition(_TWIN)[2],
        "review": cells.verdict,
        "note": cells.note,
    }


class _EvenSample:
    """Takes rows from all over a stream of unknown length, and never holds more than twice as many as it needs."""

    def __init__(self, output: Output, size: int) -> None:
        self.seen, self._size, self._step, self._kept = 0, size, 1, list[tuple[int, OutputRow]]()
        used = set(map(column_key, templates.columns_of(_template(output) or "")))
        self._unused = {name for name in _own_columns(output) if column_key(name.removeprefix("input_")) not in used}

    def add(self, position: int, row: OutputRow) -> None:
        if self.seen % self._step == 0:
            cells = {name: cell for name, cell in row.cells.items() if name not in self._unused}
            self._kept.append((position, row._replace(cells=cells)))
        if len(self._kept) >= 2 * self._size:
            self._kept, self._step = self._kept[::2], 2 * self._step
        self.seen += 1

    def take(self, most: int) -> list[tuple[int, OutputRow]]:
        count = min(most, len(self._kept))
        return [self._kept[index * len(self._kept) // count] for index in range(count)]


def read_review(name: str, most_rows: int = MOST_ROWS, decode: Mapping[str, Any] | None = None) -> Review:
    """Examine the rows that have an error or a warning, and as many others as there is room for."""
    output = Output.open(name, decode)
    flagged, others = _EvenSample(output, most_rows), _EvenSample(output, most_rows)
    with console.progress("review") as advance:
        for position, row in enumerate(output.rows()):
            (flagged if _cells(output, row).is_flagged else others).add(position, row)
            if position and position % 1000 == 0:
                advance(0, f"{position:,} rows read")
        first, items = flagged.take(most_rows), list[Item]()
        if not (chosen := sorted(first + others.take(most_rows - len(first)))):
            raise UsageError(f"{name}: no rows in it")
        for position, row in chosen:
            advance(len(items) / len(chosen), f"{len(items):,} of {len(chosen):,} rows")
            items.append(_item(output, row, position))
    return Review(name, items, flagged.seen + others.seen, flagged.seen - len(first))


def write_review(name: str, page: str | None, most_rows: int) -> tuple[str, Review]:
    """Write the page, by default beside the output. Return its path and what it holds."""
    page = page or re.sub(r"(\.\w+)?$", ".review.html", name.rstrip("/"), count=1)
    check_page(page, [name])
    review = read_review(name, most_rows)
    write_page(page, "page.html", review, title=f"Review of {storage.name(name)}")
    return page, review


def check_page(page: str, outputs: Sequence[str]) -> None:
    if not page.lower().endswith((".html", ".htm")):
        raise UsageError(f"{page}: the report is an .html file")
    storage.protect_inputs(map(storage.absolute, outputs), [storage.absolute(page)])
