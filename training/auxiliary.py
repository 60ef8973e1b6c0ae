"""The networks that are trained beside a generator: the identifier, its guide, the predictor and the classifier."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.train import EncoderSettings, TrainSettings
from keystitch.errors import UsageError, first_line
from keystitch.files import dataset
from keystitch.files.dataset import Dataset, Group
from keystitch.models import bundle, loading, networks
from keystitch.models.identifiers import folders
from keystitch.models.identifiers.layers import by_length
from keystitch.text import edits
from keystitch.text.pairs import BLANK, Pair
from keystitch.training.loop import TrainSpec

_DRAFTS_PER_SENTENCE = 3


@dataclass(frozen=True)
class Examples:
    """A batch. The network makes its own tensors of it."""

    pairs: list[Any]

    @property
    def target_tokens(self) -> int:
        return sum(example.targets for example in self.pairs)

    def cells(self) -> tuple[int, int]:
        return sum(example.size for example in self.pairs), len(self.pairs) * self.pairs[-1].size

    def tensors(self, device: torch.device) -> "Examples":
        return self  # DDP would search a list for tensors to move, and rebuild every tuple in it


class _Objective(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Examples) -> torch.Tensor:
        return self.network(batch.pairs)


@dataclass(frozen=True)
class _Reader:
    data: Dataset
    kind: dataset.ShardKind
    encode: Callable[[Group], list[Any]]

    def groups(self, split: str) -> list[Group]:
        return self.data.row_groups(split, self.kind)

    def cut(self, examples: Sequence[Any], settings: TrainSettings) -> list[Examples]:
        fitting = [example for example in examples if example.size <= settings.max_pair_tokens]
        batches = by_length([example.size for example in fitting], settings.batch_tokens)
        return [Examples([fitting[index] for index in batch]) for batch in batches]


@dataclass(frozen=True)
class AuxiliaryNetwork:
    network: Any
    config: dict[str, Any]
    tokenizer_json: str
    reader: _Reader
    measure: Callable[[list[Group]], dict[str, float]]
    rate_factor: float = 1.0
    """Multiplies the learning rate of all weights but a pretrained encoder's."""

    def train_spec(self) -> TrainSpec:
        weights = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        factors = {name: self.rate_factor for name in weights if not name.startswith("encoder.body.")}
        return TrainSpec(_Objective(self.network), weights, self.reader, factors)

    def export(self, out: str) -> dict[str, dict[str, float]]:
        """Write the network, and score it on the held-out splits."""
        folders.write(out, self.network.eval(), self.config, self.tokenizer_json)
        groups = {
            dataset.split_name(split, self.reader.data.task): self.reader.groups(split) for split in dataset.HELD_OUT
        }
        return {split: self.measure(own) for split, own in groups.items() if own}


def _over_encoder(kind: str, settings: EncoderSettings, labels: list[str]) -> tuple[Any, dict[str, Any], str]:
    folder = loading.resolve(settings.encoder).folder
    try:
        body = networks.load_pretrained(transformers.AutoModel, folder, optional=("pooler.",))
        if body.config.is_encoder_decoder or not hasattr(body, "embeddings"):
            raise ValueError(f"it is a {body.config.model_type}")
    except (OSError, ValueError) as error:
        raise UsageError(f"{settings.encoder}: not a BERT-family encoder ({first_line(error)})") from error
    config = {"kind": kind, "labels": labels, "width": settings.width, "dropout": settings.dropout}
    config["encoder"] = json.loads(body.config.to_json_string())
    tokenizer_json = networks.tokenizer_json(folder)
    network = folders.KINDS[kind](config, tokenizer_json)
    network.encoder.body.load_state_dict(body.state_dict(), strict=False)  # all but the pooler
    return network, config, tokenizer_json


def _on_graphs(
    network: Any, config: dict[str, Any], tokenizer_json: str, data: Dataset, factor: float
) -> AuxiliaryNetwork:
    def encode(group: Group) -> list[Any]:
        return [example for graph in dataset.read_graphs(group) if (example := network.example(graph))]

    def measure(groups: list[Group]) -> dict[str, float]:
        return dict(network.measure([graph for group in groups for graph in dataset.read_graphs(group)]))

    return AuxiliaryNetwork(network, config, tokenizer_json, _Reader(data, "graph_shards", encode), measure, factor)


