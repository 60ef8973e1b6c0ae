"""How `guided` chooses among a step's tokens: as the model would by itself, or steered towards the missing keywords."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from keystitch.constraints.base import CHARS_PER_WORD, UNLIMITED
from keystitch.inference.engines.base import LIKELY_END
from keystitch.inference.matching.planner import GuidedState, Mask, Planner
from keystitch.inference.matching.tokens import Tokens
from keystitch.inference.runner.scores import Scores
from keystitch.inference.search.selection import Hypothesis, Move, Options, Outcome, Rules, Sampler
from keystitch.text import sentences

#: Of each hypothesis, this many of the likeliest tokens are considered, beside the steps towards keywords.
TOP_TOKENS = 12

#: All of the following are in nats. In a draft, for going on with a keyword that the model has begun.
_COMPLETION_CREDIT = 3.0
#: A keyword's credit is what it would have cost at its best place in the draft, and this much, within these limits.
_EXTRA_CREDIT, _LEAST_CREDIT, _MOST_CREDIT = 2.0, 3.0, 9.0
#: The credit rises by this for each halving of the room that a missing keyword has.
_PRESSURE = 3.0
#: From this many keywords on, they are paced: each one by which the text is behind adds this much, and vice versa.
_MANY_KEYWORDS, _PACE = 9, 1.5
#: For a keyword right after another, where they are many or in a fixed order. A model would go on to copy the list.
_LISTING = 6.0
#: A hypothesis that is this far behind the best one is dropped.
_MARGIN = 7.0
#: For what a model would not write by itself: `a English`, a sentence in lower case, `there` because `the` is avoided.
_UNGRAMMATICAL = 8.0
#: For starting with anything but a word.
_OPENING_QUOTE = 3.0
#: For ending what should be the last sentence while a keyword is missing, which could then only be tacked on.
_EARLY_END_PENALTY = 4.0
#: Near a bound, a text may end after any sentence for this much, or after any word for this and its full stop's cost.
_CUT_SHORT = 1.5
#: For a text that is cut off, so that it neither wins nor ends the search.
_CUT_OFF_PENALTY = 50.0
#: Below this log-probability, a token is not the model's own choice.
_UNLIKELY = -4.0
_WORDS_PER_KEYWORD, _WORDS_PER_TOKEN, _LEAD = 3, 0.7, 0.05
#: Tokens that a hypothesis is assumed to get for nothing, in judging whether it could still beat a finished text.
_LOOKAHEAD_TOKENS = 6
_KEPT_TEXTS = 4
#: Keywords are to be placed within this share of a bound, which leaves room to end the sentence.
_LAST_KEYWORD_AT = 0.85
_NO_WORD = regex.compile(r"[^\p{L}\p{N}]*(?:and)?")
_LAST_ARTICLE = regex.compile(r"(?r)(?<![\w'’-])[Aa]n?$")


class GuidedRules:
    """What the scheduler asks of a method. Only the log-probabilities to fetch matter; the selectors do the rest."""

    def __init__(self, planner: Planner, end_tokens: Sequence[int]) -> None:
        self.planner, self.end_tokens = planner, end_tokens
        self.articles = [(planner.table.spell(word) or (-1,))[-1] for word in (" a", " an")]
        self.full_stop = (planner.table.spell(".") or end_tokens)[0]
        self._fixed = [self.full_stop, *end_tokens]
        #: The most that placing each keyword can be charged, beside what the model says.
        self.charges = np.zeros(len(planner.paths))

    def extra_token_ids(self, state: GuidedState) -> Sequence[int]:
        """A full stop, the end tokens, and the steps towards keywords."""
        return [*self._fixed, *self.planner.steps(state)["token"].tolist()]

    def free_token_penalty(self, state: GuidedState) -> float:
        return 0.0

    def free_token_bonus(self, state: GuidedState, extra_logprobs: Sequence[float]) -> float:
        return 0.0

    def moves(self, state: GuidedState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        return ()

    def apply(self, state: GuidedState, token: int, action: Any) -> Outcome | None:
        accepted = self.planner.advance(state, token)
        return accepted and Outcome(*accepted)

    def identity(self, state: GuidedState) -> tuple[str, bytes]:
        return state.text, state.match.partial

    def kind(self, state: GuidedState) -> Hashable:
        """What a text has achieved and is about to. The beam keeps places for texts that differ in it."""
        return state.missing, frozenset(progress.path.keyword for progress in state.under_way)

    def bank(self, state: GuidedState) -> int:
        return -len(state.missing)

    def sub_bank(self, state: GuidedState) -> int:
        return 0


class _Candidates(NamedTuple):
    """One hypothesis's: the model's own tokens, likeliest first, and then the steps towards keywords."""

    hypothesis: Hypothesis
    tokens: Tokens
    values: NDArray[np.float64]
    """Log-probabilities, less the penalties that stay in the score."""
    noise: NDArray[np.float64]
    steps: NDArray[np.void]
    mask: Mask
    end: float
    full_stop: float
    wants_to_end: bool
    """Whether the model's first choice is the end of the text."""
    could_end: bool
    """Whether an end or a full stop is likely here."""

    @property
    def free(self) -> int:
        return len(self.tokens) - len(self.steps)

    @property
    def top_token_over_budget(self) -> bool:
        """Whether a bound keeps the model from its first choice."""
        return bool(self.mask.is_open[0] and not self.mask.has_room[0])


