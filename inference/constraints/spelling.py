"""From tokens to the characters that they write."""

import codecs
import unicodedata

from keystitch.models.vocabulary import Vocabulary
from keystitch.text import scripts

#: A draft has plain spaces, as a prepared corpus has. A model may still spell one as French does before `!`.
_PLAIN_SPACES = dict.fromkeys(map(ord, scripts.NO_BREAK_SPACES), " ")


class Spelling:
    """What each token writes, if it may be written at all."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bytes = vocabulary.spellings
        self._known: dict[tuple[bytes, int], tuple[str, bytes] | None] = {}

    def _spell(self, partial: bytes, token: int) -> tuple[str, bytes] | None:
        if not self._bytes.get(token):
            return None
        content = partial + self._bytes[token]
        try:
            text, used = codecs.utf_8_decode(content, "strict", False)
        except UnicodeDecodeError:
            return None
        text = text.translate(_PLAIN_SPACES)
        is_plain = scripts.is_printable(text) and "  " not in text and "\ufffd" not in text and "⁇" not in text
        return (text, content[used:]) if is_plain and unicodedata.is_normalized("NFC", text) else None

    def __call__(self, partial: bytes, token: int) -> tuple[str, bytes] | None:
        """The characters that are complete after `token`, and the bytes left over."""
        if partial:
            return self._spell(partial, token)
        if (partial, token) not in self._known:
            self._known[partial, token] = self._spell(partial, token)
        return self._known[partial, token]
