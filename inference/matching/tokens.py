"""What each token would do to a text, as arrays, so that many tokens can be judged at once."""

import functools
import itertools
import unicodedata
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from keystitch.inference.matching.columns import Bools, Objects
from keystitch.inference.matching.matcher import decode
from keystitch.models.vocabulary import Vocabulary
from keystitch.text import mentions, scripts, sentences

Tokens = NDArray[np.int64]
#: What a token writes, and the bytes left over. Both are empty for a token that may not be written.
Piece = tuple[str, bytes]
_NOTHING: Piece = "", b""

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
        self.encode = functools.lru_cache(maxsize=1 << 15)(lambda text: tuple(vocabulary.encode(text)))
        self.exact_piece = functools.lru_cache(maxsize=1 << 17)(self._exact_piece)
        self.piece = functools.lru_cache(maxsize=1 << 17)(self._piece)

    @functools.cached_property
    def starts_word(self) -> NDArray[np.bool_]:
        """For each token, whether it is a space and then a visible ASCII character, which adds a word to any text."""
        flags = np.zeros(len(self._table), bool)
        flags[[token for token, spelling in self.spellings.items() if b" !" <= spelling < b" \x7f"]] = True
        return flags

    def __getitem__(self, tokens: Tokens) -> NDArray[np.void]:
        tokens = np.minimum(tokens, len(self._table) - 1)
        if (traits := self._table.take(tokens))["is_known"].all():
            return traits
        for token in set(tokens[~traits["is_known"]].tolist()):
            self._table[token] = _traits(self.spellings.get(token, b""))
        return self._table.take(tokens)

    def _exact_piece(self, partial: bytes, token: int) -> Piece:
        """Return the characters that are complete after `token`, and the bytes left over."""
        spelling = self.spellings.get(token)
        return (spelling and decode(partial, spelling)) or _NOTHING

    def _piece(self, partial: bytes, token: int) -> Piece:
        """Return the same as a trained model writes it, with plain spaces."""
        text, rest = self._exact_piece(partial, token)
        text = text.translate(_PLAIN_SPACES)
        return (text, rest) if _is_plain(text) and "  " not in text else _NOTHING

    @staticmethod
    def pieces(
        piece: Callable[[bytes, int], Piece], partial: Objects, tokens: Tokens, flags: Bools
    ) -> tuple[Objects, Objects]:
        """Return `piece` of the flagged tokens as two arrays, and nothing for the others."""
        both = np.empty((len(tokens), 2), object)
        both[:] = _NOTHING
        found = map(piece, partial[flags].tolist(), tokens[flags].tolist())
        both[flags] = np.fromiter(itertools.chain.from_iterable(found), object).reshape(-1, 2)
        return both[:, 0], both[:, 1]

    def spell(self, text: str) -> tuple[int, ...] | None:
        """Return the usual tokens of `text`, or None if they would write anything else."""
        tokens = self.encode(text)
        return tokens if b"".join(self.spellings.get(token, b"") for token in tokens) == text.encode() else None
