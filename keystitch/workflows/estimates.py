"""The size and the time of a run, projected from a sample that is prepared and trained on."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from keystitch import storage
from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import pair_format_of, trained_as
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.train import TrainSettings
from keystitch.errors import UsageError
from keystitch.files.requests import Columns, find_requests, read_rows
from keystitch.inference.bulk.runner import RAY_FROM_ROWS
from keystitch.models.decoding import GenerationConfig
from keystitch.pipelines import losses, placement, sampling
from keystitch.pipelines.sampling import Projection
from keystitch.runtime import tracking
from keystitch.runtime.cluster import Resources
from keystitch.workflows import preflight
from keystitch.workflows.resources import own_resources

if TYPE_CHECKING:
    from keystitch.training.trial import Trial

#: Seconds that do not depend on the size of the job, as measured on two cores.
_STARTING = {"program": 10, "sqlite": 6, "beam": 3, "workers": 7, "ray": 6, "train": 25, "generate": 15, "evaluate": 8}
#: The forward pass's share of a training step's time.
_FORWARD = 0.4
#: Checking claims, and writing again the texts that fail, about doubles the time of a row.
_VERIFYING = 2
#: Hypotheses that are decoded together on a CPU, and how many times as fast int8 is there.
_HYPOTHESES, _INT8 = 240, 2
_COUNTED_REQUESTS = 5000
_RUNTIME_BYTES = 1_000_000_000
#: The activations that a layer keeps for a token, as a multiple of its width.
_KEPT_PER_LAYER = 24


@dataclass
class Estimate:
    rows: dict[str, int]
    """Texts `read`, texts in each split, and `requests` that are answered."""
    steps: int
    tokens: int
    """Over all training steps."""
    memory_bytes: int
    """Of one training worker, on its GPU if it has one."""
    disk_bytes: int
    seconds: dict[str, float | None]
    """For each stage, with its start-up. None where it cannot be measured here."""
    notes: list[str]


def _memory(trial: "Trial", settings: TrainSettings) -> float:
    """Add up float32 weights, a gradient and two moments for each that is trained, activations and logits."""
    shape, tokens = trial.shape, trial.batch_pairs * trial.pair_tokens
    state: float = 4 * shape.parameters + 12 * shape.trained
    if settings.is_sharded:  # the embeddings and one layer are whole, with their gradients
        state = state / settings.workers + 8 * (shape.vocabulary * shape.width + shape.parameters / shape.layers)
    kept = shape.layers + _KEPT_PER_LAYER if settings.activation_checkpointing else shape.layers * _KEPT_PER_LAYER
    logits = 3 * trial.batch_pairs * trial.target_tokens * shape.vocabulary
    return _RUNTIME_BYTES + state + 4 * (min(tokens, settings.batch_tokens) * shape.width * kept + logits)


def _disk(trial: "Trial", data: Projection, copies: int) -> float:
    """Add up the data set with its work files, three checkpoints at most, and the model's `copies`."""
    return 2 * data.disk_bytes + (3 * 12 + copies * 4) * trial.shape.trained


class _Speed(NamedTuple):
    """How many times as fast as this process all the workers of a stage are together."""

    training: float
    generating: float
    training_cores: float

    @classmethod
    def of(cls, settings: TrainSettings, have: Resources, *, on_gpus: bool) -> "_Speed":
        import torch

        if on_gpus:
            return cls(settings.workers, have.gpus or 1, settings.workers)
        threads = torch.get_num_threads()
        cores = threads if have.is_local else max(have.cpus, 1)
        training = min(cores, settings.workers * max(have.node_cpus, 1))
        return cls(training / threads, cores / threads, training)


def _training(trial: "Trial", data: Projection, settings: TrainSettings, speed: _Speed) -> tuple[int, float]:
    """Return the steps and the seconds of training."""
    batches, batch_seconds = settings.workers * settings.accumulation, trial.batch_seconds / speed.training
    epoch = data.pairs("train") / trial.batch_pairs / batches
    minutes = min(settings.max_minutes or math.inf, (settings.max_cpu_minutes or math.inf) / speed.training_cores)
    limits = (settings.epochs * epoch, settings.max_steps or math.inf, 60 * minutes / (batches * batch_seconds))
    steps = math.ceil(min(limits))
    validations = 1 + math.ceil(steps / (settings.validate_every_steps or epoch))
    held_out = min(data.pairs("validation"), settings.validation_pairs) / trial.batch_pairs
    return steps, (steps * batches + validations * held_out * _FORWARD) * batch_seconds + trial.load_seconds


def _count_requests(paths: Sequence[str], columns: Columns) -> float:
    """Count the first file's rows, and take the others to be like it."""
    count: float = sum(1 for _ in itertools.islice(read_rows(paths[:1], columns), _COUNTED_REQUESTS))
    count = count if count < _COUNTED_REQUESTS else sampling.count_rows(paths[0]) or count
    return count * sum(map(storage.size, paths)) / max(storage.size(paths[0]), 1)


def _requests(recipe: Recipe, stage: str, data: Projection, decoding: GenerationConfig) -> float:
    """Return how many requests a method answers."""
    if stage == "run" and recipe.generate.requests:
        return _count_requests(find_requests(recipe.generate.requests), decoding.columns(Columns()))
    count = data.scaled("test", storage.read_bytes(data.sample.requests("test")).count(b"\n"))
    # In retraining, a challenger and a champion each answer a frozen set and a new one.
    return count if stage == "run" else 4 * min(count, recipe.retrain.held_out_rows)


