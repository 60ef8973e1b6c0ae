"""The one-way LSTM with a biaffine classifier (RESEAL, appendix C.3.1). It reads no prefix twice (section D.2)."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from keystitch.models.identifiers.layers import Biaffine, padded, projection
from keystitch.models.vocabulary import Vocabulary
from keystitch.text.mentions import Span
from keystitch.text.relations import ROOT, Graph, RelationQuery

#: The LSTM reads a text in these steps, so that a longer text starts with the same ones. No keyword ends inside one.
_STEP = r"\s*(?:[\p{L}\p{N}\p{M}]+|[^\s\p{L}\p{N}\p{M}])"
_STEPS, _LAST_STEP = regex.compile(_STEP), regex.compile(f"(?r){_STEP}$")
_REACH = 24
_UNLINKED, _UNKNOWN = -1, -2
#: A prefix is forgotten when between this many and twice as many others have been used since.
_REMEMBERED = 20_000
_MEASURED_PAIRS = 8192


class Pairs(NamedTuple):
    tokens: list[int]
    spans: NDArray[np.int32]  # (spans, 2): tokens read before each one, and at its end
    pairs: NDArray[np.int32]  # (pairs, 4): head's span, dependent's span, steps between them, label

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def targets(self) -> int:
        return len(self.spans)


@dataclass(slots=True, eq=False)
class _Prefix:
    end: int
    steps: int
    before: "_Prefix | None"
    tokens: list[int]
    state: Tensor | None = None  # (2, layers, width): the LSTM's output and its cell

    def back_to(self, end: int) -> "_Prefix":
        """Return the shortest prefix of this one that has `end` characters or more."""
        prefix = self
        while prefix.before and prefix.before.end >= end:
            prefix = prefix.before
        return prefix


class Lstm(nn.Module):
    """With `facts`, the label's probability is part of the first answer, and the second is 1."""

    def __init__(self, config: dict[str, Any], tokenizer_json: str) -> None:
        super().__init__()
        self.labels: list[str] = config["labels"]
        self.facts: bool = config["facts"]
        self._numbers = {label: number for number, label in enumerate(self.labels)}
        vocabulary = Vocabulary(tokenizer_json, {})
        self._spell = functools.lru_cache(100_000)(lambda step: vocabulary.encode(step) or [0])
        width, hidden, arc, dropout = (config[name] for name in ("width", "hidden_width", "arc_width", "dropout"))
        self.embedding, self.dropout = nn.Embedding(config["tokens"], width), nn.Dropout(dropout)
        self.lstm = nn.LSTM(width, width, config["layers"], batch_first=True, dropout=dropout * (config["layers"] > 1))
        self.head, self.tail = (
            nn.Sequential(projection(2 * width, hidden, dropout), nn.Linear(hidden, arc)) for _ in range(2)
        )
        self.link, self.labeller = Biaffine(arc, 1), Biaffine(arc, len(self.labels))
        self.distance = nn.Parameter(torch.zeros(2 * _REACH + 1, 1 + len(self.labels)))
        self._recent: dict[str, _Prefix] = {}
        self._older: dict[str, _Prefix] = {}
        self.register_load_state_dict_post_hook(lambda loaded, _: loaded.freeze())

    def freeze(self) -> None:
        """Prepare for queries, by making one linear layer of each LSTM layer's four gates."""
        self.gates = nn.ModuleList()
        for of_input, of_output, *biases in self.lstm.all_weights:
            gates = nn.Linear(2 * self.lstm.hidden_size, 4 * self.lstm.hidden_size, device="meta")
            gates.weight = nn.Parameter(torch.cat((of_input, of_output), 1), requires_grad=False)
            gates.bias = nn.Parameter(biases[0] + biases[1], requires_grad=False)
            self.gates.append(gates)

    def _classify(self, spans: Tensor, pairs: Tensor, labelled: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's logit of a link, and the `labelled` pairs' logits of labels."""
        heads, tails = self.head(self.dropout(spans)), self.tail(self.dropout(spans))
        above, below, steps = pairs[:, 0], pairs[:, 1], pairs[:, 2].clamp(-_REACH, _REACH) + _REACH
        left, right = self.link.sides(heads, tails)
        links = (left.index_select(0, above) * right.index_select(0, below)).sum(1)
        labels = self.labeller(heads[above[labelled]], tails[below[labelled]]) + self.distance[steps[labelled], 1:]
        return links.float() + self.distance[:, 0].index_select(0, steps), labels.float()

    def example(self, graph: Graph) -> Pairs | None:
        """In a tree, every pair of words without an arc is unlinked. A prefix of one teaches this model nothing new."""
        labels = {(arc.head, arc.dependent): arc.label for arc in graph.arcs if arc.head != ROOT}
        if not labels or (graph.is_prefix and not self.facts):
            return None
        steps = list(_STEPS.finditer(graph.text))
        spelt = [self._spell(step[0] if step.start() else f" {step[0]}") for step in steps]
        read, ends = list(itertools.accumulate(map(len, spelt), initial=0)), [step.end() for step in steps]
        spans = {span: place for place, span in enumerate(sorted({span for pair in labels for span in pair}))}
        first = [bisect.bisect_left(ends, start + 1) for start, _ in spans]
        last = [bisect.bisect_left(ends, end) for _, end in spans]
        known = {
            (spans[head], spans[tail]): self._numbers.get(label, _UNKNOWN) if label else _UNLINKED
            for (head, tail), label in labels.items()
        }
        others = () if self.facts else itertools.permutations(range(len(spans)), 2)
        known = {(one, other): _UNLINKED for one, other in others if abs(one - other) <= _REACH} | known
        return Pairs(
            list(itertools.chain.from_iterable(spelt)),
            np.array([(read[start], read[end + 1]) for start, end in zip(first, last, strict=True)], np.int32),
            np.array([(*pair, last[pair[1]] - last[pair[0]], label) for pair, label in known.items()], np.int32),
        )

    def forward(self, examples: Sequence[Pairs]) -> Tensor:
        """Return the summed loss."""
        device = self.distance.device
        tokens = padded([example.tokens for example in examples], 0, device)
        outputs = functional.pad(self.lstm(self.dropout(self.embedding(tokens)))[0], (0, 0, 1, 0))
        starts = itertools.accumulate((len(example.spans) for example in examples), initial=0)
        shifted = [
            example.pairs + np.array([start, start, 0, 0]) for example, start in zip(examples, starts, strict=False)
        ]
        places = np.concatenate([example.spans + row * outputs.shape[1] for row, example in enumerate(examples)])
        spans = outputs.flatten(0, 1).index_select(0, torch.from_numpy(places).flatten().to(device))
        pairs = torch.from_numpy(np.concatenate(shifted)).long().to(device)
        wanted = pairs[:, 3]
        links, labels = self._classify(spans.view(len(places), -1), pairs, wanted >= 0)
        linking = functional.binary_cross_entropy_with_logits(links, (wanted != _UNLINKED).float(), reduction="sum")
        return linking + functional.cross_entropy(labels, wanted[wanted >= 0], reduction="sum")

    def _prefix(self, text: str, unread: dict[_Prefix, int]) -> _Prefix:
        """Return the prefix for `text`. Each new prefix is added to `unread`, with the count of new ones before it."""
        steps = []
        while (prefix := self._recent.get(text) or self._older.get(text)) is None and (last := _LAST_STEP.match(text)):
            steps.append(last[0])
            text = text[: last.start()]
        if prefix is None:
            state = self.distance.new_zeros(2, self.lstm.num_layers, self.lstm.hidden_size)
            prefix = _Prefix(len(text), 0, None, [], state)
        self._recent[text] = prefix
        for step in reversed(steps):
            wave, tokens = unread.get(prefix, -1) + 1, self._spell(step if text else f" {step}")
            text += step
            self._recent[text] = prefix = _Prefix(len(text), prefix.steps + 1, prefix, tokens)
            unread[prefix] = wave
        return prefix

    def _read(self, prefixes: Sequence[_Prefix]) -> None:
        """Compute each prefix's state from the one before it. On so few rows, PyTorch's LSTM is much slower."""
        prefixes = sorted(prefixes, key=lambda prefix: -len(prefix.tokens))
        states = torch.stack([prefix.before.state for prefix in prefixes])  # type: ignore[union-attr, misc]
        for place in range(len(prefixes[0].tokens)):
            tokens = [prefix.tokens[place] for prefix in prefixes if place < len(prefix.tokens)]
            below = self.embedding(torch.tensor(tokens, device=states.device))
            for layer, gates in enumerate(self.gates):
                output, cell = states[: len(tokens), :, layer].unbind(1)
                enter, keep, new, leave = gates(torch.cat((below, output), 1)).chunk(4, 1)
                cell.mul_(keep.sigmoid()).addcmul_(enter.sigmoid(), new.tanh())
                below = output.copy_(leave.sigmoid() * cell.tanh())
        for prefix, state in zip(prefixes, states.unbind(), strict=True):
            prefix.state = state

    @torch.inference_mode()
    def _answers(self, queries: Sequence[RelationQuery], *, labelled: bool = True) -> tuple[Tensor, Tensor]:
        """Return the probability of each query's link, and of every label."""
        if len(self._recent) > _REMEMBERED:
            self._older, self._recent = self._recent, {}
        unread: dict[_Prefix, int] = {}
        spans: dict[tuple[_Prefix, _Prefix], int] = {}

        def locate(whole: _Prefix, span: Span) -> tuple[int, int]:
            last = whole.back_to(span[1])
            first = last.back_to(span[0] + 1)
            return spans.setdefault((first.before or first, last), len(spans)), last.steps

        pairs = []
        for text, head, _, dependent in queries:
            whole = self._prefix(text.rstrip(), unread)
            (above, start), (below, end) = locate(whole, head), locate(whole, dependent)
            pairs.append((above, below, end - start))
        try:
            for _, wave in itertools.groupby(sorted(unread, key=unread.__getitem__), unread.__getitem__):
                self._read(list(wave))
        except BaseException:  # out of memory, say: a prefix without a state must not be found later
            self._recent, self._older = {}, {}
            raise
        outputs = torch.stack([prefix.state for span in spans for prefix in span])[:, 0, -1]  # type: ignore[misc]
        table = torch.tensor(pairs, device=outputs.device)
        links, labels = self._classify(
            outputs.reshape(len(spans), -1), table, torch.arange(len(pairs) * labelled, device=outputs.device)
        )
        return links.sigmoid(), labels.softmax(1)

    def score(self, queries: Sequence[RelationQuery]) -> list[tuple[float, float]]:
        if not queries:
            return []
        links, labels = self._answers(queries)
        types = labels[range(len(queries)), [self._numbers[query.label] for query in queries]]
        pairs = zip(links.tolist(), types.tolist(), strict=True)
        return [(link * kind, 1.0) for link, kind in pairs] if self.facts else list(pairs)

    def _truth(self, graph: Graph) -> dict[RelationQuery, set[str]]:
        """Return the labels of each pair that training would see. A text with an unknown label has none."""
        arcs = [arc for arc in graph.arcs if arc.head != ROOT]
        if any(arc.label and arc.label not in self._numbers for arc in arcs):
            return {}
        every = () if self.facts else itertools.permutations([arc.dependent for arc in graph.arcs], 2)
        truth: dict[tuple[Span, Span], set[str]] = {pair: set() for pair in every}
        for arc in arcs:
            truth.setdefault((arc.head, arc.dependent), set()).update(filter(None, [arc.label]))
        return {RelationQuery(graph.text, head, "", tail): labels for (head, tail), labels in truth.items()}

    def measure(self, graphs: Sequence[Graph]) -> dict[str, float]:
        """Return labelled precision and recall, with the weights as they are now."""
        self.freeze()
        found = wanted = right = 0
        cases = (case for graph in graphs for case in self._truth(graph).items())
        while batch := list(itertools.islice(cases, _MEASURED_PAIRS)):
            links = self._answers([query for query, _ in batch], labelled=False)[0].tolist()
            linked = [case for case, link in zip(batch, links, strict=True) if link >= 0.5]
            labels = self._answers([query for query, _ in linked])[1].argmax(1).tolist() if linked else []
            found, wanted = found + len(linked), wanted + sum(bool(own) for _, own in batch)
            right += sum(self.labels[label] in own for label, (_, own) in zip(labels, linked, strict=True))
        return {
            "precision": 100 * right / max(found, 1),
            "recall": 100 * right / max(wanted, 1),
            "f1": 200 * right / max(found + wanted, 1),
        }
