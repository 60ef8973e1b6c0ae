"""X-MCMC-C (He and Li, AAAI 2021): the bare keywords are edited into a text by Metropolis-Hastings.

A classifier picks the place and the edit. The generator proposes a word from both sides of a gap, and scores the text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from keystitch.inference.methods.builder import SearchBuilder, row_seed
from keystitch.inference.methods.rules import DecodeState, DecodingRules
from keystitch.inference.search.scheduler import Finished, Job, Search
from keystitch.inference.search.selection import Beam, Move, Outcome, Sampler
from keystitch.models.bundle import Bundle
from keystitch.text import pairs
from keystitch.text.edits import Edit, split_words

_WORD_TOKENS = 8
#: Added to the classifier's probabilities. An edit is accepted only as far as it could be undone.
_LEAST_CHANCE = 0.05
#: Nats for a draft that cannot be the answer: one that breaks a rule, and for each word or ending that one lacks.
_BROKEN, _LACKING = 100.0, 6.0
_REVERSE = {Edit.REPLACE: Edit.REPLACE, Edit.INSERT: Edit.DELETE, Edit.DELETE: Edit.INSERT}


class Word(NamedTuple):
    text: str
    keyword: int | None = None


Words = tuple[Word, ...]


class Point(NamedTuple):
    """A state of the chain."""

    words: Words
    log_weight: float
    """Under the distribution that the chain samples, up to a constant."""
    edits: NDArray[np.float64]  # (words + 1, edits), summing to 1
    result: Finished | None = None
    """If it may be the answer."""


class Model(Protocol):
    def weigh(self, words: Words) -> Job[Point]: ...

    def propose(self, left: Words, right: Words, seed: int) -> Job[tuple[Word, float] | None]:
        """A word for the gap and its log-probability, unless what is drawn is no word."""

    def chance(self, left: Words, word: Word, right: Words) -> Job[float]:
        """The log-probability that `propose` gives `word`."""


def edit_distribution(words: Words, chances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keywords are never edited, and at the end a word can only be inserted."""
    is_open = np.zeros(chances.shape, bool)
    is_open[:, Edit.INSERT] = True
    is_open[:-1, [Edit.REPLACE, Edit.DELETE]] = np.array([word.keyword is None for word in words], bool)[:, None]
    weights = (chances + _LEAST_CHANCE) * is_open
    return weights / weights.sum()


def step(model: Model, point: Point, draws: np.random.Generator) -> Job[tuple[Point, Point]]:
    """The proposed state, and the chain's next."""
    place, kind = divmod(int(draws.choice(point.edits.size, p=point.edits.ravel())), len(Edit))
    edit, seed, threshold = Edit(kind), int(draws.integers(2**62)), math.log1p(-draws.random())
    left, right = point.words[:place], point.words[place + (edit is not Edit.INSERT) :]
    new: Words = ()
    forward = math.log(point.edits[place, edit])
    if edit is not Edit.DELETE:
        if (drawn := (yield from model.propose(left, right, seed))) is None:
            return point, point
        new, forward = drawn[:1], forward + drawn[1]
    proposed = yield from model.weigh((*left, *new, *right))
    backward = math.log(proposed.edits[place, _REVERSE[edit]])
    if edit is not Edit.INSERT:
        backward += yield from model.chance(left, point.words[place], right)
    is_accepted = threshold < proposed.log_weight + backward - point.log_weight - forward
    return proposed, proposed if is_accepted else point


@dataclass(frozen=True)
class _Tokens:
    """Rules that read `forced`, or else leave one word to be drawn. A state is the tokens so far."""

    end: int
    forced: Sequence[int] = ()

    def free_token_penalty(self, state: tuple[int, ...]) -> float:
        return math.inf if self.forced else 0.0

    def extra_token_ids(self, state: tuple[int, ...]) -> Sequence[int]:
        return self.forced[len(state) : len(state) + 1]

    def free_token_bonus(self, state: tuple[int, ...], extra_logprobs: Sequence[float]) -> float:
        return 0.0

    def moves(self, state: tuple[int, ...], extra_logprobs: Sequence[float]) -> Sequence[Move]:
        return [Move(extra_logprobs[0], token, None) for token in self.extra_token_ids(state)]

    def apply(self, state: tuple[int, ...], token: int, action: Any) -> Outcome:
        return Outcome((*state, token), done=token == self.end or len(state) == (len(self.forced) or _WORD_TOKENS))

    def identity(self, state: tuple[int, ...]) -> tuple[int, ...]:
        return state

    def bank(self, state: tuple[int, ...]) -> int:
        return 0

    sub_bank = bank


