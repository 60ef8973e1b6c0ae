"""Every check that needs no work. A run makes them before its first stage, and a dry run makes them alone."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from keystitch import storage
from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS, Method, trained_as
from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError, first_line
from keystitch.files import notices
from keystitch.files.requests import Columns, find_requests, read_rows
from keystitch.models import bundle, loading, registry
from keystitch.models.bundle import Bundle
from keystitch.models.decoding import GenerationConfig
from keystitch.pipelines import job, placement, sampling
from keystitch.runtime import cluster, credentials, mlflow_client, tracking
from keystitch.runtime.cluster import Resources
from keystitch.storage import claims, threads
from keystitch.workflows import stages
from keystitch.workflows.resources import check_resources, own_resources

_ANSWER_SECONDS = 15
_CHECKED_REQUESTS = 200


def check_recipe(recipe: Recipe) -> None:
    """Check what only `run` needs of a recipe."""
    if recipe.tracking.enabled:
        registry.check_alias(recipe.tracking.alias)
    if not recipe.generate.requests and not recipe.prepare.test:
        raise UsageError("prepare.test is 0, so there is nothing to generate. Raise it, or set generate.requests.")
    if not recipe.generate.requests and recipe.decode.template:
        raise UsageError("decode.template: the test split has no columns of yours to fill it. Set generate.requests.")


def check_corpus(recipe: Recipe, out: str) -> list[str]:
    """Return the files that were opened."""
    with notices.sent_to(lambda message: None):  # the stage gives these warnings
        stages.check_corpus(recipe, out)
        paths = sampling.files_of(recipe)[: job.CHECKED_FILES]
    for method in recipe.methods:
        job.data_settings(recipe.model_copy(update={"method": method}))
    sampling.check_columns(recipe, paths)
    return paths


def check_model(recipe: Recipe, *, weights: bool = True) -> Bundle | None:
    """Return the model that training starts from. Without `weights`, a hub model's are not downloaded."""
    from keystitch.models import networks
    from keystitch.training import packing, parts

    with mlflow_client.using(recipe.tracking.uri):
        parts.borrowed(recipe)
        start = loading.resolve(recipe.model.pretrained, weights=weights) if recipe.model.pretrained else None
    if start is None:
        if recipe.model.lora_rank:
            raise UsageError("model.lora_rank: an adapter needs model.pretrained")
        return None
    config = networks.read_config(folder := networks.weights_folder(start))
    networks.tokenizer_json(folder)
    if (weights or start.reference == str(folder)) and not any(folder.glob("*.safetensors")):
        raise UsageError(f"{start.reference}: no safetensors weights. Pickled ones are never loaded; convert them.")
    for settings in map(recipe.train_settings, recipe.methods):
        if settings.pack:
            packing.check_packable(config, settings)
    return start


def planned_decoding(recipe: Recipe, method: Method) -> GenerationConfig:
    """Apply the recipe's decode settings to a description of the model that it is yet to train."""
    # Whether it takes instructions depends on its corpus, so generating may still refuse them.
    shown = bundle.TrainedWith(length_hints=recipe.prepare.length_hint_share > 0, instruction=True)
    description = bundle.ModelDescription(
        format_version=bundle.FORMAT_VERSION, method=method, task=recipe.task, parts={}, tags={}, trained_with=shown
    )
    if recipe.model.datastore_sentences:
        description["datastore"] = {"sentences": 0, "bytes": 0, "network_fingerprint": ""}
    defaults = DecodeSettings.model_validate(METHODS[method].defaults)
    planned = GenerationConfig(Bundle(recipe.name, Path(), description), method, defaults)
    with mlflow_client.using(recipe.tracking.uri):
        return planned.changed(recipe.decode_changes(method))


def check_decoding(recipe: Recipe, requests: Sequence[str]) -> None:
    """Check the decode settings of every method, and the first rows of the request files."""
    with notices.sent_to(lambda message: None):  # the stage gives these warnings
        decodings = [planned_decoding(recipe, method) for method in recipe.methods]
        for path in find_requests(requests)[: job.CHECKED_FILES]:
            list(itertools.islice(read_rows([path], decodings[0].columns(Columns())), _CHECKED_REQUESTS))


