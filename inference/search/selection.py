"""Which of a step's candidates go on: the best (beam search), the best of each bank (DBA), or a drawn one."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from keystitch.inference.runner.scores import Scores

#: How far down a hypothesis's tokens are tried, unless that leaves the search with nothing at all.
_DEPTH = 256
_MAX_DRAWS = 200


class Move(NamedTuple):
    """A way to go on other than by a freely chosen token, such as placing a keyword or finishing."""

    gain: float
    token: int
    action: Any


class Outcome(NamedTuple):
    state: Any
    penalty: float = 0.0
    done: bool = False


class Rules(Protocol):
    """What a method allows. States are immutable, and the search never looks inside them."""

    def free_token_penalty(self, state: Any) -> float:
        """Nats charged for any freely chosen token, beside its log-probability; infinite where none may be chosen."""

    def extra_token_ids(self, state: Any) -> Sequence[int]:
        """The tokens whose log-probabilities `moves` needs. It is asked of a whole batch before `moves` is."""

    def free_token_bonus(self, state: Any, extra_logprobs: Sequence[float]) -> float:
        """What any freely chosen token gains, because the rules take probability from the extra tokens."""

    def moves(self, state: Any, extra_logprobs: Sequence[float]) -> Sequence[Move]: ...

    def apply(self, state: Any, token: int, action: Any) -> Outcome | None:
        """Where a move leads, or a free token if `action` is None. None if it is not allowed."""

    def identity(self, state: Any) -> Hashable:
        """Of candidates with the same identity, only the best is kept."""

    def bank(self, state: Any) -> int:
        """How much of the constraints is met."""

    def sub_bank(self, state: Any) -> int:
        """The same for lesser constraints, among which a bank's places are shared."""


class Hypothesis(NamedTuple):
    score: float
    length: int
    state: Any
    token: int
    """The token that the decoder reads next."""
    parent: int = 0
    done: bool = False


class Options(NamedTuple):
    """All that one hypothesis could do at this step."""

    hypothesis: Hypothesis
    moves: Sequence[Move]
    free_token_penalty: float
    row: int
    """Its row of the step's scores."""


class Selector(Protocol):
    @property
    def width(self) -> int:
        """Most hypotheses that go on, and how many finished ones end the search."""

    def select(self, rules: Rules, options: Sequence[Options], scores: Scores) -> list[Hypothesis]: ...


def _child(options: Sequence[Options], parent: int, score: float, token: int, outcome: Outcome) -> Hypothesis:
    length = options[parent].hypothesis.length + 1
    return Hypothesis(score - outcome.penalty, length, outcome.state, token, parent, outcome.done)


def best_first(
    rules: Rules, options: Sequence[Options], scores: Scores, margin: float = math.inf, depth: int | None = _DEPTH
) -> Iterator[Hypothesis]:
    """The allowed candidates, best first. Rules are applied lazily, so only to about as many as are taken."""
    heap: list[tuple[float, int, int, int, Any, Any]] = []  # cost, tie-break, parent, token, action, what is left
    ties = itertools.count()

    def offer_next(parent: int, ranked: Iterator[tuple[float, int]]) -> None:
        for value, token in ranked:
            cost = options[parent].free_token_penalty - options[parent].hypothesis.score - value
            heapq.heappush(heap, (cost, next(ties), parent, token, None, ranked))
            return

    for parent, (hypothesis, moves, free_token_penalty, row) in enumerate(options):
        for gain, token, action in moves:
            heapq.heappush(heap, (-hypothesis.score - gain, next(ties), parent, token, action, None))
        if free_token_penalty < math.inf:
            offer_next(parent, scores.ranked(row, depth))
    seen: set[Hashable] = set()
    limit = math.inf
    while heap and heap[0][0] <= limit:
        cost, _, parent, token, action, ranked = heapq.heappop(heap)
        if isinstance(action, Hypothesis):
            child = action
        else:
            if ranked:
                offer_next(parent, ranked)
            outcome = rules.apply(options[parent].hypothesis.state, token, action)
            if outcome is None:
                continue
            child = _child(options, parent, -cost, token, outcome)
            if outcome.penalty:  # it has fallen behind, so it waits for its turn again
                heapq.heappush(heap, (-child.score, next(ties), parent, token, child, None))
                continue
        if (identity := (rules.identity(child.state), child.done)) not in seen:
            seen.add(identity)
            limit = min(limit, margin - child.score)
            yield child
    if depth and not seen:
        yield from best_first(rules, options, scores, margin, None)


@dataclass(frozen=True)
class Beam:
    """As in fairseq: a finished candidate counts if it is among the best `width`, and takes no place on the beam."""

    width: int
    margin: float = math.inf

    def select(self, rules: Rules, options: Sequence[Options], scores: Scores) -> list[Hypothesis]:
        chosen, alive = [], 0
        for rank, child in enumerate(best_first(rules, options, scores, self.margin)):
            if not child.done or rank < self.width:
                chosen.append(child)
            alive += not child.done
            if alive == self.width:
                break
        return chosen


