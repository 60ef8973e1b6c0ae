"""The training job: checks the settings, claims the output, starts the workers and follows them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.config.methods import RELATION_METHOD, trained_as
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.train import EncoderSettings
from keystitch.errors import UsageError
from keystitch.files.dataset import Dataset
from keystitch.models import bundle, loading
from keystitch.models.datastore import FILE as DATASTORE
from keystitch.runtime import cluster, console
from keystitch.storage import claims, threads
from keystitch.training import datastore, parts
from keystitch.training.parts import GENERATOR, Part

#: These decide where and how safely a run goes, not what it learns, so they may change on resuming.
_PLACEMENT = {
    *("engine", "workers", "accumulation", "device", "sharding", "activation_checkpointing"),
    *("max_failures", "checkpoint_every_steps"),
}
_OWNED = (bundle.FILE, "checkpoints", "generator", "adapter", "token_counts.safetensors", bundle.HISTORY, DATASTORE)
_OWNED_WITH_AUXILIARY = (*_OWNED, "tagger.safetensors", "identifier", "guide", "predictor", "classifier")

Point = dict[str, float]


def for_data(recipe: Recipe, data: Dataset) -> Recipe:
    """The recipe as it applies to the task and the method that `data` was prepared for."""
    prepared = data.manifest["settings"]["method"]
    method = recipe.method if trained_as(recipe.method) == prepared else prepared
    if TASKS[data.task].has_relations and not TASKS[recipe.task].has_relations:
        method = RELATION_METHOD
    if recipe.model.architecture == "editor" and not TASKS[data.task].suits_editor:
        raise UsageError(f"{data.folder}: was prepared for {data.task}, and the editor is for fact-editing")
    return recipe.model_copy(update={"task": data.task, "method": method, "train": recipe.train_settings(method)})


def _identity(
    recipe: Recipe, data: Dataset, part: Part, start: bundle.Bundle | None, identifier_model: bundle.Bundle | None
) -> dict[str, Any]:
    unused = {"scratch", "editor"} if start else {"lora_rank"}
    model = recipe.model.model_dump(mode="json", exclude={*unused, "datastore_sentences"})
    model |= {"pretrained": start and start.fingerprint}
    if part != GENERATOR:
        vocabulary = model["pretrained"] or recipe.model.scratch.vocabulary_size
        basis = {"lstm": vocabulary, "predictor": identifier_model and identifier_model.fingerprint}.get(part.kind)
        model = part.settings(recipe).model_dump(mode="json", exclude={"train"}) | {"basis": basis}
    elif start and start.reference != bundle.STARTER:
        model["pretrained_weights"] = start.weights_fingerprint
    settings = part.train_settings(recipe)
    return {
        "stage": "train",
        "data": data.manifest["fingerprint"],
        "seed": recipe.seed,
        "model": model,
        "train": settings.model_dump(mode="json", exclude=_PLACEMENT)
        | {"workers x accumulation": settings.workers * settings.accumulation},
    }


def _as_recorded(recipe: Recipe, data: Dataset, out: str, start: bundle.Bundle | None) -> bundle.Bundle | None:
    """A job that began from an earlier release's starter is still the same job, so an upgrade discards no training."""
    if start and start.reference == bundle.STARTER and claims.recorded(out):
        for fingerprint in bundle.FORMER_STARTERS:
            former = replace(start, description=start.description | {"fingerprint": fingerprint})
            if not claims.differences(out, _identity(recipe, data, GENERATOR, former, None)):
                return former
    return start


class _Follower:
    """Passes each new point of the history on, once."""

    def __init__(self, advance: console.Advance, on_point: Callable[[Point], None]) -> None:
        self.advance, self.on_point = advance, on_point
        self.latest: Point = {"step": -1}

    def take(self, points: list[Point], done: float, seconds: float = 0.0) -> None:
        """`seconds` have been spent in steps, over all of the job's runs."""
        for point in points:
            if point["step"] > self.latest["step"]:
                self.latest |= point
                self.on_point(point)
        losses = (f"{name[:-5]} loss {self.latest[name]:.3f}" for name in sorted(self.latest) if name.endswith("_loss"))
        left = [f"{console.duration(seconds * (1 - done) / done)} left"] if seconds and 0 < done < 1 else []
        self.advance(done, ", ".join([*left, f"step {self.latest['step']}", *losses]))

    def poll(self, path: str) -> None:
        if storage.exists(path):
            self.take(**storage.read_json(path))


