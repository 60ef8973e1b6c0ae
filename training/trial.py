"""A few training steps on a sample, from which a dry run projects the whole."""

import json
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError
from keystitch.files import dataset
from keystitch.files.dataset import Dataset
from keystitch.models import networks
from keystitch.models.bundle import Bundle
from keystitch.training import loop, models
from keystitch.training.process_group import ProcessGroup
from keystitch.training.streams import Batch, Reader

#: A larger model takes too long to download, to load and to step.
_MOST_PARAMETERS = 450_000_000
#: A model that takes longer than this for one pair is timed on a batch of about so many positions.
_QUICK_SECONDS, _TIMED_CELLS = 0.1, 256
_MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
#: The share of a matrix product's speed that a training step is taken to reach.
_EFFICIENCY = 0.5


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    layers: int
    width: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any, parameters: int, trained: int) -> "Shape":
        layers = getattr(config, "num_hidden_layers", 1) * (2 if config.is_encoder_decoder else 1)
        return cls(parameters, trained, layers, getattr(config, "hidden_size", 0), config.vocab_size)


@dataclass(frozen=True)
class Trial:
    shape: Shape
    pair_tokens: float
    """The mean of a pair's two sides together."""
    target_tokens: float
    batch_pairs: float
    batch_seconds: float
    least_seconds: float = 0
    """Of a step on one pair, which is mostly spent on reading the weights."""
    load_seconds: float = 0
    is_measured: bool = False
    """Otherwise the time comes from the speed of a matrix product."""


def _shape(recipe: Recipe, start: Bundle, config: Any) -> Shape:
    """Return a pretrained model's shape. No weight is read."""
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    rank, count = recipe.model.lora_rank, sum(weight.numel() for weight in model.parameters())
    if not rank and (adapter := start.part("adapter")):
        rank = json.loads((adapter / "adapter_config.json").read_text())["r"]
    head = model.get_output_embeddings()
    linears = [one for one in model.modules() if isinstance(one, torch.nn.Linear) and one is not head]
    return Shape.of(config, count, rank * sum(sum(one.weight.shape) for one in linears) if rank else count)


def _flops_per_second(recipe: Recipe, device: torch.device) -> float:
    size = _MATRIX_SIZES[device.type]
    matrix = torch.ones(size, size, dtype=loop.mixed_type(recipe.train, device), device=device)

    def seconds() -> float:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - started

    return 2 * size**3 / min(seconds() for _ in range(3))


def _calculated(recipe: Recipe, data: Dataset, start: Bundle, shape: Shape, config: Any, device: torch.device) -> Trial:
    tokenizer = Tokenizer.from_str(networks.tokenizer_json(networks.weights_folder(start)))
    pairs = dataset.read_pairs(data.row_groups("train")[0])
    source, target = (
        statistics.mean(
            sum(len(tokenizer.encode(piece.text, add_special_tokens=False)) or 1 for piece in one) for one in side
        )
        for side in zip(*pairs, strict=True)
    )
    batch_pairs = recipe.train.batch_tokens / (max(source, target) if config.is_encoder_decoder else source + target)
    # A token passes half of an encoder-decoder. It costs 2 operations a weight in each pass, and 2 for a gradient.
    passes = 2 + recipe.train.activation_checkpointing
    per_token = 2 * (passes * shape.parameters + shape.trained) / (2 if config.is_encoder_decoder else 1)
    seconds = per_token * batch_pairs * (source + target) / (_EFFICIENCY * _flops_per_second(recipe, device))
    return Trial(shape, source + target, target, batch_pairs, seconds)


def _batch_seconds(trainer: loop.Trainer, reader: Reader, batches: Sequence[Batch]) -> tuple[float, float]:
    """Return the seconds of a step on a usual batch, and on one pair. A slow model takes only a part of the batch."""
    usual = statistics.mean(batch.cells()[1] for batch in batches)
    pairs = min(batches, key=lambda batch: abs(batch.cells()[1] - usual)).pairs

    def timed(count: int) -> tuple[int, float]:
        part, started = reader.cut(pairs[:count], trainer.settings), time.perf_counter()
        trainer.step(0, part, 0)
        return sum(batch.cells()[1] for batch in part), time.perf_counter() - started

    timed(1)  # the first step makes the optimiser's state
    few, least = timed(1)
    count = len(pairs) if least < _QUICK_SECONDS else max(math.ceil(len(pairs) * _TIMED_CELLS / usual), 2)
    many, seconds = timed(count)
    return seconds + max(seconds - least, 0) * max(usual - many, 0) / max(many - few, 1), least


def _measured(recipe: Recipe, data: Dataset, device: torch.device) -> Trial:
    settings, started = recipe.train, time.perf_counter()
    tokenizer = None if recipe.model.pretrained else models.train_tokenizer(data, recipe.model.scratch.vocabulary_size)
    generator = models.build_generator(recipe, data.manifest["settings"]["method"], tokenizer)
    spec = generator.train_spec(data, settings.label_smoothing)
    trainer = loop.Trainer(spec, settings, recipe.seed, ProcessGroup(device))
    load_seconds = time.perf_counter() - started
    pairs = [pair for group in spec.reader.groups("train") for pair in spec.reader.encode(group)]
    if not (batches := spec.reader.cut(pairs, settings)):
        raise UsageError("every pair of the sample is above train.max_pair_tokens or the model's limit")
    seconds = _batch_seconds(trainer, spec.reader, batches)
    counts = (sum(one.numel() for one in some) for some in (generator.model.parameters(), spec.weights.values()))
    shape, kept = Shape.of(generator.model.config, *counts), [pair for batch in batches for pair in batch.pairs]
    target = statistics.mean(len(pair.target) - 1 for pair in kept)
    tokens = target + statistics.mean(len(pair.prompt) for pair in kept)
    return Trial(shape, tokens, target, len(kept) / len(batches), *seconds, load_seconds, is_measured=True)


def try_training(recipe: Recipe, data: Dataset, start: Bundle | None, device: str) -> Trial:
    """Time one worker's batch on this machine. A large model is not loaded."""
    place = networks.choose_device(device)
    alone = {"sharding": "none", "workers": 1} | ({"precision": "auto"} if recipe.train.precision == "float16" else {})
    recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update=alone)})
    if start:
        config = networks.read_config(networks.weights_folder(start))
        if (shape := _shape(recipe, start, config)).parameters > _MOST_PARAMETERS:
            return _calculated(recipe, data, start, shape, config, place)
    return _measured(recipe, data, place)
