"""Verifying finished texts: whether each is finished, answers its request, and keeps to its facts."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from keystitch.constraints.base import Violation
from keystitch.errors import ErrorCode
from keystitch.inference.engines.base import Candidate, Engine
from keystitch.inference.revision import faults
from keystitch.inference.revision.judges import judge_of
from keystitch.requests.request import Request
from keystitch.text import answers, sentences

if TYPE_CHECKING:
    from keystitch.inference.revision.claims import ClaimChecker

CUT_OFF, CLAIMS = "cut_off", "claims"
#: By the rule that a row's last text broke. Any other rule gives `search_failed`.
ERROR_CODES: dict[str, ErrorCode] = {CUT_OFF: "cut_off", faults.RULE: "not_an_answer", CLAIMS: "unsupported_claim"}


class Verifier:
    def __init__(
        self,
        claim_checker: str,
        *,
        is_on: bool = True,
        is_chat: bool = False,
        device: str = "auto",
        engine: Engine | None = None,
    ) -> None:
        """Without `is_on`, only the user's own constraints are checked. `is_chat` is for a model that takes prompts."""
        self.judge, self.is_on, self.is_chat = judge_of(claim_checker, device, engine), is_on, is_chat

    @functools.cached_property
    def _checker(self) -> "ClaimChecker":
        from keystitch.inference.revision.claims import ClaimChecker  # imports NLTK, which takes a second

        return ClaimChecker(self.judge)

    def checks_claims(self, request: Request) -> bool:
        return self.is_on and bool(request.settings.get("grounded") and request.facts)

    def claims(self, pairs: Sequence[tuple[Request, str]]) -> list[Violation | None]:
        """Return each text's first claim that its facts do not support."""
        asked = {
            position: (request.evidence, text, request.language)
            for position, (request, text) in enumerate(pairs)
            if self.checks_claims(request)
        }
        spans = dict(zip(asked, self._checker.unsupported(list(asked.values())), strict=True)) if asked else {}
        return [
            Violation(CLAIMS, f"the facts do not say {text[slice(*span)]!r}", span)
            if (span := spans.get(position))
            else None
            for position, (_, text) in enumerate(pairs)
        ]

    def answer_of(self, request: Request, candidate: Candidate) -> tuple[Candidate, Violation | None]:
        """Return the candidate without a chat model's preamble and quotes, and what it then breaks."""
        text = candidate.text
        start, end = answers.answer_span(text, request.dictated) if self.is_chat else (0, len(text))
        if (start, end) == (0, len(text)):
            return candidate, None
        answer = candidate._replace(
            text=text[start:end], stops=tuple(at - start for at in candidate.stops if start < at < end)
        )
        problem = next((one.message for one in request.violations(answer.text)), None) if start < end else "it is empty"
        fault = Violation(faults.RULE, f"without the model's chatter, {problem}", (0, start) if start else None)
        return (candidate, fault) if problem else (answer, None)

    def _plain_fault(self, request: Request, candidate: Candidate) -> Violation | None:
        text = candidate.text
        found = [*faults.answer_faults(request, text)] if self.is_on and self.is_chat else []
        is_dangling = sentences.is_dangling(text, request.language) and not text.rstrip(".").endswith(request.dictated)
        if self.is_on and (candidate.is_cut_off or (is_dangling and not request.ends_with)):
            found.append(Violation(CUT_OFF, "the text did not come to its end within its bounds and decode.max_tokens"))
        found += (violation for constraint in request.custom for violation in constraint.violations(text))
        return next(iter(found), None)

    def faults(self, pairs: Sequence[tuple[Request, Candidate]]) -> list[Violation | None]:
        """Return each candidate's first fault. Claims cost most, so they are checked last, and in one batch."""
        found = [self._plain_fault(request, candidate) for request, candidate in pairs]
        rest = [position for position, fault in enumerate(found) if not fault]
        for position, fault in zip(rest, self.claims([(pairs[at][0], pairs[at][1].text) for at in rest]), strict=True):
            found[position] = fault
        return found
