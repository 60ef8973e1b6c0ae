"""X-MCMC-C (He and Li, AAAI 2021): the bare keywords are edited into a text by Metropolis-Hastings.

A classifier picks the place and the edit. The generator proposes a word from both sides of a gap, and scores the text.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from keystitch.config.generate import DecodeSettings
from keystitch.inference.matching.columns import BoolRows, FloatRows, IntRows, Ints, Objects, hashes, stack, take
from keystitch.inference.matching.tokens import TokenTable
from keystitch.inference.methods.builder import SearchBuilder, row_seed
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement, Task
from keystitch.inference.search.cohorts import Needs
from keystitch.inference.search.scheduler import Finished, Job, Search
from keystitch.inference.search.selection import FREE, Beam, Moves, Outcomes, Sampler
from keystitch.models.bundle import Bundle
from keystitch.text import pairs
from keystitch.text.edits import Edit, split_words

_WORD_TOKENS = 8
#: An edit leaves the words before it as they were, so the states after this many beginnings are kept.
_KEPT_PREFIXES = 200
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


class _Read(NamedTuple):
    """The tokens so far, and those that are to be read. Without any of those, one word is drawn."""

    search: Ints
    forced: Objects
    tokens: Objects = ()


class _Tokens:
    """Rules that know only tokens."""

    def __init__(self, table: TokenTable, settings: DecodeSettings) -> None:
        self.end = table.vocabulary.tags[pairs.EOS.kind]

    def admit(self, searches: Ints, tasks: Sequence[Sequence[int]]) -> _Read:
        return stack(list(map(_Read, searches, tasks)))

    def needs(self, states: _Read) -> Needs:
        entries = zip(states.forced, states.tokens, strict=True)
        self._next = np.array([[forced[len(tokens)] if forced else -1] for forced, tokens in entries])
        return Needs(self._next, np.ones(len(self._next), bool))

    def moves(self, states: _Read, extra_logprobs: FloatRows) -> Moves:
        is_forced = self._next >= 0
        gains = np.where(is_forced, extra_logprobs[:, :1], -math.inf)
        return Moves(gains, self._next, self._next, np.where(is_forced[:, 0], -math.inf, 0.0))

    def mask(self, states: _Read, rows: Ints, tokens: IntRows) -> BoolRows:
        return tokens >= 0

    def apply(self, states: _Read, rows: Ints, tokens: Ints, actions: Ints) -> Outcomes:
        states = take(states, rows)
        longer = [(*before, token) for before, token in zip(states.tokens, tokens.tolist(), strict=True)]
        is_full = [len(own) > (len(forced) or _WORD_TOKENS) for own, forced in zip(longer, states.forced, strict=True)]
        states = states._replace(tokens=np.fromiter(longer, object))
        return Outcomes(
            states, np.ones(len(rows), bool), np.zeros(len(rows)), (tokens == self.end) | np.array(is_full, bool)
        )

    def results(self, states: _Read) -> Sequence[tuple[int, ...]]:
        return list(states.tokens)

    def identity(self, states: _Read) -> Ints:
        return hashes(states.search, states.tokens)


class _Editing(DecodingRules):
    """Rules for one request, which are given its texts word by word."""

    def placements(self, task: Task) -> Sequence[Placement]:
        keywords = enumerate(task.matcher.keywords)
        return [Placement(index, forms[0], glued, (self.eos,)) for index, forms in keywords for glued in (False, True)]

    def after(self, state: DecodeState, word: Word) -> tuple[DecodeState, float] | None:
        """Return the state after `word` and the nats that the style charges for it, or None if it may not follow."""
        before = take(state, np.zeros(2, np.int64))  # a keyword is tried with a space, and then without
        is_own = np.array([word.keyword is None, False]) & ~self.matcher.is_full(before.match)
        actions = np.full(2, FREE) if word.keyword is None else 2 * word.keyword + np.arange(2)
        pieces = np.where(is_own, np.array(word.text, object), "")
        after, written = self.extend(before, is_own, pieces, before.match.partial, actions)
        penalty = self.style.penalty(before.match, written, written.allowed & is_own)[0]
        return (take(after, written.allowed.nonzero()[0][:1]), float(penalty)) if written.allowed.any() else None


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
        self._rules = _Editing(builder.model.token_table, builder.model.settings)
        first = self._rules.admit(np.zeros(1, np.int64), [self._whole.task])
        self._prefixes: dict[Words, tuple[DecodeState, float] | None] = {(): (first, 0.0)}
        self._token_rules = builder.model.rules(_Tokens)
        self._most_tokens = self._whole.task.budget + len(self.vocabulary.encode(_text(self.start)))
        self._points: dict[Words, Point] = {}

    def _read(self, search: Search, tokens: Sequence[int]) -> Job[float]:
        task = (*tokens, self.end)
        [found] = yield [search._replace(rules=self._token_rules, task=task, selector=Beam(1), margin=math.inf)]
        return found[0].log_probability if found else -math.inf

    def _gap(self, left: Words, right: Words) -> Search:
        return self.builder.build(DecodingRules, pairs.gap_source(_text(left), _text(right)))

    def propose(self, left: Words, right: Words, seed: int) -> Job[tuple[Word, float] | None]:
        drawing = self._gap(left, right)._replace(rules=self._token_rules, task=(), selector=Sampler(1, 1, (seed,)))
        [found] = yield [drawing]
        *tokens, last = found[0].state if found else [-1]
        text = b"".join(self.vocabulary.spellings.get(token, b"") for token in tokens).decode(errors="replace")
        # Any other spelling of a word is turned down, so that `chance` has just one to read.
        is_word = last == self.end and split_words(text) == [text] and self.vocabulary.encode(text) == tokens
        return (Word(text), found[0].log_probability) if is_word and text.isprintable() else None

    def chance(self, left: Words, word: Word, right: Words) -> Job[float]:
        return self._read(self._gap(left, right), self.vocabulary.encode(word.text))

    def _written(self, words: Words) -> tuple[DecodeState, float] | None:
        """Return the state after `words`, and the nats that the rules of style charge for them."""
        if len(self._prefixes) > _KEPT_PREFIXES:
            self._prefixes = {(): self._prefixes[()]}
        known = len(words)
        while words[:known] not in self._prefixes:
            known -= 1
        found = self._prefixes[words[:known]]
        while found and known < len(words):
            longer, known = self._rules.after(found[0], words[known]), known + 1
            found = longer and (longer[0], found[1] + longer[1])
            self._prefixes[words[:known]] = found
        return found

    def weigh(self, words: Words) -> Job[Point]:
        if words not in self._points:
            self._points[words] = yield from self._weigh(words)
        return self._points[words]

    def _weigh(self, words: Words) -> Job[Point]:
        model = self.builder.model
        chances = model.classifier.chances([word.text for word in words]) if words else np.ones((1, len(Edit)))
        edits, (state, penalty) = edit_distribution(words, chances), self._written(words) or (None, _BROKEN)
        penalty += float(self._rules.shortfall(state)[0]) if state else 0.0
        tokens = self.vocabulary.encode(f" {state.text[0]}" if state else _text(words))
        if len(tokens) > self._most_tokens:
            return Point(words, -math.inf, edits)
        value, length = (yield from self._read(self._whole, tokens)) - penalty, len(tokens) + 1
        if state is None:
            return Point(words, value, edits)
        if not self._rules.can_end(state, np.ones(1, bool))[0]:
            return Point(words, value - _LACKING * (1 + float(state.match.filler_words[0])), edits)
        score = value / length**model.settings.length_penalty
        return Point(words, value, edits, Finished(score, value, length, self._rules.results(state)[0]))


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
