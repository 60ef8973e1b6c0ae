"""`single-pass` and `dba`, under beam search and under banks."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from keystitch.inference.matching.matcher import Matcher, PartialText
from keystitch.inference.search.selection import Banks
from keystitch.text import mentions, scripts, sentences
from support.reference.strings import can_end, style_penalty


class State(NamedTuple):
    match: PartialText
    brackets: str = ""
    written: int = 0
    queue: tuple = ()
    scores_queue: bool = False


class Child(NamedTuple):
    key: float
    score: float
    tokens: tuple
    state: State
    done: bool = False
    is_move: bool = True

    @property
    def identity(self):
        match = self.state.match
        return match.text, match.missing, match.partial, len(self.state.queue), self.done


class Placing(Matcher):
    """A keyword counts only where it was placed or claimed."""

    def _spans(self, state, text):
        return None if state.keyword_end > 0 and mentions.runs_on_after(text, state.keyword_end) else state.spans

    def claim(self, state, index, form):
        start = len(state.text) - len(form)
        if not state.text.endswith(form) or start < state.keyword_end or mentions.runs_on_before(state.text, start):
            return None
        if form in self.request.capitalised and not sentences.is_at_start(state.text, start):
            return None
        return self._with_spans(state, (*state.spans[:index], (start, len(state.text)), *state.spans[index + 1 :]))


class Rules:
    def __init__(self, task, table, single_pass, max_surprise):
        self.task, self.style, self.table = task, task.style, table
        self.single_pass, self.max_surprise = single_pass, max_surprise
        self.matcher, self.tags = Placing(task.matcher.request, task.matcher.keywords), table.vocabulary.tags
        self.needs_end = self.style.whole_sentences and self.matcher.ending is None

    def forms(self, match):
        return [(index, form) for index in self.task.matcher.due(match) for form in self.matcher.keywords[index]]

    def is_preferred(self, before, after, may_repeat=False):
        match, text = after.match, after.match.text
        chars, words, _ = self.matcher.spare(match)
        if text.endswith(" "):
            chars, words = (chars + 1, words) if self.matcher.filler_words(match) else (chars - 1, words - 1)
        if self.needs_end:
            chars -= len(after.brackets) + bool(match.missing or not sentences.may_end(text))
        if min(chars, words) < 0 or (match.is_provisional and not self.task.can_backtrack and text[-1].isalpha()):
            return False
        return (may_repeat or not self.style.repeats(text)) and self.style.opens_well(text, len(before.match.text))

    def invites_glue(self, match):
        is_opened = match.text[-1:] in mentions.OPENERS and match.keyword_end != len(match.text)
        return is_opened or scripts.invites_no_space(match.text)

    def place(self, state, index, form, glued):
        match, matcher = state.match, self.matcher
        if match.text.endswith(" ") or (glued and not self.invites_glue(match) and not scripts.needs_no_space(form)):
            return None
        if not glued and scripts.forbids_space(match.text, form) and not matcher.filler_words(match):
            return None
        after = matcher.write(match, form if glued else " " + form)
        if after is None or (index == matcher.ending and any(matcher.lacking(after))):
            return None
        after = matcher.claim(after, index, form)
        after = after and State(after, state.brackets, state.written)
        return after if after and self.is_preferred(state, after, not self.style.is_strict) else None

    def word_penalty(self, state):
        match, spare = state.match, self.matcher.spare(state.match)
        if self.matcher.filler_words(match) or self.matcher.lacking(match).chars:
            return 0
        words = min(spare.words, (spare.chars - 1) / 6.2, (self.task.budget - state.written) * 0.7)
        return 3 * min(max(1 - words / (4 + len(match.missing)), 0), 1)

    def write(self, state, token):
        """The state after a token of the model's own, and its penalty."""
        text, (piece, partial) = state.match.text, self.table.piece(state.match.partial, token)
        if not (piece or partial) or "\n" in piece or (text.endswith(" ") and piece.startswith(" ")):
            return None
        brackets = sentences.unclosed(piece, state.brackets) if self.style.whole_sentences else ""
        if brackets is None or (match := self.matcher.write(state.match, piece, partial)) is None:
            return None
        after, adds_word = State(match, brackets, state.written + 1), match.words > state.match.words
        if piece and (self.style.overpunctuates(match.text) or not self.is_preferred(state, after)):
            return None
        if not adds_word and self.matcher.filler_words(match) > max(self.task.budget - after.written, 0):
            return None
        for index, form in () if partial else self.forms(match):
            if claimed := self.matcher.claim(match, index, form):
                return after._replace(match=claimed), -self.task.credit
        return after, self.word_penalty(state) * adds_word + style_penalty(self.style, match.text, len(text))

    def children(self, parent, values):
        """Every candidate that is allowed. `values` are the next token's log-probabilities."""
        state, matcher, task = parent.state, self.matcher, self.task
        match, eos = state.match, self.tags["eos"]

        def child(gain, token, after, penalty=0.0, ranked=0.0, **flags):
            score = parent.score + gain - penalty
            return Child(min(score, parent.score + gain - ranked), score, (*parent.tokens, token), after, **flags)

        if state.queue:
            gain = max(values[state.queue[0]], -5 if self.single_pass else -math.inf) * state.scores_queue
            yield child(gain, state.queue[0], state._replace(queue=state.queue[1:]))
            return
        is_full = task.matcher.opening in match.missing or (matcher.ending is not None and not match.missing)
        is_full |= matcher.room(match).chars - matcher.keyword_size(match).chars + (not match.text) <= 0
        free = -math.inf if is_full or state.written >= task.budget + 12 else -30 * (state.written >= task.budget)
        gains, whole, moved = values + free, set(), set()
        if match.missing and not match.partial:
            forms = self.forms(match)
            glues = match.text and (self.invites_glue(match) or any(scripts.needs_no_space(one) for _, one in forms))
            ways = [(*one, glued) for one in forms for glued in ((False, True) if glues else (False,))]
            spelt = [self.table.encode(form if glued else " " + form) for _, form, glued in ways]
            whole = set() if match.text.endswith(" ") else {tokens[0] for tokens in spelt if len(tokens) == 1}
            shift = 0.0
            if self.single_pass:
                moved = {tokens[0] for tokens in spelt}
                mark, fit = -np.logaddexp(0, -values[self.tags["end"]]), np.logaddexp.reduce(values[list(moved)])
                shift = mark + max(fit - mark, -self.max_surprise) - fit
                gains[list(moved)] += math.log(max(1 - math.exp(min(mark - fit, 0)), 0.02))
            for (index, form, glued), tokens in zip(ways, spelt, strict=True):
                if after := self.place(state, index, form, glued):
                    scores_queue = not self.single_pass or len(matcher.keywords[index]) > 1
                    after = after._replace(queue=tokens[1:], scores_queue=scores_queue)
                    yield child(values[tokens[0]] + shift + task.credit, tokens[0], after)
        elif not match.partial:
            is_whole = not state.brackets and sentences.may_end(match.text)
            if (is_whole or not self.needs_end) and can_end(matcher, match):
                shortfall = self.style.settings.shortfall_penalty * max(task.wanted_words - match.words, 0)
                yield child(values[eos], eos, state, shortfall, done=True)
            lacking = matcher.lacking(match)
            if (lacking.sentences or lacking.chars) and sentences.ends_sentence(match.text):
                gains -= math.log(max(-math.expm1(values[eos]), 1e-6))
        for token, gain in enumerate(gains):
            if gain > -math.inf and token not in whole and (written := self.write(state, token)):
                ranked = self.word_penalty(state) * (token not in moved and self.table.starts_word[token])
                yield child(gain, token, *written, ranked, is_move=token in moved)

    def bank(self, state):
        if self.single_pass:
            return -len(state.match.missing)
        missing = (self.matcher.keywords[index][0] for index in state.match.missing)
        return -sum(len(self.table.encode(" " + form)) for form in missing) - len(state.queue)


