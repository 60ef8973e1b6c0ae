"""The options that several benchmarks share. A benchmark's parameters are its command line."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import typer

from keystitch.errors import KeystitchError

#: The benchmarks that compare searches or speeds take this model, since the default one would need hours on a CPU.
SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ROWS = typer.Option(min=1, help="How many rows to take of each data set.")

Rows = Annotated[int, _ROWS]
OptionalRows = Annotated[int | None, _ROWS]
Turns = Annotated[int, typer.Option(min=1, help="Each time is the median of this many turns.")]
Split = Annotated[Literal["even", "odd"], typer.Option(help="Figures come from even rows. Odd rows are for tuning.")]
Show = Annotated[bool, typer.Option("--show", help="Print the texts.")]
ChatModel = Annotated[str, typer.Option(help="A chat model's hub name or folder.")]
Corpus = Annotated[str, typer.Option(help="The corpus to read.")]
Cache = Annotated[str, typer.Option(help="Where prepared data and trained models are kept between runs.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting: decode.precision=int8.")
]


def run(benchmark: Callable[..., None], arguments: Sequence[str], program: str) -> None:
    """Parse the arguments, run the benchmark and exit."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(benchmark)
    try:
        app(list(arguments), prog_name=program)
    except (KeystitchError, OSError) as error:
        sys.exit(f"error: {error}")
