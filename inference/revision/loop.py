"""The loop above every engine: write, verify, and revise what fails, within a budget."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keystitch.constraints.base import Violation
from keystitch.errors import KeystitchError, RowError
from keystitch.inference.engines.base import Candidate, Engine, Result
from keystitch.inference.matching.feasibility import feasible
from keystitch.inference.revision import revisions
from keystitch.inference.revision.verifier import ERROR_CODES, Verifier
from keystitch.requests.request import Request

#: Rows whose claims are checked together. Other rows are verified, and so saved, as soon as they are written.
_BATCH = 16


class _Attempt(NamedTuple):
    row: int
    request: Request
    rejection: RowError | None = None
    """The row's error, if no further attempt gives a text."""


class RevisionLoop:
    def __init__(self, engine: Engine, verifier: Verifier, budget: int) -> None:
        """`budget` is how often a request may be given to the engine again."""
        self.engine, self.verifier, self.budget = engine, verifier, budget
        self.revisions = 0
        """How often that has happened so far."""

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Result]]:
        """Yield each request's index and its verified texts or its error, as they finish."""
        pending: list[_Attempt] = []
        for row, request in enumerate(requests):
            try:
                pending.append(_Attempt(row, feasible(request)))
            except RowError as error:
                yield row, error
        kept = self._kept_drafts({row: request for row, request, _ in pending if request.draft})
        yield from ((row, [Candidate(text, None)]) for row, text in kept.items())
        pending = [attempt for attempt in pending if attempt.row not in kept]
        while pending:
            asked, pending = pending, []
            written: list[tuple[_Attempt, list[Candidate]]] = []
            try:
                for position, result in self.engine.generate([attempt.request for attempt in asked]):
                    attempt = asked[position]
                    if isinstance(result, RowError):
                        yield attempt.row, attempt.rejection or result
                        continue
                    written.append((attempt, result))
                    if len(written) == _BATCH or not self.verifier.checks_claims(attempt.request):
                        batch, written = written, []
                        yield from self._settle(batch, pending)
            except KeystitchError:  # what a server has written before it failed is paid for
                yield from self._settle(written, pending)
                raise
            yield from self._settle(written, pending)
            self.revisions += len(pending)

    def _kept_drafts(self, requests: dict[int, Request]) -> dict[int, str]:
        """Return the users' own texts that pass, as they are or without the sentences that do not."""
        kept: dict[int, str] = {}
        todo = {row: str(request.draft) for row, request in requests.items()}
        while todo:
            faults = {row: next(requests[row].violations(text), None) for row, text in todo.items()}
            rest = [row for row, fault in faults.items() if not fault]
            faults |= zip(rest, self.verifier.claims([(requests[row], todo[row]) for row in rest]), strict=True)
            kept |= {row: todo[row] for row, fault in faults.items() if not fault}
            shorter = {
                row: revisions.without_sentence(requests[row], todo[row], fault)
                for row, fault in faults.items()
                if fault
            }
            todo = {row: text for row, text in shorter.items() if text}
        return kept

    def _verified(self, pairs: Sequence[tuple[Request, Candidate]]) -> list[tuple[Candidate, Violation | None]]:
        """Return each candidate's answer and its fault. One that is good up to a fault is ended there."""
        verdicts = [self.verifier.answer_of(request, candidate) for request, candidate in pairs]
        todo = {at: answer for at, (answer, fault) in enumerate(verdicts) if not fault}
        for is_shortened in (False, True):
            faults = self.verifier.faults([(pairs[at][0], answer) for at, answer in todo.items()])
            shorter = {}
            for (at, answer), fault in zip(todo.items(), faults, strict=True):
                if is_shortened and fault:  # The whole text's verdict stands.
                    continue
                verdicts[at] = answer, fault
                if fault and not answer.relations and (start := revisions.shortened(pairs[at][0], answer, fault)):
                    shorter[at] = start
            todo = shorter
        return verdicts

    def _settle(
        self, written: Sequence[tuple[_Attempt, list[Candidate]]], pending: list[_Attempt]
    ) -> Iterator[tuple[int, Result]]:
        """Yield the rows that are decided, and add the others to `pending`."""
        verdicts = iter(self._verified([(attempt.request, one) for attempt, found in written for one in found]))
        for (row, request, _), found in written:
            own = [next(verdicts) for _ in found]
            if passed := {candidate.text: candidate for candidate, fault in reversed(own) if not fault}:
                yield row, list(reversed(passed.values()))
                continue
            best, fault = own[0]
            assert fault
            error = RowError(ERROR_CODES.get(fault.rule, "search_failed"), fault.message, best.text)
            if request.attempt < self.budget:
                pending.append(_Attempt(row, revisions.revised(request, best.text, fault), error))
            else:
                yield row, error
