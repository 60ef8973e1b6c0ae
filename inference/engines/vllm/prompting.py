"""A model's prompts and replies as tokens. vLLM is never given text, so a user's text cannot become a control token."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from keystitch.errors import RowError, UsageError
from keystitch.inference.methods.builder import LoadedModel, listed_prompt
from keystitch.inference.methods.prompting import Prompter
from keystitch.models import networks
from keystitch.models.chat_layout import layout_of
from keystitch.models.decoding import GenerationConfig
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests import prompts
from keystitch.requests.prompts import Message
from keystitch.requests.request import Request
from keystitch.text import pairs


class TokenFormat:
    """The prompts are those of our own engine: of `guided`, or the one that a chat model was trained on."""

    def __init__(self, decoding: GenerationConfig) -> None:
        folder, description = networks.weights_folder(decoding.bundle), decoding.bundle.description
        if (config := networks.read_config(folder)).is_encoder_decoder:
            raise UsageError(f"{decoding.bundle.reference}: {decoding.method} needs a decoder-only model. Choose dba.")
        tags = description.get("tags") or {pairs.EOS.kind: networks.end_token(config)}
        self.vocabulary = Vocabulary(networks.tokenizer_json(folder), tags)
        self._layout = layout_of(config, self.vocabulary, description.get("chat"))
        self._trained = LoadedModel(
            decoding.method, self._layout, decoding.settings, description.get("trained_with", {})
        )
        self._prompter = None if description else Prompter(decoding, self.vocabulary)
        self.end_tokens = self._prompter.end_tokens if self._prompter else (tags[pairs.EOS.kind],)
        self.has_chat = bool(self._prompter and self._prompter.chat)
        self.gap = " " if self._prompter and not self.has_chat else ""
        """What stands between the prompt and the text."""
        self.encode = functools.lru_cache(maxsize=4096)(self.vocabulary.encode)
        spellings = self.vocabulary.spellings
        self.strings = defaultdict(str, {token: one.decode(errors="replace") for token, one in spellings.items()})
        """Each token's own text. That of a control token is empty."""

    def _as_trained(self, request: Request) -> list[int]:
        if request.draft:
            raise RowError("unsupported", f"{self._trained.method} cannot revise a text. guided can.")
        return listed_prompt(self._trained, request)

    def prompt(self, request: Request) -> list[int]:
        if self._prompter is None:
            return self._as_trained(request)
        return [*[self._layout.first_token] * (not self.has_chat), *self._prompter.encode(request)]

    def conversation(self, messages: Sequence[Message]) -> list[int]:
        """This needs `has_chat`."""
        assert self._prompter and self._prompter.chat
        parts = self._prompter.chat.parts(messages)
        return [token for part in parts for token in ([part] if isinstance(part, int) else self.encode(part))]

    def correction(self, request: Request, text: str) -> list[int]:
        """Return the prompt that shows the model its `text`, and asks for it again. This needs `has_chat`."""
        assert self._prompter
        asked = prompts.conversation(request, self._prompter.system, self._prompter.examples)
        return self.conversation(
            [*asked, Message("assistant", text), Message("user", prompts.correction(request, text))]
        )

    def decode(self, tokens: Sequence[int]) -> str:
        spellings = self.vocabulary.spellings
        return b"".join([spellings.get(token, b"") for token in tokens]).decode(errors="replace")
