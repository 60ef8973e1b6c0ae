"""`evaluate`, `review`, and the two `ballot` commands."""

import json
from collections import Counter
from typing import Annotated

import typer

from keystitch.commands.options import AsJson, Assignments, Overwrite, RecipeName, given, logged


def evaluate(
    outputs: Annotated[
        list[str], typer.Argument(metavar="OUTPUT...", help="Outputs of generate; several are compared.")
    ],
    as_json: AsJson = False,
    report: Annotated[str | None, typer.Option(metavar="FILE.html", help="Also write a self-contained report.")] = None,
    language_model: Annotated[str | None, typer.Option(help="For perplexity, or none. [default: gpt2]")] = None,
    task: Annotated[str | None, typer.Option(help="Whose metrics to report. [default: that of the output]")] = None,
    judge: Annotated[str | None, typer.Option(help="For UC and LC: a spaCy folder, or stanza:LANGUAGE.")] = None,
    recipe: RecipeName = None,
    assignments: Assignments = None,
) -> None:
    """Score outputs: satisfaction, length, BLEU, NIST, METEOR, entropy and perplexity, or a relation task's metrics."""
    with logged():
        from keystitch import api
        from keystitch.evaluation import scoring
        from keystitch.files.recipes import load_recipe
        from keystitch.runtime import console

        fluency = {"language_model": None} if language_model == "none" else given(language_model=language_model)
        settings = load_recipe(recipe, assignments or (), given(task=task, evaluate=fluency | given(judge=judge)))
        evaluation = api.evaluate(outputs, recipe=settings, report=report)
        if as_json:
            print(json.dumps(evaluation), file=console.stdout())
        else:
            scoring.show(evaluation)


def review(
    output: Annotated[str, typer.Argument(help="An output of generate.")],
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="The page. [default: NAME.review.html, beside the output]")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Most rows on the page. [default: 20000]")] = None,
) -> None:
    """Write one HTML page on which people approve, reject and edit texts, starting with failed and doubtful ones."""
    with logged():
        from keystitch.runtime import console
        from keystitch.workflows.review import MOST_ROWS, write_review

        page, found = write_review(output, report, rows or MOST_ROWS)
        counts = Counter(item["status"] for item in found.items)
        statuses = f"{counts['failed']:,} failed, {counts['doubtful']:,} doubtful and {counts['passed']:,} passed"
        share = f", out of {found.rows:,} rows" if found.rows > len(found.items) else ""
        print(f"{page}: {statuses}{share}. Open it in a browser.", file=console.stdout())


def export(
    first: Annotated[str, typer.Argument(help="An output of generate.")],
    second: Annotated[str, typer.Argument(help="Another, for the same requests.")],
    out: Annotated[str, typer.Option(metavar="SHEET.csv", help="The sheet; its key is written beside it.")],
    items: Annotated[int, typer.Option(min=1, help="Most pairs on the sheet.")] = 300,
    seed: Annotated[int, typer.Option(help="Fixes the sample and the sides. Keep it from the raters.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write a blind, shuffled A/B sheet."""
    from keystitch import storage
    from keystitch.evaluation import ballots
    from keystitch.evaluation.systems import read_system
    from keystitch.runtime import console

    count = ballots.export(
        read_system(first), read_system(second), storage.absolute(out), items, seed, overwrite=overwrite
    )
    lines = [
        f"{out}: {count} pairs. Give each rater a copy, and keep {ballots.key_path(out)} from them.",
        "They answer A, B or neutral in three columns:",
        *(f"  {name}: {question}" for name, question in ballots.QUESTIONS.items()),
    ]
    print("\n".join(lines), file=console.stdout())


def tally(
    key: Annotated[str, typer.Argument(help="The .key.json file that export wrote.")],
    sheets: Annotated[list[str], typer.Argument(metavar="SHEET...", help="Filled sheets, one per rater.")],
    as_json: AsJson = False,
) -> None:
    """Count the votes on filled sheets, with the raters' agreement."""
    from rich.box import SIMPLE_HEAD
    from rich.table import Table

    from keystitch.evaluation import ballots
    from keystitch.runtime import console

    result = ballots.tally(key, sheets)
    if as_json:
        print(json.dumps(result), file=console.stdout())
        return
    first, second = result["systems"]
    table = Table(f"Raters: {result['raters']}", first, "Neutral", second, "Votes", "Fleiss' kappa", box=SIMPLE_HEAD)
    for name, row in result["questions"].items():
        shares = (f"{row[side]:.1f}%" if row["votes"] else "" for side in ("first", "neutral", "second"))
        table.add_row(
            name, *shares, str(row["votes"]), "" if row["fleiss_kappa"] is None else f"{row['fleiss_kappa']:.2f}"
        )
    console.results().print(table)
