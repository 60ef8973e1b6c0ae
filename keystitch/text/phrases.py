"""Find any of many phrases in a text, as a reader sees them.

A text is read as pieces: words, runs of white space, and single marks. A phrase's key is its pieces joined, without
letter case, width, spaces or dashes. A stretch of text matches if it has the same key and its words part at the same
places. The keys are sorted, so ten thousand phrases cost about as much as one.
"""

import bisect
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from keystitch.text import scripts

#: A zero-width space may part two words. Any other invisible character belongs to the word that it follows.
_HIDDEN = rf"(?:(?!\u200b){scripts.INVISIBLE}|[\p{{Variation_Selector}}\u034f])"
#: A footnote's number is no part of a word, and nor is an apostrophe that Unicode calls a letter.
_LETTER = rf"(?:(?!{scripts.UNSPACED}|[ʹʻʼ])[\p{{Alphabetic}}\p{{Nd}}])"
_IN_WORD = rf"(?:{_LETTER}|{_HIDDEN}|(?!{scripts.UNSPACED})\p{{M}})"
_PIECE = regex.compile(rf"{_LETTER}{_IN_WORD}*|\s+|\p{{Lo}}[ﾞﾟ\u3099\u309a]|.")
_ASCII_PIECE = re.compile(r"[A-Za-z0-9]+|[ \t-\r]+|.")
_ASCII_WORD = re.compile("[a-z0-9]+")
_INSIDE_WORD = regex.compile(rf"(?={_IN_WORD})(?<={_LETTER}{_IN_WORD}*?)")
_INSIDE_KEY = regex.compile(rf"(?<={scripts.WORD})(?={scripts.WORD})")

_HYPHENS = "-‐‑﹣－"
_SPACE_OR_DASH = r"[\s\p{Dash}\u2800\u3164]"
_INLINE_TAGS = "a|abbr|b|big|br|cite|code|del|em|font|i|ins|mark|s|small|span|strike|strong|sub|sup|u|wbr"
_MARKUP = rf"[*_~`\\\[]|\]\([^()<>\s]{{0,300}}\)|</?(?i:{_INLINE_TAGS})(?:[\s/][^<>]{{0,300}})?>"
_GAP = regex.compile(rf"(?P<space>\s+|(?![{_HYPHENS}]){_SPACE_OR_DASH})|[{_HYPHENS}\u200b]|{_HIDDEN}|{_MARKUP}")
_UNFINISHED_MARKUP = r"<(?:/?[A-Za-z][^<>]{0,310}|/)?|\](?:\([^()<>\s]{0,300})?"
_PHRASE_GAP = regex.compile(rf"((?<!{_SPACE_OR_DASH}|^){_SPACE_OR_DASH}++(?!$)|\s+)")

#: In a text without these, a match has exactly the `letters` of its phrase, and is seen as soon as it is written.
HIDES_LETTERS = re.compile("[]<`\u3164]")

_ALIKE = str.maketrans(dict.fromkeys("’‘ʹʻʼ´′", "'") | dict.fromkeys("“”„", '"') | dict.fromkeys(f"{_HYPHENS}−", "-"))
_BACKTICK_IN_WORD = re.compile(r"(?<=\w)`(?=\w)")
_NOT_IN_KEY = regex.compile(rf"{_HIDDEN}|(?<=i)\u0307|(?<=\p{{Greek}}\p{{M}}?)\u0301")
#: Turkish I is the capital of ı, and Greek drops its accents in capitals. So keys leave those differences out.
_AMBIGUOUS_LETTER, _AMBIGUOUS_CAPITALS = regex.compile(r"[iIıİ\p{Greek}]"), "IΑΕΗΙΟΥΩΪΫ"


@functools.lru_cache(maxsize=1 << 16)
def _key(piece: str) -> str:
    if piece.isascii():
        return piece.lower()
    folded = unicodedata.normalize("NFKD", piece.translate(_ALIKE)).casefold().replace("ı", "i")
    return _NOT_IN_KEY.sub("", folded) or piece


def letters(text: str) -> str:
    """Return the letters and digits of a text's key. They are the same however the text is cut into pieces."""
    return "".join(filter(str.isalnum, _key(text)))


class _Spelling(NamedTuple):
    """A phrase, or a stretch of text, with the places in its key at which something was left out."""

    key: str
    gaps: tuple[int, ...] = ()
    spaces: tuple[int, ...] = ()
    """The gaps that part two words for certain. A hyphen may or may not: `non-toxic` is also `nontoxic`."""

    def with_gap(self, is_space: bool) -> "_Spelling":
        here = (len(self.key),)
        gaps = self.gaps if self.gaps[-1:] == here else self.gaps + here
        is_new_space = (is_space or self.key[-1:].isdigit()) and self.spaces[-1:] != here
        return _Spelling(self.key, gaps, self.spaces + here if is_new_space else self.spaces)

    def with_piece(self, piece: str) -> "_Spelling":
        return _Spelling(self.key + _key(piece), self.gaps, self.spaces)

    def parts_words_like(self, other: "_Spelling") -> bool:
        unmatched = {*self.spaces}.difference(other.gaps) | {*other.spaces}.difference(self.gaps)
        return not any(_INSIDE_KEY.match(self.key, place) for place in unmatched)


