"""The rules that decode settings add to a request's own, on plain strings. Every method writes under them."""

from collections.abc import Sequence

import regex

from keystitch.config.generate import DecodeSettings
from keystitch.text import guarantee, numbers, phrases
from keystitch.text.request import Request

_MARK = r"[^\p{L}\p{N}\p{M} ]"
_LAST_WORD = regex.compile(r"(?r)(?<![\p{L}\p{M}])[\p{L}\p{M}]{4,}$")
_WORDS = regex.compile(r"[\p{L}\p{N}\p{M}]+")
#: Words that agree this far count as one, or else a model writes `Australian` and then needs `Australia` too.
_STEM_LETTERS = 6
_PAIR_CHARS = 48
_STUTTER_WORDS, _STUTTER_CHARS = 8, 160


def _word_pairs(text: str) -> list[tuple[str, str]]:
    """The first word is paired with nothing."""
    words = _WORDS.findall(text.lower())
    return list(zip(["", *words], words, strict=False))


class Style:
    """`earlier` are the texts that the request already has, and from which the next is to differ."""

    def __init__(self, request: Request, settings: DecodeSettings, earlier: Sequence[str] = ()) -> None:
        self.settings, self.numbers = settings, request.numbers
        self._discouraged = phrases.of(settings.discourage) if settings.discourage else None
        marks = settings.max_marks
        self._too_many_marks = marks and regex.compile(rf"(?r)(?:{_MARK} ?){{{marks + 1}}}$")
        words = [word for choices in request.keywords for word in choices]
        self._keyword_stems = {word[:_STEM_LETTERS] for word in " ".join(words).lower().split()}
        needed = {pair for phrase in (*words, request.ends_with or "") for pair in _word_pairs(phrase)[1:]}
        self._earlier_pairs = {pair for text in earlier for pair in _word_pairs(text)} - needed

    def allows(self, text: str, piece: str) -> bool:
        """Of a `piece` of the model's own, in which `text` ends."""
        if self.settings.no_figures and guarantee.FIGURE.search(piece):
            return False
        return not (self._too_many_marks and self._too_many_marks.match(text))

    def is_grounded(self, text: str, *, is_finished: bool) -> bool:
        if self.numbers is None:
            return True
        return not numbers.invented(text, self.numbers) if is_finished else numbers.may_go_on(text, self.numbers)

    def repeats(self, text: str) -> bool:
        """Whether `text` ends in a run of `no_repeat_words` words that it already has."""
        size = self.settings.no_repeat_words
        parts = text.rsplit(" ", size)
        if not size or len(parts) <= size or not parts[-1]:
            return False
        padded, run = " " + text.lower(), " " + text[len(parts[0]) + 1 :].lower()
        start = padded.find(run)
        while start + len(run) < len(padded):  # the last match is the run itself
            if not padded[start + len(run)].isalnum():
                return True
            start = padded.find(run, start + 1)
        return False

    def stutters(self, text: str) -> bool:
        """Whether `text` ends in a longer word for the third time in a few. A loop that varies escapes `repeats`."""
        if not self.settings.no_repeat_words or not (match := _LAST_WORD.match(text)):
            return False
        recent = text[-_STUTTER_CHARS:].lower().split()[-_STUTTER_WORDS:]
        return sum(word.startswith(match[0].lower()) for word in recent) > 2

    def penalty(self, text: str, old: int) -> float:
        """Nats for what the model has written from `old` on."""
        settings, penalty = self.settings, 0.0
        if settings.figure_penalty:
            penalty += settings.figure_penalty * len(guarantee.FIGURE.findall(text, old))
        if self._discouraged:
            matches = self._discouraged.spans(text, max(0, old - self._discouraged.reach))
            penalty += settings.discourage_penalty * sum(end > old for _, end in matches)
        if settings.repetition_penalty and (match := _LAST_WORD.match(text)):
            word = match[0].lower()
            earlier = guarantee.occurrences(text[: match.start()].lower(), word)
            penalty += settings.repetition_penalty * (word[:_STEM_LETTERS] in self._keyword_stems or any(earlier))
        return penalty + self.sameness(text)

    def sameness(self, text: str) -> float:
        """Nats for ending in a pair of words that an earlier text has."""
        if not self._earlier_pairs or not text[-1:].isalnum():
            return 0.0
        return self.settings.diversity * (_word_pairs(text[-_PAIR_CHARS:])[-1] in self._earlier_pairs)
