"""`check`: checking anyone's texts against their constraints."""

from collections import Counter
from typing import Annotated

import typer

from keystitch.commands.constraint_flags import ConstraintFlags, with_constraint_flags
from keystitch.commands.options import (
    ColumnNames,
    Encoding,
    KeywordsColumns,
    RecipeName,
    given,
    logged,
)
from keystitch.errors import UsageError


@with_constraint_flags
def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Texts to check, or - for standard input.")],
    text_column: Annotated[str, typer.Option(help="The column with the texts.")] = "text",
    keywords: Annotated[list[str] | None, typer.Option("-k", "--keyword", help="For rows that have none.")] = None,
    *,
    rules: ConstraintFlags,
    html: Annotated[bool, typer.Option("--html", help="Check each text as a browser shows it.")] = False,
    recipe: RecipeName = None,
    column: ColumnNames = None,
    keywords_column: KeywordsColumns = None,
    separator: Annotated[str | None, typer.Option(help="What parts the keywords in a cell.")] = None,
    encoding: Encoding = None,
    max_error_rate: Annotated[float, typer.Option(min=0, max=1, help="Exit with 3 above this share of failures.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row's verdict, as JSON Lines.")] = False,
) -> None:
    """Check texts against their keywords and other constraints, whoever wrote them.

    Prints each rule that a text breaks, and a summary. A line of a plain text file is a text. With a recipe that
    has `fields`, each of their columns is checked against its own rules.
    """
    from keystitch.files import notices, outputs
    from keystitch.files.cells import alternatives
    from keystitch.files.requests import Columns
    from keystitch.runtime import console
    from keystitch.workflows.checking import check_files

    defaults = rules.defaults | given(keywords=list(map(alternatives, keywords or ())) or None)
    columns = Columns.from_options(
        column or (), keywords_column or (), separator=separator, encoding=encoding, defaults=defaults
    )
    total, failed, broken = 0, 0, Counter[str]()
    with logged(), notices.sent_to(console.warn):
        for verdict in check_files(files, text_column, columns, rules.settings, recipe=recipe, html=html):
            total, failed = total + 1, failed + (not verdict["satisfied"])
            broken.update(dict.fromkeys((one["rule"] for one in verdict["violations"]), 1))
            if as_json:
                print(outputs.as_json(verdict), file=console.stdout())
            for one in () if as_json else verdict["violations"]:
                at = " at {}-{}".format(*one["span"]) if one["span"] else ""
                line = f"{verdict['place']}: {one['rule']}{at}: {one['message']}"
                print(console.printable(line), file=console.stdout())
    if not total:
        raise UsageError(f"{', '.join(files)}: no texts in it")
    by_rule = ", ".join(f"{rule} {count:,}" for rule, count in broken.most_common())
    summary = f"{total - failed:,} of {total:,} texts keep their constraints" + f". Failed: {by_rule}" * bool(failed)
    print(summary, file=console.stderr() if as_json else console.stdout())
    if failed / total > max_error_rate:
        raise typer.Exit(3)
