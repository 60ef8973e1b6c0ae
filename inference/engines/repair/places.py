"""Where a draft that falls short is cut, and what is written there for the model to go on from.

Costs are in nats. Each call that continues a prefix brings a new draft, whose places join those not yet tried.
"""

import bisect
import difflib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import regex

from keystitch.constraints.base import Violation
from keystitch.inference.engines.base import LIKELY_END
from keystitch.inference.engines.repair.replies import Step
from keystitch.inference.matching.matcher import Matcher
from keystitch.requests.request import Request
from keystitch.text import mentions, sentences

#: For each keyword that is still to be written after a prefix: one that the draft had, and one that it lacked.
_REWRITTEN, _LACKING = 1.0, 4.0
#: Beyond the least likely listed token, and where there is no list.
_UNLISTED, _UNRANKED = 4.0, 12.0
#: For a token that leads to no keyword in particular, a keyword that has only its first letters on the list, and one
#: in the place of a word that is spelt nearly as it is.
_DETOUR, _PARTIAL, _NEAR_MISS = 1.0, 4.0, 1.5
#: For a keyword before its turn, one that the draft has further on anyway, and one that gets a sentence of its own.
_OUT_OF_TURN, _NO_GAIN, _AFTERTHOUGHT = 2.0, 3.0, 2.0
_DETOURS_PER_PLACE = 3
_CUT = regex.compile(r"(?<=\S)(?:(?=\s)|$|(?=[.,;:!?](?:\s|$))|(?=[。，、！？]))")
_ARTICLE = regex.compile(r"(?r)(?:\b(a)|(?<=^|[.!?] )(A))n?$")


@dataclass(frozen=True)
class Move:
    prefix: str
    cost: float
    """Of all that has been forced into the prefix."""
    outlook: float = 0.0
    """What the keywords that are still to come will cost."""
    unplaced: int = 0
    steps: Mapping[int, Step] = field(default_factory=dict)
    """The draft's, of which those before `cut` are kept."""
    cut: int = 0
    is_final: bool = False
    """Whether the prefix is the whole text, so that it needs no call."""
    discarded: int = 0
    """How many of the draft's tokens are to be written again."""


def _joined(before: str, word: str, *, is_english: bool = False) -> str:
    if is_english and (article := _ARTICLE.match(before)) and word[0].isascii() and word[0].isalpha():
        before = before[: article.start() + 1] + "n" * bool(regex.match("(?i)[aeio]|u(?!.[aeiou])", word))
    is_unspaced = not before or (mentions.UNSPACED.match(word) and not before[-1].isascii())
    return before + ("" if is_unspaced or regex.match(r"[.,;:!?]", word) else " ") + word


def _token_cost(step: Step | None, addition: str) -> float:
    """Of writing `addition`, by its first token."""
    if not step or not step.alternatives:
        return _UNRANKED
    costs = [_UNLISTED - min(step.alternatives.values())]
    for token, logprob in step.alternatives.items():
        if token.strip() and addition.startswith(token):
            costs.append(-logprob + (0 if len(token.strip()) >= min(len(addition.strip()), 4) else _PARTIAL))
    return min(costs)


def _is_near_miss(addition: str, following: str) -> bool:
    wanted = addition.strip().lower()
    replaced = " ".join(following[: 2 * len(addition)].split()[: len(wanted.split())]).rstrip(".,;:!?").lower()
    return replaced[:3] == wanted[:3] and difflib.SequenceMatcher(None, replaced, wanted).ratio() >= 0.8


