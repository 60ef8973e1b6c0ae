"""The two searches of `guided`, without sampling."""

import math
import unicodedata
from typing import NamedTuple

import numpy as np
import regex

from keystitch.inference.matching import paths, planner
from keystitch.inference.matching.columns import unstack
from keystitch.inference.matching.matcher import PartialText
from keystitch.inference.methods.greedy_pass import Draft
from keystitch.inference.methods.guided_rules import TOP_TOKENS
from keystitch.inference.methods.rules import FinishedText
from keystitch.inference.search.cohorts import Finished
from keystitch.text import mentions, scripts, sentences
from support.reference.strings import accept, can_end, style_penalty


class State(NamedTuple):
    match: PartialText
    score: float = 0.0
    tokens: tuple = ()
    under_way: tuple = ()
    is_forced: bool = False
    is_cut_off: bool = False
    stops: tuple = ()


class Guide:
    def __init__(self, search, table, predict, end_tokens):
        self.search, self.table, self.predict, self.end_tokens = search, table, predict, end_tokens
        self.plan = plan = search.task
        self.matcher, self.style, self.request = plan.matcher, plan.style, plan.matcher.request
        self.steps = unstack(plan.steps._make(np.array(column) for column in plan.steps))
        self.sizes = [
            (*size[:2], tokens) for size, tokens in zip(self.matcher.sizes, plan.keyword_tokens(), strict=True)
        ]
        start = self.matcher.write(self.matcher.start, self.request.starts_with or "")
        self.start = State(start, under_way=tuple(np.flatnonzero(plan.begun())))

    def firsts(self, match):
        matcher, last = self.matcher, match.text[-1:]
        due = [] if match.partial else list(matcher.due(match))
        if due == [matcher.ending] and (ended := matcher.write(match, f" {self.request.ends_with}")):
            due = [] if any(matcher.lacking(ended)) else due
        may_glue = not last.strip() or last in mentions.OPENERS or last in "’*" or scripts.needs_no_space(last)
        obstacles = paths.NO_GAP * last.isspace() + paths.NO_GLUE * (not may_glue)
        obstacles += paths.IS_SOLID * (scripts.forbids_space(last, last) and not matcher.lacking(match).words)
        obstacles += paths.IN_SENTENCE * (not sentences.is_at_start(match.text, len(match.text)))
        return [
            at
            for at, step in enumerate(self.steps)
            if step.is_first and step.keyword in due and not step.obstacles & obstacles
        ]

    def advance(self, state, token):
        """The match after a token, the steps under way and the penalty, or None."""
        if (match := accept(self.matcher, state.match, self.table.spellings[token])) is None:
            return None
        before, text, style = state.match.text, match.text, self.style
        taken = [at for at in (*state.under_way, *self.firsts(state.match)) if self.steps[at].token == token]
        is_bad = planner._BAD_SPACE.match(text) or text[:1].isspace() or not unicodedata.is_normalized("NFC", text)
        is_bad = is_bad or (
            style.is_strict and (style.overpunctuates(text) or style.repeats(text) or style.stutters(text))
        )
        doubles = any(self.steps[at].is_first and planner._doubles(before, self.steps[at].form) for at in taken)
        if not style.opens_well(text, len(before)) or (is_bad and not taken) or (doubles and style.is_strict):
            return None
        under_way = tuple(at + 1 for at in taken if self.steps[at].tokens_left)
        penalty = style.sameness(text) if taken else style_penalty(style, text, len(before))
        if not under_way and match.keyword_end != len(text):
            penalty += 5 * self.plan.is_out_of_turn(text, [not span for span in match.spans])
        return match, under_way, penalty * (text != before)


