"""A job with a recipe's `fields`. Its output is its input with those columns filled, and a sheet for reviewers."""

import contextlib
import html
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa

from keystitch import storage
from keystitch.constraints import ROW_FIELDS
from keystitch.errors import UsageError
from keystitch.files import decisions, outputs, reviews, splicing
from keystitch.files.decisions import Reviewer
from keystitch.files.exports import Export, ExportRow, has_tags
from keystitch.files.field_requests import FieldColumn
from keystitch.files.ledger import Entry, Header, Ledger, Text, digest
from keystitch.files.lines import has_byte_order_mark
from keystitch.files.requests import Row
from keystitch.inference.bulk.catalogue import Column, Item, content_and_rules
from keystitch.inference.bulk.plain_catalogue import added_columns
from keystitch.models.decoding import GenerationConfig
from keystitch.requests.checking import read_text
from keystitch.runtime import console
from keystitch.text.display import as_plain_text

_SHEET = (
    *("id", "field", "text", "review", "note", "warning", "error", "error_code", "rejected_text", "source"),
    *("instruction", *ROW_FIELDS, "spans", "method", "model", "text_id"),
)


def review_sheet(out: str) -> str:
    return f"{out.rpartition('.')[0] if '.' in storage.name(out) else out}.review.csv"


def _is_ours(cell: str, text: Text) -> bool:
    """Whether a cell has this text, or one that it has replaced. A shop may have escaped it, or wrapped it in HTML."""
    shown = {cell, outputs.unescape_cell(cell), as_plain_text(outputs.unescape_cell(cell))}
    return any(decisions.is_same(one, text.text) or digest(one) in text.earlier for one in shown)


