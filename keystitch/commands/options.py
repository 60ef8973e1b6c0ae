"""Options and habits that several commands share."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from keystitch.errors import KeystitchError, UsageError

RecipeArgument = Annotated[str, typer.Argument(help="A shipped recipe's name, or a YAML file.")]
RecipeName = Annotated[str | None, typer.Option("--recipe", help="A shipped recipe's name, or a YAML file.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe setting: train.max_steps=100.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an output that has other inputs or settings.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="An OpenAI-compatible server that has --model."),
]
MaxCalls = Annotated[int | None, typer.Option(help="Stop after this many calls to it. The same command goes on.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Encoding = Annotated[str | None, typer.Option(help="Of text files, where the guess is wrong: cp1250, cp1251.")]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD=NAME", help="Read a field from a column. pass=NAME says that a column is your own."),
]
KeywordsColumns = Annotated[list[str] | None, typer.Option(help="A column with keywords; may be repeated.")]
Order = Annotated[str | None, typer.Option(help="fixed or free, for rows that do not say.")]

_KEPT_LOGS = 50


def given(**options: Any) -> dict[str, Any]:
    """The options that were typed."""
    return {name: value for name, value in options.items() if value is not None and value != {}}


@contextlib.contextmanager
def logged() -> Iterator[None]:
    """Keep the libraries' chatter out of the terminal, and say where it is when something unforeseen fails."""
    from keystitch.runtime import console
    from keystitch.storage import cache

    folder = cache.cache_folder() / "logs"
    log = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError:  # a read-only home, as in many containers
        import tempfile

        log = Path(tempfile.gettempdir()) / f"keystitch-{log.name}"
    try:
        with console.chatter_to(log):
            yield
    except Exception as error:
        if not isinstance(error, UsageError | OSError | typer.Exit) and log.stat().st_size:
            if isinstance(error, KeystitchError):
                raise KeystitchError(f"{error} (log: {log})") from error
            error.add_note(f"The libraries' log is {log}")
        raise
    finally:
        with contextlib.suppress(OSError):
            for old in [log] if not log.stat().st_size else sorted(folder.glob("*.log"))[:-_KEPT_LOGS]:
                old.unlink()


def exit_on_errors(summary: Mapping[str, Any], max_error_rate: float) -> None:
    from keystitch.runtime import console

    if revisions := summary.get("revisions"):
        console.say(f"texts that failed verification and were written again: {revisions:,}")
    if summary["failed"]:
        causes = ", ".join(f"{code} {count:,}" for code, count in summary["errors"].items())
        failed = f"{summary['failed']:,} of {summary['rows']:,} rows failed ({causes})"
        console.warn(f"{failed}. The first is {summary['first_error']}")
    if summary["failed"] / summary["rows"] > max_error_rate:
        raise typer.Exit(3)
