"""What both searches of `guided` see at a step: each hypothesis's candidates, and where they lead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from keystitch.config.generate import DecodeSettings
from keystitch.inference.engines.base import LIKELY_END
from keystitch.inference.matching import pieces
from keystitch.inference.matching.columns import (
    Bools,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    Objects,
    hashes,
    take,
    where,
)
from keystitch.inference.matching.paths import Steps
from keystitch.inference.matching.planner import GuidedState, Mask, Plan, Planner
from keystitch.inference.matching.style import BatchStyle
from keystitch.inference.matching.tokens import TokenTable
from keystitch.inference.methods.rules import FinishedText
from keystitch.inference.runner.scores import Scores
from keystitch.inference.search import groups
from keystitch.inference.search.cohorts import Ending, Hypotheses, Needs, by_search
from keystitch.inference.search.ranking import Children, Choose, Ranked, best_first
from keystitch.inference.search.selection import Sampler, best_places
from keystitch.text import sentences

#: Of each hypothesis, this many of the likeliest tokens are considered, beside the steps towards keywords.
TOP_TOKENS = 12

#: All of the following are in nats.
#: For what a model would not write by itself: `a English`, a sentence in lower case, `there` because `the` is avoided.
_UNGRAMMATICAL = 8.0
#: For starting with anything but a word.
_OPENING_QUOTE = 3.0
#: Near a bound, a text may end after any sentence for this much, or after any word for this and its full stop's cost.
CUT_SHORT = 1.5
#: Below this log-probability, a token is not the model's own choice.
UNLIKELY = -4.0
_LAST_ARTICLE = regex.compile(r"(?r)(?<![\w'’-])[Aa]n?$")


class Candidates(NamedTuple):
    """A row for each hypothesis: the model's own tokens, likeliest first, and then the steps towards keywords."""

    beam: Hypotheses
    rows: Ints
    """Where these hypotheses are among all of the step's."""
    tokens: IntRows
    values: FloatRows
    """Log-probabilities, less the penalties that stay in the score."""
    noise: FloatRows
    steps: Steps
    mask: Mask
    end: Floats
    full_stop: Floats
    wants_to_end: Bools
    """Whether the model's first choice is the end of the text."""
    could_end: Bools
    """Whether an end or a full stop is likely here."""
    is_at_end: Bools
    """Whether a sentence ends here, or before white space that the text ends in."""

    @property
    def free(self) -> int:
        return self.tokens.shape[1] - self.steps.token.shape[1]

    @property
    def top_token_over_budget(self) -> Bools:
        """Whether a bound keeps the model from its first choice."""
        return self.mask.is_open[:, 0] & ~self.mask.has_room[:, 0]


def _drawn(sampler: Sampler, scores: Scores, row: int, position: Sequence[int], count: int) -> tuple[Any, Any, Any]:
    """Return the best tokens by log-probability and noise, their log-probabilities, and their noise."""
    values, tokens = scores.whole(row)
    noise = sampler.noise(values, position)
    best = best_places(values + noise, count)
    return tokens[best], values[best], noise[best]


def _article_length(text: str) -> int:
    return len(article[0]) if (article := _LAST_ARTICLE.match(text)) else 0


def _adds_only_space(text: str, old: int) -> bool:
    return not text[old:].strip()


def _is_at_end(text: str) -> bool:
    return sentences.ends_sentence(text.rstrip())


def _is_dangling(plan: Plan, text: str) -> bool:
    return sentences.is_dangling(text, plan.matcher.request.language)


