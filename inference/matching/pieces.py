"""What a piece of text does to the text before it, as a record of numbers that is worked out once for each piece."""

import functools
import struct
from typing import Any

import numpy as np
import regex

from keystitch.constraints.figures import FIGURE
from keystitch.inference.matching.columns import Bools, Ints, Objects, where
from keystitch.text import phrases, scripts

#: The kinds of a text's last character. An empty text has none.
NONE, SPACE, MARK, LETTER, DIGIT = range(5)

#: A text's tail is its last letters, packed into one integer.
_TAIL_LETTERS, _LETTER_BITS = 8, 7
_SUFFIX_MASKS = (1 << _LETTER_BITS * np.arange(_TAIL_LETTERS + 1)) - 1
#: A text's digest is a polynomial hash, which is the same however the text was cut into pieces.
_DIGEST_BASE = 0x9E3779B97F4A7C15
_ONE_WORD = regex.compile(rf" ?(?:(?!{scripts.UNSPACED})[\p{{Lu}}\p{{Ll}}\p{{Lo}}\p{{Nd}}])+")
_FIELDS = {
    "chars": "q",
    "words": "q",
    "figures": "q",
    "last": "q",  # its last character's code point
    "last_kind": "q",
    "tail": "q",
    "tail_bits": "q",
    "digest": "Q",
    "digest_scale": "Q",
    "has_gap": "?",  # starts with white space
    "has_space": "?",  # starts with a plain space
    "is_word": "?",  # no word can end inside it
    "is_letters": "?",  # it has only letters and plain spaces
    "is_ascii": "?",
    "has_newline": "?",
    "hides_letters": "?",
    "unused": "?",  # aligns the records
}
_TRAITS, _LAYOUT = np.dtype(list(_FIELDS.items())), struct.Struct("=" + "".join(_FIELDS.values()))


def _tail(letters: str) -> int:
    packed = 0
    for letter in letters[-_TAIL_LETTERS:]:
        packed = packed << _LETTER_BITS | ord(letter) % 127 + 1
    return packed


def _digest(piece: str) -> int:
    digest = 0
    for character in piece:
        digest = (digest * _DIGEST_BASE + ord(character) + 1) % (1 << 64)
    return digest


def _kind(last: str) -> int:
    return (
        LETTER if last.isalpha() else DIGIT if last.isdigit() else SPACE if last.isspace() else MARK if last else NONE
    )


@functools.lru_cache(maxsize=1 << 17)
def _traits(piece: str) -> bytes:
    letters, is_letters = phrases.letters(piece), piece.replace(" ", "a").isalpha()
    return _LAYOUT.pack(
        len(piece),
        len(piece.split()),
        0 if is_letters else len(FIGURE.findall(piece)),
        ord(piece[-1:] or "\0"),
        _kind(piece[-1:]),
        _tail(letters),
        _LETTER_BITS * min(len(letters), _TAIL_LETTERS),
        _digest(piece),
        pow(_DIGEST_BASE, len(piece), 1 << 64),
        piece[:1].isspace(),
        piece.startswith(" "),
        _ONE_WORD.fullmatch(piece),
        is_letters,
        piece.isascii(),
        "\n" in piece,
        phrases.HIDES_LETTERS.search(piece),
        False,
    )


def traits_of(pieces: Objects) -> Any:
    """Return a structured array with an entry for each piece."""
    return np.frombuffer(b"".join(map(_traits, pieces.tolist())), _TRAITS)


def longer_tails(tails: Ints, traits: Any) -> Ints:
    return (tails << traits["tail_bits"] | traits["tail"]) & _SUFFIX_MASKS[-1]


def longer_digests(digests: Ints, traits: Any) -> Ints:
    return digests * traits["digest_scale"].view(np.int64) + traits["digest"].view(np.int64)


@functools.lru_cache(maxsize=256)
def phrase_tails(listed: phrases.Phrases) -> frozenset[int]:
    return frozenset(_tail(phrases.letters(key)) for key in listed.keys)


def may_end_phrase(flags: Bools, listed: Objects, tails: Ints, hides_letters: Bools, traits: Any) -> Bools:
    """Return where a phrase could end inside the last piece, among the flagged texts. Any list costs the same.

    `listed` has the `phrase_tails` that each text is checked for. A text that ends in a phrase ends in its letters.
    """
    is_plain = (traits["is_word"] | (traits["tail_bits"] == 0)) & ~hides_letters
    suffixes = tails[:, None] & _SUFFIX_MASKS
    suffixes[:, 0] -= traits["is_word"]  # a phrase that has no letters does not end in a word
    return flags & ~where(flags & is_plain, frozenset.isdisjoint, listed, suffixes)