class ExportCatalogue:
    has_subjects = True

    def __init__(self, export: Export, decoding: GenerationConfig, out: str, original: str | None) -> None:
        """With `original`, a copy of the delimited input, the output is that file with new cells spliced in."""
        self._export, self._out, self._original = export, out, original
        self._encoding = splicing.exact_encoding(original, export.options.encoding) if original else "utf-8"
        if not self._encoding.startswith("utf"):
            decoding = replace(decoding, constraints=(*decoding.constraints, splicing.Encodable(self._encoding)))
        self._fields = {one.name: one for one in export.columns}
        self.columns, configured = list[Column](), {"{}": decoding}
        for one in export.columns:  # those with the same settings share them, and so a loaded model
            if (changes := repr(one.decode_changes)) not in configured:
                configured[changes] = decoding.changed(one.decode_changes)
            siblings = tuple(other.name for other in export.columns if other.field == one.field)
            self.columns.append(Column(one.name, configured[changes], siblings, one.name in export.html_columns))
        self.rows, self.fingerprint = export.rows, export.fingerprint
        marks = array("Q", (mark for item in self.items() for mark in item.marks[:2]))
        self.identities: Sequence[int] = marks[::2]
        self.contents: Sequence[int] = marks[1::2]
        if not self.identities:
            raise UsageError(f"{export.place}: has only variants. If `parent` is no product, add --column pass=parent.")
        if others := self.rows - len(self.identities):
            console.say(
                f"{others:,} of {self.rows:,} rows are variants or further rows of a product, and stay as they are"
            )

    def items(self, wanted: Any = None) -> Iterator[Item]:
        rows = enumerate(self._export.products())
        for number, row in rows if wanted is None else itertools.compress(rows, wanted):
            yield Item(number, row.label, self._export.marks(row), row)

    def take_input(self, ledger: Ledger) -> None:
        """Once the shop has imported a text, its next export has it. That makes it no text of the user's."""
        for item in self.items():
            entry, is_new = ledger[item.number], False
            for column in self.columns:
                cell, text = str(item.row.cells.get(column.name, "")), entry.texts.get(column.name) or Text()
                is_typed = digest(cell) != digest(text.original)
                if is_typed := is_typed and not (cell and _is_ours(cell, text)):
                    text.original = cell
                keeps = text.original and self._fields[column.name].settings.filled == "keep"
                if keeps and (is_typed or not text.result):
                    text.replace({"text": text.original, "method": "input"}, "input")
                    text.rules = 0
                elif text.author == "input" and not keeps and not (text.review and text.original):
                    text.replace({})
                    text.content, text.review = 0, ""
                if text != Text():
                    entry.texts[column.name], is_new = text, True
            if is_new:
                ledger[item.number] = entry

    def _values(self, row: ExportRow, entry: Entry, field: FieldColumn) -> tuple[dict[str, Any], str | None]:
        """Return the cells that a field reads: earlier fields as written, and the others as the user had them."""
        values, problem, order = dict(row.cells), row.problem(field.reads), list(self._fields)
        for name in filter(entry.texts.__contains__, field.reads):
            text, is_earlier = entry.texts[name], name in order[: order.index(field.name)]
            values[name] = text.text if is_earlier else text.original
            if is_earlier and not text.text:
                problem = problem or f"it needs {name}, which has failed"
        return values, problem

    def request(self, item: Item, entry: Entry, column: Column) -> Row | None:
        field, text = self._fields[column.name], entry.texts.get(column.name)
        values, problem = self._values(item.row, entry, field)
        row = field.row(values, item.number, item.row.place)
        if row is None and not problem:
            return None
        row = row or Row(item.number, {"keywords": []}, {}, item.row.place)
        row.problem = problem or row.problem
        if text and text.original and field.settings.filled == "revise" and not text.rejected:
            row.fields["revise"] = read_text(text.original, html=column.is_html).shown
        row.marks = item.marks.identity, *content_and_rules(row)
        return row

    def read_edits(self, path: str, reviewer: Reviewer) -> None:
        if path != self._out:
            reviewer.read(path)
            return
        ledger, done = reviewer.ledger, set[int]()
        by_content = decisions.Index(ledger.contents)
        with contextlib.closing(self._export.like(path)) as filled:
            for row in filled.products():
                identity, content, _ = filled.marks(row)
                same = reviewer.by_identity[identity] or by_content[content]  # a spreadsheet may have changed the id
                free = sorted(set(same) - done, key=lambda index: (ledger.contents[index] != content, index))
                if not free:
                    continue
                done.add(free[0])
                entry = ledger[free[0]]
                for column in (one for one in self.columns if one.name in entry.texts and one.name in row.cells):
                    cell, text = outputs.unescape_cell(str(row.cells[column.name])), entry.texts[column.name]
                    if not decisions.is_same(cell, text.original) and not _is_ours(cell, text):
                        decisions.take_edit(text, cell)
                        ledger[free[0]] = entry
                        reviewer.counts["edited"] += 1

    def header(self) -> Header:
        return Header(columns=list(_SHEET), has_fields=True)

    def _new_cells(self, row: ExportRow, entry: Entry) -> dict[str, str]:
        """A text that has failed leaves its cell as the input has it."""
        cells = {}
        for column in self.columns:
            text = entry.texts.get(column.name)
            if not text or not text.text or text.author == "input":
                continue
            given, cell = str(row.cells.get(column.name, "")), text.text
            if column.is_html and (text.author == "model" or not has_tags(cell)):
                if given and digest(read_text(given, html=True).shown) == digest(cell):
                    continue
                cell = html.escape(cell, quote=False).replace("\n", "<br>")
            if cell != given:
                cells[column.name] = cell
        return cells

    def _filled(self, ledger: Ledger) -> Iterator[tuple[ExportRow, dict[str, str]]]:
        entries = iter(ledger)
        for row, is_product in self._export.all_rows():
            yield row, self._new_cells(row, next(entries)) if is_product else {}

    def _sheet_rows(self, ledger: Ledger) -> Iterator[dict[str, Any]]:
        names = reviews.column_names(())
        for item, entry in zip(self.items(), ledger, strict=True):
            for column in (one for one in self.columns if one.name in entry.texts):
                text, row = entry.texts[column.name], self.request(item, entry, column)
                fields = (
                    row.fields | {"source": "\n".join(filter(None, [row.facts, row.fields.get("source")]))}
                    if row
                    else {}
                )
                own = {"id": item.id, "field": column.name, **reviews.cells(entry, column.name, names)}
                yield {**text.added, **fields, **text.result, **own}

    def _write_export(self, ledger: Ledger, file: IO[bytes], suffix: str) -> None:
        export = self._export
        added = [name for name in self._fields if name not in export.names]
        if self._original and export.source:
            rows = (
                (row.lines, {name: outputs.csv_cell(cell) for name, cell in cells.items()})
                for row, cells in self._filled(ledger)
            )
            splicing.splice(self._original, self._encoding, export.source, added, rows, file)
            return
        filled = (dict.fromkeys(added) | row.values | cells for row, cells in self._filled(ledger))
        is_marked = export.paths[0].lower().endswith(".xlsx") or has_byte_order_mark(export.paths[0])
        names, schema = [*export.names, *added], export.schema(self._out)
        outputs.write_rows(file, suffix, filled, names, schema, byte_order_mark=is_marked, is_export=True)

    def write(self, ledger: Ledger, before_replacing: Callable[[], None]) -> dict[str, Any]:
        sheet, names = review_sheet(self._out), [*_SHEET, *added_columns(ledger, _SHEET)]
        with storage.writing(sheet) as sheet_file, outputs.writing(self._out) as (file, suffix):
            outputs.write_rows(sheet_file, ".csv", self._sheet_rows(ledger), names, pa.schema([]), byte_order_mark=True)
            self._write_export(ledger, file, suffix)
            before_replacing()
        return {
            "digest": outputs.digest(self._out),
            "review_sheet": storage.name(sheet),
            "review_digest": storage.file_digest(sheet),
        }
