"""What each token would do to a text, as arrays, so that a request is held to many tokens at once."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from keystitch.models.vocabulary import Vocabulary
from keystitch.text import guarantee, scripts, sentences

Tokens = NDArray[np.int64]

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


def _traits(spelling: bytes) -> tuple[bool | int, ...]:
    text = spelling.decode(errors="ignore")
    chars = sum(byte & 0xC0 != 0x80 for byte in spelling)
    is_printable = scripts.is_printable(text.replace("\n", "")) and "\ufffd" not in text and "⁇" not in text
    stripped = text.strip() or ("x" if chars > len(text) else "")  # the start of a character stands for one
    has_word = any(map(str.isalnum, stripped))
    return (
        True,
        bool(spelling) and is_printable and unicodedata.is_normalized("NFC", text),
        bool(spelling) and spelling[0] & 0xC0 == 0x80,
        chars,
        len(stripped.split()),
        text[:1].isspace(),
        guarantee.WORD_CHARACTER.match(scripts.visible(text)) is not None,
        has_word,
        has_word and not stripped[0].islower(),
        sentences.ends_sentence(text.rstrip()),
    )


class TokenTable:
    """A token's traits are worked out when it is first seen, since most tokens never are."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.spellings = vocabulary, vocabulary.spellings
        self._table = np.zeros(max(self.spellings) + 2, _TRAITS)  # the last is for any id that spells nothing

    def __getitem__(self, tokens: Tokens) -> NDArray[np.void]:
        tokens = np.where((tokens < 0) | (tokens >= len(self._table)), len(self._table) - 1, tokens)
        for token in tokens[~self._table["is_known"][tokens]].tolist():
            self._table[token] = _traits(self.spellings.get(token, b""))
        return self._table[tokens]

    def spell(self, text: str) -> tuple[int, ...] | None:
        """The usual tokens of `text`; None if they would write anything else."""
        tokens = tuple(self.vocabulary.encode(text))
        return tokens if b"".join(self.spellings.get(token, b"") for token in tokens) == text.encode() else None
