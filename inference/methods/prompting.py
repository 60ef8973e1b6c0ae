"""The prompt of a decoder-only model that keystitch has not trained: its chat template, or else a few-shot document."""

import functools

from keystitch.models import chat, networks
from keystitch.models.decoding import GenerationConfig
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests import prompts
from keystitch.requests.request import Request, parse_request


class Prompter:
    """Needs the tokenizer, and not the weights."""

    def __init__(self, decoding: GenerationConfig, vocabulary: Vocabulary | None = None) -> None:
        folder, settings = networks.weights_folder(decoding.bundle), decoding.settings
        self.vocabulary = vocabulary or Vocabulary(networks.tokenizer_json(folder), {})
        self.system, self._folder = settings.system, folder
        given = settings.examples
        self.examples = None if given is None else [parse_request(one, 0) for one in given if not isinstance(one, str)]
        template = decoding.chat_template if decoding.spec.takes_instruction else None
        self.chat = chat.ChatFormat(folder, template, self.vocabulary) if template else None
        self._encode = functools.lru_cache(maxsize=256)(self.vocabulary.encode)  # the examples recur

    @functools.cached_property
    def end_tokens(self) -> tuple[int, ...]:
        if self.chat:
            own = self.chat.end_tokens()
        else:
            own = {token for token, spelling in self.vocabulary.spellings.items() if spelling.startswith(b"\n")}
        return tuple(sorted(chat.declared_end_tokens(self._folder) | own))

    def _parts(self, request: Request) -> list[int | str]:
        if self.chat:
            return self.chat.parts(prompts.conversation(request, self.system, self.examples))
        return [prompts.few_shot(request, self.system, self.examples)]

    def encode(self, request: Request) -> list[int]:
        parts = self._parts(request)
        return [token for part in parts for token in ([part] if isinstance(part, int) else self._encode(part))]

    def show(self, request: Request) -> str:
        names = {token: name for name, token in self.vocabulary.added.items()}
        text = "".join(names[part] if isinstance(part, int) else part for part in self._parts(request))
        return text + ("" if self.chat or not request.starts_with else " ") + (request.starts_with or "")
