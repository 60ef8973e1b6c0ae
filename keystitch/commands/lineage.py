"""`lineage`."""

import json
from typing import Annotated

import typer

from keystitch.commands.options import AsJson, Assignments, RecipeName, logged


def lineage(
    target: Annotated[
        str, typer.Argument(help="An output, a row's `model` cell, a model folder or models:/NAME@ALIAS.")
    ],
    recipe: RecipeName = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Trace an output back to its model version, training run, data set and corpus files, in MLflow."""
    from keystitch.files.recipes import load_recipe
    from keystitch.runtime import console
    from keystitch.workflows.lineage import describe, trace

    with logged():
        found, unknown = trace(target, load_recipe(recipe, assignments or ()).tracking)
    for model in unknown:
        console.warn(f"{model} wrote some of the rows, and is not registered in this store")
    blocks = ("\n".join(describe(one)) for one in found)
    print(json.dumps(found) if as_json else "\n\n".join(blocks), file=console.stdout())
