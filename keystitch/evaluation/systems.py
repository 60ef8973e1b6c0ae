"""An output, read back for evaluation."""

import contextlib
import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.config.tasks import DEFAULT_TASK, TASKS
from keystitch.errors import RowError, UsageError
from keystitch.files import outputs, summaries, texts
from keystitch.files.lakes import table_folder
from keystitch.files.records import data_files, detect_format, read_records
from keystitch.files.requests import Columns
from keystitch.files.tables import column_key
from keystitch.requests.request import Request
from keystitch.runtime import console
from keystitch.text import relations
from keystitch.text.mentions import Span

#: Columns of a task's requests that metrics read.
_GIVEN = ("seen", "entities")
_COLUMNS = Columns()


@dataclass(frozen=True)
class Answer:
    id: str
    request: Request | None
    """None where the request could not be read."""
    text: str | None
    spans: list[Span | None]
    error: str | None
    notes: dict[str, Any] = field(default_factory=dict)
    """Other columns that a metric reads."""

    def noted(self, name: str) -> list[Any]:
        """A column of lists, which a table holds as JSON."""
        value = self.notes.get(name)
        with contextlib.suppress(ValueError):
            value = json.loads(value) if isinstance(value, str) else value
        return value if isinstance(value, list) else []

    @property
    def references(self) -> tuple[str, ...]:
        return self.request.references if self.request else ()

    @property
    def problem(self) -> str | None:
        """Why this row does not count as satisfied."""
        if self.request is None or self.text is None:
            return self.error or "no text"
        return next((violation.message for violation in self.request.violations(self.text)), None)


def prorated(summary: summaries.Summary, rows: int) -> summaries.Summary:
    """A job's summary with the share of its cost that falls to this many rows."""
    share, part = rows / summary["rows"], summary.copy()
    part |= {"rows": rows, "words": round(share * summary["words"])}
    part |= {"seconds": share * summary["seconds"], "cpu_seconds": share * summary["cpu_seconds"]}
    if "usage" in summary:
        part["usage"] = {name: round(share * count) for name, count in summary["usage"].items()}
    return part


@dataclass(frozen=True)
class System:
    name: str
    answers: list[Answer]
    summary: summaries.Summary | None = None

    @property
    def task(self) -> str:
        return self.summary.get("task", DEFAULT_TASK) if self.summary else DEFAULT_TASK

    def first(self, rows: int, name: str) -> "System":
        return System(name, self.answers[:rows], self.summary and prorated(self.summary, rows))

    def _as_if(self, name: str, write: Callable[[Request], str | None]) -> "System":
        answers = [
            replace(_answer(answer.id, answer.request, text), notes={key: answer.notes.get(key) for key in _GIVEN})
            for answer in self.answers
            if answer.request and (text := write(answer.request))
        ]
        return System(name, answers)

    def references(self) -> "System":
        """The first references, as if a system had written them."""
        return self._as_if("references", lambda request: next(iter(request.references), None))

    def trivial(self, task: str) -> "System | None":
        """What a task's models must beat: the draft as it is, or the source cut to the references' mean length."""
        lengths = [len(text.split()) for answer in self.answers for text in answer.references]
        baseline = TASKS[task].trivial_baseline
        if baseline == "lead" and lengths:
            words = round(statistics.mean(lengths))
            return self._as_if(f"first {words} words", lambda request: " ".join((request.source or "").split()[:words]))
        return self._as_if("draft", lambda request: request.source) if baseline == "draft" else None


class _OutputHeader:
    def marks_header(self, name: str) -> bool:
        return column_key(name) == "text"

    def check_header(self, names: list[str], place: str) -> None:
        if not any(map(self.marks_header, names)):
            raise UsageError(f"{place}: no text column (found: {', '.join(names)}). Is it an output of `generate`?")


def _answer(identity: str, request: Request, text: str | None, error: Any = None) -> Answer:
    """The keywords are located here, so that any tool's output can be judged."""
    return Answer(identity, request, text, [] if text is None else request.locate(text), error)