def _claim(out: str, identity: dict[str, Any], owned: Sequence[str], inputs: Sequence[str], *, overwrite: bool) -> None:
    claims.claim(out, identity, overwrite=overwrite, owned=owned, inputs=inputs, defaults={"train": {"pack": False}})
    _reopen_damaged(out, bundle.FILE, overwrite=overwrite)


def _reopen_damaged(out: str, marker: str, *, overwrite: bool) -> None:
    """Make a finished network an unfinished one if its files have changed, so that it is saved from its checkpoint."""
    path = storage.join(out, marker)
    checksums = storage.read_json(path).get("checksums", {}) if storage.exists(path) else {}
    checksums.pop(DATASTORE, None)  # it is built again without training
    for name, checksum in checksums.items():
        if problem := storage.damage(storage.join(out, name), None, checksum):
            if not overwrite:
                raise UsageError(f"{out}: is damaged: {problem}. Add --overwrite to make it again.")
            console.warn(f"{problem}, so it is made again")
            storage.remove(path)
            return


def _as_begun(recipe: Recipe, out: str) -> Recipe:
    """A job that an earlier release began on a chat model has checkpoints that were trained on tags."""
    if "chat_template" in (claims.recorded(out) or {})["model"]:
        return recipe
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"chat_template": False})})


def _run(recipe: Recipe, data: Dataset, out: str, part: Part, on_point: Callable[[Point], None]) -> None:
    """Train one network into `out`, which has been claimed for it."""
    stage, marker = "train" if part == GENERATOR else part.name, storage.join(out, part.marker)
    if storage.exists(marker):
        console.skipped(stage)
        for point in bundle.read_history(out):
            on_point(point)
        return
    with console.progress(stage) as advance:
        from keystitch.models import networks
        from keystitch.training import models
        from keystitch.training.process_group import ProcessGroup
        from keystitch.training.worker import WorkerJob

        job = WorkerJob(recipe.model_copy(update={"train": part.train_settings(recipe)}), data, out, part)
        needs_tokenizer = not recipe.model.pretrained and part.kind in ("generator", "lstm")
        if needs_tokenizer and not storage.exists(job.tokenizer_path):
            tokenizer = models.train_tokenizer(data, recipe.model.scratch.vocabulary_size)
            storage.write_bytes(job.tokenizer_path, tokenizer.encode())
        follower = _Follower(advance, on_point)
        storage.remove(job.progress_path)  # an interrupted run's is ahead of its last checkpoint
        with threads.in_background(lambda: follower.poll(job.progress_path)):
            if job.recipe.train.engine == "local":
                job.work(ProcessGroup(networks.choose_device(job.recipe.train.device)))
            else:
                from keystitch.training.ray_driver import run_on_ray

                run_on_ray(job)
        follower.take(bundle.read_history(out), 1)
    storage.remove(job.progress_path)
    if too_long := storage.read_json(marker)["training"]["pairs_too_long"]:
        console.warn(f"{too_long} pairs were above train.max_pair_tokens or the model's limit, and were left out")


def _resolved(recipe: Recipe, start: bundle.Bundle | None, identifier_model: bundle.Bundle | None) -> Recipe:
    """Workers have another working directory, and an alias may move."""

    def located(settings: EncoderSettings) -> EncoderSettings:
        is_folder = storage.exists(settings.encoder)
        return settings.model_copy(update={"encoder": storage.absolute(settings.encoder)}) if is_folder else settings

    identifier = {
        "trained": identifier_model and identifier_model.reference,
        "parser": located(recipe.identifier.parser),
    }
    changes = {
        "model": recipe.model.model_copy(update={"pretrained": start and start.reference}),
        "identifier": recipe.identifier.model_copy(update=identifier),
        "predictor": located(recipe.predictor),
        "classifier": located(recipe.classifier),
    }
    return recipe.model_copy(update=changes)


def _named(prefix: str, on_point: Callable[[Point], None]) -> Callable[[Point], None]:
    return lambda point: on_point({key if key == "step" else f"{prefix}.{key}": point[key] for key in point})


