"""From a recipe and a model's name to a configuration, and from there to a finished output."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError
from keystitch.files import summaries
from keystitch.files.requests import Columns, find_requests
from keystitch.models.decoding import GenerationConfig
from keystitch.models.served import ServerConfig
from keystitch.runtime import cluster, mlflow_client, tracking
from keystitch.workflows import resources, stages


def configure(
    recipe: Recipe, model: str | None, method: str | None, flags: Mapping[str, Any], columns: Columns
) -> GenerationConfig:
    """Choose the server that the recipe names, or else weights. `flags` overrule its settings for any one method."""
    with mlflow_client.using(recipe.tracking.uri):
        return (ServerConfig if recipe.server.url else GenerationConfig).for_recipe(
            model, method, recipe, flags, columns
        )


def _configured(
    recipe: Recipe, out: str, model: str | None, method: str | None, flags: Mapping[str, Any], columns: Columns
) -> GenerationConfig:
    from keystitch.inference.bulk import job as bulk

    stated = [recipe.decode, *(changes.decode for changes in recipe.by_method.values())]
    named = [entry for one in stated for entry in (*(one.examples or ()), *one.model_dump()["avoid_file"])]
    bulk.protect_inputs(out, find_requests(entry for entry in named if isinstance(entry, str)))
    return configure(recipe, model, method, flags, columns)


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
    update: bool = False,
    reviews: Sequence[str] = (),
) -> summaries.Summary:
    """Write `out`, or with `update` bring it up to date. `reviews` are further files of decisions for that."""
    from keystitch.inference.bulk import job as bulk
    from keystitch.inference.bulk import update_job

    if (update and overwrite) or (reviews and not update):
        raise UsageError("--reviews needs --update, and that keeps what --overwrite would replace")
    if overwrite:
        resources.check_can_generate(recipe)
    # An update keeps no shards to reopen, and it retries the failed rows anyway.
    update = update or (retry_failed and (bool(recipe.fields) or bulk.is_updated(out)))
    model = model if overwrite or update else bulk.pinned_version(model, out)
    decoding = _configured(recipe, out, model, method, flags, columns)
    with (
        mlflow_client.using(recipe.tracking.uri),
        tracking.parent_run(recipe.tracking, recipe.name, None) as parent,
        parent.child("generate") as run,
        cluster.session(),  # one Ray serves all of the job's batches
    ):
        if update or recipe.fields:
            options = update_job.UpdateOptions(find_requests(reviews)) if update else None
            summary = update_job.update(requests, out, decoding, recipe, columns, options, overwrite=overwrite)
            assert summary
        else:
            summary = bulk.generate(
                requests,
                out,
                decoding,
                recipe.generate,
                columns=columns,
                ray_address=recipe.ray_address,
                overwrite=overwrite,
                retry_failed=retry_failed,
                near_duplicates=recipe.near_duplicates,
            )
        stages.log_output(run, recipe, requests, out, summary, decoding)
    return summary


def preview_update(
    recipe: Recipe,
    requests: Sequence[str],
    out: str,
    model: str | None,
    method: str | None,
    flags: Mapping[str, Any],
    columns: Columns,
    reviews: Sequence[str],
    on_text: Callable[[str], None],
) -> None:
    """Tell `on_text` of each text that an update would write, and why."""
    from keystitch.inference.bulk import update_job

    decoding = _configured(recipe, out, model, method, flags, columns)
    update_job.update(
        requests, out, decoding, recipe, columns, update_job.UpdateOptions(find_requests(reviews), on_text)
    )
