"""The loop above every engine. It verifies each text, and asks again for those that fail."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from keystitch.constraints.ban import Ban
from keystitch.constraints.base import Constraint, Incremental, Violation
from keystitch.errors import RowError
from keystitch.inference.engines.base import Engine, Result
from keystitch.inference.matching.feasibility import feasible
from keystitch.requests.request import Request
from keystitch.text import mentions
from keystitch.text.mentions import Span


@dataclass(frozen=True)
class _NotAgain(Ban):
    """Bars a passage for which an earlier text was turned down, so that a search can enforce any constraint."""

    passage: str

    rule, complaint, is_whole_word = "revision", "was turned down before", True

    def matches(self, text: str, start: int = 0) -> Iterable[Span]:
        return mentions.occurrences(text, self.passage, start)

    def lookback(self, text: str, position: int) -> int:
        return max(position - len(self.passage), 0)


@dataclass(frozen=True)
class _Differs(Incremental):
    """Bars a whole text that was turned down for a fault that has no place."""

    text: str

    def violations(self, text: str) -> Iterator[Violation]:
        if text == self.text:
            yield Violation("revision", "the text was turned down before")


def _revised(request: Request, text: str, violations: Sequence[Violation]) -> Request:
    passages = dict.fromkeys(text[slice(*one.span)].strip() for one in violations if one.span)
    bans: list[Constraint] = [_NotAgain(request, passage) for passage in passages if passage]
    return replace(request, custom=(*request.custom, *(bans or [_Differs(text)])), attempt=request.attempt + 1)


class RevisionLoop:
    def __init__(self, engine: Engine, revisions: int) -> None:
        """`revisions` is how often a request may be given to the engine again."""
        self.engine, self.revisions = engine, revisions

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Result]]:
        """Yield each request's index and its verified texts or its error, as they finish."""
        pending: list[tuple[int, Request]] = []
        for index, request in enumerate(requests):
            try:
                pending.append((index, feasible(request)))
            except RowError as error:
                yield index, error
        while pending:
            asked, pending = pending, []
            for position, result in self.engine.generate([request for _, request in asked]):
                index, request = asked[position]
                if isinstance(result, RowError):
                    yield index, result
                    continue
                faults = [[fault for one in request.custom for fault in one.violations(text)] for text, *_ in result]
                if passed := [candidate for candidate, own in zip(result, faults, strict=True) if not own]:
                    yield index, passed
                elif request.attempt < self.revisions:
                    pending.append((index, _revised(request, result[0].text, faults[0])))
                else:
                    tries = f"{request.attempt + 1} attempts"
                    yield (
                        index,
                        RowError("search_failed", f"no text kept every constraint in {tries}: {faults[0][0].message}"),
                    )
