"""Finding the start that a batch's prompts share, such as a system message and worked examples."""

import itertools
import operator
from collections.abc import Sequence

#: A shorter one saves less than the slower attention costs.
_SHORTEST = 32


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, one, other))
    return next(differences, min(len(one), len(other)))


def best_prefix(prompts: Sequence[Sequence[int]], present: Sequence[int]) -> Sequence[int]:
    """Return the prefix that leaves the fewest tokens to prefill. `present` is cached, so it costs nothing."""

    def saved(prefix: Sequence[int]) -> int:
        return sum(common_length(prefix, prompt) for prompt in prompts)

    ordered = sorted(map(tuple, prompts))
    middle = ordered[len(ordered) // 2]
    # Any prefix that most prompts have is one of the middle prompt's.
    lengths = sorted((common_length(middle, prompt) for prompt in ordered), reverse=True)
    best = middle[: lengths[len(lengths) // 2]]
    cost = len(best) - common_length(best, present)
    is_better = saved(best) - cost > saved(present) if present else len(best) >= _SHORTEST
    return best if is_better else present
