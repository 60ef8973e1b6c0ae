"""Queries to the relation identifier, batched across searches."""

import math
from collections.abc import Callable, Sequence

from keystitch.errors import KeystitchError
from keystitch.text.relations import RelationIdentifier, RelationQuery

#: That two words are linked, and that the link has the label.
Probabilities = tuple[float, float]


class QueryBatcher:
    """Gathers the queries of all searches, so that the identifier gets one call for a step of the whole batch."""

    def __init__(self, identifier: RelationIdentifier) -> None:
        self.identifier = identifier
        self._open: list[tuple[list[list[RelationQuery]], Callable[[list[Probabilities]], None]]] = []

    def best(self, groups: Sequence[Sequence[RelationQuery]]) -> list[Probabilities]:
        """Each group's best answer: where a word occurs twice, its better pair counts."""
        distinct = list(dict.fromkeys(query for group in groups for query in group))
        answers = [(float(link), float(kind)) for link, kind in self.identifier.score(distinct)] if distinct else []
        if len(answers) != len(distinct) or not all(0 <= part <= 1 for answer in answers for part in answer):
            raise KeystitchError("the relation identifier must give two probabilities for each query")
        known = dict(zip(distinct, answers, strict=True))
        return [max(map(known.__getitem__, group), key=math.prod, default=(0.0, 0.0)) for group in groups]

    def ask(self, groups: list[list[RelationQuery]], tell: Callable[[list[Probabilities]], None]) -> None:
        self._open.append((groups, tell))

    def settle(self) -> None:
        if self._open:
            asked, self._open = self._open, []
            answers = iter(self.best([group for groups, _ in asked for group in groups]))
            for groups, tell in asked:
                tell([next(answers) for _ in groups])
