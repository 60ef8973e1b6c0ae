"""The training job: checks the settings, claims the output, starts the workers and follows them."""

from collections.abc import Callable
from typing import Any

from keystitch import bundle, claims, console, storage
from keystitch.dataset import Dataset
from keystitch.errors import UsageError
from keystitch.settings import Recipe, trained_as

#: These decide where and how safely a run goes, not what it learns, so they may change on resuming.
_PLACEMENT = {"engine", "workers", "accumulation", "device", "max_failures", "checkpoint_every_steps"}
_OWNED = (bundle.FILE, "checkpoints", "generator", "adapter", "token_counts.safetensors", bundle.HISTORY)

Point = dict[str, float]


def for_data(recipe: Recipe, data: Dataset) -> Recipe:
    """The recipe as it applies to the method that `data` was prepared for."""
    prepared = data.manifest["settings"]["method"]
    method = recipe.method if trained_as(recipe.method) == prepared else prepared
    return recipe.model_copy(update={"method": method, "train": recipe.train_settings(method)})


def _identity(recipe: Recipe, data: Dataset, start: bundle.Bundle | None) -> dict[str, Any]:
    return {
        "stage": "train",
        "data": data.manifest["fingerprint"],
        "seed": recipe.seed,
        "model": recipe.model.model_dump(mode="json", exclude={"scratch"} if start else {"lora_rank"})
        | {"pretrained": start and start.fingerprint},
        "train": recipe.train.model_dump(mode="json", exclude=_PLACEMENT)
        | {"workers x accumulation": recipe.train.workers * recipe.train.accumulation},
    }


class _Follower:
    """Passes each new point of the history on, once."""

    def __init__(self, advance: console.Advance, on_point: Callable[[Point], None]) -> None:
        self.advance, self.on_point = advance, on_point
        self.latest: Point = {"step": -1}

    def take(self, points: list[Point], done: float) -> None:
        for point in points:
            if point["step"] > self.latest["step"]:
                self.latest |= point
                self.on_point(point)
        losses = (f"{name[:-5]} loss {self.latest[name]:.3f}" for name in sorted(self.latest) if name.endswith("_loss"))
        self.advance(done, ", ".join([f"step {self.latest['step']}", *losses]))

    def poll(self, path: str) -> None:
        if storage.exists(path):
            self.take(**storage.read_json(path))


def train(
    recipe: Recipe,
    data: Dataset,
    out: str,
    *,
    overwrite: bool = False,
    on_point: Callable[[Point], None] = lambda point: None,
) -> dict[str, Any]:
    """Train a model into `out`, going on from its last checkpoint. Returns the model's description."""
    out, recipe = storage.absolute(out), for_data(recipe, data)
    start = bundle.resolve(recipe.model.pretrained) if recipe.model.pretrained else None
    if start is None and recipe.model.lora_rank:
        raise UsageError("model.lora_rank: an adapter needs model.pretrained")
    if start and start.reference == out:
        raise UsageError(f"{out}: training cannot replace the model that it starts from. Choose another folder.")
    claims.claim(out, _identity(recipe, data, start), overwrite=overwrite, owned=_OWNED)
    if storage.exists(storage.join(out, bundle.FILE)):
        console.skipped("train")
        for point in bundle.read_history(out):
            on_point(point)
        return storage.read_versioned(storage.join(out, bundle.FILE), bundle.FORMAT_VERSION)

    with console.progress("train") as advance:
        from keystitch import networks
        from keystitch.training import models
        from keystitch.training.team import Team
        from keystitch.training.worker import Assignment

        if start:  # workers have another working directory, and an alias may move
            recipe = recipe.model_copy(
                update={"model": recipe.model.model_copy(update={"pretrained": start.reference})}
            )
        assignment = Assignment(recipe, data, out)
        if not start and not storage.exists(assignment.tokenizer_path):
            tokenizer = models.train_tokenizer(data, recipe.model.scratch.vocabulary_size)
            storage.write_bytes(assignment.tokenizer_path, tokenizer.encode())
        follower = _Follower(advance, on_point)
        storage.remove(assignment.progress_path)  # an interrupted run's is ahead of its last checkpoint
        with console.in_background(lambda: follower.poll(assignment.progress_path)):
            if recipe.train.engine == "local":
                assignment.work(Team(networks.choose_device(recipe.train.device)))
            else:
                from keystitch.training.ray_driver import run_on_ray

                run_on_ray(assignment)
        follower.take(bundle.read_history(out), 1)
    storage.remove(assignment.progress_path)
    description = storage.read_json(storage.join(out, bundle.FILE))
    if too_long := description["training"]["pairs_too_long"]:
        console.warn(f"{too_long} pairs were above train.max_pair_tokens or the model's limit, and were left out")
    return description