class Choice:
    """One token that a hypothesis could take, as the model's own or as a `step` towards a keyword."""

    def __init__(self, view, token, step=None):
        guide, state, text = view.guide, view.state, view.state.match.text
        self.view, self.token, self.step, self.value = view, token, step, view.values[token]
        self.traits = traits = guide.table[np.array([token])][0]
        is_word_end = state.match.keyword_end == len(text) and mentions.WORD_CHARACTER.match(text[-1:])
        ends = [span and span[1] for span in state.match.spans]
        self.undone = ends.index(len(text)) if is_word_end and traits["joins"] else None
        self.is_open, self.has_room = bool(step) or self._is_open(), self._has_room()
        if step and step.is_first and self.value < -2:
            article = regex.search(r"(?<![\w'’-])[Aa]n?$", text)
            is_lower = step.is_lower and sentences.is_at_start(text, len(text))
            self.value -= 8 * (step.article not in (0, len(article[0])) if article else is_lower)
        elif not step:
            self.value -= 3 * (not text and not traits["has_word"])
            self.value -= 8 * (state.match.is_provisional and self.value < -2)

    def _is_open(self):
        guide, state, traits = self.view.guide, self.view.state, self.traits
        is_last = guide.matcher.room(state.match).sentences <= 0 or guide.style.one_sentence
        if traits["ends_sentence"] and is_last and not self.view.is_complete and not state.match.text[-1:].isdigit():
            return False
        fits_bytes = traits["is_plain"] and traits["is_continuation"] == bool(state.match.partial)
        return fits_bytes and not state.is_forced and self.token not in guide.end_tokens

    def _has_room(self):
        guide, state, step, traits = self.view.guide, self.view.state, self.step, self.traits
        match, matcher, text, opens = state.match, guide.matcher, state.match.text, guide.plan.opens_sentence
        room, lacking, used = matcher.room(match), matcher.lacking(match), len(state.tokens)
        if not step and (traits["has_word"] or traits["has_gap"]):
            if guide.style.one_sentence and sentences.starts_another(f"{text} The", len(text)):
                return False
            is_lower = traits["has_word"] and not traits["opens_sentence"]
            if room.sentences <= 0 and opens(text) and (not is_lower or opens(text, "the")):
                return False
        words = max(traits["words"] - bool(text[-1:].strip() and not traits["has_gap"]), 0)
        chars = (step.chars if step else traits["chars"] + bool(match.partial)) - (traits["has_gap"] and not text)
        now = sum((np.array(guide.sizes[index]) for index in match.missing), np.zeros(3))
        needed = now + (0 if self.undone is None else guide.sizes[self.undone])
        if step:
            needed += np.subtract((step.chars_left, step.words_left, step.tokens_left), guide.sizes[step.keyword])
        needed = needed.clip(0)
        needed += max(lacking.words - words - needed[1], 0) * np.array((2, 1, 1))
        begun = [one for at in state.under_way if (one := guide.steps[at]).keyword in match.missing]
        to_go = now[2] + matcher.filler_words(match)
        to_go -= max((guide.sizes[one.keyword][2] - one.tokens_left - 1 for one in begun), default=0)
        if lacking.sentences:
            marks, advances = (
                2 * lacking.sentences - opens(text),
                traits["opens_sentence" if opens(text) else "ends_sentence"],
            )
            needed[2], to_go = needed[2] + marks - advances, to_go + marks
            has_reserve = chars + needed[0] + 4 * marks <= room.chars and words + lacking.sentences <= room.words
            if not (advances or step or has_reserve):
                return False
        if guide.style.whole_sentences and matcher.ending is None:
            needed[0] += needed[0] > 0 or not traits["ends_sentence"]
        has_tokens = used + 1 + needed[2] <= guide.plan.budget or (needed[2] < to_go and used < guide.plan.budget + 12)
        return chars + needed[0] <= room.chars and words + needed[1] <= room.words and has_tokens

    def child(self):
        view, state, text = self.view, self.view.state, self.view.state.match.text
        if not (self.is_open and self.has_room) or not (advanced := view.guide.advance(state, self.token)):
            return None
        match, under_way, self.penalty = advanced
        is_forced = state.is_forced or (self.step and self.value < -2)
        is_stop = view.could_end and not text[-1:].isspace() and not sentences.ends_sentence(text)
        return State(
            match,
            state.score + self.value - self.penalty,
            (*state.tokens, self.token),
            under_way,
            bool(is_forced) and any(view.guide.steps[at].keyword in match.missing for at in under_way),
            self.value < -2.5 if match.text[len(text) :].strip() else state.is_cut_off,
            (*state.stops, len(text)) if is_stop else state.stops,
        )


