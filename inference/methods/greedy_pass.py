"""The first search of `guided`, in which the model writes as it would by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keystitch.constraints.base import UNLIMITED
from keystitch.inference.matching.columns import Bools, FloatRows, Floats, Ints, Objects, is_given, put, stack, take
from keystitch.inference.matching.pieces import DIGIT
from keystitch.inference.methods.guided_rules import CUT_SHORT, TOP_TOKENS, Candidates, GuidedRules
from keystitch.inference.runner.scores import Scores
from keystitch.inference.search import groups
from keystitch.inference.search.cohorts import Ending, Hypotheses
from keystitch.inference.search.ranking import Children, Ranked
from keystitch.inference.search.selection import Sampler

#: Nats for going on with a keyword that the model has begun.
_COMPLETION_CREDIT = 3.0


class Draft(NamedTuple):
    """What a greedy pass has learnt by its last step, for the search that follows."""

    text: str
    words: int
    missing: int
    ran_out_of_tokens: bool
    best_fits: Floats
    """Each keyword's highest log-probability of being started, or minus infinity."""


@dataclass
class GreedyPass:
    """The model's own text, greedy or sampled, less the words that it must avoid. It is given up if it falls short."""

    sampler: Sampler | None
    width: int = 1
    draft: Draft | None = None
    """Is set when the search ends."""

    def selection(self, rules: GuidedRules) -> "_GreedySelection":
        return _GreedySelection(rules)


class _Passes(NamedTuple):
    selector: Objects
    sampler: Objects
    is_bounded: Bools
    best_fits: FloatRows
    last_end: Objects = None
    """The last place at which the text could have ended, although the model went on."""


class _GreedySelection:
    def __init__(self, rules: GuidedRules) -> None:
        self.rules, self.planner = rules, rules.planner
        self.passes: Any = None

    def admit(self, searches: Ints, selectors: Sequence[GreedyPass]) -> None:
        entries = [
            _Passes(one, one.sampler, matcher.request.most != UNLIMITED, [-math.inf] * len(matcher.keywords))
            for one, matcher in zip(selectors, self.planner.matcher.requests.matcher[searches], strict=True)
        ]
        self.passes = put(self.passes, searches, stack(entries))

    def _note_fits(self, candidates: Candidates, is_leader: Bools) -> None:
        steps = candidates.steps
        cells = (steps.is_first & (steps.share > 0) & is_leader[:, None]).nonzero()
        keywords = candidates.beam.search[cells[0]], steps.keyword[cells]
        np.maximum.at(self.passes.best_fits, keywords, candidates.values[:, candidates.free :][cells])

    def _endings(self, candidates: Candidates, is_leader: Bools) -> list[Ending]:
        """Return the texts that the model ends here. Note those that could end, and that it goes on with."""
        beam, rules, passes = candidates.beam, self.rules, self.passes
        may_end = (
            candidates.wants_to_end | candidates.is_at_end | (candidates.could_end & passes.is_bounded[beam.search])
        )
        may_have_ending = self.planner.matcher.requests.ending[beam.search] >= 0
        closings = self.planner.closings(beam.state.match, is_leader & (may_end | may_have_ending))
        has_ending, is_cut_off, endings = (
            rules.has_ending(beam.state, closings),
            rules.is_cut_off(candidates, closings),
            [],
        )
        for row in (is_given(closings) & (may_end | has_ending)).nonzero()[0].tolist():
            if ending := rules.ending(beam, row, closings[row], max(candidates.end[row], -CUT_SHORT), is_cut_off[row]):
                passes.last_end[ending.search] = ending
                endings += [ending] * bool(candidates.wants_to_end[row] or has_ending[row])
        return endings

    def _children(self, candidates: Candidates, goes_on: Bools) -> Hypotheses:
        beam, mask, steps = candidates.beam, candidates.mask, candidates.steps
        is_open = mask.is_open & mask.has_room & goes_on[:, None]
        is_open[:, candidates.free :] &= ~steps.is_first
        keys = beam.score[:, None] + candidates.values + candidates.noise
        keys[:, candidates.free :] += _COMPLETION_CREDIT

        def choose(ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
            """A child that is provisional may come to nothing, so the runner-up goes on too."""
            is_sure = ~children.hypotheses.state.match.is_provisional[ranked.child]
            is_chosen = groups.count_before(is_sure, ranked.search) == 0
            return is_chosen.nonzero()[0], groups.greatest(ranked.key[is_sure], ranked.search[is_sure], beam.search)

        return self.rules.best(candidates, np.where(is_open, keys, -math.inf), choose, 1)

    def _without_bent_words(self, candidates: Candidates, children: Hypotheses, is_leader: Bools) -> Hypotheses:
        """Give up where a rule stops a word halfway, as when `Des` becomes `Desired` because `Designed` is barred.

        Only a beam can go back to the start of that word.
        """
        match = candidates.beam.state.match
        is_halfway = is_leader & match.in_word & (match.last_kind != DIGIT) & candidates.mask.traits["joins"][:, 0]
        parents, tokens = children.parent, children.token[:, None]
        is_meant = (candidates.tokens[parents, :1] == tokens) | (candidates.steps.token[parents] == tokens)
        is_bent = is_halfway[parents] & ~is_meant.any(1)
        if not is_bent.any():
            return children
        return take(children, (~np.isin(children.search, children.search[is_bent])).nonzero()[0])

    def select(self, beam: Hypotheses, scores: Scores) -> tuple[Hypotheses, list[Ending]]:
        search, match, passes = beam.search, beam.state.match, self.passes
        candidates = self.rules.candidates(beam, scores, np.arange(len(search)), passes.sampler, TOP_TOKENS)
        leaders = np.lexsort((match.is_provisional, search))[search.searchsorted(search)]
        is_leader = leaders == np.arange(len(search))
        self._note_fits(candidates, is_leader)
        endings = self._endings(candidates, is_leader)
        has_ended = np.zeros(len(passes.selector), bool)
        has_ended[[ending.search for ending in endings]] = True
        gives_up = candidates.wants_to_end & (match.missing_count > 0) & (match.lacking.words == 0)
        children = self._children(
            candidates, ~(gives_up | candidates.top_token_over_budget)[leaders] & ~has_ended[search]
        )
        children = self._without_bent_words(candidates, children, is_leader)
        goes_on, ran_out = np.zeros_like(has_ended), self.planner.is_out_of_tokens(beam.state)
        goes_on[children.search] = True
        for row in (is_leader & ~goes_on[search]).nonzero()[0].tolist():
            own, sizes = search[row], (int(match.words[row]), int(match.missing_count[row]))
            passes.selector[own].draft = Draft(match.text[row], *sizes, ran_out[row], passes.best_fits[own].copy())
            if not has_ended[own] and (last := passes.last_end[own]):
                text = last.state._replace(is_cut_off=last.state.is_cut_off or bool(ran_out[row]))
                endings.append(last._replace(state=text))
        return children, endings
