"""Operations within each group of an array, for all groups at once. `groups` has each entry's group, sorted."""

import math
from typing import Any

import numpy as np

from keystitch.inference.matching.columns import Bools, Floats, Ints


def places(groups: Ints) -> Ints:
    """Return each entry's place in its group."""
    return np.arange(len(groups)) - groups.searchsorted(groups)


def count_before(flags: Bools, groups: Ints) -> Ints:
    """Return how many flagged entries come before each one in its group."""
    counts = flags.cumsum() - flags
    return counts - counts[groups.searchsorted(groups)]


def grid(values: Any, groups: Ints) -> tuple[Any, tuple[Ints, Ints]]:
    """Return the values with a row for each group, padded with minus infinity, and the cell that each entry has."""
    columns = places(groups)
    rows = (columns == 0).cumsum() - 1
    cells = np.full((rows.max(initial=-1) + 1, columns.max(initial=0) + 1, *values.shape[1:]), -math.inf)
    cells[rows, columns] = values
    return cells, (rows, columns)


def running_max(values: Floats, groups: Ints) -> Floats:
    """Return the greatest value in each entry's group, up to the entry itself."""
    cells, own = grid(values, groups)
    return np.maximum.accumulate(cells, 1)[own]


def greatest(values: Floats, groups: Ints, asked: Ints) -> Floats:
    """Return the greatest value of each group in `asked`, or minus infinity. These `groups` need not be sorted."""
    best = np.full(max(asked.max(initial=0), groups.max(initial=0)) + 1, -math.inf)
    np.maximum.at(best, groups, values)
    return best[asked]


def is_first(keys: Ints, flags: Bools | None = None) -> Bools:
    """Return where a key occurs for the first time, among the flagged entries."""
    among = np.arange(len(keys)) if flags is None else flags.nonzero()[0]
    firsts = np.zeros(len(keys), bool)
    firsts[among[np.unique(keys[among], return_index=True)[1]]] = True
    return firsts
