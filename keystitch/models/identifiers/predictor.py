"""Which of a source's dependencies its summary keeps (RESEAL, appendix C.2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from keystitch.models.identifiers.layers import Labelled, WordEncoder, projection
from keystitch.text.relations import ROOT, Arc, Triple

_LABEL_WIDTH = 200
#: A constraint names its words and not their places, so one on `the` or `of` would say next to nothing.
_FUNCTION_LABELS = ("aux", "case", "cc", "cop", "det", "expl", "mark", "punct")


@dataclass(frozen=True)
class Choices(Labelled):
    """A source's arcs. Each is labelled with whether the summary keeps it."""

    arcs: list[tuple[int, int, int]]
    """The head, the dependent and the relation of each arc."""
    triples: list[Triple]


def _triple(text: str, arc: Arc) -> Triple:
    return text[slice(*arc.head)], arc.label, text[slice(*arc.dependent)]


class Predictor(nn.Module):
    def __init__(self, config: dict[str, Any], tokenizer_json: str) -> None:
        super().__init__()
        self._numbers = {label: number for number, label in enumerate(config["labels"])}
        self.encoder = WordEncoder(config["encoder"], tokenizer_json)
        self.label = nn.Embedding(len(self._numbers), _LABEL_WIDTH)
        hidden = projection(2 * self.encoder.width + _LABEL_WIDTH, config["width"], config["dropout"])
        self.classifier = nn.Sequential(hidden, nn.Linear(config["width"], 1))

    def example(
        self, text: str, tree: Sequence[Arc], summary: str = "", its_tree: Sequence[Arc] = ()
    ) -> Choices | None:
        """Return the arcs that could be kept. Those that the summary has too are the positives."""
        places = {arc.dependent: place for place, arc in enumerate(tree)}
        arcs = [arc for arc in tree if arc.head != ROOT and arc.label.partition(":")[0] not in _FUNCTION_LABELS]
        if not (arcs := [arc for arc in arcs if arc.label in self._numbers]):
            return None
        shared = {tuple(map(str.lower, _triple(summary, arc))) for arc in its_tree}
        triples = [_triple(text, arc) for arc in arcs]
        return Choices(
            self.encoder.read([text[slice(*arc.dependent)] for arc in tree]),
            [tuple(map(str.lower, triple)) in shared for triple in triples],
            [(places[arc.head], places[arc.dependent], self._numbers[arc.label]) for arc in arcs],
            triples,
        )

    def _logits(self, examples: Sequence[Choices]) -> Tensor:
        words = self.encoder([example.words for example in examples])[1]
        cells = [(row, *arc) for row, example in enumerate(examples) for arc in example.arcs]
        rows, heads, dependents, labels = torch.tensor(cells, device=words.device).T
        features = torch.cat((words[rows, heads], words[rows, dependents], self.label(labels)), 1)
        return self.classifier(features)[:, 0].float()

    def forward(self, examples: Sequence[Choices]) -> Tensor:
        """Return the summed loss."""
        logits = self._logits(examples)
        wanted = logits.new_tensor([kept for example in examples for kept in example.labels])
        return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")

    @torch.inference_mode()
    def _chances(self, example: Choices) -> list[float]:
        return self._logits([example]).sigmoid().tolist()

    def rate(self, text: str, tree: Sequence[Arc]) -> list[tuple[float, Triple]]:
        example = self.example(text, tree)
        return list(zip(self._chances(example), example.triples, strict=True)) if example else []

    def measure(self, examples: Sequence[Choices], threshold: float) -> dict[str, float]:
        pairs = [pair for one in examples for pair in zip(self._chances(one), one.labels, strict=True)]
        chosen = [kept for probability, kept in pairs if probability > threshold]
        wanted = sum(kept for _, kept in pairs)
        return {"precision": 100 * sum(chosen) / max(len(chosen), 1), "recall": 100 * sum(chosen) / max(wanted, 1)}