def allocate(banks: NDArray[np.int64], scores: NDArray[np.float64], width: int) -> NDArray[np.int64]:
    """The indices that get a place: each bank's best, then each bank's second, and so on, higher banks first.

    That shares the beam evenly and hands unused places on (Post and Vilar 2018), as two sorts (Hu et al. 2019).
    """
    order = np.lexsort((-scores, -banks))
    descending = -banks[order]
    rank_in_bank = np.arange(len(order)) - np.searchsorted(descending, descending)
    return order[np.argsort(rank_in_bank, kind="stable")[:width]]


def precedence(
    banks: NDArray[np.int64], sub_banks: NDArray[np.int64], scores: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Scores by which a bank takes its best candidate first, and then draws on its sub-banks as `allocate` would."""
    ranks = np.empty(len(scores))
    for bank in np.unique(banks):
        own = np.flatnonzero(banks == bank)
        ranks[own[allocate(sub_banks[own], scores[own], len(own))]] = np.arange(len(own))
        ranks[own[scores[own].argmax()]] = -1
    return -ranks


@dataclass(frozen=True)
class Banks:
    """Dynamic beam allocation, over the best candidates overall, each hypothesis's best, and each one's constraints."""

    width: int
    margin: float = math.inf
    """A candidate is dropped when it is this many nats behind one that has met as much."""

    def select(self, rules: Rules, options: Sequence[Options], scores: Scores) -> list[Hypothesis]:
        candidates = list(itertools.islice(best_first(rules, options, scores), self.width))
        for parent, own in enumerate(options):
            best = itertools.islice(best_first(rules, [own], scores), 1)
            candidates += [child._replace(parent=parent) for child in best]
            for gain, token, action in own.moves:
                outcome = rules.apply(own.hypothesis.state, token, action)
                if outcome and not outcome.done:
                    candidates.append(_child(options, parent, own.hypothesis.score + gain, token, outcome))
        candidates.sort(key=lambda child: child.score)
        distinct = list({(rules.identity(child.state), child.done): child for child in candidates}.values())
        alive = [child for child in distinct if not child.done]
        banks = np.array([rules.bank(child.state) for child in alive], np.int64)
        sub_banks = np.array([rules.sub_bank(child.state) for child in alive], np.int64)
        values = np.array([child.score for child in alive])
        if self.margin < math.inf:
            is_rival = (banks >= banks[:, None]) & (sub_banks >= sub_banks[:, None])
            is_close = ~(is_rival & (values - self.margin > values[:, None])).any(1)
            alive = list(itertools.compress(alive, is_close))
            banks, sub_banks, values = banks[is_close], sub_banks[is_close], values[is_close]
        places = allocate(banks, precedence(banks, sub_banks, values) if sub_banks.any() else values, self.width)
        return [*(child for child in distinct if child.done), *(alive[place] for place in places)]


@dataclass(frozen=True)
class Sampler:
    """Draws among the allowed candidates. A draw depends on the seed and the step alone."""

    temperature: float
    top_p: float
    seed: tuple[int, ...]
    end_token: int | None = None
    """If this is drawn where the text may not end, the text is given up. Made to go on, it would ramble."""
    credit: float = 0.0
    """Nats by which the rules are to favour placing a keyword."""
    width: int = 1

    def select(self, rules: Rules, options: Sequence[Options], scores: Scores) -> list[Hypothesis]:
        hypothesis, moves, free_token_penalty, row = options[0]
        gains, tokens = np.array([move.gain for move in moves]), np.array([move.token for move in moves], np.int64)
        if free_token_penalty < math.inf:
            values, free_tokens = scores.whole(row)
            gains, tokens = np.concatenate((gains, values - free_token_penalty)), np.concatenate((tokens, free_tokens))
        weights = np.exp((gains - gains.max(initial=-math.inf)) / self.temperature)
        if self.top_p < 1 and len(weights):
            descending = np.sort(weights)[::-1]
            weights[
                weights < descending[np.searchsorted(descending.cumsum(), self.top_p * weights.sum() * 0.999999)]
            ] = 0
        draws = np.random.default_rng([*self.seed, hypothesis.length])
        for _ in range(_MAX_DRAWS):
            cumulative = weights.cumsum()
            if not len(weights) or not cumulative[-1] > 0:
                break
            index = int(np.searchsorted(cumulative, draws.random() * cumulative[-1], side="right"))
            token = int(tokens[index])
            outcome = rules.apply(hypothesis.state, token, moves[index].action if index < len(moves) else None)
            if outcome is None:
                is_stand_in = index >= len(moves) and any(move.token == token for move in moves)
                if token == self.end_token and not is_stand_in:
                    return []
                weights[index] = 0
            elif draws.random() < math.exp(-outcome.penalty / self.temperature):
                return [_child(options, 0, hypothesis.score + float(gains[index]), token, outcome)]
        return Beam(1).select(rules, options, scores)[:1]  # nothing likely is allowed
