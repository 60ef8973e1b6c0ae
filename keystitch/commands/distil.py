"""`distil`."""

import shlex
from typing import Annotated

import typer

from keystitch.commands.options import (
    Assignments,
    ColumnNames,
    Encoding,
    KeywordsColumns,
    MaxCalls,
    Order,
    exit_on_errors,
    given,
    logged,
)
from keystitch.errors import UsageError


def distil(
    context: typer.Context,
    requests: Annotated[list[str], typer.Argument(metavar="REQUESTS...", help="Request files, as for generate.")],
    out: Annotated[str, typer.Option(help="Folder for the answers, the model, the report and the MLflow store.")],
    teacher: Annotated[str | None, typer.Option(help="The model that answers. [default: that of generate]")] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server that has --teacher.")
    ] = None,
    max_calls: MaxCalls = None,
    student: Annotated[str | None, typer.Option(help="The model that learns. [default: model.pretrained]")] = None,
    instruction: Annotated[str | None, typer.Option(help="What to write, for rows that do not say.")] = None,
    template: Annotated[str | None, typer.Option(help="Each row's instruction, from its columns.")] = None,
    order: Order = None,
    column: ColumnNames = None,
    keywords_column: KeywordsColumns = None,
    encoding: Encoding = None,
    recipe: Annotated[str, typer.Option(help="A shipped recipe's name, or a YAML file.")] = "distil",
    assignments: Assignments = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a teacher's answers that have other requests or settings.")
    ] = False,
) -> None:
    """Train a small model on a larger one's answers to your requests.

    The same command resumes. Options after -- go to Beam.
    """
    if order not in (None, "fixed", "free"):
        raise UsageError(f"--order {order}: it is fixed or free")
    with logged():
        from keystitch import storage
        from keystitch.evaluation import comparison
        from keystitch.files.recipes import load_recipe
        from keystitch.files.requests import Columns
        from keystitch.runtime import console
        from keystitch.workflows import distillation, run

        changes = given(
            distil=given(teacher=teacher),
            server=given(url=server, max_calls=max_calls),
            model=given(pretrained=student),
            decode=given(instruction=instruction, template=template),
        )
        settings = load_recipe(recipe, assignments or (), changes)
        columns = Columns.from_options(
            column or (), keywords_column or (), encoding=encoding, defaults=given(order=order)
        )
        outcome = distillation.distil(settings, requests, out, columns, context.obj or (), overwrite=overwrite)
        dropped = ", ".join(f"{count:,} {why.replace('_', ' ')}" for why, count in outcome.selection["dropped"].items())
        print(f"{out}: kept {outcome.selection['kept']:,} of the teacher's texts; {dropped}", file=console.stdout())
        comparison.show(outcome.comparison, "On the held-out requests")
        again = ["keystitch", "generate", *requests, "--model", outcome.model]
        again += [f"--{name}={value}" for name, value in given(template=settings.decode.template, order=order).items()]
        again += [
            *(f"--column={one}" for one in column or ()),
            *(f"--keywords-column={one}" for one in keywords_column or ()),
        ]
        lines = given(Report=storage.join(out, run.REPORT), Generate=shlex.join(again), MLflow=outcome.viewer)
        for label, line in lines.items():
            print(f"{label + ':':<10}{line}", file=console.stdout())
        if summary := outcome.comparison.systems[0].summary:
            exit_on_errors(summary, settings.generate.max_error_rate)
