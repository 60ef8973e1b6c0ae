"""A model behind an OpenAI-compatible server."""

import weakref
from collections import Counter
from collections.abc import Sequence

from keystitch.config.server import Repair
from keystitch.inference.engines.repair.engine import RepairEngine
from keystitch.inference.engines.repair.replies import Reply
from keystitch.inference.engines.repair.writer import SamplingParams, Writer
from keystitch.inference.engines.server.client import Client
from keystitch.inference.engines.server.endpoint import Endpoint
from keystitch.models.served import ServerConfig
from keystitch.requests import prompts
from keystitch.requests.prompts import Message
from keystitch.requests.request import Request


class _ServerWriter:
    token_cost = 0.0

    def __init__(self, endpoint: Endpoint, decoding: ServerConfig, request: Request) -> None:
        self.endpoint, self.decoding, self.request = endpoint, decoding, request
        self.messages, self.protected = decoding.conversation(request), request.dictated
        self.most_attempts = decoding.server.calls_per_row
        self.has_logprobs, self.has_chat = endpoint.dialect.has_logprobs, endpoint.has_chat

    async def can(self, way: Repair) -> bool:
        return await self.endpoint.can(way)

    async def go_on(self, prefix: str, params: SamplingParams) -> Reply:
        """A server that cannot continue a text is told how to start it."""
        if prefix and await self.can("prefix"):
            return await self.endpoint.write(self.messages, params, self.protected, prefix)
        if (prefix or not self.has_chat) and await self.can("completions"):
            document = prompts.few_shot(self.request, self.decoding.settings.system, self.decoding.examples)
            return await self.endpoint.write(document, params, self.protected, prefix)
        *before, last = self.messages
        opening = f"\nStart with: {prefix}" if prefix else ""
        return await self.endpoint.write([*before, Message(last.role, last.content + opening)], params, self.protected)

    async def correct(self, text: str, params: SamplingParams) -> Reply:
        turns = [*self.messages, Message("assistant", text), Message("user", prompts.correction(self.request, text))]
        return await self.endpoint.write(turns, params, self.protected)

    async def follow(self, grammar: str, params: SamplingParams) -> Reply:
        return await self.endpoint.write(self.messages, params, self.protected, grammar=grammar)


class ServerEngine(RepairEngine):
    def __init__(self, decoding: ServerConfig) -> None:
        super().__init__(decoding.settings)
        self.decoding, self.client = decoding, Client(decoding.server)
        weakref.finalize(self, self.loop.close, self.client.close)
        self.endpoint = self.loop.wait_for(Endpoint.connect(self.client, decoding))
        self.has_chat = self.endpoint.has_chat

    @property
    def usage(self) -> Counter[str]:
        return self.client.usage.copy()

    def writer(self, request: Request) -> Writer:
        return _ServerWriter(self.endpoint, self.decoding, request)

    async def _reply(self, messages: Sequence[Message], params: SamplingParams) -> str:
        return (await self.endpoint.write(messages, params)).text

    def _may_start(self, under_way: int) -> bool:
        """Near `max_calls`, a row starts only if those under way can all finish, so that few calls are wasted."""
        server = self.decoding.server
        limit, most = server.max_calls, server.calls_per_row * self.settings.outputs
        if under_way and limit and self.client.usage["calls"] + (under_way + 1) * most > limit:
            return False
        return under_way < server.concurrency