class View:
    """A hypothesis with the model's scores for its next token."""

    def __init__(self, guide, state, count=TOP_TOKENS):
        self.guide, self.state, match, text = guide, state, state.match, state.match.text
        self.values = values = guide.predict((*guide.search.prompt, guide.search.first_token, *state.tokens))
        self.is_complete = not match.missing and not any(guide.matcher.lacking(match))
        begun = {guide.steps[at].keyword for at in state.under_way}
        firsts = [at for at in guide.firsts(match) if guide.steps[at].keyword not in begun and not state.is_forced]
        self.own = [Choice(self, token) for token in np.argsort(-values)[:count].tolist()]
        self.steps = [Choice(self, guide.steps[at].token, guide.steps[at]) for at in (*state.under_way, *firsts)]
        [stop], top = guide.table.spell("."), self.own[0]
        self.end, self.full_stop = np.logaddexp.reduce(values[list(guide.end_tokens)]), values[stop]
        is_likely = self.end >= -2.5 or (self.full_stop >= -2.5 and not text[-1:].isdigit())
        self.could_end = is_likely and not sentences.is_dangling(text)
        self.wants_to_end, self.is_over_budget = top.token in guide.end_tokens, top.is_open and not top.has_room
        self.is_at_end, self.is_out_of_tokens = (
            sentences.ends_sentence(text.rstrip()),
            len(state.tokens) >= guide.plan.budget - 1,
        )
        may_close = not match.partial and set(match.missing) <= {guide.matcher.ending}
        self.closing = guide.plan.closing(text) if may_close else None
        self.has_ending = guide.matcher.ending is not None and self.closing == ""

    @property
    def is_cut_off(self):
        if self.has_ending or (self.is_out_of_tokens and self.end < -2.5):
            return not self.has_ending
        goes_on = self.own[0].traits["joins"] and self.state.match.text.endswith(".") and self.end < -2.5
        return bool(self.state.is_cut_off or goes_on if self.is_at_end else not self.could_end)

    def finished(self, gain):
        matcher, state = self.guide.matcher, self.state
        match = matcher.write(matcher.start, state.match.text.rstrip() + self.closing)
        if not match or not can_end(matcher, match):
            return None
        value, length = state.score + gain, len(state.tokens) + 1
        text = FinishedText(match.text, self.is_cut_off, 0, state.stops)
        return Finished(value / length**self.guide.search.length_penalty, value, length, text)


def ranked(keyed):
    """The children of these keys and choices, best first. Each hypothesis takes a token once."""
    best = {}
    for key, choice in sorted(keyed, key=lambda pair: -pair[0]):
        if (place := (id(choice.view), choice.token)) not in best and (child := choice.child()):
            best[place] = key - choice.penalty, child
    return sorted(best.values(), key=lambda pair: -pair[0])


def greedy(guide):
    beam, last_end, fits = [guide.start], None, np.full(len(guide.sizes), -math.inf)
    while True:
        views = [View(guide, state) for state in beam]
        view = min(views, key=lambda one: one.state.match.is_provisional)
        match = view.state.match
        for choice in (one for one in view.steps if one.step.is_first and one.step.share):
            fits[choice.step.keyword] = max(fits[choice.step.keyword], choice.value)
        guide.search.selector.draft = Draft(match.text, match.words, len(match.missing), view.is_out_of_tokens, fits)
        is_final, is_bounded = view.wants_to_end or view.has_ending, min(guide.request.most) < math.inf
        may_end = view.closing is not None and (is_final or view.is_at_end or (view.could_end and is_bounded))
        if may_end and (finished := view.finished(max(view.end, -1.5))):
            if is_final:
                return [finished]
            last_end = finished
        beam = []
        if not view.is_over_budget and not (
            view.wants_to_end and match.missing and not guide.matcher.lacking(match).words
        ):
            choices = [
                one for view in views for one in (*view.own, *view.steps) if not (one.step and one.step.is_first)
            ]
            for _, child in ranked((one.view.state.score + one.value + 3 * bool(one.step), one) for one in choices):
                beam.append(child)
                if not child.match.is_provisional:
                    break
        if not beam:
            text = last_end and last_end.state._replace(is_cut_off=last_end.state.is_cut_off or view.is_out_of_tokens)
            return [last_end._replace(state=text)] if last_end else []


