"""The second search of `guided`: a beam that is steered towards the missing keywords."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import regex

from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.inference.engines.base import LIKELY_END
from keystitch.inference.matching.batch import Texts
from keystitch.inference.matching.columns import (
    Bools,
    FloatRows,
    Floats,
    Ints,
    Objects,
    is_given,
    put,
    stack,
    take,
    where,
)
from keystitch.inference.matching.planner import GuidedState, Plan
from keystitch.inference.methods.greedy_pass import Draft
from keystitch.inference.methods.guided_rules import CUT_SHORT, TOP_TOKENS, UNLIKELY, Candidates, GuidedRules
from keystitch.inference.runner.scores import Scores
from keystitch.inference.search import groups
from keystitch.inference.search.cohorts import Ending, Hypotheses, by_search
from keystitch.inference.search.ranking import Children, Ranked
from keystitch.inference.search.selection import Sampler
from keystitch.text import sentences

#: All of the following are in nats.
#: A keyword's credit is what it would have cost at its best place in the draft, and this much, within these limits.
_EXTRA_CREDIT, _LEAST_CREDIT, _MOST_CREDIT = 2.0, 3.0, 9.0
#: The credit rises by this for each halving of the room that a missing keyword has.
_PRESSURE = 3.0
#: From this many keywords on, they are paced: each one by which the text is behind adds this much, and vice versa.
_MANY_KEYWORDS, _PACE = 9, 1.5
#: For a keyword right after another, where they are many or in a fixed order. A model would go on to copy the list.
_LISTING = 6.0
#: A hypothesis that is this far behind the best one is dropped.
MARGIN = 7.0
#: For ending what should be the last sentence while a keyword is missing, which could then only be tacked on.
_EARLY_END_PENALTY = 4.0
#: For a text that is cut off, so that it neither wins nor ends the search.
_CUT_OFF_PENALTY = 50.0
_WORDS_PER_KEYWORD, _WORDS_PER_TOKEN, _LEAD = 3, 0.7, 0.05
#: Tokens that a hypothesis is assumed to get for nothing, in judging whether it could still beat a finished text.
_LOOKAHEAD_TOKENS = 6
_KEPT_TEXTS = 4
#: Keywords are to be placed within this share of a bound, which leaves room to end the sentence.
_LAST_KEYWORD_AT = 0.85
_NO_WORD = regex.compile(r"[^\p{L}\p{N}]*(?:and)?")


class _Course(NamedTuple):
    """What is expected of each search, and the best texts that it has."""

    sampler: Objects
    width: Ints
    margin: Floats
    keywords: Ints
    credits: FloatRows
    charges: FloatRows
    most_words: Floats
    expected_words: Floats
    expected_sentences: Floats
    kept: Objects = ()
    """The scores of its best finished texts, best first."""
    best: Floats = -math.inf
    worst: Floats = -math.inf
    """The score that a further text must beat to be kept."""
    has_cut_off: Bools = False


@dataclass
class Steering:
    """A beam that ranks a text by its log-probability less the expected cost of the keywords that it lacks."""

    plan: Plan
    sampler: Sampler | None
    width: int
    draft: Draft | None
    margin: float
    charges: list[float] = field(init=False)
    """The most that placing each keyword can be charged, beside what the model says."""

    def __post_init__(self) -> None:
        self.charges = [0.0] * len(self.plan.matcher.keywords)
        if len(self.charges) >= _MANY_KEYWORDS:  # a long text gains little from a wide beam
            self.width = max(self.width // 2, 1)

    def selection(self, rules: GuidedRules) -> "_SteeredSelection":
        return _SteeredSelection(rules)

    def course(self) -> _Course:
        plan, draft, count = self.plan, self.draft, len(self.charges)
        fits = [
            fit if fit > -math.inf else -_LEAST_CREDIT
            for fit in (draft.best_fits[:count] if draft else [-math.inf] * count)
        ]
        credits = [min(max(_EXTRA_CREDIT - fit, _LEAST_CREDIT), _MOST_CREDIT) for fit in fits]
        request = plan.matcher.request
        most = min(request.most.in_words, plan.budget * _WORDS_PER_TOKEN)
        natural = draft.words + _WORDS_PER_KEYWORD * draft.missing if draft else 2 * _WORDS_PER_KEYWORD * (count + 1)
        if count >= _MANY_KEYWORDS:
            natural = max(natural, 2 * _WORDS_PER_KEYWORD * count)
        words = min(max(natural, request.least.words, request.least.chars / CHARS_PER_WORD), _LAST_KEYWORD_AT * most)
        has_ended = draft and sentences.ends_sentence(draft.text.rstrip()) and count < _MANY_KEYWORDS
        expected = max(words, 1), plan.count_sentences(draft.text) if draft and has_ended else math.inf
        return _Course(self.sampler, self.width, self.margin, count, credits, self.charges, most, *expected)


class _SteeredSelection:
    def __init__(self, rules: GuidedRules) -> None:
        self.rules, self.planner = rules, rules.planner
        self.articles = [(self.planner.table.spell(word) or (-2,))[-1] for word in (" a", " an")]
        self.courses: Any = None

    def admit(self, searches: Ints, selectors: Sequence[Steering]) -> None:
        self.courses = put(self.courses, searches, stack([one.course() for one in selectors]))

    def _credits(self, match: Texts) -> FloatRows:
        """A search's leader sets them for its whole beam, or its hypotheses could not be compared."""
        search, courses, leaders = match.search, self.courses, match.search.searchsorted(match.search)
        count, missing = courses.keywords[search], match.missing_count[leaders]
        progress = match.words[leaders] / courses.expected_words[search]
        room = np.maximum(1 - progress, 0.02) * np.maximum(count, 1) / np.maximum(missing, 1)
        pressure = _PRESSURE * np.maximum(-np.log2(room), 0)
        behind = np.minimum(progress + _LEAD, 1) * count - (count - missing)
        paced = np.maximum(_LEAST_CREDIT + _PACE * behind + pressure, 0)
        credits = np.where(
            (count < _MANY_KEYWORDS)[:, None], courses.credits[search] + pressure[:, None], paced[:, None]
        )
        # Without this, a keyword that cannot escape its charge would be put off until the tokens run out.
        return credits + courses.charges[search] * np.clip(2 * progress - 1, 0, 1)[:, None]

    def _charge(self, candidates: Candidates) -> None:
        """Change the candidates' values in place, for what a model would do wrong when it is steered."""
        match, steps, courses = candidates.beam.state.match, candidates.steps, self.courses
        search, free, values = (
            match.search,
            candidates.tokens[:, : candidates.free],
            candidates.values[:, : candidates.free],
        )
        is_many = courses.keywords[search] >= _MANY_KEYWORDS
        # The article is written before the keyword that decides it. Among many keywords, another will do.
        of_a = np.where(free == self.articles[0], values, -math.inf).max(1, keepdims=True)
        wants_an = ~is_many & (steps.is_step & (steps.article == len("an"))).any(1)
        np.maximum(values, of_a - 1, out=values, where=wants_an[:, None] & (free == self.articles[1]))

        ends, expected = (
            candidates.mask.traits["ends_sentence"][:, : candidates.free],
            courses.expected_sentences[search],
        )
        may_be_early = (match.missing_count > 0) & ~self.planner.lacks_only_ending(match) & (match.words > 0)
        must_count = may_be_early & (expected > 1) & (expected < math.inf) & ends.any(1)
        count = where(must_count, Plan.count_sentences, self.planner.plans.plan[search], match.text, otherwise=1)
        values -= _EARLY_END_PENALTY * (ends & (may_be_early & (count >= expected))[:, None])

        may_list = (is_many | (self.planner.matcher.requests.ordered[search] > 0)) & (match.keyword_end > 0)
        rows = where(may_list & (match.missing_count > 0), _NO_WORD.fullmatch, match.text, match.keyword_end).nonzero()[
            0
        ]
        if len(rows):
            cells = rows[:, None] << 32 | candidates.tokens[rows] + 1  # a row and a token as one number
            candidates.values[rows] -= _LISTING * np.isin(cells, cells[:, candidates.free :][steps.is_first[rows]])

    def _keys(self, candidates: Candidates, closings: Objects) -> FloatRows:
        self._charge(candidates)
        match, mask, steps = candidates.beam.state.match, candidates.mask, candidates.steps
        credits, rows = self._credits(match), np.arange(len(match.search))
        keys = (
            (candidates.beam.score - (credits * match.missing).sum(1))[:, None] + candidates.values + candidates.noise
        )
        keys[:, candidates.free :] += credits[rows[:, None], steps.keyword] * steps.share
        keys -= credits[rows, match.last_keyword, None] * mask.undoes
        # Once a text is complete, whatever the model would not write is filler.
        is_complete = self.planner.style.styles.is_strict[match.search] & self.planner.is_complete(match)
        is_over = is_complete & candidates.wants_to_end & is_given(closings)
        is_unlikely = candidates.values <= (LIKELY_END if self.rules.settings.verify else UNLIKELY)
        is_filler = is_over[:, None] | ((is_complete & candidates.top_token_over_budget)[:, None] & is_unlikely)
        return np.where(mask.is_open & mask.has_room & ~is_filler, keys, -math.inf)

    def _normalised(self, scores: Floats, lengths: Ints) -> Floats:
        return scores / lengths**self.rules.settings.length_penalty

    def _endings(self, candidates: Candidates, closings: Objects) -> list[Ending]:
        beam, rules, courses = candidates.beam, self.rules, self.courses
        if not (may_end := is_given(closings)).any():
            return []
        is_late = candidates.top_token_over_budget | (beam.state.match.words >= courses.most_words[beam.search] / 2)
        early = np.where(is_late, -CUT_SHORT + 2 * candidates.full_stop * ~candidates.is_at_end, -math.inf)
        gains = np.where(rules.has_ending(beam.state, closings), 0.0, np.maximum(candidates.end, early))
        is_cut_off, scores = (
            rules.is_cut_off(candidates, closings),
            self._normalised(beam.score + gains, beam.length + 1),
        )
        is_spare, is_wanted = (
            is_cut_off & rules.settings.verify,
            candidates.top_token_over_budget | candidates.wants_to_end,
        )
        endings = []
        for row in (may_end & np.where(is_spare, is_wanted, scores > courses.worst[beam.search])).nonzero()[0].tolist():
            search, gain = beam.search[row], gains[row] - _CUT_OFF_PENALTY * is_spare[row]
            if courses.kept[search] if is_spare[row] else scores[row] <= courses.worst[search]:
                continue
            if not (ending := rules.ending(beam, row, closings[row], gain, is_cut_off[row])):
                continue
            endings.append(ending)
            if is_spare[row]:
                courses.has_cut_off[search] = True
                continue
            kept = courses.kept[search] = sorted([*courses.kept[search], scores[row]], reverse=True)[:_KEPT_TEXTS]
            courses.best[search], courses.worst[search] = kept[0], kept[-1] if len(kept) == _KEPT_TEXTS else -math.inf
        return endings

    def _choose(self, searches: Ints, ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
        """Half of the places go by rank. The others go first to texts that lack other keywords than those do."""
        courses, (own, score, length, *_, states) = self.courses, children.hypotheses
        match, best = states.match, courses.best[own]
        hope = self._normalised(score - _LEAST_CREDIT / 2 * match.missing_count, length + _LOOKAHEAD_TOKENS)
        # Length dilutes a charge, so a text that rambles on would always look as if it could still win.
        is_long = (best > -math.inf) & (match.words > courses.expected_words[own])
        rambles = is_long & (courses.charges[own] * match.missing).any(1)
        search, key, child, width = ranked.search, ranked.key, ranked.child, courses.width[ranked.search]
        is_hopeless = (hope < best)[child]
        is_distinct = groups.is_first(children.identity[child], ~is_hopeless & ~rambles[child])
        is_provisional = is_distinct & _is_provisional(states)[child]
        is_regular = is_distinct & ~is_provisional
        is_new_kind = groups.is_first(self.rules.kinds(states)[child], is_regular)
        is_chosen = is_regular & ((2 * groups.count_before(is_regular, search) < width) | is_new_kind)
        is_passed_over = is_regular & ~is_chosen
        chosen, passed_over = groups.count_before(is_chosen, search), groups.count_before(is_passed_over, search)

        floors = np.where(
            is_hopeless, key - 2 * _LEAST_CREDIT, np.where(is_regular, key - courses.margin[search], -math.inf)
        )
        is_seen = (key >= groups.running_max(floors, search)) & (chosen < width) & (passed_over < 2 * width)
        fills_beam = (chosen + is_chosen == width) | (passed_over + is_passed_over == 2 * width)
        floors = groups.greatest(np.where(fills_beam, key, floors)[is_seen], search[is_seen], searches)
        is_kept = is_seen & (is_regular | (is_provisional & (groups.count_before(is_provisional, search) == 0)))
        kept = is_kept.nonzero()[0]
        kept = kept[np.lexsort((is_passed_over[kept] + 2 * is_provisional[kept], search[kept]))]
        return kept[(groups.places(search[kept]) < width[kept]) | is_provisional[kept]], floors

    def _beam(self, candidates: Candidates, closings: Objects) -> Hypotheses:
        searches = candidates.beam.search

        def choose(ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
            return self._choose(searches, ranked, children)

        count = int(self.courses.width[searches].max()) + 3
        return self.rules.best(candidates, self._keys(candidates, closings), choose, count)

    def select(self, beam: Hypotheses, scores: Scores) -> tuple[Hypotheses, list[Ending]]:
        search, courses = beam.search, self.courses
        candidates = self.rules.candidates(beam, scores, np.arange(len(search)), courses.sampler, TOP_TOKENS)
        closings = self.planner.closings(beam.state.match, search >= 0)
        endings, children = self._endings(candidates, closings), self._beam(candidates, closings)
        is_stuck = np.zeros(len(courses.best), bool)
        is_stuck[search] = (courses.best[search] == -math.inf) & ~courses.has_cut_off[search]
        is_stuck[children.search[~_is_provisional(children.state)]] = False
        if not is_stuck.any():
            return children, endings
        parts = [take(children, (~is_stuck[children.search]).nonzero()[0])]
        for stuck in is_stuck.nonzero()[0]:  # one at a time, since each has the whole vocabulary
            rows = (search == stuck).nonzero()[0]
            everything = self.rules.candidates(beam, scores, rows, courses.sampler, scores.vocabulary_size)
            parts.append(self._beam(everything, closings[rows]))
        return by_search(parts), endings


def _is_provisional(states: GuidedState) -> Bools:
    """A text that breaks a constraint only until it has finished a keyword does not count."""
    return states.match.is_provisional & ~states.under_way.any(1)
