"""`status`."""

import json
from typing import Annotated

import typer

from keystitch.commands.options import AsJson


def status(out: Annotated[str, typer.Argument(help="The --out of a generate job.")], as_json: AsJson = False) -> None:
    """Show a running, stopped or finished job: rows done, failures by cause, rate, tokens and time left."""
    from keystitch.runtime import console
    from keystitch.workflows.status import describe, read_status

    found = read_status(out)
    print(json.dumps(found) if as_json else "\n".join(describe(found)), file=console.stdout())