class GuidedRules:
    def __init__(self, table: TokenTable, settings: DecodeSettings, end_tokens: Sequence[int]) -> None:
        self.planner, self.settings, self.end_tokens = Planner(table, BatchStyle(settings)), settings, end_tokens
        self.full_stop = (table.spell(".") or end_tokens)[0]
        self.firsts: Any = None
        self._steps: Any = None

    def admit(self, searches: Ints, tasks: Sequence[Plan]) -> GuidedState:
        return self.planner.admit(searches, tasks)

    def needs(self, states: GuidedState) -> Needs:
        """The extra tokens are a full stop, the end tokens, and the steps towards keywords."""
        self.firsts = self.planner.first_steps(states.match)
        self._steps = self.planner.next_steps(states, self.firsts)
        fixed = np.tile([self.full_stop, *self.end_tokens], (len(states.tokens), 1))
        return Needs(np.concatenate((fixed, self._steps.token), 1), np.ones(len(fixed), bool))

    def candidates(self, beam: Hypotheses, scores: Scores, rows: Ints, samplers: Objects, count: int) -> Candidates:
        """Return the candidates of these rows, with so many tokens of the model's own. A sampler draws those."""
        is_whole, count = len(rows) == len(beam.search), min(count, scores.vocabulary_size)
        beam, steps = (beam, self._steps) if is_whole else (take(beam, rows), take(self._steps, rows))
        match, planner, ends = beam.state.match, self.planner, len(self.end_tokens)
        values, free = scores.ranked(rows, count)
        noise = np.zeros((len(rows), count + steps.token.shape[1]))
        for row in samplers[match.search].nonzero()[0].tolist():
            position = beam.length[row], beam.token[row]
            free[row], values[row], noise[row, :count] = _drawn(
                samplers[match.search[row]], scores, rows[row], position, count
            )
        mask, is_end = planner.mask(beam.state, free, steps), np.isin(free, self.end_tokens)
        mask.is_open[:, :count] &= ~is_end
        extra = scores.extra_logprobs[rows]
        of_steps = extra[:, 1 + ends : 1 + ends + steps.token.shape[1]]

        is_forced = steps.is_first & (of_steps < UNLIKELY / 2)
        may_be_article = (match.last | 32 == ord("a")) | (match.last == ord("n")) | match.after_space
        article = where(may_be_article & is_forced.any(1), _article_length, match.text, otherwise=0)[:, None]
        is_at_start = where(~match.in_word, sentences.is_at_start, match.text, match.chars)[:, None]
        is_misfit = np.where(
            article > 0, (steps.article > 0) & (steps.article != article), is_at_start & steps.is_lower
        )
        of_steps -= _UNGRAMMATICAL * (is_forced & is_misfit)
        # Without this, a model would often put its whole reply in quotes.
        values -= _OPENING_QUOTE * ((match.chars == 0)[:, None] & ~mask.traits["has_word"][:, :count])
        values -= _UNGRAMMATICAL * (match.is_provisional[:, None] & (values < UNLIKELY / 2))

        end, full_stop = np.logaddexp.reduce(extra[:, 1 : 1 + ends], 1), extra[:, 0]
        full_stop_ends = match.last_kind != pieces.DIGIT  # after a digit, a full stop may be a decimal point
        is_phrase = planner.plans.is_phrase[match.search] & full_stop_ends
        is_likely = (end >= LIKELY_END) | ((full_stop >= LIKELY_END) & full_stop_ends)
        return Candidates(
            beam,
            rows,
            np.concatenate((free, steps.token), 1),
            np.concatenate((values, of_steps), 1),
            noise,
            steps,
            mask,
            np.where(is_phrase, np.maximum(end, full_stop), end),
            full_stop,
            is_end[:, 0] | (is_phrase & (free[:, 0] == self.full_stop)),
            is_likely & ~where(is_likely, _is_dangling, planner.plans.plan[match.search], match.text),
            where(~match.in_word, _is_at_end, match.text),
        )

    def apply(self, before: GuidedState, rows: Ints, tokens: Ints) -> tuple[GuidedState, Bools, Floats]:
        """Return the states after these tokens, where they are allowed, and their penalties. `rows` are the step's."""
        return self.planner.advance(before, self.firsts[rows], tokens)

    def _children(self, candidates: Candidates, rows: Ints, columns: Ints) -> Children:
        """Also note in each child's state whether its token was forced, and whether its parent could have ended."""
        parents, tokens, values = take(candidates.beam, rows), *(own[rows, columns] for own in candidates[2:4])
        before = parents.state
        after, allowed, penalty = self.apply(before, candidates.rows[rows], tokens)
        old, match = before.match, after.match
        is_forced = before.is_forced | ((columns >= candidates.free) & (values < UNLIKELY / 2))
        is_space = (match.words == old.words) & ((match.chars == old.chars) | match.after_space)
        is_space &= where(is_space, _adds_only_space, match.text, old.chars)
        is_stop = candidates.could_end[rows] & ~old.after_space & ~candidates.is_at_end[rows]
        stops = before.stops.copy()
        stops[is_stop] += np.fromiter(zip(old.chars[is_stop].tolist(), strict=True), object)
        after = after._replace(
            is_forced=is_forced & (self.planner.keywords_of(match, after.under_way) & match.missing).any(1),
            is_cut_off=np.where(is_space, before.is_cut_off, values + candidates.noise[rows, columns] < LIKELY_END),
            stops=stops,
        )
        score = parents.score + values - penalty
        children = Hypotheses(parents.search, score, parents.length + 1, tokens, candidates.rows[rows], after)
        return Children(children, allowed, penalty, match.identity, allowed & False)

    def best(self, candidates: Candidates, keys: FloatRows, choose: Choose, count: int) -> Hypotheses:
        """Return the children that `choose` takes, given them by key. Most searches need about `count` of them."""

        def choose_distinct(ranked: Ranked, children: Children) -> tuple[Ints, Floats]:
            """A token may be both the model's own and a step towards a keyword, or towards several."""
            kept = groups.is_first(hashes(ranked.row, children.hypotheses.token[ranked.child])).nonzero()[0]
            chosen, floors = choose(take(ranked, kept), children)
            return kept[chosen], floors

        def apply(rows: Ints, columns: Ints) -> Children:
            return self._children(candidates, rows, columns)

        parts, _ = best_first(keys, candidates.beam.search, apply, choose_distinct, count)
        return by_search([part.hypotheses for part in parts])

    def is_cut_off(self, candidates: Candidates, closings: Objects) -> Bools:
        """Return where ending the text here with its closing would stop the model in the middle of it."""
        states, is_unlikely = candidates.beam.state, candidates.end < LIKELY_END
        goes_on = candidates.mask.traits["joins"][:, 0] & (states.match.last == ord("."))  # as after the stop in `2.5`
        is_cut_off = np.where(candidates.is_at_end, states.is_cut_off | (goes_on & is_unlikely), ~candidates.could_end)
        return (is_cut_off | (self.planner.is_out_of_tokens(states) & is_unlikely)) & ~self.has_ending(states, closings)

    def has_ending(self, states: GuidedState, closings: Objects) -> Bools:
        """Return where the text ends in its `ends_with`."""
        return (self.planner.matcher.requests.ending[states.match.search] >= 0) & (closings == "")

    def ending(self, beam: Hypotheses, row: int, closing: str, gain: float, is_cut_off: bool) -> Ending | None:
        """Return a hypothesis finished with `closing`, if it may end so."""
        search, states = int(beam.search[row]), beam.state
        if (text := self.planner.plans.plan[search].finish(states.match.text[row], closing)) is None:
            return None
        finished = FinishedText(text, bool(is_cut_off), int(states.met[row]), states.stops[row])
        return Ending(search, float(beam.score[row] + gain), int(beam.length[row]) + 1, finished, text)

    def kinds(self, states: GuidedState) -> Ints:
        """Return a hash of what each text has achieved and is about to. The beam keeps places for those that differ."""
        match = states.match
        return hashes(match.search, match.missing, self.planner.keywords_of(match, states.under_way), states.met)
