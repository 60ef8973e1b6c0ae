"""What a server can do, found by small calls when it is first needed, and the calls that make use of it."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keystitch.config.server import Repair
from keystitch.errors import ErrorCode, RowError, UsageError
from keystitch.inference.engines.repair.replies import Reply
from keystitch.inference.engines.repair.writer import SamplingParams
from keystitch.inference.engines.server.client import CallFailed, Client
from keystitch.inference.engines.server.dialect import Dialect, Prompt
from keystitch.models.served import ServerConfig
from keystitch.requests.prompts import Message
from keystitch.requests.request import parse_request

#: vLLM and SGLang continue a last message only when told to. Others do so unasked, and may reject these.
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
#: Where llama.cpp, vLLM and SGLang take a grammar. Each passes over the others' fields in silence.
_GRAMMAR_FIELDS: tuple[Callable[[str], dict[str, Any]], ...] = (
    lambda grammar: {"grammar": grammar},
    lambda grammar: {"structured_outputs": {"grammar": grammar}},
    lambda grammar: {"ebnf": grammar},
)
_HELLO = Message("user", "Say hello.")
_RECITAL = Message("user", "Repeat exactly: one two three four five six seven eight")
#: A text that stops in mid-word, one that no model writes by itself, and one that is one token in any vocabulary.
_RECITED, _PASSWORD, _ONE_TOKEN = "one two three fo", "Quartz 47", "A"
#: The lengths of contexts are multiples of this.
_CONTEXT_STEP = 256


class Continuation(NamedTuple):
    """How a server goes on from an assistant's unfinished message."""

    fields: Mapping[str, Any]
    echoes: bool


class Endpoint:
    def __init__(self, dialect: Dialect, repair: str) -> None:
        self.dialect, self._repair, self.has_chat = dialect, repair, repair != "completions"
        self._probing = asyncio.Lock()
        self._found: dict[Repair, Any] = {"feedback": True}
        """What the probe for each way of repair has found, once it has run."""

    @classmethod
    async def connect(cls, client: Client, decoding: ServerConfig) -> "Endpoint":
        """Fail at once on a wrong address, key or model, or on a way of repair that the server lacks."""
        repair, settings = decoding.server.repair, decoding.settings
        await client.check_model()
        params = SamplingParams(settings.max_tokens, settings.temperature, settings.top_p)
        if repair == "completions":
            dialect = Dialect(client, "Hello,", params._replace(max_tokens=16))
            await dialect.greet("Hello,")
        else:
            dialect = Dialect(
                client, typical := decoding.conversation(parse_request({"keywords": ["hello"]}, 0)), params
            )
            await dialect.greet([*(message for message in typical if message.role == "system"), _HELLO])
        endpoint = cls(dialect, repair)
        if repair != "auto" and not await endpoint.can(repair):
            raise UsageError(f"{client.url}: did not pass the probe for {repair}. Set server.repair to auto.")
        return endpoint

    async def _probe_text(self, prompt: Prompt, max_tokens: int, fields: Mapping[str, Any] | None = None) -> str:
        completion = await self.dialect.probe(prompt, max_tokens, fields)
        return completion.text if completion else ""

    async def _prompt_tokens(self, prompt: Prompt, fields: Mapping[str, Any] | None = None) -> int:
        completion = await self.dialect.probe(prompt, 1, fields)
        return completion.prompt_tokens if completion else 0

    async def _leaves_turn_open(self, fields: Mapping[str, Any]) -> bool:
        """Tell by the prompt's length, whatever the model writes: a turn that is closed adds its template's tokens."""
        begun = [_HELLO, Message("assistant", _ONE_TOKEN)]
        length = await self._prompt_tokens(begun, fields)
        if not length or length != await self._prompt_tokens([_HELLO]) + 1:
            return False
        # A server that only estimates its counts from the characters would pass so far.
        return await self._prompt_tokens([*begun, Message("user", _ONE_TOKEN)]) > length + 2

    async def _continuation(self) -> Continuation | None:
        for fields in (_CONTINUE, {}):
            if not (completion := await self.dialect.probe([_HELLO, Message("assistant", _PASSWORD)], 1, fields)):
                continue
            if completion.text.startswith(_PASSWORD):
                return Continuation(fields, echoes=True)
            if completion.has_reasoned:  # the server would take a continuation for reasoning
                return None
            recital = [_RECITAL, Message("assistant", _RECITED)]  # for a server whose counts say nothing
            if await self._leaves_turn_open(fields) or (await self._probe_text(recital, 4, fields)).startswith("ur"):
                return Continuation(fields, echoes=False)
            return None
        return None

    async def _completes(self) -> bool:
        """Ollama puts the prompt into a chat template, which shows as more tokens than a BOS and a space."""
        return 0 < await self._prompt_tokens(_ONE_TOKEN) <= 3 or (await self._probe_text(_RECITED, 2)).startswith("ur")

    async def _grammar_field(self) -> Callable[[str], dict[str, Any]] | None:
        grammar = f'root ::= "{_PASSWORD}"'
        for field in _GRAMMAR_FIELDS:
            if await self._probe_text([_HELLO], 16, field(grammar)) == _PASSWORD:
                return field
        return None

    async def can(self, way: Repair) -> bool:
        if self._repair not in ("auto", way):
            return False
        probes = {"prefix": self._continuation, "completions": self._completes, "grammar": self._grammar_field}
        async with self._probing:
            if way not in self._found:
                self._found[way] = await probes[way]()
        return bool(self._found[way])

    async def _is_truncated(self, messages: Sequence[Message], length: int, fields: Mapping[str, Any]) -> bool:
        """Ollama silently cuts a prompt to its context, or drops the request before a prefix. Then it cannot grow."""
        last = max(at for at, message in enumerate(messages) if message.role == "user")
        is_dropped = last < len(messages) - 1 and len(messages[last].content.split()) > max(length, _CONTEXT_STEP)
        if not length or (length % _CONTEXT_STEP and not is_dropped):
            return False
        longer = [*messages[:last], Message("user", f"{messages[last].content} {_RECITED}"), *messages[last + 1 :]]
        return await self._prompt_tokens(longer, fields) == length

    async def write(
        self,
        prompt: Prompt,
        params: SamplingParams,
        protected: Collection[str] = (),
        prefix: str = "",
        grammar: str = "",
    ) -> Reply:
        """Have the model answer `prompt`. A `prefix` to continue, or a `grammar`, is only for a server that `can`."""
        fields: Mapping[str, Any] = {}
        echo = ""
        if isinstance(prompt, str):
            prompt = f"{prompt} {prefix}".rstrip()
        elif prefix:
            prompt, fields = [*prompt, Message("assistant", prefix)], self._found["prefix"].fields
            echo = prefix if self._found["prefix"].echoes else ""
        elif grammar:
            fields = self._found["grammar"](grammar)
        try:
            completion = await self.dialect.complete(prompt, params, fields)
            if not isinstance(prompt, str) and await self._is_truncated(prompt, completion.prompt_tokens, fields):
                raise CallFailed(413, "it has cut the prompt short, since its context is too small")
        except CallFailed as failure:
            code: ErrorCode = "unsupported" if failure.is_about_content else "search_failed"
            raise RowError(code, f"the server answers other requests, but not this one ({failure})") from None
        reply = completion.as_reply(protected, prefix, echo)
        # Reasoning whose opening tag is in the template looks like an answer until it ends.
        return replace(reply, text="", steps={}) if completion.is_cut_off and self.dialect.reasons else reply