def distinct(children, by="key"):
    best = {}
    for child in sorted(children, key=lambda child: -getattr(child, by)):
        best.setdefault(child.identity, child)
    return list(best.values())


def by_rank(families, selector):
    chosen, best = [], -math.inf
    for rank, child in enumerate(distinct(itertools.chain(*families))):
        if child.key < best - selector.margin or sum(not one.done for one in chosen) == selector.width:
            break
        best = max(best, child.score)
        chosen += [child] * (not child.done or rank < selector.width)
    return chosen


def by_bank(families, selector, bank):
    listed = distinct(itertools.chain(*families))[: selector.width]
    for family in families:
        listed += [*distinct(family)[:1], *(child for child in family if child.is_move and not child.done)]
    listed = distinct(listed, "score")
    alive, banks = [child for child in listed if not child.done], {}
    for child in alive:
        if all(one.score - selector.margin <= child.score for one in alive if bank(one.state) >= bank(child.state)):
            banks.setdefault(bank(child.state), []).append(child)
    turns = itertools.chain(*itertools.zip_longest(*(banks[level] for level in sorted(banks, reverse=True))))
    return [child for child in listed if child.done] + list(filter(None, turns))[: selector.width]


def search(search, table, predict, single_pass):
    """The finished texts and their scores, best first. `predict` gives the log-probabilities after some tokens."""
    selector, is_banked = search.selector, isinstance(search.selector, Banks)
    rules = Rules(search.task, table, single_pass, math.inf if is_banked else 5)
    beam, finished = [Child(0, -search.total_credit, (), State(rules.matcher.start))], []
    while beam:
        families = [
            list(rules.children(one, predict((*search.prompt, search.first_token, *one.tokens)))) for one in beam
        ]
        chosen = by_bank(families, selector, rules.bank) if is_banked else by_rank(families, selector)
        finished += [child for child in chosen if child.done]
        rate = max((one.score / len(one.tokens) for one in finished), default=-math.inf)
        beam = [child for child in chosen if not child.done]
        if len(distinct(finished)) >= selector.width and all(
            one.score <= max(x.score for x in finished) for one in beam
        ):
            break
        beam = [one for one in beam if one.score > rate * len(one.tokens) - search.margin]
    results = [(one.state.match.text, one.score / len(one.tokens) ** search.length_penalty) for one in finished]
    return sorted(results, key=lambda result: -result[1])
