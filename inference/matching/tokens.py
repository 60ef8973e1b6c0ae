"""What each token would do to a text, as arrays, so that many tokens can be judged at once."""

import functools
import unicodedata

import numpy as np
from numpy.typing import NDArray

from keystitch.inference.matching.matcher import decode
from keystitch.models.vocabulary import Vocabulary
from keystitch.text import mentions, scripts, sentences

Tokens = NDArray[np.int64]

#: A trained model writes plain spaces, as its corpus has. It may still spell one as French does before `!`.
_PLAIN_SPACES = dict.fromkeys(map(ord, scripts.NO_BREAK_SPACES), " ")
_TRAITS = np.dtype(
    [
        ("is_known", "?"),
        ("is_plain", "?"),  # may be written freely
        ("is_continuation", "?"),  # starts inside a character
        ("chars", "i4"),
        ("words", "i4"),
        ("has_gap", "?"),  # starts with white space
        ("joins", "?"),  # would lengthen the word before it
        ("has_word", "?"),
        ("opens_sentence", "?"),
        ("ends_sentence", "?"),
    ]
)


def _is_plain(text: str) -> bool:
    return scripts.is_printable(text.replace("\n", "")) and unicodedata.is_normalized("NFC", text)


def _traits(spelling: bytes) -> tuple[bool | int, ...]:
    text = spelling.decode(errors="ignore")
    chars = sum(byte & 0xC0 != 0x80 for byte in spelling)
    stripped = text.strip() or ("x" if chars > len(text) else "")  # the start of a character stands for one
    has_word = any(map(str.isalnum, stripped))
    return (
        True,
        bool(spelling) and _is_plain(text),
        bool(spelling) and spelling[0] & 0xC0 == 0x80,
        chars,
        len(stripped.split()),
        text[:1].isspace(),
        mentions.WORD_CHARACTER.match(scripts.visible(text)) is not None,
        has_word,
        has_word and not stripped[0].islower(),
        sentences.ends_sentence(text.rstrip()),
    )


class TokenTable:
    """A token's traits are worked out when it is first seen, since most tokens never are."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.spellings = vocabulary, vocabulary.spellings
        self._table = np.zeros(max(self.spellings) + 2, _TRAITS)  # the last is for any id that spells nothing
        self.piece = functools.lru_cache(maxsize=1 << 17)(self._piece)

    def __getitem__(self, tokens: Tokens) -> NDArray[np.void]:
        tokens = np.where((tokens < 0) | (tokens >= len(self._table)), len(self._table) - 1, tokens)
        for token in tokens[~self._table["is_known"][tokens]].tolist():
            self._table[token] = _traits(self.spellings.get(token, b""))
        return self._table[tokens]

    def _piece(self, partial: bytes, token: int) -> tuple[str, bytes] | None:
        """Return what a trained model writes with `token`, and the bytes left over. None if it may not write it."""
        if not (spelling := self.spellings.get(token)) or not (decoded := decode(partial, spelling)):
            return None
        text = decoded[0].translate(_PLAIN_SPACES)
        return (text, decoded[1]) if _is_plain(text) and "  " not in text else None

    def spell(self, text: str) -> tuple[int, ...] | None:
        """Return the usual tokens of `text`, or None if they would write anything else."""
        tokens = tuple(self.vocabulary.encode(text))
        return tokens if b"".join(self.spellings.get(token, b"") for token in tokens) == text.encode() else None