@contextlib.contextmanager
def probe(folder: str) -> Iterator[str]:
    """Check that `folder` can be written, with a file that lasts for the block. No folder is made."""
    nearest = folder
    while storage.is_local(nearest) and not storage.exists(nearest):
        nearest = os.path.dirname(nearest)
    if storage.exists(nearest) and not storage.is_folder(nearest):
        raise UsageError(f"{nearest}: is a file, and this command writes a folder")
    path = storage.join(nearest, f".{uuid.uuid4().hex}.partial")
    try:
        storage.write_bytes(path, b"")
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written ({error.strerror or first_line(error)})") from error
    try:
        yield path
    finally:
        storage.remove(path)


def check_tracking(recipe: Recipe) -> None:
    """Check the store that the recipe or the environment names. Neither a store nor an experiment is created."""
    if not recipe.tracking.enabled or not (uri := tracking.configured_uri(recipe.tracking)):
        return
    if uri.startswith("sqlite:///") and not os.path.exists(path := uri.removeprefix("sqlite:///").partition("?")[0]):
        with probe(os.path.dirname(storage.absolute(path))):
            return
    name = recipe.tracking.experiment
    try:
        store = mlflow_client.client(uri)
        found = threads.within(_ANSWER_SECONDS, lambda: store.get_experiment_by_name(name))
    except Exception as error:  # each kind of store raises its own
        cause = credentials.hidden(first_line(error))[:300]
        raise UsageError(f"{credentials.hidden(uri)}: MLflow cannot be used there ({cause})") from error
    if found and found.lifecycle_stage == "deleted":
        raise UsageError(f"tracking.experiment: {name!r} is deleted in MLflow. Restore it, or choose another name.")


def _is_trained(recipe: Recipe, out: str) -> bool:
    """Tell whether `run` would keep every model that `out` has."""
    from keystitch.training import job as training

    for method in [recipe.method] if recipe.has_one_model else recipe.methods:
        own = recipe.model_copy(update={"method": method})
        base = out if recipe.has_one_model else storage.join(out, trained_as(method))
        data = job.finished(own, storage.join(base, "data"))
        with mlflow_client.using(recipe.tracking.uri):
            if not data or not training.is_finished(own, data, storage.join(base, "model")):
                return False
    return True


class Checked(NamedTuple):
    start: Bundle | None
    resources: Resources


def check(
    recipe: Recipe,
    stage: str,
    out: str,
    beam_options: Sequence[str],
    *,
    weights: bool = True,
    on: Resources | None = None,
    has_champion: bool = False,
) -> Checked:
    """Check a `run` or a `retrain`, the quickest things first. Call it inside a `cluster.session`.

    `on` are the resources of a cluster that the job is to be submitted to. Its nodes are then not asked.
    With `has_champion`, training may start from that, so that the recipe's own model need not be there any more.
    """
    if stage == "run":
        check_recipe(recipe)
    paths = check_corpus(recipe, out)
    check_decoding(recipe, recipe.generate.requests if stage == "run" else ())
    with probe(out) as written:
        if (owner := (claims.recorded(out) or {}).get("stage", stage)) != stage:
            raise UsageError(f"{out}: holds the output of `keystitch {owner}`. Choose another folder.")
        check_tracking(recipe)
        if on is None and cluster.external_address(recipe.ray_address):
            cluster.check_shared(recipe.ray_address, out, written)
            on = cluster.resources()
    placement.check([*recipe.beam_options, *beam_options], paths)
    resources = on or own_resources()
    try:
        check_resources(recipe, resources)
    except UsageError:
        if stage != "run" or not _is_trained(recipe, out):
            raise
        check_resources(recipe, resources, trains=False)  # a model that stays needs no GPU
    continues = has_champion and recipe.retrain.start == "champion"
    return Checked(None if continues else check_model(recipe, weights=weights), resources)