def _generating(rows: float, decode: DecodeSettings, trial: "Trial", data: Projection, *, on_gpus: bool) -> float:
    """Return the seconds that this process would take for some rows, at the forward speed of the trial.

    A row's prompt is read once, and each hypothesis writes a text of the references' length.
    """
    from keystitch.inference.runner import kernels

    width = 1 if decode.temperature else decode.beam
    tokens = rows * (trial.pair_tokens + (width - 1) * trial.target_tokens)
    steps = math.ceil(rows * width / _HYPOTHESES) * trial.target_tokens
    per_token = max(trial.batch_seconds - trial.least_seconds, 0) / (trial.batch_pairs * trial.pair_tokens)
    seconds = _FORWARD * (tokens * per_token + steps * trial.least_seconds)
    is_int8 = decode.precision == "int8" or (decode.precision == "auto" and not on_gpus and kernels.is_x86())
    is_checked = decode.verify and data.sample.manifest["with_source"]
    return seconds / (_INT8 if is_int8 else 1) * (_VERIFYING if is_checked else 1)


def _has_companions(recipe: Recipe) -> bool:
    return TASKS[recipe.task].has_relations or pair_format_of(recipe.method).has_classifier


def _check_losses(recipe: Recipe, data: Projection) -> list[str]:
    """A sample of the files' starts may be unlike the rest, so only one of the whole corpus stops the run."""
    try:
        losses.check(data.sample.manifest, recipe.corpus, recipe.prepare.max_loss)
    except UsageError as error:
        if data.is_whole or not data.sample.manifest["splits"]["train"]["examples"]:
            raise
        return [f"If the corpus is like its sample, prepare will stop: {error}"]
    share = losses.lost_share(data.sample.manifest)
    return [f"About {share:.0%} of the texts will be left out."] if share >= 0.01 else []


def _generates_on_ray(recipe: Recipe, requests: float) -> bool:
    is_large = bool(recipe.generate.actors or recipe.generate.gpus or requests >= RAY_FROM_ROWS)
    return recipe.generate.engine == "ray" or (recipe.generate.engine == "auto" and is_large)


def _starting(**counts: float) -> float:
    return sum(_STARTING[name] * count for name, count in counts.items())


def _caveats(recipe: Recipe, trial: "Trial", data: Projection, have: Resources, *, on_gpus: bool) -> list[str]:
    is_timed = not on_gpus or own_resources().gpus > 0
    applies = {
        "The job runs on GPUs, and this machine has none to time. A dry run on a node can time it.": not is_timed,
        "The model is too large to try, so its time is a rough one, from the speed of a matrix product.": (
            is_timed and not trial.is_measured
        ),
        "The times assume that the cluster's processors are as fast as this machine's.": is_timed and not have.is_local,
        "The networks that are trained beside the generator are not included.": _has_companions(recipe),
        "A file's length is not known without reading it all, so the corpus may be much larger.": data.is_lower_bound,
        "That is more memory than a node has. Lower train.batch_tokens, or set model.lora_rank, "
        "train.activation_checkpointing or train.sharding.": (
            not on_gpus and 0 < have.node_memory_bytes < _memory(trial, recipe.train)
        ),
    }
    return [note for note, is_true in applies.items() if is_true]


def estimate_from_sample(recipe: Recipe, stage: str, checked: preflight.Checked, folder: str) -> Estimate:
    """Work on the sample in `folder`. Methods that are compared are each taken to cost as much as the first."""
    from keystitch.training.trial import try_training

    recipe = recipe.model_copy(update={"train": recipe.train_settings(recipe.method)})
    settings, have = recipe.train, checked.resources
    data = sampling.project(recipe, folder)
    notes = _check_losses(recipe, data)
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and have.gpus > 0)
    device = "cuda" if on_gpus and own_resources().gpus else "cpu"
    is_timed = device == "cuda" or not on_gpus
    trial = try_training(recipe, data.sample, checked.start, device)
    speed = _Speed.of(settings, have, on_gpus=on_gpus)
    steps, training = _training(trial, data, settings, speed)
    decoding = preflight.planned_decoding(recipe, recipe.method)
    requests = _requests(recipe, stage, data, decoding)
    on_ray = _generates_on_ray(recipe, requests)
    compared = min(recipe.evaluate.before_after_rows, requests) if checked.start and stage == "run" else 0
    generating = _starting(generate=on_ray) + sum(
        trial.load_seconds + _generating(rows, decoding.settings, trial, data, on_gpus=on_gpus) / pace
        for rows, pace in ((requests, speed.generating if on_ray else 1), (compared, 1))
        if rows
    )

    methods = recipe.methods if stage == "run" else [recipe.method]
    models = 1 if TASKS[recipe.task].has_relations else len(set(map(trained_as, methods)))
    preparers = min(placement.most_workers(data.input_bytes), have.cpus or 1)
    is_new_store = recipe.tracking.enabled and not tracking.configured_uri(recipe.tracking)
    preparing = data.cpu_seconds / preparers + _starting(beam=1, workers=preparers > 1)
    training += _starting(train=settings.engine == "ray")
    starts_ray = have.is_local and (settings.engine == "ray" or on_ray)
    rows = {"read": data.read, **data.texts, "requests": len(methods) * requests}
    pairs = steps * settings.workers * settings.accumulation * trial.batch_pairs
    return Estimate(
        rows={name: round(count) for name, count in rows.items()},
        steps=models * steps,
        tokens=round(models * pairs * trial.pair_tokens),
        memory_bytes=round(_memory(trial, settings)),
        disk_bytes=round(models * _disk(trial, data, copies=1 + is_new_store)),
        seconds={
            "prepare": _starting(program=1, sqlite=is_new_store) + models * preparing,
            "train": _starting(ray=starts_ray) + models * training if is_timed else None,
            "generate": len(methods) * generating if is_timed else None,
            "evaluate": _starting(evaluate=1),
        },
        notes=[*notes, *_caveats(recipe, trial, data, have, on_gpus=on_gpus)],
    )
