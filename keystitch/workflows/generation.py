"""From a recipe and a model's name to a configuration, and from there to a finished output."""

from collections.abc import Mapping, Sequence
from typing import Any

from keystitch.config.recipe import Recipe
from keystitch.files import summaries
from keystitch.files.requests import Columns, find_requests
from keystitch.models.decoding import GenerationConfig
from keystitch.models.served import ServerConfig
from keystitch.runtime import mlflow_client, tracking
from keystitch.workflows import stages


def configure(
    recipe: Recipe, model: str | None, method: str | None, flags: Mapping[str, Any], columns: Columns
) -> GenerationConfig:
    """Choose the server that the recipe names, or else weights. `flags` overrule its settings for any one method."""
    with mlflow_client.using(recipe.tracking.uri):
        return (ServerConfig if recipe.server.url else GenerationConfig).for_recipe(
            model, method, recipe, flags, columns
        )


def generate_files(
    recipe: Recipe,
    requests: Sequence[str],
    out: str,
    model: str | None,
    method: str | None,
    flags: Mapping[str, Any],
    columns: Columns,
    *,
    overwrite: bool,
    retry_failed: bool,
) -> summaries.Summary:
    from keystitch.inference.bulk import job as bulk

    stated = [recipe.decode, *(changes.decode for changes in recipe.by_method.values())]
    named = [entry for one in stated for entry in (*(one.examples or ()), *one.model_dump()["avoid_file"])]
    bulk.protect_inputs(out, find_requests(entry for entry in named if isinstance(entry, str)))
    decoding = configure(recipe, model if overwrite else bulk.pinned_version(model, out), method, flags, columns)
    with mlflow_client.using(recipe.tracking.uri), tracking.parent_run(recipe.tracking, recipe.name, None) as parent:
        how = {"overwrite": overwrite, "retry_failed": retry_failed}
        return stages.generate(parent, recipe, requests, out, decoding, columns=columns, **how)
