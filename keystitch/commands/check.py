"""`check`: holding anyone's texts to their constraints."""

import contextlib
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keystitch.commands.options import (
    Capitalise,
    ColumnNames,
    Encoding,
    EndsWith,
    Grounded,
    Inflect,
    KeywordsColumns,
    NoFigures,
    Order,
    StartsWith,
    given,
)
from keystitch.errors import RowError, UsageError

if TYPE_CHECKING:
    from keystitch.files.requests import Columns

_ForOthers = Annotated[int | None, typer.Option(min=0, help="For rows that do not say.")]


@contextlib.contextmanager
def _files(name: str) -> Iterator[list[str]]:
    from keystitch.files.records import data_files

    if name != "-":
        yield data_files([name])
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        yield [copy.name]


def _verdicts(name: str, text_column: str, columns: "Columns", settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from keystitch.files import notices, texts
    from keystitch.runtime import console
    from keystitch.text import checking

    summary = texts.finished_summary(name) if name != "-" else None
    allowed = texts.allowed_forms(summary)
    with notices.sent_to(console.warn), _files(name) as paths:
        for row, text in texts.read_texts(paths, text_column, columns, summary):
            try:
                if row.problem:
                    raise RowError("invalid_request", row.problem)
                verdict = checking.verdict(row.fields, text, settings | allowed)
            except RowError as error:
                problem = {"rule": error.code, "message": str(error), "span": None}
                verdict = {"satisfied": False, "spans": None, "violations": [problem]}
            shown = "standard input" if name == "-" else name
            yield {"id": row.fields["id"], "place": row.place.replace(paths[0], shown, len(paths) == 1), **verdict}


def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Texts to check, or - for standard input.")],
    text_column: Annotated[str, typer.Option(help="The column with the texts.")] = "text",
    keywords: Annotated[list[str] | None, typer.Option("-k", "--keyword", help="For rows that have none.")] = None,
    order: Order = None,
    min_words: _ForOthers = None,
    max_words: _ForOthers = None,
    max_chars: _ForOthers = None,
    min_sentences: _ForOthers = None,
    max_sentences: _ForOthers = None,
    starts_with: StartsWith = None,
    ends_with: EndsWith = None,
    avoid: Annotated[list[str] | None, typer.Option(help="A word or phrase that no text may have.")] = None,
    inflect: Inflect = False,
    capitalise: Capitalise = False,
    grounded: Grounded = False,
    no_figures: NoFigures = False,
    column: ColumnNames = None,
    keywords_column: KeywordsColumns = None,
    separator: Annotated[str | None, typer.Option(help="What parts the keywords in a cell.")] = None,
    encoding: Encoding = None,
    max_error_rate: Annotated[float, typer.Option(min=0, max=1, help="Exit with 3 above this share of failures.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row's verdict, as JSON Lines.")] = False,
) -> None:
    """Hold texts to their keywords and other constraints, whoever wrote them.

    Prints each rule that a text breaks, and a summary. A line of a plain text file is a text.
    """
    from keystitch.files import outputs
    from keystitch.files.cells import alternatives
    from keystitch.files.requests import Columns
    from keystitch.text.request import read_field

    defaults = given(keywords=list(map(alternatives, keywords or ())) or None, order=order, max_chars=max_chars)
    defaults |= given(min_words=min_words, max_words=max_words, starts_with=starts_with, ends_with=ends_with)
    defaults |= given(min_sentences=min_sentences, max_sentences=max_sentences)
    try:
        for name in defaults:
            read_field(defaults, name)
        settings = {"avoid": read_field({"avoid": avoid}, "avoid") or (), "inflect": inflect, "capitalise": capitalise}
    except RowError as error:
        raise UsageError(str(error)) from None
    settings |= {"grounded": grounded, "no_figures": no_figures}
    columns = Columns.from_options(
        column or (), keywords_column or (), separator=separator, encoding=encoding, defaults=defaults
    )
    total, failed, rules = 0, 0, Counter[str]()
    for verdict in (one for name in files for one in _verdicts(name, text_column, columns, settings)):
        total, failed = total + 1, failed + (not verdict["satisfied"])
        rules.update(dict.fromkeys((one["rule"] for one in verdict["violations"]), 1))
        if as_json:
            print(outputs.as_json(verdict))
        for one in () if as_json else verdict["violations"]:
            at = " at {}-{}".format(*one["span"]) if one["span"] else ""
            print(f"{verdict['place']}: {one['rule']}{at}: {one['message']}")
    if not total:
        raise UsageError(f"{', '.join(files)}: no texts in it")
    by_rule = ", ".join(f"{rule} {count:,}" for rule, count in rules.most_common())
    summary = f"{total - failed:,} of {total:,} texts keep their constraints" + f". Failed: {by_rule}" * bool(failed)
    print(summary, file=sys.stderr if as_json else sys.stdout)
    if failed / total > max_error_rate:
        raise typer.Exit(3)