@dataclass
class _Selector:
    rules: GuidedRules
    sampler: Sampler | None

    def _noise(self, size: int, *position: int) -> NDArray[np.float64]:
        """Ranking by log-probability and this is a draw at the temperature (the Gumbel-max trick)."""
        if self.sampler is None:
            return np.zeros(size)
        return self.sampler.temperature * np.random.default_rng([*self.sampler.seed, *position]).gumbel(size=size)

    def _own_tokens(self, option: Options, scores: Scores, count: int | None) -> tuple[Any, Any, Any]:
        if self.sampler is None and count:
            values = np.array(scores.top_values[option.row][:count])
            return np.array(scores.top_tokens[option.row][:count]), values, np.zeros(len(values))
        values, tokens = scores.whole(option.row)
        noise = self._noise(len(values), option.hypothesis.length, option.hypothesis.token)
        if self.sampler and self.sampler.top_p < 1 and count:
            order = np.argsort(-values, kind="stable")
            weights = np.exp((values[order] - values[order[0]]) / self.sampler.temperature).cumsum()
            noise[order[np.searchsorted(weights, self.sampler.top_p * weights[-1]) + 1 :]] -= 1000
        best = np.argsort(-(values + noise), kind="stable")[:count]
        return tokens[best], values[best].astype(float), noise[best]

    def _candidates(self, option: Options, scores: Scores, count: int | None = TOP_TOKENS) -> _Candidates:
        planner, state = self.rules.planner, option.hypothesis.state
        steps, ends = planner.steps(state), len(self.rules.end_tokens)
        extra_logprobs = np.array(scores.extra_logprobs[option.row][: 1 + ends + len(steps)])
        free, values, noise = self._own_tokens(option, scores, count)
        mask, of_steps = planner.mask(state, free, steps), extra_logprobs[1 + ends :]
        mask.is_open[: len(free)] &= ~np.isin(free, self.rules.end_tokens)
        is_forced = steps["is_first"] & (of_steps < _UNLIKELY / 2)
        if article := _LAST_ARTICLE.match(state.text):
            of_steps -= _UNGRAMMATICAL * (
                is_forced & (steps["article"] != "") & (steps["article"] != article[0].lower())
            )
        elif sentences.is_at_start(state.text, len(state.text)):
            of_steps -= _UNGRAMMATICAL * (is_forced & steps["is_lower"])
        if not state.text:  # or a model would often put its whole reply in quotes
            values -= _OPENING_QUOTE * ~mask.traits["has_word"][: len(free)]
        if state.match.is_provisional:
            values -= _UNGRAMMATICAL * (values < _UNLIKELY / 2)
        tokens, noise = np.concatenate((free, steps["token"])), np.pad(noise, (0, len(steps)))
        end = float(np.logaddexp.reduce(extra_logprobs[1 : 1 + ends]))
        full_stop = float(extra_logprobs[0])
        # After a digit, a full stop may be a decimal point.
        full_stop_ends = not state.text[-1:].isdigit()
        is_phrase = planner.request.is_phrase and full_stop_ends
        wants_to_end = tokens[0] in self.rules.end_tokens or (is_phrase and tokens[0] == self.rules.full_stop)
        is_likely = end >= LIKELY_END or (full_stop >= LIKELY_END and full_stop_ends)
        could_end = is_likely and not sentences.is_dangling(state.text, planner.request.language)
        end, values = max(end, full_stop) if is_phrase else end, np.concatenate((values, of_steps))
        return _Candidates(
            option.hypothesis, tokens, values, noise, steps, mask, end, full_stop, wants_to_end, could_end
        )

    def _with_history(self, candidates: _Candidates, place: int, state: GuidedState) -> GuidedState:
        """Note in a child's state whether its token was forced, and whether its parent could have ended."""
        before, value = candidates.hypothesis.state, candidates.values[place]
        is_forced = before.is_forced or (place >= candidates.free and value < _UNLIKELY / 2)
        is_space = not state.text[len(before.text) :].strip()
        is_stop = candidates.could_end and not before.text[-1:].isspace() and not sentences.ends_sentence(before.text)
        return state._replace(
            is_forced=is_forced and any(progress.path.keyword in state.missing for progress in state.under_way),
            is_cut_off=before.is_cut_off if is_space else bool(value + candidates.noise[place] < LIKELY_END),
            stops=(*before.stops, len(before.text)) if is_stop else before.stops,
        )

    def _is_cut_off(self, candidates: _Candidates, closing: str) -> bool:
        """Return whether ending the text here with `closing` would stop the model in the middle of it."""
        state, planner = candidates.hypothesis.state, self.rules.planner
        if planner.matcher.ending is not None and not closing:
            return False
        if planner.is_out_of_tokens(state) and candidates.end < LIKELY_END:
            return True
        if not sentences.ends_sentence(state.text.rstrip()):
            return not candidates.could_end
        goes_on = candidates.mask.traits["joins"][0] and state.text.endswith(".")  # as after the stop in `2.5`
        return state.is_cut_off or bool(goes_on and candidates.end < LIKELY_END)

    def _children(
        self, all_candidates: Sequence[_Candidates], keys: Sequence[Any]
    ) -> Iterator[tuple[float, Hypothesis]]:
        """Best key first. The matcher reads the string only for those that are asked for."""
        parents = np.repeat(np.arange(len(keys)), list(map(len, keys)))
        places, flat = np.concatenate([np.arange(len(own)) for own in keys]), np.concatenate(keys)
        charged: list[tuple[float, Hypothesis]] = []
        seen: set[tuple[int, int]] = set()
        for index in np.argsort(-flat, kind="stable")[: np.isfinite(flat).sum()].tolist():
            while charged and charged[-1][0] >= flat[index]:
                yield charged.pop()
            parent, place = int(parents[index]), places[index]
            candidates = all_candidates[parent]
            token, before = int(candidates.tokens[place]), candidates.hypothesis
            if (parent, token) in seen:
                continue
            seen.add((parent, token))
            if outcome := self.rules.apply(before.state, token, None):
                state = self._with_history(candidates, place, outcome.state)
                score = before.score + float(candidates.values[place]) - outcome.penalty
                charged.append(
                    (flat[index] - outcome.penalty, Hypothesis(score, before.length + 1, state, token, parent))
                )
                charged.sort(key=lambda entry: entry[0])
        yield from reversed(charged)

    def _finished(self, candidates: _Candidates, closing: str, gain: float) -> Hypothesis | None:
        before = candidates.hypothesis
        state = self.rules.planner.finish(before.state, closing)
        state = state and state._replace(is_cut_off=self._is_cut_off(candidates, closing))
        return state and Hypothesis(before.score + gain, before.length + 1, state, 0, 0, True)


