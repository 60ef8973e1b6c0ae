"""Which of a step's candidates go on: the best (beam search), the best of each bank (DBA), or a drawn one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from keystitch.inference.matching.columns import (
    BoolRows,
    Bools,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    concatenate,
    put,
    stack,
    take,
)
from keystitch.inference.runner.scores import BARRED, Scores
from keystitch.inference.search import groups
from keystitch.inference.search.cohorts import Ending, Hypotheses, Rules
from keystitch.inference.search.ranking import Children, Ranked, best_first

#: How far down a hypothesis's tokens are tried, unless that leaves it with nothing at all.
_DEPTH = 256
#: Nats by which a token outside the nucleus is ranked lower. It is taken only if all the others are refused.
_OUTSIDE_NUCLEUS = 1000.0
#: The action of a freely chosen token. The rules give their moves any other numbers.
FREE = -1


class Moves(NamedTuple):
    """The ways to go on other than by a freely chosen token, such as placing a keyword or finishing."""

    gains: FloatRows
    """Minus infinity where a hypothesis lacks the move."""
    tokens: IntRows
    actions: IntRows
    free_gain: Floats
    """What any freely chosen token gains beside its log-probability. Minus infinity where none may be chosen."""


class Outcomes(NamedTuple):
    states: Any
    allowed: Bools
    penalty: Floats
    done: Bools


class MoveRules(Rules, Protocol):
    """What these selectors ask of a method, in this order, after `needs`."""

    def moves(self, states: Any, extra_logprobs: FloatRows) -> Moves: ...

    def mask(self, states: Any, rows: Ints, tokens: IntRows) -> BoolRows:
        """Return False for free tokens that `apply` is sure to refuse. This only saves work."""

    def apply(self, states: Any, rows: Ints, tokens: Ints, actions: Ints) -> Outcomes:
        """Return where each action leads from one of the step's states. It may be called several times in a step."""

    def identity(self, states: Any) -> Ints:
        """Return a hash that differs between searches. Of candidates that share one, only the best is kept."""

    def results(self, states: Any) -> Sequence[Any]:
        """Return what a search gives out for each of these finished states."""

    def banks(self, states: Any) -> tuple[Ints, Ints]:
        """Return how much of the constraints is met, and the same for lesser ones, which share a bank's places."""


def _parted(rules: MoveRules, parts: Sequence[Children]) -> tuple[Hypotheses, list[Ending]]:
    """Return the children that go on, sorted by search, and those that have finished."""
    children = concatenate(parts)
    order = children.hypotheses.search.argsort(kind="stable")
    alive, done = (order[children.done[order] == flag] for flag in (False, True))
    if not len(done):
        return take(children.hypotheses, alive), []
    ended = take(children.hypotheses, done)
    columns = ended.search.tolist(), ended.score.tolist(), ended.length.tolist(), rules.results(ended.state)
    return take(children.hypotheses, alive), list(map(Ending, *columns, children.identity[done].tolist()))


class _Cells(NamedTuple):
    """The candidates of some hypotheses: each one's moves, and then its best free tokens."""

    tokens: IntRows
    gains: FloatRows
    ranks: FloatRows
    """What they are ranked by, beside their hypothesis's score."""
    beyond: Floats
    """The most that any further token's rank can be."""


class _Limits(NamedTuple):
    width: Ints
    margin: Floats