def _spell(phrase: str) -> _Spelling:
    """Spell a phrase. A dash at either end stays in the key, so that `—` and `-20` can be phrases."""
    first, *rest = _PHRASE_GAP.split(phrase)
    spelling = _Spelling(_key(first))
    for gap, word in zip(rest[::2], rest[1::2], strict=True):
        spelling = spelling.with_gap(gap not in _HYPHENS).with_piece(word)
    return spelling


def _has_same_letters(phrase: str, found: str) -> bool:
    """Tell apart the letters that share a key, such as those of `sık` and `sik`."""
    if phrase.isascii() and found.isascii():
        return True
    letters = (_AMBIGUOUS_LETTER.findall(unicodedata.normalize("NFKC", one)) for one in (phrase, found))
    return "<" in found or all(  # a tag has letters of its own
        one in _AMBIGUOUS_CAPITALS or other in _AMBIGUOUS_CAPITALS or one.casefold()[0] == other.casefold()[0]
        for one, other in zip(*letters, strict=False)
    )


def _first_with_prefix(ordered: list[str], prefix: str) -> str | None:
    index = bisect.bisect_left(ordered, prefix)
    return ordered[index] if index < len(ordered) and ordered[index].startswith(prefix) else None


class Phrases:
    """Phrases that match as whole words, whatever the case, width, spaces, dashes, apostrophes or inline markup.

    Once a match is followed by a character that is no part of a word, more text cannot undo it. A search relies on
    that, and it is why the inside of a tag is searched too, and why `art` is found in `**art**ist`.
    """

    def __init__(self, phrases: Iterable[str]) -> None:
        self._by_key: dict[str, list[tuple[str, _Spelling]]] = {}
        for phrase in dict.fromkeys(scripts.visible(given).strip() for given in phrases):
            if phrase:
                spelling = _spell(phrase)
                self._by_key.setdefault(spelling.key, []).append((phrase, spelling))
        self.keys = sorted(self._by_key)
        self._longest = max(map(len, self.keys), default=0)
        self._letters = sorted(set(map(letters, self.keys)))

    def spans(self, text: str, start: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the longest match at each place from `start` on. Matches may overlap."""
        if text.isascii() and not HIDES_LETTERS.search(text) and not self._has_letters_of_a_phrase(text, start):
            return
        if "`" in text:
            text = _BACKTICK_IN_WORD.sub("'", text)
        pattern = _ASCII_PIECE if text.isascii() else _PIECE
        low = start
        for piece in pattern.findall(text, start):
            if (
                self._starts_a_key(_key(piece))
                and (high := self._longest_match(text, low, pattern))
                and not _INSIDE_WORD.match(text, low)
            ):
                yield low, high
            low += len(piece)

    def lookback(self, text: str, position: int) -> int:
        """Return the earliest index at which a match that ends after `position` could start."""
        return _last_characters(self._longest).match(text, 0, position).start()

    def __contains__(self, text: str) -> bool:
        text = scripts.trim(text)
        return (0, len(text)) in self.spans(text)

    def _has_letters_of_a_phrase(self, text: str, start: int) -> bool:
        """Return whether some run of words has them. Few texts do, and this is far quicker than matching."""
        runs: list[str] = []
        for word in _ASCII_WORD.findall(text.lower(), start):
            longer, runs = [run + word for run in runs] + [word], []
            for run in longer:
                if found := _first_with_prefix(self._letters, run):
                    if found == run:
                        return True
                    runs.append(run)
        return self._letters[:1] == [""]

    def _starts_a_key(self, prefix: str) -> bool:
        return _first_with_prefix(self.keys, prefix) is not None

    def _longest_match(self, text: str, low: int, pattern: "re.Pattern[str] | regex.Pattern[str]") -> int:
        """Return the end of the longest match that starts at `low`, or 0 if there is none."""
        longest, pending, seen = 0, [(low, _Spelling(""))], set()
        while pending:
            position, found = state = pending.pop()
            if state in seen or not (piece := pattern.match(text, position)):
                continue
            seen.add(state)
            # A mark such as `*` may be markup to step over, or the phrase's own, so both are tried.
            gap = found.key and _GAP.match(text, position)
            if gap and (gap["space"] or not _GAP.match(found.key[0])):
                pending.append((gap.end(), found.with_gap(bool(gap["space"]))))
            if self._starts_a_key((found := found.with_piece(piece[0])).key):
                pending.append((piece.end(), found))
                for phrase, spelling in self._by_key.get(found.key, ()):
                    if spelling.parts_words_like(found) and _has_same_letters(phrase, text[low : piece.end()]):
                        longest = max(longest, piece.end())
        return longest


@functools.lru_cache(maxsize=256)
def _last_characters(count: int) -> "regex.Pattern[str]":
    """Return a pattern that reads backwards over `count` characters of a key, and the gaps after each."""
    skipped = rf"{_SPACE_OR_DASH}|[\p{{M}}\p{{Cf}}]|{_MARKUP}"
    return regex.compile(rf"(?rs)(?:.?(?:{skipped})*+){{0,{count}}}(?:{_UNFINISHED_MARKUP})?")


@functools.lru_cache(maxsize=256)
def of(phrases: tuple[str, ...]) -> Phrases:
    return Phrases(phrases)