@dataclass
class GreedyPass(_Selector):
    """The model's own text, greedy or sampled, less the words that it must avoid. It is given up if it falls short.

    What it learns on the way is for the search that follows.
    """

    width: int = 1
    best_fits: dict[int, float] = field(default_factory=dict)
    """Each keyword's highest log-probability of being started."""
    last: GuidedState | None = None
    _last_end: Hypothesis | None = None

    @property
    def ran_out_of_tokens(self) -> bool:
        return self.last is not None and self.rules.planner.is_out_of_tokens(self.last)

    def _note(self, candidates: _Candidates) -> None:
        self.last = candidates.hypothesis.state
        firsts = candidates.steps["is_first"] & (candidates.steps["share"] > 0)
        for keyword, value in zip(
            candidates.steps["keyword"][firsts].tolist(),
            candidates.values[candidates.free :][firsts].tolist(),
            strict=True,
        ):
            self.best_fits[keyword] = max(value, self.best_fits.get(keyword, -math.inf))

    def select(self, rules: Rules, options: Sequence[Options], scores: Scores) -> list[Hypothesis]:
        if not options[0].hypothesis.length:
            self.best_fits, self._last_end = {}, None
        beam, planner = [self._candidates(option, scores) for option in options], self.rules.planner
        candidates = next((one for one in beam if not one.hypothesis.state.match.is_provisional), beam[0])
        state, wants_to_end = candidates.hypothesis.state, candidates.wants_to_end
        self._note(candidates)
        keys = []
        for one in beam:
            is_begun = np.pad(~one.steps["is_first"], (one.free, 0))
            is_open = one.mask.is_open & one.mask.has_room & (is_begun | (np.arange(len(is_begun)) < one.free))
            key = one.hypothesis.score + one.values + one.noise + _COMPLETION_CREDIT * is_begun
            keys.append(np.where(is_open, key, -math.inf))
        closing, is_at_end = planner.closing(state), sentences.ends_sentence(state.text.rstrip())
        has_ending = planner.matcher.ending is not None and closing == ""
        may_end = (
            wants_to_end or is_at_end or has_ending or (candidates.could_end and planner.request.most != UNLIMITED)
        )
        if (
            closing is not None
            and may_end
            and (finished := self._finished(candidates, closing, max(candidates.end, -_CUT_SHORT)))
        ):
            if wants_to_end or has_ending:
                return [finished]
            self._last_end = finished
        children: list[Hypothesis] = []
        if not candidates.top_token_over_budget and not (
            wants_to_end and state.missing and not planner.matcher.lacking(state.match).words
        ):
            for _, child in self._children(beam, keys):
                children.append(child)  # one that is provisional may come to nothing, so the runner-up goes on too
                if not child.state.match.is_provisional:
                    break
        if children or not (last := self._last_end):
            return children
        return [last._replace(state=last.state._replace(is_cut_off=last.state.is_cut_off or self.ran_out_of_tokens))]