class _BeamSelection:
    def __init__(self, rules: MoveRules) -> None:
        self.rules = rules
        self.limits: Any = None

    def admit(self, searches: Ints, selectors: Sequence[Any]) -> None:
        self.limits = put(self.limits, searches, stack([_Limits(one.width, one.margin) for one in selectors]))

    def _required(self, values: FloatRows, moves: int) -> BoolRows | None:
        return None

    def _is_stuck(self, searches: Ints, has_child: Bools) -> Bools:
        """Return the rows for which the whole vocabulary is tried."""
        return groups.greatest(has_child, searches, searches) < 1

    def _choose(self, searches: Ints, moves: int, ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
        """As in fairseq: a finished candidate counts if it is among the best `width`, and takes no place there."""
        search, done, width = ranked.search, children.done[ranked.child], self.limits.width[ranked.search]
        is_distinct = groups.is_first(children.identity[ranked.child])
        scores = np.where(is_distinct, children.hypotheses.score[ranked.child], -math.inf)
        lowest = groups.running_max(scores, search) - self.limits.margin[search]
        is_close = is_distinct & (ranked.key >= np.where(groups.places(search) > 0, np.roll(lowest, 1), -math.inf))
        alive_before = groups.count_before(is_close & ~done, search)
        is_chosen = is_close & (alive_before < width) & (~done | (groups.count_before(is_close, search) < width))
        floors = np.where(
            ~done & (alive_before == width - 1), np.maximum(ranked.key, lowest), np.minimum(ranked.key, lowest)
        )
        return is_chosen.nonzero()[0], groups.greatest(floors[is_chosen], search[is_chosen], searches)

    def _cells(self, beam: Hypotheses, moves: Moves, scores: Scores, rows: Ints, depth: int) -> _Cells:
        log_probabilities, tokens = scores.ranked(rows, depth)
        free, own = log_probabilities + moves.free_gain[rows, None], moves.gains.take(rows, 0)
        masked = np.where(self.rules.mask(beam.state, rows, tokens), free, -math.inf)
        tokens = np.concatenate((moves.tokens.take(rows, 0), tokens), 1)
        return _Cells(tokens, np.concatenate((own, free), 1), np.concatenate((own, masked), 1), free[:, -1])

    def _children(
        self, beam: Hypotheses, moves: Moves, rows: Ints, tokens: Ints, actions: Ints, gains: Floats
    ) -> Children:
        states, allowed, penalty, done = self.rules.apply(beam.state, rows, tokens, actions)
        children = Hypotheses(
            beam.search[rows], beam.score[rows] + gains - penalty, beam.length[rows] + 1, tokens, rows, states
        )
        return Children(children, allowed, penalty, self.rules.identity(states) * 2 + done, done)

    def _at_depth(
        self, beam: Hypotheses, moves: Moves, scores: Scores, rows: Ints, depth: int
    ) -> tuple[list[Children], Bools, Bools]:
        """Choose for these rows from their moves and so many tokens. Also return which need more, and which all."""
        tokens, gains, ranks, beyond = self._cells(beam, moves, scores, rows, depth)
        values = np.where(gains > -BARRED / 2, ranks + beam.score[rows, None], -math.inf)
        searches, count = beam.search[rows], moves.gains.shape[1]
        has_child = np.zeros(len(rows), bool)

        def apply(own: Ints, columns: Ints) -> Children:
            actions = np.where(columns < count, moves.actions[rows[own], np.minimum(columns, count - 1)], FREE)
            children = self._children(beam, moves, rows[own], tokens[own, columns], actions, gains[own, columns])
            has_child[own[children.allowed]] = True
            return children

        def choose(ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
            return self._choose(searches, count, ranked, children)

        widest = int(self.limits.width[searches].max())
        children, floors = best_first(values, searches, apply, choose, widest + 1, self._required(values, count))
        needs_more = (beyond + beam.score[rows] >= floors) & (beyond > -BARRED / 2) & (depth < scores.vocabulary_size)
        return children, needs_more, needs_more & self._is_stuck(searches, has_child)

    def select(self, beam: Hypotheses, scores: Scores) -> tuple[Hypotheses, list[Ending]]:
        """A search whose likeliest tokens do not decide its children is done again, with more of them."""
        moves, rows = self.rules.moves(beam.state, scores.extra_logprobs), np.arange(len(beam.search))
        parts: list[Children] = []
        for depth in (scores.top_values.shape[1], _DEPTH // 4, _DEPTH):
            children, needs_more, is_stuck = self._at_depth(beam, moves, scores, rows, depth)
            is_open = is_stuck if depth == _DEPTH else needs_more
            if not is_open.any():
                return _parted(self.rules, parts + children)
            unsettled = np.zeros(beam.search[-1] + 1, bool)
            unsettled[beam.search[rows[is_open]]] = True
            parts += [take(part, (~unsettled[part.hypotheses.search]).nonzero()[0]) for part in children]
            rows = rows[unsettled[beam.search[rows]]]
        for search in unsettled.nonzero()[0]:  # one at a time, since each has the whole vocabulary
            own = rows[beam.search[rows] == search]
            parts += self._at_depth(beam, moves, scores, own, scores.vocabulary_size)[0]
        return _parted(self.rules, parts)


@dataclass(frozen=True)
class Beam:
    width: int
    margin: float = math.inf
    """A candidate is dropped when it is this many nats behind the best."""

    def selection(self, rules: MoveRules) -> _BeamSelection:
        return _BeamSelection(rules)


def turns(searches: Ints, banks: Ints, scores: Floats) -> Ints:
    """Return when each candidate gets a place in its search: each bank's best, then each one's second, and so on.

    Higher banks go first. That shares the beam evenly and hands unused places on (Post and Vilar 2018), as two sorts
    (Hu et al. 2019).
    """
    order = np.lexsort((-scores, -banks, searches))
    order = order[np.lexsort((groups.places(_pairs(searches[order], -banks[order])), searches[order]))]
    result = np.empty_like(order)
    result[order] = groups.places(searches[order])
    return result


def _pairs(major: Ints, minor: Ints) -> Ints:
    """Return one integer that sorts as these two do. `minor` is a count of tokens or relations, of either sign."""
    return (major << 24) + minor


def precedence(searches: Ints, banks: Ints, sub_banks: Ints, scores: Floats) -> Floats:
    """Return scores by which a bank takes its best candidate first, and then draws on its sub-banks in turn."""
    own = _pairs(searches, banks)
    return np.where(turns(own, np.zeros_like(own), scores) == 0, 1, -turns(own, sub_banks, scores))


def _is_outdone(searches: Ints, banks: Ints, sub_banks: Ints, scores: Floats, margins: Floats) -> Bools:
    """Return where a candidate is more than its margin behind one that has met as much."""
    order, is_outdone = np.lexsort((-scores, -banks, searches)), np.zeros(len(scores), bool)
    searches, sub_banks, scores, margins = searches[order], sub_banks[order], scores[order], margins[order]
    for level in np.unique(sub_banks):
        best = groups.running_max(np.where(sub_banks >= level, scores, -math.inf), searches)
        is_outdone[order] |= (sub_banks == level) & (best - margins > scores)
    return is_outdone


class _BankSelection(_BeamSelection):
    def _required(self, values: FloatRows, moves: int) -> BoolRows:
        is_move_or_best = (np.arange(values.shape[1]) < moves) | (values == values.max(1, keepdims=True))
        return is_move_or_best & (values > -math.inf)

    def _is_stuck(self, searches: Ints, has_child: Bools) -> Bools:
        return ~has_child

    def _choose(self, searches: Ints, moves: int, ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
        search, done, width = ranked.search, children.done[ranked.child], self.limits.width[ranked.search]
        identity, scores = children.identity[ranked.child], children.hypotheses.score[ranked.child]
        is_distinct = groups.is_first(identity)
        rank = groups.count_before(is_distinct, search)
        is_last = is_distinct & (rank == width - 1)
        own_best = groups.greatest(ranked.key, ranked.row, np.arange(len(searches)))
        floors = np.minimum(groups.greatest(ranked.key[is_last], search[is_last], searches), own_best)

        is_listed = (is_distinct & (rank < width)) | groups.is_first(ranked.row) | ((ranked.column < moves) & ~done)
        listed = is_listed.nonzero()[0]
        listed = listed[np.lexsort((-scores[listed], search[listed]))]
        listed = listed[groups.is_first(identity[listed])]
        finished, alive = listed[done[listed]], listed[~done[listed]]
        banks, sub_banks = (own[ranked.child] for own in self.rules.banks(children.hypotheses.state))
        if (margins := self.limits.margin[search[alive]]).min(initial=math.inf) < math.inf:
            alive = alive[~_is_outdone(search[alive], banks[alive], sub_banks[alive], scores[alive], margins)]
        search, banks, sub_banks, scores = search[alive], banks[alive], sub_banks[alive], scores[alive]
        turn = turns(search, banks, precedence(search, banks, sub_banks, scores) if sub_banks.any() else scores)
        order = np.lexsort((turn, search))
        return np.concatenate((finished, alive[order[(turn < width[alive])[order]]])), floors


@dataclass(frozen=True)
class Banks:
    """Dynamic beam allocation, over the best candidates overall, each hypothesis's best, and each one's constraints."""

    width: int
    margin: float = math.inf
    """A candidate is dropped when it is this many nats behind one that has met as much."""

    def selection(self, rules: MoveRules) -> _BankSelection:
        return _BankSelection(rules)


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
    margin: float = math.inf

    def selection(self, rules: MoveRules) -> "_SampleSelection":
        return _SampleSelection(rules)

    def noise(self, gains: Floats, position: Sequence[int]) -> Floats:
        """Return noise such that ranking by it and the gains is a draw at the temperature (the Gumbel-max trick)."""
        # In float32, one wait in eight million is zero, which would let any token win every few dozen steps.
        waits = np.random.default_rng([*self.seed, *position]).standard_exponential(len(gains))
        noise = -self.temperature * np.log(waits)
        if self.top_p < 1 and gains.max() > -math.inf:
            descending = np.sort(gains)[::-1]
            weights = np.exp((descending - descending[0]) / self.temperature).cumsum()
            noise[gains < descending[weights.searchsorted(self.top_p * weights[-1] * 0.999999)]] = -_OUTSIDE_NUCLEUS
        return noise


def best_places(values: Floats, count: int) -> Ints:
    """Return the places of the `count` greatest values, greatest first."""
    places = values.argpartition(len(values) - count)[-count:]
    return places[np.argsort(-values[places], kind="stable")]


class _SampleSelection(_BeamSelection):
    """A draw is the best candidate under noise, which each search takes from its own stream of random numbers."""

    def __init__(self, rules: MoveRules) -> None:
        super().__init__(rules)
        self.samplers: dict[int, Sampler] = {}

    def admit(self, searches: Ints, selectors: Sequence[Sampler]) -> None:
        super().admit(searches, selectors)
        self.samplers.update(zip(searches.tolist(), selectors, strict=True))

    def _cells(self, beam: Hypotheses, moves: Moves, scores: Scores, rows: Ints, depth: int) -> _Cells:
        cells, count = super()._cells(beam, moves, scores, rows, depth), moves.gains.shape[1]
        for own, row in enumerate(rows.tolist()):
            sampler, offered = self.samplers[beam.search[row]], (moves.gains[row] > -math.inf).nonzero()[0]
            values, tokens = scores.whole(row) if moves.free_gain[row] > -math.inf else (np.empty(0), rows[:0])
            gains = np.concatenate((values + moves.free_gain[row], moves.gains[row, offered]))
            drawn = gains + sampler.noise(gains, [beam.length[row]]) if len(gains) else gains
            cells.ranks[own, offered] = drawn[len(values) :]
            if len(values):
                best = best_places(drawn[: len(values)], cells.gains.shape[1] - count)
                cells.gains[own, count:], cells.ranks[own, count:] = gains[best], drawn[best]
                cells.tokens[own, count:], cells.beyond[own] = tokens[best], drawn[best[-1]]
        return cells

    def _children(
        self, beam: Hypotheses, moves: Moves, rows: Ints, tokens: Ints, actions: Ints, gains: Floats
    ) -> Children:
        """An end token that is refused finishes the text with no score, unless a move stands for it."""
        children = super()._children(beam, moves, rows, tokens, actions, gains)
        ends = [self.samplers[search].end_token for search in children.hypotheses.search.tolist()]
        has_move = ((moves.tokens[rows] == tokens[:, None]) & (moves.gains[rows] > -math.inf)).any(1)
        gives_up = (tokens == np.array(ends, object)) & ~children.allowed & ~(has_move & (actions == FREE))
        children.hypotheses.score[gives_up], children.penalty[gives_up] = -math.inf, 0
        return children._replace(allowed=children.allowed | gives_up, done=children.done | gives_up)

    def _choose(self, searches: Ints, moves: int, ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
        return (groups.places(ranked.search) == 0).nonzero()[0], groups.greatest(ranked.key, ranked.search, searches)