class RepairPlanner:
    """A reply, and the ways to go on from its good beginning."""

    def __init__(
        self, request: Request, text: str, steps: Mapping[int, Step], faults: Sequence[Violation], made: Move
    ) -> None:
        self.request, self.text, self.steps, self.made = request, text, steps, made
        self.matcher, self.spans = Matcher(request), request.locate(text, unfinished=True)
        self._starts = sorted(steps)
        self.anywhere = replace(request, ordered=False).locate(text)
        # The span of a missing keyword is only a hint, so the text is good up to the first span of any other fault.
        banned = [one.span[0] for one in faults if one.span and one.rule not in ("keywords", "order")]
        self.good = min(banned, default=len(text)) if text.startswith(request.starts_with or "") else -1
        self.is_short = any(one.rule.startswith("min_") for one in faults)

    def _cuts(self) -> Iterator[int]:
        """Between words. In a script without spaces, that is between any two tokens."""
        cuts = {0, *(one.start() for one in _CUT.finditer(self.text))}
        cuts |= {at for at in self.steps if mentions.UNSPACED.match(self.text, at)}
        for cut in sorted(cuts):
            is_inside = any(span and span[0] < cut < span[1] for span in self.spans)
            if len(self.request.starts_with or "") <= cut <= self.good and not is_inside:
                yield cut

    def _cost(self, cut: int, addition: str) -> float:
        """Of writing `addition` at `cut`. It is judged where it parts from the draft."""
        if _is_near_miss(addition, self.text[cut:]):
            return _NEAR_MISS
        shared = range(cut, cut + len(addition))
        parting = max((at for at in shared if at in self.steps and addition.startswith(self.text[cut:at])), default=cut)
        return _token_cost(self.steps.get(parting), addition[parting - cut :])

    def _may_go_on(self, move: Move) -> bool:
        """Return whether the prefix breaks no constraint, loses no keyword, and leaves room for the others."""
        state = self.matcher.write(self.matcher.start, move.prefix)
        if state is None or state.is_provisional or min(self.matcher.spare(state)) < 0:
            return False
        return self.request.locate(move.prefix, unfinished=True).count(None) <= move.unplaced

    def _move(self, cut: int, prefix: str, cost: float, unplaced: Sequence[int], *, is_final: bool = False) -> Move:
        outlook = sum(_REWRITTEN if self.anywhere[index] else _LACKING for index in unplaced)
        early = sum(bool(span and span[1] <= cut) for span in map(self.anywhere.__getitem__, unplaced))
        if self.request.ends_with and not is_final:
            outlook += _REWRITTEN
        inherited = self.made.cost if cut > self.made.cut else 0.0
        outlook += _OUT_OF_TURN * early
        discarded = 0 if is_final else len(self._starts) - bisect.bisect_left(self._starts, cut)
        return Move(prefix, inherited + cost, outlook, len(unplaced), self.steps, cut, is_final, discarded)

    def _placings(self, cut: int, unplaced: Sequence[int]) -> Iterator[Move]:
        """A keyword that is due, in its likeliest form."""
        before, is_english = self.text[:cut], bool(sentences.ENGLISH_WORD.search(self.text))
        for index in unplaced[:1] if self.request.ordered else unplaced:
            options = []
            for word in self.request.keywords[index]:
                if not sentences.is_at_start(before, cut):
                    prefix = "" if word in self.request.capitalised else _joined(before, word, is_english=is_english)
                    addition = prefix[len(prefix) - len(word) - 1 :] if prefix.endswith(f" {word}") else word
                elif word[0].islower():  # it cannot open a sentence
                    prefix, addition = _joined(_joined(before, "The") if is_english else before, word), ""
                else:
                    prefix = _joined(before, word)
                    addition = prefix[cut:]
                if prefix:
                    options.append((self._cost(cut, addition) if addition else _UNRANKED, prefix))
            if not options:
                continue
            cost, prefix = min(options, key=lambda option: option[0])
            cost += _NO_GAIN * bool(self.spans[index]) + _AFTERTHOUGHT * sentences.ends_sentence(before)
            if not self.text.startswith(prefix) or mentions.runs_on_after(self.text, len(prefix)):
                yield self._move(cut, prefix, cost, [other for other in unplaced if other != index])

    def _detours(self, cut: int, unplaced: Sequence[int]) -> Iterator[Move]:
        """Another of the model's own tokens, where its text ends too soon or has what it must not."""
        before, after = self.text[:cut], self.text[cut:]
        is_banned = self.good < len(self.text) and not self.text[cut : self.good].strip()
        is_ending = len(after.strip()) <= 1 and (unplaced or self.is_short)
        if not (is_banned or is_ending) or not (step := self.steps.get(cut)):
            return
        words = (
            (token, logprob)
            for token, logprob in sorted(step.alternatives.items(), key=lambda entry: -entry[1])
            if regex.fullmatch(r" ?\p{L}+|,", token) and not after.startswith(token)
            if token[0] in " ," or not before or mentions.UNSPACED.match(token)
        )
        for token, logprob in itertools.islice(words, _DETOURS_PER_PLACE):
            yield self._move(cut, (before + token).strip(), _DETOUR - logprob, unplaced)

    def _endings(self, cut: int) -> Iterator[Move]:
        """With every keyword placed, the text may end here."""
        before, step, ending = self.text[:cut], self.steps.get(cut), self.request.ends_with
        if ending:
            prefix = _joined(before, ending)
            is_whole = sentences.ends_sentence(before) and sentences.starts_sentence(ending)
            cost = _NEAR_MISS if is_whole else self._cost(cut, prefix[cut:])
            yield self._move(cut, prefix, cost, (), is_final=True)
        elif sentences.unclosed(before) == "" and not sentences.is_dangling(before, self.request.language):
            if sentences.ends_sentence(before):
                yield self._move(cut, before, 0.0, (), is_final=True)
            elif step and step.alternatives.get(".", -math.inf) >= LIKELY_END:
                yield self._move(
                    cut,
                    before + "." * (not self.request.is_phrase),
                    _DETOUR - step.alternatives["."],
                    (),
                    is_final=True,
                )

    def moves(self, *, may_end: bool) -> Iterator[Move]:
        """Without `may_end`, as after a reply that was cut off, only the model ends the text."""
        ending = self.request.ends_with or ""
        for cut in self._cuts():
            unplaced = [index for index, span in enumerate(self.spans) if not span or span[1] > cut]
            yield from filter(self._may_go_on, (*self._placings(cut, unplaced), *self._detours(cut, unplaced)))
            if may_end and cut and all(mentions.mentions(ending, self.request.keywords[one]) for one in unplaced):
                yield from self._endings(cut)