@dataclass
class Steering(_Selector):
    """A beam that ranks a text by its log-probability less the expected cost of the keywords that it lacks."""

    width: int
    draft: GreedyPass | None
    length_penalty: float
    margin: float = _MARGIN
    _best: list[float] = field(default_factory=list)
    _has_cut_off: bool = False

    def __post_init__(self) -> None:
        planner, draft = self.rules.planner, self.draft
        request, count = planner.request, len(planner.paths)
        fits = np.array(
            [draft.best_fits.get(index, -_LEAST_CREDIT) if draft else -_LEAST_CREDIT for index in range(count)]
        )
        self._credits = np.clip(_EXTRA_CREDIT - fits, _LEAST_CREDIT, _MOST_CREDIT)
        self._most_words = min(request.most.in_words, planner.budget * _WORDS_PER_TOKEN)
        last = draft.last if draft else None
        natural = (
            last.match.words + _WORDS_PER_KEYWORD * len(last.missing) if last else 2 * _WORDS_PER_KEYWORD * (count + 1)
        )
        if count >= _MANY_KEYWORDS:  # a long text gains little from a wide beam
            natural, self.width = max(natural, 2 * _WORDS_PER_KEYWORD * count), max(self.width // 2, 1)
        self._expected_words = max(
            min(
                max(natural, request.least.words, request.least.chars / CHARS_PER_WORD),
                _LAST_KEYWORD_AT * self._most_words,
            ),
            1,
        )
        has_ended = last is not None and sentences.ends_sentence(last.text.rstrip())
        self._expected_sentences = (
            sentences.count_sentences(last.text, request.language)
            if last and has_ended and count < _MANY_KEYWORDS
            else math.inf
        )

    def _current_credits(self, leader: GuidedState) -> NDArray[np.float64]:
        """One set for the whole beam, or its hypotheses could not be compared."""
        count = len(self._credits)
        room = max(1 - leader.match.words / self._expected_words, 0.02) * count / max(len(leader.missing), 1)
        pressure = _PRESSURE * max(-math.log2(room or 1), 0)
        # Without this, a keyword that cannot escape its charge would be put off until the tokens run out.
        overdue = self.rules.charges * min(max(2 * leader.match.words / self._expected_words - 1, 0), 1)
        if count < _MANY_KEYWORDS:
            return self._credits + pressure + overdue
        behind = min(leader.match.words / self._expected_words + _LEAD, 1) * count - (count - len(leader.missing))
        return max(_LEAST_CREDIT + _PACE * behind + pressure, 0) + overdue

    def _keys(self, candidates: _Candidates, credits: NDArray[np.float64]) -> NDArray[np.float64]:
        planner, state, mask = self.rules.planner, candidates.hypothesis.state, candidates.mask
        # The article is written before the keyword that decides it. Among many keywords, another will do.
        if len(credits) < _MANY_KEYWORDS and (candidates.steps["article"] == "an").any():
            a, an = (np.flatnonzero(candidates.tokens[: candidates.free] == token) for token in self.rules.articles)
            if len(a) and len(an):
                candidates.values[an] = max(candidates.values[an[0]], candidates.values[a[0]] - 1)
        if state.missing and state.missing != (planner.matcher.ending,) and self._expected_sentences < math.inf:
            is_last = sentences.count_sentences(state.text, planner.request.language) >= self._expected_sentences
            candidates.values[: candidates.free] -= (
                _EARLY_END_PENALTY * is_last * mask.traits["ends_sentence"][: candidates.free]
            )
        may_list = len(credits) >= _MANY_KEYWORDS or planner.matcher.ordered
        if may_list and (ends := [span[1] for span in state.spans if span]):
            is_listing = _NO_WORD.fullmatch(state.text, max(ends)) is not None
            candidates.values[np.isin(candidates.tokens, candidates.steps["token"][candidates.steps["is_first"]])] -= (
                _LISTING * is_listing
            )
        keys = candidates.hypothesis.score + candidates.values + candidates.noise - credits[list(state.missing)].sum()
        keys[candidates.free :] += credits[candidates.steps["keyword"]] * candidates.steps["share"]
        if (last := planner.last_keyword(state)) is not None:
            keys -= credits[last] * mask.undoes
        is_open = mask.is_open & mask.has_room
        if planner.style.is_strict and planner.is_complete(state):  # whatever the model would not write now is filler
            if candidates.wants_to_end and planner.closing(state) is not None:
                is_open[:] = False
            elif candidates.top_token_over_budget:
                is_open &= candidates.values > (LIKELY_END if planner.style.settings.verify else _UNLIKELY)
        return np.where(is_open, keys, -math.inf)

    def _normalised(self, score: float, length: int) -> float:
        return float(score / length**self.length_penalty)

    def _ending_here(self, candidates: _Candidates) -> Hypothesis | None:
        planner, before = self.rules.planner, candidates.hypothesis
        if (closing := planner.closing(before.state)) is None:
            return None
        gain = candidates.end
        if planner.matcher.ending is not None and not closing:
            gain = 0.0
        elif candidates.top_token_over_budget or before.state.match.words >= self._most_words / 2:
            is_at_end = sentences.ends_sentence(before.state.text.rstrip())
            gain = max(gain, -_CUT_SHORT + (0 if is_at_end else 2 * candidates.full_stop))
        if planner.style.settings.verify and self._is_cut_off(candidates, closing):
            is_wanted = (candidates.top_token_over_budget or candidates.wants_to_end) and not self._best
            finished = self._finished(candidates, closing, gain - _CUT_OFF_PENALTY) if is_wanted else None
            self._has_cut_off = self._has_cut_off or bool(finished)
            return finished
        score = self._normalised(before.score + gain, before.length + 1)
        if len(self._best) == _KEPT_TEXTS and score <= self._best[-1]:
            return None
        if finished := self._finished(candidates, closing, gain):
            self._best = sorted([*self._best, score], reverse=True)[:_KEPT_TEXTS]
        return finished

    def _beam(self, beam: Sequence[_Candidates], credits: NDArray[np.float64]) -> list[Hypothesis]:
        """Half of the places go by rank. The others go first to texts that lack other keywords than those do."""
        chosen: list[Hypothesis] = []
        passed_over: list[Hypothesis] = []
        provisional: list[Hypothesis] = []
        kinds, texts, floor = set(), set(), -math.inf
        for key, child in self._children(beam, [self._keys(candidates, credits) for candidates in beam]):
            state = child.state
            if key < floor or len(chosen) == self.width or len(passed_over) == 2 * self.width:
                break
            hope = child.score - _LEAST_CREDIT / 2 * len(state.missing)
            if self._best and self._normalised(hope, child.length + _LOOKAHEAD_TOKENS) < self._best[0]:
                floor = max(floor, key - 2 * _LEAST_CREDIT)
                continue
            # Length dilutes a charge, so a text that rambles on would always look as if it could still win.
            if (
                self._best
                and state.match.words > self._expected_words
                and self.rules.charges[list(state.missing)].any()
            ):
                continue
            if self.rules.identity(state) in texts:
                continue
            texts.add(self.rules.identity(state))
            if state.match.is_provisional and not state.under_way:
                provisional.append(child)
                continue
            floor = max(floor, key - self.margin)
            kind = self.rules.kind(state)
            (chosen if 2 * len(chosen) < self.width or kind not in kinds else passed_over).append(child)
            kinds.add(kind)
        return [*(chosen + passed_over)[: self.width], *provisional[:1]]

    def select(self, rules: Rules, options: Sequence[Options], scores: Scores) -> list[Hypothesis]:
        if not options[0].hypothesis.length:
            self._best, self._has_cut_off = [], False
        beam = [self._candidates(option, scores) for option in options]
        finished = list(filter(None, map(self._ending_here, beam)))
        credits = self._current_credits(options[0].hypothesis.state)
        alive = self._beam(beam, credits)
        is_stuck = all(one.state.match.is_provisional and not one.state.under_way for one in alive)
        if is_stuck and not self._best and not self._has_cut_off:
            alive = self._beam([self._candidates(option, scores, None) for option in options], credits)
        return [*finished, *alive]
