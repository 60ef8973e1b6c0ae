"""What the identifiers are built from."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

#: A longer word is read by its first tokens and its last.
_WORD_TOKENS = 8
_BATCH_WORDS = 1024


def padded(rows: Sequence[Sequence[Any]], filler: Any, device: torch.device) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows], device=device)


def by_length(lengths: Sequence[int], budget: int = _BATCH_WORDS) -> list[list[int]]:
    """Return the indices in batches of like length, each within `budget` once it is padded."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[index] > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def projection(inputs: int, outputs: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.GELU(), nn.Dropout(dropout))


class Biaffine(nn.Module):
    """`x' U y + W [x; y] + b` for each output (Dozat and Manning, 2017)."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, width + 1, width + 1))

    @staticmethod
    def _with_one(rows: Tensor) -> Tensor:
        return nn.functional.pad(rows, (0, 1), value=1.0)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Score each row of `first` against the same row of `second`, as (pairs, outputs)."""
        mixed = (self._with_one(first) @ self.weight.flatten(0, 1).T).unflatten(1, self.weight.shape[:2])
        return (mixed * self._with_one(second)[:, None]).sum(2)

    def sides(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Return two sets of rows whose dot products are the first output's scores. This suits many pairs."""
        return self._with_one(first) @ self.weight[0].T, self._with_one(second)


class Words(NamedTuple):
    tokens: list[int]
    edges: list[tuple[int, int, int]]
    """Each word's first token, last token and letter case."""


@dataclass(frozen=True)
class Labelled:
    """A training example for a network that reads words."""

    words: Words
    labels: Sequence[int]

    @property
    def size(self) -> int:
        return len(self.words.tokens)

    @property
    def targets(self) -> int:
        return len(self.labels)


class WordEncoder(nn.Module):
    """A BERT-family model that gives a vector per word: the mean of its first and last token's (RESEAL, equation 8)."""

    def __init__(self, config: dict[str, Any], tokenizer_json: str) -> None:
        super().__init__()
        self.body = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
        self.body.pooler = None
        self.body.get_input_embeddings().requires_grad_(False)  # a treebank has few of the words
        self.width: int = self.body.config.hidden_size
        self.case = nn.Embedding(3, self.width, _weight=torch.zeros(3, self.width))  # many such models lose it
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self._frame = tokenizer.encode("").ids or [0]
        self._spell = functools.lru_cache(100_000)(
            lambda word: tokenizer.encode(f" {word}", add_special_tokens=False).ids
        )

    def read(self, words: Sequence[str]) -> Words:
        spelt = [self._spell(word) or self._spell("?") for word in words]
        spelt = [ids if len(ids) <= _WORD_TOKENS else [*ids[: _WORD_TOKENS - 1], ids[-1]] for ids in spelt]
        starts = itertools.pairwise(itertools.accumulate(map(len, spelt), initial=1))
        edges = [
            (start, end - 1, word[0].isupper() + word.isupper())
            for (start, end), word in zip(starts, words, strict=True)
        ]
        return Words([self._frame[0], *itertools.chain.from_iterable(spelt), self._frame[-1]], edges)

    def forward(self, sentences: Sequence[Words]) -> tuple[Tensor, Tensor]:
        """Return a vector for each sentence, and the words' vectors as (sentences, words, width)."""
        device = self.case.weight.device
        tokens = padded([sentence.tokens for sentence in sentences], -1, device)
        first, last, case = padded([sentence.edges for sentence in sentences], (0, 0, 0), device).unbind(2)
        windows = tokens.split(self.body.config.max_position_embeddings - 2, 1)
        hidden = torch.cat([self.body(input_ids=ids.clamp(0), attention_mask=ids >= 0)[0] for ids in windows], 1)
        rows = torch.arange(len(tokens), device=device)[:, None]
        return hidden[:, 0], (hidden[rows, first] + hidden[rows, last]) / 2 + self.case(case)