def _describe(recipe: Recipe, out: str) -> bundle.ModelDescription:
    """A change to the recipe's decode settings trains nothing, but the model must have them as its defaults."""
    path = storage.join(out, bundle.FILE)
    description = bundle.read_description(out)
    if (decode := recipe.decode_changes(description["method"])) != description["decode"]:
        description["decode"] = decode
        storage.write_json(path, description)
    return description


def train(
    recipe: Recipe,
    data: Dataset,
    out: str,
    *,
    overwrite: bool = False,
    on_point: Callable[[Point], None] = lambda point: None,
) -> bundle.ModelDescription:
    """Train a model into `out`, going on from its last checkpoint. Returns the model's description."""
    out, recipe = storage.absolute(out), for_data(recipe, data)
    data.check_whole()
    sentences = datastore.wanted_sentences(recipe, data)
    with claims.exclusively(out, console.say):
        _train(recipe, data, out, overwrite, on_point)
        datastore.update(out, data, sentences)
        return _describe(recipe, out)


class _Plan(NamedTuple):
    start: bundle.Bundle | None
    identifier_model: bundle.Bundle | None
    identities: dict[Part, dict[str, Any]]
    """Of each network, with the generator last."""
    whole: dict[str, Any]
    """The identity of the model's folder."""

    @classmethod
    def of(cls, recipe: Recipe, data: Dataset, out: str) -> "_Plan":
        start = loading.resolve(recipe.model.pretrained) if recipe.model.pretrained else None
        identifier_model = parts.borrowed(recipe)
        if start is None and recipe.model.lora_rank:
            raise UsageError("model.lora_rank: an adapter needs model.pretrained")
        start, others = _as_recorded(recipe, data, out, start), parts.auxiliary_parts(recipe, data)
        identities = {part: _identity(recipe, data, part, start, identifier_model) for part in (*others, GENERATOR)}
        whole = identities[GENERATOR] | {part.name: identities[part] for part in others}
        if TASKS[recipe.task].has_relations or others:
            whole["companions"] = [part.name for part in others]
            whole["borrowed"] = identifier_model and identifier_model.fingerprint
        return cls(start, identifier_model, identities, whole)


def is_finished(recipe: Recipe, data: Dataset, out: str) -> bool:
    """Tell whether `out` has a finished model that `train` would not replace."""
    if not storage.exists(storage.join(out, bundle.FILE)):
        return False
    return not claims.differences(out, _Plan.of(for_data(recipe, data), data, out).whole)


def _train(recipe: Recipe, data: Dataset, out: str, overwrite: bool, on_point: Callable[[Point], None]) -> None:
    start, identifier_model, identities, whole = _Plan.of(recipe, data, out)
    *others, _ = identities
    recipe = _resolved(recipe, start, identifier_model)
    sources = [one for one in (start, identifier_model) if one]
    inputs = [str(one.folder) if storage.is_local(one.reference) else one.reference for one in sources]
    if any(storage.is_same(folder, out) for folder in inputs):
        raise UsageError(f"{out}: training cannot replace the model that it starts from. Choose another folder.")
    inputs.append(data.folder)
    if "companions" not in whole:
        _claim(out, whole, _OWNED, inputs, overwrite=overwrite)
        _run(_as_begun(recipe, out), data, out, GENERATOR, on_point)
        return
    # Each network has a folder of its own, so that a change to one leaves the others as they are.
    _claim(out, whole, _OWNED_WITH_AUXILIARY, inputs, overwrite=overwrite)
    if storage.exists(storage.join(out, bundle.FILE)) and not storage.exists(storage.join(out, parts.FOLDER)):
        identities = {}  # the user has cleared the checkpoints away
    with cluster.session():
        for part, identity in identities.items():
            folder = storage.join(out, parts.FOLDER, part.name)
            claims.claim(folder, identity, overwrite=True, owned=(parts.RESULT, *_OWNED_WITH_AUXILIARY, parts.WEIGHTS))
            _reopen_damaged(folder, part.marker, overwrite=True)
            _run(recipe, data, folder, part, on_point if part == GENERATOR else _named(part.name, on_point))
    if not storage.exists(storage.join(out, bundle.FILE)):
        parts.assemble(out, others, identifier_model)
