"""The left-to-right pointer parser (Fernández-González and Gómez-Rodríguez, 2019), which also reads prefixes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from keystitch.models.identifiers.layers import Biaffine, Labelled, WordEncoder, Words, by_length, padded, projection
from keystitch.text import mentions, relations
from keystitch.text.mentions import Span
from keystitch.text.relations import Arc, Graph, RelationQuery

#: A word points to one of these, or to word i at `_FIRST + i`. In a prefix, its head may be still to come.
_ROOT, _AHEAD, _FIRST = 0, 1, 2
_REACH = 16


@dataclass(frozen=True)
class Tree(Labelled):
    heads: list[int]


def attach(choices: Sequence[Sequence[int]]) -> list[int]:
    """From left to right, each word takes its best head that closes no cycle and makes no second root."""
    heads: list[int] = []
    for own, ranked in enumerate(choices, _FIRST):
        for head in ranked:
            above = head
            while _FIRST <= above < own:
                above = heads[above - _FIRST]
            if above != own and head != _AHEAD and head < _FIRST + len(choices) and (head or _ROOT not in heads):
                heads.append(head)
                break
    return heads


class Parser(nn.Module):
    def __init__(self, config: dict[str, Any], tokenizer_json: str) -> None:
        super().__init__()
        self.labels: list[str] = config["labels"]
        self._numbers = {label: number for number, label in enumerate(self.labels)}
        self.encoder = WordEncoder(config["encoder"], tokenizer_json)
        hidden, width, dropout = self.encoder.width, config["width"], config["dropout"]
        self.ahead = nn.Parameter(torch.zeros(hidden))
        self.decoder = nn.LSTM(hidden, width, batch_first=True)
        self.pointing, self.pointed = projection(hidden + width, width, dropout), projection(hidden, width, dropout)
        self.pointer, self.distance = Biaffine(width, 1), nn.Linear(width, 2 * _REACH + 1)
        narrow = max(1, width // 3)
        self.dependent, self.head = projection(hidden + width, narrow, dropout), projection(hidden, narrow, dropout)
        self.labeller = Biaffine(narrow, len(self.labels))

    def _point(self, sentences: Sequence[Words]) -> tuple[Tensor, Tensor, Tensor]:
        """Return log-probabilities (sentences, words, heads), and the dependents' and heads' label features."""
        whole, words = self.encoder(sentences)
        places = torch.arange(words.shape[1], device=words.device)
        present = places < torch.tensor([len(sentence.edges) for sentence in sentences], device=words.device)[:, None]
        words = words * present[:, :, None]
        beside = functional.pad(words, (0, 0, 1, 1))
        states = torch.cat((self.decoder(beside[:, :-2] + words + beside[:, 2:])[0], words), 2)
        heads = torch.cat((whole[:, None], self.ahead.expand_as(whole)[:, None], words), 1)
        pointing = self.pointing(states)
        left, right = self.pointer.sides(pointing, self.pointed(heads))
        distances = (places - places[:, None]).clamp(-_REACH, _REACH) + _REACH
        near = self.distance(pointing).gather(2, distances.expand(len(words), -1, -1))
        near = near.float().masked_fill(~present[:, None] | (distances == _REACH), -1e9)
        scores = (left @ right.mT).float() + functional.pad(near, (_FIRST, 0))
        return scores.log_softmax(2), self.dependent(states), self.head(heads)

    def example(self, graph: Graph) -> Tree:
        places = {arc.dependent: place for place, arc in enumerate(graph.arcs, _FIRST)} | {relations.ROOT: _ROOT}
        return Tree(
            self.encoder.read([graph.text[slice(*arc.dependent)] for arc in graph.arcs]),
            [self._numbers.get(arc.label, -1) for arc in graph.arcs],
            [places.get(arc.head, _AHEAD) for arc in graph.arcs],
        )

    def forward(self, trees: Sequence[Tree]) -> Tensor:
        """Return the summed loss."""
        scores, dependents, heads = self._point([tree.words for tree in trees])
        wanted = padded([tree.heads for tree in trees], -1, scores.device)
        labels = padded([tree.labels for tree in trees], -1, scores.device)
        rows, words = (wanted >= 0).nonzero(as_tuple=True)
        logits = self.labeller(dependents[rows, words], heads[rows, wanted[rows, words]]).float()
        labelling = functional.cross_entropy(logits, labels[rows, words], ignore_index=-1, reduction="sum")
        return labelling - scores[rows, words, wanted[rows, words]].sum()

    def _read(self, text: str, spans: Sequence[Span]) -> Words:
        return self.encoder.read([text[start:end] for start, end in spans])

    @torch.inference_mode()
    def parse(self, texts: Sequence[str], words: Sequence[Sequence[Span]] | None = None) -> list[list[Arc]]:
        """Return each whole text's tree, with an arc for each word."""
        spans = words or list(map(relations.split_words, texts))
        trees: list[list[Arc]] = [[] for _ in texts]
        for batch in by_length(list(map(len, spans))):
            if not (batch := [index for index in batch if spans[index]]):
                continue
            scores, dependents, heads = self._point([self._read(texts[index], spans[index]) for index in batch])
            for row, (index, choices) in enumerate(
                zip(batch, scores.argsort(2, descending=True).tolist(), strict=True)
            ):
                own = spans[index]
                chosen = attach(choices[: len(own)])
                labels = self.labeller(dependents[row, : len(own)], heads[row, chosen]).argmax(1).tolist()
                trees[index] = [
                    Arc(own[head - _FIRST] if head else relations.ROOT, self.labels[label], span)
                    for head, label, span in zip(chosen, labels, own, strict=True)
                ]
        return trees

    def measure(self, graphs: Sequence[Graph]) -> dict[str, float]:
        """Return attachment scores on the treebank's own words, punctuation and label subtypes included."""
        trees = self.parse(
            [graph.text for graph in graphs], [[arc.dependent for arc in graph.arcs] for graph in graphs]
        )
        pairs = [pair for graph, tree in zip(graphs, trees, strict=True) for pair in zip(graph.arcs, tree, strict=True)]
        return {
            "uas": 100 * sum(wanted.head == found.head for wanted, found in pairs) / len(pairs),
            "las": 100 * sum(wanted == found for wanted, found in pairs) / len(pairs),
        }

    @torch.inference_mode()
    def score(self, queries: Sequence[RelationQuery]) -> list[tuple[float, float]]:
        """A text is read once, however many queries it has. Of a span of several words, the best one counts."""
        asked: dict[str, list[int]] = {}
        for number, query in enumerate(queries):
            asked.setdefault(query.text, []).append(number)
        texts, spans = list(asked), list(map(relations.split_words, asked))
        answers = [(0.0, 0.0)] * len(queries)
        for batch in by_length(list(map(len, spans))):
            scores, dependents, heads = self._point([self._read(texts[index], spans[index]) for index in batch])
            cells = []
            for row, index in enumerate(batch):
                for number in asked[texts[index]]:
                    _, head, label, dependent = queries[number]
                    sides = [
                        [place for place, word in enumerate(spans[index]) if mentions.overlaps(word, [span])]
                        for span in (head, dependent)
                    ]
                    cells += [(number, row, *pair, self._numbers[label]) for pair in itertools.product(*sides)]
            numbers, rows, above, below, labels = torch.tensor(cells, device=scores.device).T
            links = scores[rows, below, above + _FIRST].exp()
            chances = self.labeller(dependents[rows, below], heads[rows, above + _FIRST]).softmax(1)
            types = chances.gather(1, labels[:, None])
            for number, link, kind in zip(numbers.tolist(), links.tolist(), types[:, 0].tolist(), strict=True):
                answers[number] = max(answers[number], (link, kind), key=lambda pair: pair[0] * pair[1])
        return answers
