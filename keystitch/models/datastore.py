"""A model's training sentences, and what those with a request's keywords say comes next.

As in kNN-LM (Khandelwal et al., 2020), that is mixed with the network's prediction. The neighbours are found by
keywords and compared by tokens, so building a datastore takes no pass of the network.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, numpy, safe_open

from keystitch.errors import UsageError, first_line

FORMAT_VERSION = 1
PART, FILE = "datastore", "datastore.safetensors"

_SENTENCES_PER_KEYWORD = 64
#: With longer matches, the rest of a sentence costs a beam almost nothing, and it copies whole ones.
_LONGEST_MATCH = 4
_MOST_TOKENS, _LEAST_PROBABILITY = 8, 0.002
#: A place's log-weight is linear in: the logarithm of the nats in the tokens matched before it, the nats in the
#: keywords that its sentence has, and the nearness of the next keyword. The datastore's log-odds against the network
#: are linear in the logarithm of all places' weight. Fitted by maximum likelihood on held-out news; then
#: `_KEYWORDS` and `_EVEN_ODDS` were raised, by BLEU there.
_MATCH, _KEYWORDS, _NEARNESS = 4.8, 0.35, 6.8
_SLOPE, _EVEN_ODDS = 0.44, 25.8

Indices = NDArray[np.int64]


def serialise(batches: Iterable[Sequence[Sequence[int]]], end: int) -> bytes:
    """Store the sentences as one row of tokens, with the `end` token before and after each sentence."""
    rows = (np.array([token for tokens in batch for token in (*tokens, end)], np.int32) for batch in batches)
    tokens = np.concatenate([np.array([end], np.int32), *rows])
    return numpy.save({"tokens": tokens}, {"format_version": str(FORMAT_VERSION)})


class Datastore:
    def __init__(self, tokens: NDArray[np.int32]) -> None:
        self.tokens, self.end = tokens, int(tokens[0])
        self._starts = np.flatnonzero(tokens == self.end)
        counts = np.bincount(tokens)
        self.surprise = np.log(len(tokens) / np.maximum(counts, 1))
        self._places = np.split(np.argsort(tokens, kind="stable"), counts.cumsum()[:-1])
        self._retrieve = functools.lru_cache(maxsize=32)(self._search)  # each of a row's samples asks again

    @classmethod
    def read(cls, path: Path) -> "Datastore":
        try:
            with safe_open(path, "numpy") as file:
                if (version := int(file.metadata()["format_version"])) > FORMAT_VERSION:
                    raise UsageError(f"{path}: has format version {version}. Upgrade keystitch.")
                return cls(file.get_tensor("tokens"))
        except SafetensorError as error:
            raise UsageError(f"{path}: is damaged ({first_line(error)}). Give the training command again.") from error

    def _occurrences(self, phrase: Sequence[int]) -> Indices:
        if not phrase or max(phrase) >= len(self._places):
            return np.empty(0, np.int64)
        rarest = min(range(len(phrase)), key=lambda at: len(self._places[phrase[at]]))
        found = self._places[phrase[rarest]] - rarest
        for at, token in enumerate(phrase):
            found = found[self.tokens.take(found + at, mode="clip") == token]
        return found

    def retrieve(self, keywords: Iterable[Iterable[Sequence[int]]]) -> "Neighbours | None":
        """Find, for each keyword's spellings, the sentences that also have most of the other keywords."""
        return self._retrieve(tuple(tuple(map(tuple, spellings)) for spellings in keywords))

    def _search(self, keywords: Sequence[Sequence[Sequence[int]]]) -> "Neighbours | None":
        found = [np.concatenate(list(map(self._occurrences, spellings))) for spellings in keywords]
        holders = [np.unique(np.searchsorted(self._starts, places) - 1) for places in found]
        if not any(map(len, holders)):
            return None
        nats = np.zeros(len(self._starts) - 1)
        for own in holders:
            nats[own] += math.log(len(nats) / max(len(own), 1))
        best = [own[np.argsort(-nats[own], kind="stable")[:_SENTENCES_PER_KEYWORD]] for own in holders]
        chosen = np.unique(np.concatenate(best))
        spans = [np.arange(self._starts[index] + 1, self._starts[index + 1] + 1) for index in chosen]
        places, sentences = np.concatenate(spans), np.repeat(chosen, list(map(len, spans)))

        def nearness(occurrences: Indices) -> NDArray[np.float64]:
            ordered = np.append(np.sort(occurrences), len(self.tokens))
            following = ordered[np.searchsorted(ordered, places)]
            return (following < self._starts[sentences + 1]) / (1 + following - places)

        return Neighbours(self, places, _KEYWORDS * nats[sentences], list(map(nearness, found)))


class Neighbours:
    """The places in the sentences that were retrieved for one request."""

    def __init__(
        self, store: Datastore, places: Indices, priors: NDArray[np.float64], nearness: Sequence[NDArray[np.float64]]
    ) -> None:
        self._store, self._places, self._priors, self._nearness = store, places, priors, nearness
        self._before, self._tokens = store.tokens[places - 1], store.tokens[places]

    def _matched_nats(self, places: Indices, history: Sequence[int]) -> NDArray[np.float64]:
        nats, alive = np.zeros(len(places)), np.arange(len(places))
        for back, token in enumerate(history[: -_LONGEST_MATCH - 1 : -1], 1):
            if not len(alive := alive[self._store.tokens[places[alive] - back] == token]):
                break
            nats[alive] += self._store.surprise[token]
        return nats

    def predict(self, text: Sequence[int], next_keywords: Sequence[int], weight: float) -> dict[int, float]:
        """Return the likeliest tokens after `text`. The network shares out the probability that they leave."""
        history, end = [self._store.end, *text], self._store.end
        rows = np.flatnonzero(self._before == history[-1])
        if not len(rows := rows[self._tokens[rows] != end] if next_keywords else rows):
            return {}
        nearness = functools.reduce(np.maximum, (self._nearness[index][rows] for index in next_keywords), np.zeros(1))
        matched = np.log1p(self._matched_nats(self._places[rows], history))
        weights = np.exp(_MATCH * matched + self._priors[rows] + _NEARNESS * nearness - _EVEN_ODDS)
        tokens, columns = np.unique(self._tokens[rows], return_inverse=True)
        odds = weight * weights.sum() ** _SLOPE
        shares = np.bincount(columns, weights) / weights.sum() * min(odds / (1 + odds), 1 - _LEAST_PROBABILITY)
        ranked = sorted(zip(tokens.tolist(), shares.tolist(), strict=True), key=operator.itemgetter(1), reverse=True)
        return {token: share for token, share in ranked[:_MOST_TOKENS] if share >= _LEAST_PROBABILITY}