def _with_words(request: Request, answer: Answer) -> Request:
    """The words of the relations as keywords: those that the row says were required, or else all."""
    words = [tuple(map(str, choices)) for choices in answer.noted("required_words") if isinstance(choices, list)]
    if answer.notes.get("required_words") is None:
        words = [(word,) for word in relations.entities(request.relations) if (word,) not in request.keywords]
    return replace(request, keywords=(*request.keywords, *words), relation_words=len(words))


class OutputRow(NamedTuple):
    place: str
    cells: Mapping[str, Any]


@dataclass(frozen=True)
class Output:
    """An output on disk, whose rows can be read one at a time, and more than once."""

    files: list[str]
    summary: summaries.Summary | None
    """Of the job that wrote these rows. The review sheet of a job with `fields` has none."""
    rules: Mapping[str, Any]

    @classmethod
    def open(cls, output: str, decode: Mapping[str, Any] | None = None) -> "Output":
        """`decode` has the job's constraints, for an output that has no summary to give them."""
        path, summary = storage.absolute(output), texts.finished_summary(output)
        if summary is None:
            return cls(data_files([output]), None, decode or {})
        if sheet := summary.get("review_sheet"):
            return cls(data_files([f"{path.rpartition('/')[0]}/{sheet}"]), None, texts.job_settings(summary))
        if not summary["digest"] and (damaged := summaries.damaged_shards(path, summary)):
            cause = next(iter(damaged.values()))
            raise UsageError(f"{output}: is damaged: {cause}. The command that made it repairs it.")
        return cls(data_files([output]), summary, texts.job_settings(summary))

    def rows(self) -> Iterator[OutputRow]:
        header = _OutputHeader()
        for file in self.files:
            if (kind := detect_format(file)) == "text":
                raise UsageError(
                    f"{file}: plain text has no keywords to judge by. Generate to .jsonl, .csv or a folder."
                )
            for record in read_records(file, kind, header):
                place, cells = f"{file}, {record.place}", record.values
                if record.problem:
                    raise UsageError(f"{place}: {record.problem}")
                header.check_header(["text"] if "text" in cells else list(cells), place)
                if kind == "delimited":
                    cells = {
                        name: outputs.unescape_cell(one) if isinstance(one, str) else one for name, one in cells.items()
                    }
                yield OutputRow(place, cells)

    def answer(self, output_row: OutputRow, position: int) -> Answer:
        place, cells = output_row
        _COLUMNS.check_spelling(request_cells := texts.without_own_columns(cells, self.summary, _COLUMNS), place)
        row = _COLUMNS.row(request_cells, position)
        values = {column_key(name): value for name, value in (*cells.items(), *request_cells.items())}
        text, error = None if values["text"] is None else str(values["text"]), values.get("error")
        notes = {name: values.get(name) for name in (*_GIVEN, *outputs.RELATION_FIELDS, "candidates")}
        unread = Answer(str(row.fields["id"]), None, text, [], error, notes)
        try:
            request = _with_words(row.request(source_suffices=True).for_job(self.rules), unread)
        except RowError as problem:
            return replace(unread, error=error or str(problem))
        return replace(_answer(unread.id, request, text, error), notes=notes)


def read_system(output: str, name: str | None = None, decode: Mapping[str, Any] | None = None) -> System:
    """`decode` has the job's constraints, for an output that has no summary to give them."""
    opened = Output.open(output, decode)
    rows: Iterable[OutputRow] = opened.rows()
    if (summary := opened.summary) and table_folder(opened.files[0]):  # A Delta table keeps no order.
        rows = sorted(rows, key=lambda row: row.cells.get("row") or 0)
    answers = [opened.answer(row, position) for position, row in enumerate(rows)]
    if not answers:
        raise UsageError(f"{output}: no rows in it")
    if summary and len(answers) != summary["rows"]:  # one file, which its owner may have edited
        console.warn(f"{output}: has {len(answers):,} rows, and its job wrote {summary['rows']:,}")
    return System(name or output, answers, summary)
