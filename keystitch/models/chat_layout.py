"""How a chat model takes a pair: the source in words, as a user's message in the model's own template."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keystitch.errors import UsageError
from keystitch.models import chat
from keystitch.models.bundle import ChatFrame
from keystitch.models.networks import Layout
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests import prompts
from keystitch.requests.prompts import Message
from keystitch.text.pairs import Piece

_MESSAGE, _REPLY = "\ue002", "\ue003"


def read_frame(folder: Path, vocabulary: Vocabulary) -> tuple[ChatFrame, int] | None:
    """Return the template around one message and the token that closes a reply, or None without a template."""
    if (template := chat.read_template(folder)) is None:
        return None
    render = chat.ChatFormat(folder, template, vocabulary).parts

    def split(parts: list[int | str], mark: str) -> tuple[list[int | str], list[int | str]]:
        at, text = next((at, part) for at, part in enumerate(parts) if isinstance(part, str) and mark in part)
        before, _, after = text.partition(mark)
        return [*parts[:at], before], [after, *parts[at + 1 :]]

    asked = Message("user", _MESSAGE)
    opening, closing = split(render([asked]), _MESSAGE)
    _, after_reply = split(render([asked, Message("assistant", _REPLY), asked]), _REPLY)
    if (end := next((part for part in after_reply if isinstance(part, int)), None)) is None:
        raise UsageError(f"{folder}: its chat template ends a reply with no token. Set model.chat_template=false.")
    return {"opening": opening, "closing": closing}, end


@dataclass(frozen=True)
class ChatLayout(Layout):
    chat: ChatFrame

    @functools.cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        return functools.lru_cache(maxsize=64)(self.vocabulary.encode)  # the template's text recurs

    def ids(self, pieces: Sequence[Piece]) -> list[int]:
        """Return the whole prompt for a source."""
        (*opening, before), (after, *closing) = self.chat["opening"], self.chat["closing"]
        parts = [*opening, f"{before}{prompts.in_words(pieces)}{after}", *closing]
        return [token for part in parts for token in ([part] if isinstance(part, int) else self._encode(part))]

    def frame(self, source: list[int]) -> tuple[list[int], int]:
        return source[:-1], source[-1]


def layout_of(config: Any, vocabulary: Vocabulary, frame: ChatFrame | None) -> Layout:
    plain = Layout.of(config, vocabulary)
    return ChatLayout(**vars(plain), chat=frame) if frame else plain
