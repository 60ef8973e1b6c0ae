"""What a server can do, found by small calls when it is first needed, and the calls that make use of it."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keystitch.config.server import Repair, ServerSettings
from keystitch.errors import KeystitchError, UsageError
from keystitch.inference.remote import replies
from keystitch.inference.remote.client import Client, Rejected, is_about_content
from keystitch.inference.remote.replies import Reply, escaped
from keystitch.text.prompts import Message

_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
_TOP_TOKENS = 20
#: Fields that some servers reject, in the order in which they are given up.
_OPTIONAL: tuple[dict[str, Any], ...] = (
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    {"logprobs": True, "top_logprobs": _TOP_TOKENS},
    {"seed": 0},
)
#: vLLM and SGLang continue a last message only when told to. Others do so unasked, and may reject these.
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
#: Where llama.cpp, vLLM and SGLang take a grammar. Each passes over the others' fields in silence.
_GRAMMAR_FIELDS: tuple[Callable[[str], dict[str, Any]], ...] = (
    lambda grammar: {"grammar": grammar},
    lambda grammar: {"structured_outputs": {"grammar": grammar}},
    lambda grammar: {"ebnf": grammar},
)
_RECITAL = Message("user", "Repeat exactly: one two three four five six seven eight")
_RECITED, _PASSWORD = "one two three fo", "Quartz 47"


class Draw(NamedTuple):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


class Continuing(NamedTuple):
    """How a server goes on from an assistant's unfinished message."""

    fields: Mapping[str, Any]
    echoes: bool


class Endpoint:
    def __init__(self, settings: ServerSettings, system: str | None) -> None:
        self.client, self.url = Client(settings), settings.url
        self._greeting = [*([Message("system", system)] if system else []), Message("user", "Say hello.")]
        self._optional, self._limit_field = list(_OPTIONAL), "max_tokens"
        self._probing = threading.Lock()
        self.has_chat = settings.repair != "completions"
        self.client.check_model()
        self.has_logprobs = self._greet()
        if settings.repair != "auto" and not self.can(settings.repair):
            raise UsageError(f"{self.url}: did not pass the probe for {settings.repair}. Set server.repair to auto.")

    def _greet(self) -> bool:
        """Find the fields that the server takes, and whether it gives log-probabilities."""
        while True:
            try:
                return bool(self._hello().get("logprobs"))
            except Rejected as rejection:
                if rejection.status in (404, 405):
                    raise UsageError(
                        f"{self.url}: has no such route or model ({rejection}). An address usually ends in /v1."
                    ) from None
                if not is_about_content(rejection):
                    raise KeystitchError(f"{self.url}: is not answering ({rejection})") from None
                named = [fields for fields in self._optional if any(name in str(rejection) for name in fields)]
                if "max_completion_tokens" in str(rejection) and self._limit_field == "max_tokens":
                    self._limit_field = "max_completion_tokens"
                elif self._optional:
                    self._optional.remove((named or self._optional)[0])
                else:
                    raise UsageError(f"{self.url}: rejects a plain call ({rejection})") from None

    def _hello(self, retries: int | None = None) -> Mapping[str, Any]:
        if self.has_chat:
            return self.client.post(_CHAT, self._chat_body(self._greeting, Draw(16)), retries=retries)
        return self.client.post(_COMPLETIONS, self._completion_body("Hello,", Draw(16)), retries=retries)

    def _sampling(self, draw: Draw) -> dict[str, Any]:
        seed = {"seed": draw.seed} if any("seed" in fields for fields in self._optional) else {}
        return {"temperature": draw.temperature, "top_p": draw.top_p if draw.top_p < 1 else None, **seed}

    def _chat_body(self, messages: Sequence[Message], draw: Draw) -> dict[str, Any]:
        optional = {name: value for fields in self._optional for name, value in fields.items()}
        turns = [{"role": role, "content": escaped(content)} for role, content in messages]
        return {"messages": turns, self._limit_field: draw.max_tokens, **optional, **self._sampling(draw)}

    def _completion_body(self, document: str, draw: Draw) -> dict[str, Any]:
        logprobs = 5 if any("logprobs" in fields for fields in self._optional) else None  # the route's own limit
        limits = {"max_tokens": draw.max_tokens, "stop": ["\nTask:", "\nWords:"]}
        return {"prompt": escaped(document), "logprobs": logprobs, **limits, **self._sampling(draw)}

    def _try(self, route: str, body: Mapping[str, Any]) -> str | None:
        """A probe's text, or None if the server does not take it."""
        try:
            return replies.written(self._post(route, body))
        except Rejected:
            return None

    @functools.cached_property
    def _continuing(self) -> Continuing | None:
        """The prefix stops in mid-word, where only a true continuation goes on."""
        body = self._chat_body([_RECITAL, Message("assistant", _RECITED)], Draw(8))
        for fields in (_CONTINUE, {}):
            if (text := self._try(_CHAT, body | fields)) is None:
                continue
            if text.startswith("ur"):
                return Continuing(fields, echoes=False)
            if not text.startswith(_RECITED):
                return None
            # An echo, or a new reply that starts alike. A prefix that the model would not write tells them apart.
            odd = self._chat_body([Message("user", "Say hello."), Message("assistant", _PASSWORD)], Draw(1))
            return Continuing(fields, True) if (self._try(_CHAT, odd | fields) or "").startswith(_PASSWORD) else None
        return None

    @functools.cached_property
    def _completes(self) -> bool:
        return not self.has_chat or bool(self._try(_COMPLETIONS, self._completion_body(_RECITED, Draw(2))))

    @functools.cached_property
    def _grammar_field(self) -> Callable[[str], dict[str, Any]] | None:
        body, grammar = self._chat_body(self._greeting, Draw(16)), f'root ::= "{_PASSWORD}"'
        return next((one for one in _GRAMMAR_FIELDS if self._try(_CHAT, body | one(grammar)) == _PASSWORD), None)

    def can(self, repair: Repair) -> bool:
        if self.client.settings.repair not in ("auto", repair):
            return False
        probe = {"prefix": "_continuing", "completions": "_completes", "grammar": "_grammar_field"}.get(repair)
        with self._probing:
            return not probe or bool(getattr(self, probe))

    def _post(self, route: str, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """A 500 or a 404 is laid to the call only if it recurs between two calls that the server does answer."""
        for retries in (None, 0):
            try:
                return self.client.post(route, body, retries=retries)
            except Rejected as error:
                if is_about_content(rejection := error):
                    raise
            try:
                self._hello(retries=0)
            except Rejected:
                raise KeystitchError(f"{self.url}: is not answering ({rejection})") from None
        raise rejection

    def chat(self, messages: Sequence[Message], draw: Draw) -> Reply:
        return replies.read_reply(self._post(_CHAT, self._chat_body(messages, draw)))

    def chat_from(self, messages: Sequence[Message], prefix: str, draw: Draw) -> Reply:
        assert self._continuing
        body = self._chat_body([*messages, Message("assistant", prefix)], draw) | dict(self._continuing.fields)
        return replies.read_reply(self._post(_CHAT, body), prefix, echoes=self._continuing.echoes)

    def chat_under(self, messages: Sequence[Message], grammar: str, draw: Draw) -> Reply:
        assert self._grammar_field
        return replies.read_reply(self._post(_CHAT, self._chat_body(messages, draw) | self._grammar_field(grammar)))

    def complete(self, document: str, prefix: str, draw: Draw) -> Reply:
        body = self._completion_body(f"{document} {prefix}".rstrip(), draw)
        return replies.read_reply(self._post(_COMPLETIONS, body), prefix)