def _parser(recipe: Recipe, data: Dataset) -> AuxiliaryNetwork:
    settings = recipe.identifier.parser
    return _on_graphs(*_over_encoder("parser", settings, data.manifest["labels"]), data, settings.rate_factor)


@torch.no_grad()
def _borrow_embeddings(table: torch.Tensor, generator: bundle.Bundle, *, is_sharded: bool) -> None:
    """Start from the principal components of the generator's embeddings, which know words that a treebank lacks."""
    known = networks.load_generator(generator, defer=is_sharded).get_input_embeddings().weight[: len(table)]
    known = torch.nn.functional.normalize(known - known.mean(0))
    directions = torch.linalg.eigh(known.T @ known)[1].flip(1)[:, : table.shape[1]]
    main = known @ directions
    table[: len(main), : main.shape[1]] = main / main.std()


def _lstm(recipe: Recipe, data: Dataset, scratch_tokenizer: str | None) -> AuxiliaryNetwork:
    """Build the LSTM identifier on the generator's vocabulary (RESEAL, appendix C.4.2)."""
    start = loading.resolve(recipe.model.pretrained) if recipe.model.pretrained else None
    tokenizer_json = networks.tokenizer_json(networks.weights_folder(start)) if start else str(scratch_tokenizer)
    config = recipe.identifier.lstm.model_dump(exclude={"train"}) | {
        "kind": "lstm",
        "labels": data.manifest["labels"],
        "facts": TASKS[data.task].has_facts,
        "tokens": max(Tokenizer.from_str(tokenizer_json).get_vocab().values()) + 1,
    }
    network = folders.KINDS["lstm"](config, tokenizer_json)
    if start:
        _borrow_embeddings(network.embedding.weight, start, is_sharded=recipe.train.is_sharded)
    return _on_graphs(network, config, tokenizer_json, data, 1.0)


def _texts(pair: Pair) -> tuple[str, str]:
    return pair.source[0].text.strip(), pair.target[0].text.strip()


def _predictor(recipe: Recipe, data: Dataset, device: torch.device) -> AuxiliaryNetwork:
    folder = loading.resolve(str(recipe.identifier.trained)).part("identifier")
    assert folder
    parser = folders.read(folder, device)
    network, config, tokenizer_json = _over_encoder("predictor", recipe.predictor, parser.labels)

    def encode(group: Group) -> list[Any]:
        sources, summaries = zip(*map(_texts, dataset.read_pairs(group)), strict=True)
        parsed = zip(sources, parser.parse(sources), summaries, parser.parse(summaries), strict=True)
        return [example for one in parsed if (example := network.example(*one))]

    def measure(groups: list[Group]) -> dict[str, float]:
        return dict(network.measure([one for group in groups for one in encode(group)], recipe.decode.keep_threshold))

    return AuxiliaryNetwork(
        network, config, tokenizer_json, _Reader(data, "shards", encode), measure, recipe.predictor.rate_factor
    )


def _classifier(recipe: Recipe, data: Dataset) -> AuxiliaryNetwork:
    """Build the classifier of edits. It learns from the generator's sentences, corrupted with each other's words."""
    network, config, tokenizer_json = _over_encoder("classifier", recipe.classifier, [edit.name for edit in edits.Edit])

    def encode(group: Group) -> list[Any]:
        texts = [pair.target[0].text for pair in dataset.read_pairs(group) if pair.source[-1] == BLANK]
        sentences, draws = list(map(edits.split_words, texts)), random.Random(f"{recipe.seed}{texts[:1]}")
        others = [word for words in sentences for word in words]
        drafts = (edits.corrupt(words, others, draws) for words in sentences * _DRAFTS_PER_SENTENCE)
        return [network.example(draft, labels) for draft, labels in drafts if draft]

    def measure(groups: list[Group]) -> dict[str, float]:
        return dict(network.measure([one for group in groups for one in encode(group)]))

    reader = _Reader(data, "shards", encode)
    return AuxiliaryNetwork(network, config, tokenizer_json, reader, measure, recipe.classifier.rate_factor)


def build(
    kind: str, recipe: Recipe, data: Dataset, scratch_tokenizer: str | None, device: torch.device
) -> AuxiliaryNetwork:
    torch.manual_seed(recipe.seed)
    if kind == "predictor":
        return _predictor(recipe, data, device)
    if kind == "classifier":
        return _classifier(recipe, data)
    return _parser(recipe, data) if kind == "parser" else _lstm(recipe, data, scratch_tokenizer)
