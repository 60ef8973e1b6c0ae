"""The tree of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from keystitch import __version__
from keystitch.commands import check, distil, evaluate, export, generate, jobs, lineage, retrain, stages, status

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
command: Callable[..., None]
for command in (stages.run, stages.prepare, stages.train, generate.generate, check.check, evaluate.evaluate):
    app.command()(command)
for command in (status.status, evaluate.review, lineage.lineage):
    app.command()(command)
for command in (
    export.export,
    distil.distil,
    stages.recipes,
    jobs.submit,
    retrain.retrain,
    retrain.promote,
    retrain.rollback,
    retrain.schedule,
):
    app.command()(command)

job = typer.Typer(help="Watch and stop submitted jobs.", rich_markup_mode=None)
for command in (jobs.status, jobs.logs, jobs.stop):
    job.command()(command)
app.add_typer(job, name="job")

ballot = typer.Typer(help="Blind A/B evaluation of two outputs by people.", rich_markup_mode=None)
ballot.command()(evaluate.export)
ballot.command()(evaluate.tally)
app.add_typer(ballot, name="ballot")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"keystitch {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Keywords in, fluent text that is guaranteed to contain them out.

    Try: keystitch generate -k doctor -k Sunday -k hospital
    """