def _text(words: Words) -> str:
    return "".join(word.text for word in words)


class _Networks:
    """The generator and the classifier, under one request's constraints."""

    def __init__(self, builder: SearchBuilder) -> None:
        self.builder, self.matcher = builder, builder.matcher
        self.vocabulary = builder.model.layout.vocabulary
        self.end = self.vocabulary.tags[pairs.EOS.kind]
        self.start = tuple(Word(f" {choices[0]}", index) for index, choices in enumerate(self.matcher.keywords))
        self._whole = builder.build(DecodingRules, (pairs.BLANK,))
        assert isinstance(self._whole.rules, DecodingRules)
        self._rules = self._whole.rules
        self._most_tokens = self._rules.budget + len(self.vocabulary.encode(_text(self.start)))
        self._points: dict[Words, Point] = {}

    def _read(self, search: Search, tokens: Sequence[int]) -> Job[float]:
        rules = _Tokens(self.end, [*tokens, self.end])
        [found] = yield [search._replace(state=(), rules=rules, selector=Beam(1), margin=math.inf)]
        return found[0].log_probability if found else -math.inf

    def _gap(self, left: Words, right: Words) -> Search:
        return self.builder.build(DecodingRules, pairs.gap_source(_text(left), _text(right)))

    def propose(self, left: Words, right: Words, seed: int) -> Job[tuple[Word, float] | None]:
        drawing = self._gap(left, right)._replace(state=(), rules=_Tokens(self.end), selector=Sampler(1, 1, (seed,)))
        [found] = yield [drawing]
        *tokens, last = found[0].state if found else [-1]
        text = b"".join(self.vocabulary.spellings.get(token, b"") for token in tokens).decode(errors="replace")
        # Any other spelling of a word is turned down, so that `chance` has just one to read.
        is_word = last == self.end and split_words(text) == [text] and self.vocabulary.encode(text) == tokens
        return (Word(text), found[0].log_probability) if is_word and text.isprintable() else None

    def chance(self, left: Words, word: Word, right: Words) -> Job[float]:
        return self._read(self._gap(left, right), self.vocabulary.encode(word.text))

    def _written(self, words: Words) -> tuple[DecodeState, float] | None:
        """Return the state after `words`, and the nats that the rules of style and of length charge for them."""
        rules, state, penalty = self._rules, DecodeState(self.matcher.start), 0.0
        for text, keyword in words:
            if keyword is not None:
                placings = (rules.place(state, keyword, text[1:], glued=glued) for glued in (False, True))
                longer = next(filter(None, placings), None)
            else:
                longer = None if self.matcher.is_full(state.match) else rules.write(state, text)
                penalty += rules.style.penalty(longer.text, len(state.text)) if longer else 0.0
            if longer is None:
                return None
            state = longer
        return state, penalty + rules.shortfall(state)

    def weigh(self, words: Words) -> Job[Point]:
        if words not in self._points:
            self._points[words] = yield from self._weigh(words)
        return self._points[words]

    def _weigh(self, words: Words) -> Job[Point]:
        model = self.builder.model
        chances = model.classifier.chances([word.text for word in words]) if words else np.ones((1, len(Edit)))
        edits, (state, penalty) = edit_distribution(words, chances), self._written(words) or (None, _BROKEN)
        tokens = self.vocabulary.encode(f" {state.text}" if state else _text(words))
        if len(tokens) > self._most_tokens:
            return Point(words, -math.inf, edits)
        value, length = (yield from self._read(self._whole, tokens)) - penalty, len(tokens) + 1
        if state is None:
            return Point(words, value, edits)
        if not self._rules.can_end(state):
            return Point(words, value - _LACKING * (1 + self.matcher.filler_words(state.match)), edits)
        score = value / length**model.settings.length_penalty
        return Point(words, value, edits, Finished(score, value, length, state))


def load_classifier(bundle: Bundle, device: torch.device) -> Any:
    if (folder := bundle.part("classifier")) is None:
        return None
    from keystitch.models.identifiers import folders  # imports Transformers, which takes seconds

    return folders.read(folder, device)


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    """Of all texts that the chains have weighed, those that may be the answer."""
    settings, model = builder.model.settings, _Networks(builder)
    seen: dict[Words, Finished | None] = {}
    for chain in range(builder.selector.width):
        draws = np.random.default_rng([settings.seed, row_seed(builder.request), chain, builder.rescue])
        point = yield from model.weigh(model.start)
        seen[point.words] = point.result
        for _ in range(settings.mcmc_steps):
            proposed, point = yield from step(model, point, draws)
            seen[proposed.words] = proposed.result
    return list(filter(None, seen.values()))
