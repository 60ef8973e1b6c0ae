"""An output, read back for evaluation."""

import json
from dataclasses import dataclass
from typing import Any

from keystitch import claims, guarantee, storage
from keystitch.errors import RowError, UsageError
from keystitch.files import outputs
from keystitch.files.records import detect_format, read_records
from keystitch.files.requests import Columns
from keystitch.files.tables import Record, column_key
from keystitch.guarantee import Span
from keystitch.request import FIELDS, Request


@dataclass(frozen=True)
class Answer:
    id: str
    request: Request | None
    """None where the request could not be read."""
    text: str | None
    spans: list[Span | None]
    error: str | None

    @property
    def references(self) -> tuple[str, ...]:
        return self.request.references if self.request else ()

    @property
    def problem(self) -> str | None:
        """Why this row does not count as satisfied."""
        if self.request is None or self.text is None:
            return self.error or "no text"
        return guarantee.violation(self.request, self.text, self.spans)


@dataclass(frozen=True)
class System:
    name: str
    answers: list[Answer]
    summary: dict[str, Any] | None = None

    def references(self) -> "System":
        """The first references, as if a system had written them."""
        answers = [
            _answer(answer.id, answer.request, answer.references[0]) for answer in self.answers if answer.references
        ]
        return System("references", answers)


class _OutputHeader:
    def marks_header(self, name: str) -> bool:
        return column_key(name) == "text"

    def check_header(self, names: list[str], place: str) -> None:
        if not any(map(self.marks_header, names)):
            raise UsageError(f"{place}: no text column (found: {', '.join(names)}). Is it an output of `generate`?")


def _answer(identity: str, request: Request | None, text: str | None, claimed: Any = None, error: Any = None) -> Answer:
    """The row's own spans are used only if they hold, so that any tool's output can be judged."""
    spans: list[Span | None] = []
    if request and text is not None:
        try:
            spans = [
                (int(start), int(end)) for start, end in (json.loads(claimed) if isinstance(claimed, str) else claimed)
            ]
        except (TypeError, ValueError):
            spans = []
        if guarantee.violation(request, text, spans):
            spans = guarantee.locate(text, request.keywords, ordered=request.ordered)
    return Answer(identity, request, text, spans, error)


def _read_answer(record: Record, position: int, place: str, columns: Columns, *, from_cells: bool) -> Answer:
    if record.problem:
        raise UsageError(f"{place}: {record.problem}")
    _OutputHeader().check_header(list(record.values), place)
    values = {column_key(name): value for name, value in record.values.items()}
    if from_cells:
        values = {name: outputs.unescape_cell(cell) if isinstance(cell, str) else cell for name, cell in values.items()}
        if str(values.get("reference")).startswith('["'):
            values["reference"] = json.loads(values["reference"])
    row = columns.row({name: values[name] for name in (*FIELDS, "references") if name in values}, position)
    text, error = None if values["text"] is None else str(values["text"]), values.get("error")
    try:
        return _answer(str(row.fields["id"]), row.request(), text, values.get("spans"), error)
    except RowError as problem:
        return Answer(str(row.fields["id"]), None, text, [], error or str(problem))


def read_system(output: str, name: str | None = None) -> System:
    path = storage.absolute(output)
    summary = outputs.read_summary(path)
    if storage.is_folder(path) and summary is None and claims.recorded(path):
        raise UsageError(f"{output}: its job has not finished. The command that started it resumes it.")
    answers: list[Answer] = []
    columns = Columns()
    for file in storage.expand([output]):
        kind = detect_format(file)
        if kind == "text":
            raise UsageError(f"{file}: plain text has no keywords to judge by. Generate to .jsonl, .csv or a folder.")
        for record in read_records(file, kind, _OutputHeader()):
            place = f"{file}, {record.place}"
            answers.append(_read_answer(record, len(answers), place, columns, from_cells=kind == "delimited"))
    if not answers:
        raise UsageError(f"{output}: no rows in it")
    return System(name or output, answers, summary)
