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

#: The second round tries this many more cells of each open search, and each later one this many times as many.
_GROWTH = 3
#: A round takes about as long as this many further candidates, so a few searches try at least as many at once.
_LEAST_CANDIDATES = 96
_LOWEST = np.finfo(np.float64).min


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
    place = max(flat.shape[1] - max(count, _LEAST_CANDIDATES // len(flat)), 0)
    flat.sort(1)
    return values >= np.maximum(flat[own, place], _LOWEST)[:, None]


def best_first(
    values: FloatRows,
    searches: Ints,
    apply: Callable[[Ints, Ints], Children],
    choose: Choose,
    count: int,
    required: BoolRows | None = None,
) -> tuple[list[Children], Floats]:
    """Return the children that `choose` would take if the rules were applied to every cell, and its last floors.

    `apply` takes rows and columns. The first round has each search's `count` best cells, and those that are `required`.
    The children come in parts, each of which has whole searches. The cells that were tried are erased from `values`.
    """
    is_due, floors = _best_cells(values, searches, count), np.empty(len(values))
    rows, columns = (is_due if required is None else is_due | required).nonzero()
    open_rows, count = np.arange(len(values)), 1
    parts: list[Children] = []
    earlier: tuple[list[Children], list[Ranked]] = [], []
    while True:
        children = concatenate([*earlier[0], new := apply(rows, columns)])
        keys = values[rows, columns] - np.maximum(new.penalty, 0)  # a bonus counts only once a cell's turn has come
        values[rows, columns] = -math.inf
        ranked = Ranked(
            searches[rows], keys, rows, columns, np.arange(len(children.done) - len(rows), len(children.done))
        )
        ranked = concatenate([*earlier[1], take(ranked, new.allowed.nonzero()[0])])
        ranked = take(ranked, np.lexsort((ranked.row * values.shape[1] + ranked.column, -ranked.key, ranked.search)))
        chosen, new_floors = choose(ranked, children)
        floors[open_rows] = new_floors[open_rows]
        is_left = values.take(open_rows, 0) >= np.maximum(floors[open_rows], _LOWEST)[:, None]
        if not is_left.any():
            return [*parts, take(children, ranked.child[chosen])], floors
        is_open = np.zeros(searches[-1] + 1, bool)
        is_open[searches[open_rows[is_left.nonzero()[0]]]] = True
        parts.append(take(children, ranked.child[chosen[~is_open[ranked.search[chosen]]]]))
        ranked = take(ranked, is_open[ranked.search].nonzero()[0])
        earlier = [take(children, ranked.child)], [ranked._replace(child=np.arange(len(ranked.child)))]
        is_left, open_rows = (own[is_open[searches[open_rows]]] for own in (is_left, open_rows))
        left, count = np.where(is_left, values.take(open_rows, 0), -math.inf), count * _GROWTH
        rows, columns = _best_cells(left, searches[open_rows], count).nonzero()
        rows = open_rows[rows]
