"""The ways to revise a text: end it before its fault, drop a sentence, or ask again with the fault barred."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from keystitch.constraints.avoid import Avoid
from keystitch.constraints.ban import Ban
from keystitch.constraints.base import Constraint, Incremental, Violation
from keystitch.inference.engines.base import Candidate
from keystitch.inference.revision.verifier import CLAIMS
from keystitch.requests.request import Request
from keystitch.text import mentions, phrases, sentences
from keystitch.text.mentions import Span

#: A shortened sentence must keep this many words beside its keywords, or it says nothing.
_LEAST_OWN_WORDS = 6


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
    """Bars a whole text that was turned down."""

    text: str

    def violations(self, text: str) -> Iterator[Violation]:
        if text == self.text:
            yield Violation("revision", "the text was turned down before")


def shortened(request: Request, candidate: Candidate, fault: Violation) -> Candidate | None:
    """Return the text up to the last place before its fault where a sentence ends, or the model could have ended it."""
    text, limit = candidate.text, fault.span[0] if fault.span else 0
    ends = {end for _, end in sentences.spans(text, request.language)[:-1]}
    least = sum(len(forms[0].split()) for forms in request.keywords) + (1 if request.is_phrase else _LEAST_OWN_WORDS)
    for stop in sorted((at for at in {*ends, *candidate.stops} if at <= limit), reverse=True):
        start = text[:stop] if stop in ends or request.is_phrase else text[:stop] + sentences.full_stop(text[:stop])
        is_whole = sentences.unclosed(start) == "" and len(start.split()) >= least
        if is_whole and not any(request.violations(start)):
            return Candidate(start, candidate.score, stops=candidate.stops)
    return None


def without_sentence(request: Request, text: str, fault: Violation) -> str | None:
    """Return a user's text without the sentence that has its fault, or without its last if it is too long."""
    starts = [0, *(start for start, _ in sentences.spans(text, request.language)[1:])]
    if len(starts) == 1 or fault.rule in ("keywords", "order") or not (fault.span or fault.rule.startswith("max_")):
        return None
    index = bisect.bisect(starts, fault.span[0] if fault.span else len(text)) - 1
    return (text[: starts[index]] + text[[*starts, len(text)][index + 1] :]).strip()


def revised(request: Request, text: str, fault: Violation) -> Request:
    """Return the request for a further attempt. For a claim, the words that the facts lack are barred."""
    bans: list[Constraint] = [_Differs(text)]
    passage = text[slice(*fault.span)].strip() if fault.span else ""
    if fault.rule == CLAIMS:
        from keystitch.inference.revision import words  # imports NLTK, which the claims' checker has already done

        if invented := words.new_claims(passage, request.evidence):
            bans.append(Avoid(request, phrases.Phrases(invented)))
    if passage:
        bans.append(_NotAgain(request, passage))
    return replace(request, custom=(*request.custom, *bans), attempt=request.attempt + 1)
