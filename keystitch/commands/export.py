"""`export`: a model for other tools."""

from typing import Annotated

import typer

from keystitch.commands.options import logged


def export(
    model: Annotated[str, typer.Argument(help="A folder, hub name, URI, starter, starter-chat or models:/name@alias.")],
    out: Annotated[str, typer.Option(help="The folder or URI to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model's files in --out.")] = False,
) -> None:
    """Write a model as a plain Transformers folder.

    An adapter is merged in. The folder has the tokenizer, the chat template and a model card, and vLLM can serve it.
    """
    with logged():
        from keystitch.models import export as exporting
        from keystitch.models import loading
        from keystitch.runtime import console

        names = exporting.export(loading.resolve(model), out, overwrite=overwrite)
        print(f"{out}: {', '.join(names)}", file=console.stdout())
