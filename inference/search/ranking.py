"""Best-first choice among a step's candidates, for all searches at once.

A candidate is a cell of a matrix that has a row for each hypothesis. Its value there is an upper bound, since the rules
may still refuse it or charge for it. The rules are applied in rounds, to the best cells that could still matter.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keystitch.inference.matching.columns import BoolRows, Bools, FloatRows, Floats, Ints, concatenate, take
from keystitch.inference.search import groups
from keystitch.inference.search.cohorts import Hypotheses

_GROWTH = 4
#: A round takes about as long as this many further candidates, so a small batch tries at least as many at once.
_LEAST_CANDIDATES = 96


class Children(NamedTuple):
    """What the rules make of some cells."""

    hypotheses: Hypotheses
    allowed: Bools
    penalty: Floats
    identity: Ints
    """Of candidates with the same identity, only the best is kept. It differs between searches."""
    done: Bools


class Ranked(NamedTuple):
    """The allowed candidates that have been tried, sorted by search and then best first."""

    search: Ints
    key: Floats
    """The cell's value, less the penalty."""
    row: Ints
    column: Ints
    child: Ints
    """The candidate's place among the `Children`."""


#: Returns the places in `Ranked` that are chosen, and for each row the value below which no cell can change that.
Choose = Callable[[Ranked, Children], tuple[Ints, Floats]]


def _best_cells(values: FloatRows, searches: Ints, count: int) -> BoolRows:
    """Return where each search's `count` best cells are, and any that tie with them."""
    cells, (own, _) = groups.grid(values, searches)
    flat = cells.reshape(len(cells), -1)
    place = max(flat.shape[1] - count, 0)
    return values >= np.maximum(np.partition(flat, place, 1)[own, place], -np.finfo(np.float64).max)[:, None]


def best_first(
    values: FloatRows,
    searches: Ints,
    apply: Callable[[Ints, Ints], Children],
    choose: Choose,
    count: int,
    required: BoolRows | None = None,
) -> tuple[Children, Floats]:
    """Return the children that `choose` would take if the rules were applied to every cell, and its last floors.

    `apply` takes rows and columns. The first round has each search's `count` best cells, and those that are `required`.
    """
    count = max(count, _LEAST_CANDIDATES // len(np.unique(searches)))
    untried, is_due = values.copy(), _best_cells(values, searches, count)
    rows, columns = (is_due if required is None else is_due | required).nonzero()
    rounds: list[Children] = []
    tried: list[Ranked] = []
    while True:
        untried[rows, columns] = -math.inf
        new, start = apply(rows, columns), sum(len(one.allowed) for one in rounds)
        keys = values[rows, columns] - np.maximum(new.penalty, 0)  # a bonus counts only once a cell's turn has come
        own = Ranked(searches[rows], keys, rows, columns, np.arange(start, start + len(rows)))
        rounds, tried = [concatenate([*rounds, new])], [concatenate([*tried, take(own, new.allowed.nonzero()[0])])]
        [children], [ranked] = rounds, tried
        ranked = take(ranked, np.lexsort((ranked.row * values.shape[1] + ranked.column, -ranked.key, ranked.search)))
        chosen, floors = choose(ranked, children)
        is_open = untried.max(1) >= np.maximum(floors, -np.finfo(np.float64).max)
        if not len(open_rows := is_open.nonzero()[0]):
            return take(children, ranked.child[chosen]), floors
        count, left = count * _GROWTH, untried[open_rows]
        left[left < floors[open_rows, None]] = -math.inf
        rows, columns = _best_cells(left, searches[open_rows], count).nonzero()
        rows = open_rows[rows]