def keys(view, course, credits):
    guide, match, choices = view.guide, view.state.match, [*view.own, *view.steps]
    own = {choice.token: choice for choice in view.own}
    a, an = (own.get(guide.table.spell(word)[-1]) for word in (" a", " an"))
    if course.keywords < 9 and a and an and any(one.step.article == 2 for one in view.steps):
        an.value = max(an.value, a.value - 1)
    if (
        set(match.missing) - {guide.matcher.ending}
        and guide.plan.count_sentences(match.text) >= course.expected_sentences
    ):
        for choice in view.own:
            choice.value -= 4 * choice.traits["ends_sentence"]
    is_after_keyword = match.keyword_end > 0 and regex.fullmatch(r"[\W_]*(?:and)?", match.text[match.keyword_end :])
    if is_after_keyword and (course.keywords >= 9 or guide.matcher.ordered):
        for choice in choices:
            choice.value -= 6 * any(one.step.is_first and one.token == choice.token for one in view.steps)
    if guide.style.is_strict and view.is_complete and view.wants_to_end and view.closing is not None:
        return
    is_picky = guide.style.is_strict and view.is_complete and view.is_over_budget
    for choice in choices:
        key = view.state.score + choice.value - sum(credits[index] for index in match.missing)
        key += credits[choice.step.keyword] * choice.step.share if choice.step else 0
        if not is_picky or choice.value > (-2.5 if guide.style.settings.verify else -4):
            yield key - (0 if choice.undone is None else credits[choice.undone]), choice


def next_beam(views, course, best):
    leader, guide, count = views[0].state.match, views[0].guide, course.keywords
    progress, missing = leader.words / course.expected_words, len(leader.missing)
    pressure = 3 * max(-math.log2(max(1 - progress, 0.02) * count / max(missing, 1) or 1), 0)
    paced = max(3 + 1.5 * (min(progress + 0.05, 1) * count - (count - missing)) + pressure, 0)
    credits = [credit + pressure if count < 9 else paced for credit in course.credits]
    chosen, passed_over, provisional, kinds, texts, floor = [], [], [], set(), set(), -math.inf
    for key, child in ranked(pair for view in views for pair in keys(view, course, credits)):
        match = child.match
        if key < floor or len(chosen) == course.width or len(passed_over) == 2 * course.width:
            break
        if (child.score - 1.5 * len(match.missing)) / (len(child.tokens) + 6) ** guide.search.length_penalty < best:
            floor = max(floor, key - 6)
        elif (match.text, match.partial) not in texts:
            texts.add((match.text, match.partial))
            if match.is_provisional and not child.under_way:
                provisional.append(child)
                continue
            floor, kind = (
                max(floor, key - course.margin),
                (match.missing, frozenset(guide.steps[at].keyword for at in child.under_way)),
            )
            (chosen if 2 * len(chosen) < course.width or kind not in kinds else passed_over).append(child)
            kinds.add(kind)
    return (chosen + passed_over)[: course.width], provisional[:1]


def steered(guide):
    course, beam, finished, kept = guide.search.selector.course(), [guide.start], [], []
    while beam:
        views = [View(guide, state) for state in beam]
        for view in (view for view in views if view.closing is not None):
            gain, is_late = view.end, view.is_over_budget or view.state.match.words >= course.most_words / 2
            if view.has_ending or is_late:
                gain = 0 if view.has_ending else max(gain, -1.5 + 2 * view.full_stop * (not view.is_at_end))
            if guide.style.settings.verify and view.is_cut_off:
                if (view.is_over_budget or view.wants_to_end) and not kept:
                    finished += filter(None, [view.finished(gain - 50)])
            elif (one := view.finished(gain)) and (len(kept) < 4 or one.score > kept[-1]):
                finished, kept = [*finished, one], sorted([*kept, one.score], reverse=True)[:4]
        sure, provisional = next_beam(views, course, max(kept, default=-math.inf))
        if not sure and not finished:
            sure, provisional = next_beam([View(guide, state, None) for state in beam], course, -math.inf)
        beam, best = sure + provisional, max((one.log_probability for one in finished), default=-math.inf)
        if len({one.state.text for one in finished}) >= course.width and all(state.score <= best for state in beam):
            break
    return sorted(finished, key=lambda one: -one.score)
