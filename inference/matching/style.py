"""What a search prefers among legal texts, by the decode settings. Every method writes under these rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

from keystitch.config.generate import DecodeSettings
from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.inference.matching import pieces
from keystitch.inference.matching.batch import Texts, Written
from keystitch.inference.matching.columns import Bools, Floats, Ints, Objects, put, stack, where
from keystitch.requests.request import Request
from keystitch.text import mentions, phrases, sentences

_MARK = r"[^\p{L}\p{N}\p{M} ]"
_LAST_WORD = regex.compile(r"(?r)(?<![\p{L}\p{M}])[\p{L}\p{M}]{4,}$")
_WORDS = regex.compile(r"[\p{L}\p{N}\p{M}]+")
#: Words that agree this far count as one, or else a model writes `Australian` and then needs `Australia` too.
_STEM_LETTERS = 6
_PAIR_CHARS = 48
#: A request for more words than this may take several sentences, whatever `one_sentence` says.
_LONG_SENTENCE_WORDS = 40
_STUTTER_WORDS, _STUTTER_CHARS = 8, 160


def _word_pairs(text: str) -> list[tuple[str, str]]:
    """Return each word with the one before it, which is empty for the first."""
    words = _WORDS.findall(text.lower())
    return list(zip(["", *words], words, strict=False))


class Style:
    def __init__(
        self, request: Request, settings: DecodeSettings, earlier: Sequence[str] = (), *, is_strict: bool = True
    ) -> None:
        """`earlier` are texts that the next is to differ from. A last try is not strict, and may write fragments."""
        self.settings, self.is_strict = settings, is_strict
        self.whole_sentences = is_strict and settings.whole_sentences and not request.is_phrase
        is_long = max(request.least.words, request.least.chars / CHARS_PER_WORD) > _LONG_SENTENCE_WORDS
        self.one_sentence = is_strict and settings.one_sentence and not is_long and request.least.sentences < 2
        self.needs_capital = is_strict and settings.whole_sentences and not request.starts_with
        self.may_go_on = not self.one_sentence or bool(request.ends_with)
        self._discouraged = phrases.of(settings.discourage) if settings.discourage else None
        marks = settings.max_marks
        self._too_many_marks = marks and regex.compile(rf"(?r)(?:{_MARK} ?){{{marks + 1}}}$")
        words = [word for choices in request.keywords for word in choices]
        self._keyword_stems = {word[:_STEM_LETTERS] for word in " ".join(words).lower().split()}
        self.earlier_pairs = {pair for text in earlier for pair in _word_pairs(text)}
        for phrase in (*words, request.ends_with or "") if earlier else ():  # which the text needs
            self.earlier_pairs.difference_update(_word_pairs(phrase)[1:])

    def opens_well(self, text: str, old: int) -> bool:
        """Return whether `text[old:]` opens the text as a sentence, where it must, and opens no unwanted second one."""
        if not old:
            return not (self.needs_capital and text) or sentences.starts_sentence(text)
        return self.may_go_on or not sentences.starts_another(text, old)

    def overpunctuates(self, text: str) -> bool:
        """Return whether `text` ends in more than `max_marks` marks."""
        return bool(self._too_many_marks and self._too_many_marks.match(text))

    def repeats(self, text: str) -> bool:
        """Return whether `text` ends in a run of `no_repeat_words` words that it already has."""
        size, padded = self.settings.no_repeat_words, " " + text.lower()
        if not size or padded.find(padded[-size - 1 :], 0, -1) < 0:  # most texts end in characters that are new
            return False
        parts = text.rsplit(" ", size)
        if len(parts) <= size or not parts[-1]:
            return False
        run = " " + text[len(parts[0]) + 1 :].lower()
        start = padded.find(run)
        while start + len(run) < len(padded):  # the last match is the run itself
            if not padded[start + len(run)].isalnum():
                return True
            start = padded.find(run, start + 1)
        return False

    def stutters(self, text: str) -> bool:
        """Return whether `text` ends in a long word for the third time in a few, as in a loop that varies."""
        if not self.settings.no_repeat_words or not (match := _LAST_WORD.match(text)):
            return False
        last, recent = match[0].lower(), text[-_STUTTER_CHARS:].lower()
        return recent.count(last) > 2 and sum(word.startswith(last) for word in recent.split()[-_STUTTER_WORDS:]) > 2

    def discouragement(self, text: str, old: int) -> float:
        """Return the nats charged for the discouraged phrases that end after `old`."""
        if not self._discouraged:
            return 0.0
        matches = self._discouraged.spans(text, self._discouraged.lookback(text, old))
        return self.settings.discourage_penalty * sum(end > old for _, end in matches)

    def repetition(self, text: str) -> float:
        """Return the nats charged for ending in a long word that the text or a keyword already has."""
        if not self.settings.repetition_penalty or not (match := _LAST_WORD.match(text)):
            return 0.0
        word, before = match[0].lower(), text[: match.start()].lower()
        has_word = word[:_STEM_LETTERS] in self._keyword_stems or (
            word in before and any(mentions.occurrences(before, word))
        )
        return self.settings.repetition_penalty * has_word

    def sameness(self, text: str) -> float:
        """Return the nats charged for ending in a pair of words that an earlier text has."""
        if not self.earlier_pairs or not text[-1:].isalnum():
            return 0.0
        return self.settings.diversity * (_word_pairs(text[-_PAIR_CHARS:])[-1] in self.earlier_pairs)


class Styles(NamedTuple):
    style: Objects
    is_strict: Bools
    whole_sentences: Bools
    one_sentence: Bools
    needs_capital: Bools
    may_go_on: Bools
    has_earlier: Bools


class BatchStyle:
    """`Style` for a whole batch. Each method looks only at the flagged texts, and reads those that its rule may hit."""

    def __init__(self, settings: DecodeSettings) -> None:
        self.settings = settings
        self.styles: Any = None

    def admit(self, searches: Ints, styles: Sequence[Style]) -> None:
        entries = [
            Styles(
                one,
                one.is_strict,
                one.whole_sentences,
                one.one_sentence,
                one.needs_capital,
                one.may_go_on,
                bool(one.earlier_pairs),
            )
            for one in styles
        ]
        self.styles = put(self.styles, searches, stack(entries))

    def opens_badly(self, before: Texts, after: Texts, flags: Bools) -> Bools:
        styles, search = self.styles, before.search
        is_edge = np.where(before.chars == 0, styles.needs_capital[search], ~styles.may_go_on[search] & ~before.in_word)
        return ~where(flags & is_edge, Style.opens_well, styles.style[search], after.text, before.chars, otherwise=True)

    def overpunctuates(self, texts: Texts, flags: Bools) -> Bools:
        flags = flags & ~texts.in_word & bool(self.settings.max_marks)
        return where(flags, Style.overpunctuates, self.styles.style[texts.search], texts.text)

    def repeats(self, texts: Texts, flags: Bools) -> Bools:
        size = self.settings.no_repeat_words
        flags = flags & (texts.chars > size) & (size > 0)
        return where(flags, Style.repeats, self.styles.style[texts.search], texts.text)

    def stutters(self, texts: Texts, flags: Bools) -> Bools:
        return where(flags & (texts.words > 2), Style.stutters, self.styles.style[texts.search], texts.text)

    def sameness(self, texts: Texts, flags: Bools) -> Floats:
        flags = flags & self.styles.has_earlier[texts.search]
        return where(flags, Style.sameness, self.styles.style[texts.search], texts.text, otherwise=0.0)

    def penalty(self, before: Texts, written: Written, flags: Bools) -> Floats:
        """Return the nats charged for the pieces that the model has just written."""
        after, settings, traits = written.texts, self.settings, written.traits
        penalty, styles = settings.figure_penalty * traits["figures"] * flags, self.styles.style[after.search]
        if settings.discourage:
            listed = np.full(len(flags), pieces.phrase_tails(phrases.of(settings.discourage)))
            may_end = pieces.may_end_phrase(flags, listed, after.tail, after.hides_letters, traits)
            penalty += where(may_end, Style.discouragement, styles, after.text, before.chars, otherwise=0.0)
        if settings.repetition_penalty:
            penalty += where(flags, Style.repetition, styles, after.text, otherwise=0.0)
        return penalty + self.sameness(after, flags)
