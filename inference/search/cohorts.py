"""What a search is, and the arrays in which all searches of one kind go forward together."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keystitch.inference.matching.columns import Bools, Floats, IntRows, Ints, concatenate, put, stack, take
from keystitch.inference.runner.scores import Scores, WordPenalty
from keystitch.inference.search import groups

#: A step fetches at least the first of these for a whole cohort, and at most the second for one hypothesis.
_LEAST_TOKENS, _MOST_TOP_TOKENS = 1024, 32


class Hypotheses(NamedTuple):
    """The beams of all searches in a cohort, sorted by search."""

    search: Ints
    score: Floats
    length: Ints
    token: Ints
    """The token that the decoder reads next."""
    parent: Ints
    """The row of the last step's hypotheses that this one continues."""
    state: Any
    """A record of arrays. Only the rules look inside it."""


def by_search(parts: Sequence[Hypotheses]) -> Hypotheses:
    """Join hypotheses, and sort them by search. A search's own keep their order."""
    joined = concatenate(parts)
    return joined if (np.diff(joined.search) >= 0).all() else take(joined, joined.search.argsort(kind="stable"))


class Ending(NamedTuple):
    """A hypothesis that has finished."""

    search: int
    log_probability: float
    length: int
    state: Any
    identity: Hashable


class Finished(NamedTuple):
    score: float
    """`log_probability` over `length` to the power of the length penalty."""
    log_probability: float
    length: int
    state: Any


class Needs(NamedTuple):
    """What the model must score for each hypothesis."""

    extra_token_ids: IntRows
    """Tokens that are scored however unlikely they are. -1 is padding."""
    is_scored: Bools
    """False where nothing is chosen, as inside a forced keyword. The output layer skips those rows."""
    word_penalty: WordPenalty | None = None


class Rules(Protocol):
    """What a method allows. One object serves all searches of a cohort, and has a row of its tables for each."""

    def admit(self, searches: Ints, tasks: Sequence[Any]) -> Any:
        """Take up these tasks in these rows, and return the states that they start from."""

    def needs(self, states: Any) -> Needs:
        """Begin a step. The rules may keep what they work out here until the next step begins."""


class Selection(Protocol):
    """Chooses how the hypotheses of a cohort go on."""

    def admit(self, searches: Ints, selectors: Sequence[Any]) -> None: ...

    def select(self, beam: Hypotheses, scores: Scores) -> tuple[Hypotheses, list[Ending]]:
        """Return the children that go on, sorted by search, and those that have finished."""


class Selector(Protocol):
    """One search's way of choosing. Those of one class share a `Selection`."""

    @property
    def width(self) -> int:
        """Most hypotheses that go on, and how many finished ones end the search."""

    def selection(self, rules: Any) -> Selection: ...


class Search(NamedTuple):
    prompt: list[int]
    first_token: int
    rules: Callable[[], Rules]
    """Searches that have the same one, and selectors of one class, form a cohort."""
    task: Any
    """What the rules need to know of this search."""
    selector: Selector
    length_penalty: float
    margin: float = math.inf
    """A hypothesis is dropped when it is this many nats behind a finished one, at that one's rate per token."""
    total_credit: float = 0.0
    """Nats that the rules add on the way to any finished hypothesis. A search starts this far below zero."""
    top_tokens: int = 0
    """How many of each hypothesis's likeliest tokens the selector needs. With 0, that follows from its width."""


class _Standing(NamedTuple):
    """How each search stands with its finished hypotheses."""

    margin: Floats
    is_enough: Bools = False
    best: Floats = -math.inf
    best_rate: Floats = -math.inf


class Cohort:
    def __init__(self, example: Search) -> None:
        self.rules = example.rules()
        self.selection = example.selector.selection(self.rules)
        self._asked_tokens, self._widest = example.top_tokens, 1
        self.beam: Any = None
        self._standing: Any = None
        self._searches: dict[int, tuple[Search, list[Finished], set[Hashable]]] = {}

    @property
    def size(self) -> int:
        return len(self.beam.search)

    @property
    def top_tokens(self) -> int:
        """How many tokens to fetch for each hypothesis. A selector fetches more for those that run out."""
        return self._asked_tokens or min(max(3 * self._widest + 5, _LEAST_TOKENS // self.size), _MOST_TOP_TOKENS)

    def admit(self, numbers: Ints, searches: Sequence[Search], results: Sequence[list[Finished]]) -> None:
        """Start these searches. Each one's finished hypotheses are added to its list in `results`."""
        for number, search, finished in zip(numbers.tolist(), searches, results, strict=True):
            finished.clear()
            self._searches[number] = search, finished, set()
        self._widest = max(self._widest, *(search.selector.width for search in searches))
        self._standing = put(self._standing, numbers, stack([_Standing(search.margin) for search in searches]))
        states = self.rules.admit(numbers, [search.task for search in searches])
        self.selection.admit(numbers, [search.selector for search in searches])
        scores = np.array([-search.total_credit for search in searches], np.float64)
        tokens, zeros = np.array([search.first_token for search in searches]), np.zeros_like(numbers)
        beam = Hypotheses(numbers, scores, zeros, tokens, zeros, states)
        self.beam = by_search([self.beam, beam] if self.beam else [beam])

    def feed(self) -> IntRows:
        """Return the hypotheses' searches, their places in the beams, their parents' places and their tokens."""
        return np.stack((self.beam.search, groups.places(self.beam.search), self.beam.parent, self.beam.token))

    def needs(self) -> Needs:
        return self.rules.needs(self.beam.state)

    def _note(self, ending: Ending) -> None:
        number, value, length, state, identity = ending
        (search, finished, identities), standing = self._searches[number], self._standing
        finished.append(Finished(value / length**search.length_penalty, value, length, state))
        identities.add(identity)
        standing.is_enough[number] = len(identities) >= search.selector.width
        standing.best[number] = max(standing.best[number], value)
        standing.best_rate[number] = max(standing.best_rate[number], value / length)

    def advance(self, scores: Scores) -> Ints:
        """Take one step, and return the searches that have ended."""
        before, standing = self.beam, self._standing
        children, endings = self.selection.select(before, scores)
        for ending in endings:
            if math.isfinite(ending.log_probability):
                self._note(ending)
        search, score = children.search, children.score
        # Enough finished hypotheses end the search, as in fairseq, but not while the likeliest of all is unfinished.
        is_over = standing.is_enough[search] & (standing.best[search] >= groups.greatest(score, search, search))
        goes_on = ~is_over & (score > standing.best_rate[search] * children.length - standing.margin[search])
        children = children._replace(parent=groups.places(before.search)[children.parent])
        self.beam = children if goes_on.all() else take(children, goes_on.nonzero()[0])
        is_ended = np.zeros(len(standing.best), bool)
        is_ended[before.search], is_ended[self.beam.search] = True, False
        ended = is_ended.nonzero()[0]
        for number in ended.tolist():
            del self._searches[number]
        return ended
