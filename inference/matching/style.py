"""What a search prefers among legal texts, by the decode settings. Every method writes under these rules."""

from collections.abc import Sequence

import regex

from keystitch.config.generate import DecodeSettings
from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.constraints.figures import FIGURE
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
        self._needs_capital = is_strict and settings.whole_sentences and not request.starts_with
        self._may_go_on = not self.one_sentence or bool(request.ends_with)
        self._discouraged = phrases.of(settings.discourage) if settings.discourage else None
        marks = settings.max_marks
        self._too_many_marks = marks and regex.compile(rf"(?r)(?:{_MARK} ?){{{marks + 1}}}$")
        words = [word for choices in request.keywords for word in choices]
        self._keyword_stems = {word[:_STEM_LETTERS] for word in " ".join(words).lower().split()}
        needed = {pair for phrase in (*words, request.ends_with or "") for pair in _word_pairs(phrase)[1:]}
        self._earlier_pairs = {pair for text in earlier for pair in _word_pairs(text)} - needed

    def opens_well(self, text: str, old: int) -> bool:
        """Return whether `text[old:]` opens the text as a sentence, where it must, and opens no unwanted second one."""
        if not old:
            return not (self._needs_capital and text) or sentences.starts_sentence(text)
        return self._may_go_on or not sentences.starts_another(text, old)

    def overpunctuates(self, text: str) -> bool:
        """Return whether `text` ends in more than `max_marks` marks."""
        return bool(self._too_many_marks and self._too_many_marks.match(text))

    def repeats(self, text: str) -> bool:
        """Return whether `text` ends in a run of `no_repeat_words` words that it already has."""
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
        """Return whether `text` ends in a long word for the third time in a few, as in a loop that varies."""
        if not self.settings.no_repeat_words or not (match := _LAST_WORD.match(text)):
            return False
        recent = text[-_STUTTER_CHARS:].lower().split()[-_STUTTER_WORDS:]
        return sum(word.startswith(match[0].lower()) for word in recent) > 2

    def penalty(self, text: str, old: int) -> float:
        """Return the nats charged for what the model has written from `old` on."""
        settings, penalty = self.settings, 0.0
        if settings.figure_penalty:
            penalty += settings.figure_penalty * len(FIGURE.findall(text, old))
        if self._discouraged:
            matches = self._discouraged.spans(text, self._discouraged.lookback(text, old))
            penalty += settings.discourage_penalty * sum(end > old for _, end in matches)
        if settings.repetition_penalty and (match := _LAST_WORD.match(text)):
            word = match[0].lower()
            earlier = mentions.occurrences(text[: match.start()].lower(), word)
            penalty += settings.repetition_penalty * (word[:_STEM_LETTERS] in self._keyword_stems or any(earlier))
        return penalty + self.sameness(text)

    def sameness(self, text: str) -> float:
        """Return the nats charged for ending in a pair of words that an earlier text has."""
        if not self._earlier_pairs or not text[-1:].isalnum():
            return 0.0
        return self.settings.diversity * (_word_pairs(text[-_PAIR_CHARS:])[-1] in self._earlier_pairs)
