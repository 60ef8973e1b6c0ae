"""Calls in the form that one server takes, and telling a row's failure from the server's."""

from collections.abc import Mapping, Sequence
from typing import Any

from keystitch.errors import KeystitchError, UsageError
from keystitch.inference.engines.repair.writer import TOP_LOGPROBS, SamplingParams
from keystitch.inference.engines.server.client import CallFailed, Client
from keystitch.inference.engines.server.completions import Completion, escaped
from keystitch.requests.prompts import Message

#: What a server may reject, and how its message then names it. Without a name, the first four are given up in turn.
_OPTIONAL = {
    "chat_template_kwargs": "chat_template_kwargs",
    "logprobs": "logprobs",
    "seed": "seed",
    "system": r"system\W{1,3}(role|message|prompt|instruction)|'system'|roles must alternate|developer instruction",
    "max_tokens": "max_completion_tokens",
    "temperature": "temperature",
}
_TOO_LONG = (
    r"context.(length|size|window)|max\w*_tokens\W.*(too large|less than|at most|<=|range|maximum)|too many tokens"
)
_OUT_OF_TOKENS = r"output limit was reached"
_NO_CREDIT = r"credit balance|insufficient.(balance|credit|funds|quota)|exceeded your current quota|billing.hard.limit"
#: Reasoning counts towards a reply's limit, so a model that reasons gets this many tokens more.
_REASONING_TOKENS = 16_384
_LEAST_TOKENS = 16

#: A conversation for the chat route, or a document for the completions route.
Prompt = Sequence[Message] | str


class Dialect:
    def __init__(self, client: Client, typical: Prompt, params: SamplingParams) -> None:
        """`typical` is like a row's prompt, and tests the server's health."""
        self.client, self.url, self._typical, self._params = client, client.url, typical, params
        self.reasons = self.has_logprobs = False
        self._rejected: set[str] = set()

    async def greet(self, greeting: Prompt) -> None:
        """Find what the server takes, by sending `greeting` until it passes."""
        while True:
            try:
                self.has_logprobs = bool((await self._complete(greeting, self._params, {})).choices[0].logprobs)
                return
            except CallFailed as failure:
                self._rejected.add(self._to_give_up(failure))

    def _to_give_up(self, failure: CallFailed) -> str:
        """A temperature that the user has chosen is never given up."""
        left = [name for name in _OPTIONAL if name not in self._rejected]
        left = [name for name in left if name != "temperature" or not self._params.temperature]
        named = [name for name in left if failure.says(_OPTIONAL[name])]
        if named and (failure.is_about_content or failure.status in (200, 403, 500)):
            return named[0]
        if failure.status in (404, 405):
            raise UsageError(f"{self.url}: has no such route or model ({failure}). An address usually ends in /v1.")
        if failure.says(_NO_CREDIT) or not (failure.is_about_content or failure.says("^30")):
            raise self._outage(failure)
        if failure.is_about_content and left and left[0] not in ("max_tokens", "temperature"):
            return left[0]
        raise UsageError(f"{self.url}: rejects a plain call ({failure})")

    def _outage(self, failure: CallFailed) -> KeystitchError:
        key = self.client.key
        if failure.status == 402 or failure.says(_NO_CREDIT):
            return KeystitchError(f"{self.url}: the account has no credit left ({failure})")
        if failure.status in (401, 403):
            problem = f"refuses the key in {key.variable}" if key.value else f"wants a key. Put it in {key.variable}"
            return UsageError(f"{self.url}: {problem} ({failure})")
        return KeystitchError(f"{self.url}: is not answering ({failure})")

    async def _post(
        self, prompt: Prompt, params: SamplingParams, fields: Mapping[str, Any], retries: int | None = None
    ) -> Completion:
        body: dict[str, Any] = params._asdict() | {"top_p": params.top_p if params.top_p < 1 else None}
        if isinstance(prompt, str):
            route = "/completions"
            body |= {"prompt": escaped(prompt), "stop": ["\nTask:", "\nWords:"], "logprobs": 5}  # the route's limit
        else:
            route = "/chat/completions"
            if "system" in self._rejected and prompt[0].role == "system":
                prompt = [Message("user", f"{prompt[0].content}\n\n{prompt[1].content}"), *prompt[2:]]
            body["messages"] = [{"role": role, "content": escaped(content)} for role, content in prompt]
            body["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}
            body |= {} if "logprobs" in self._rejected else {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
            body |= {"max_completion_tokens": params.max_tokens} if "max_tokens" in self._rejected else {}
        return await self.client.post(route, body | dict.fromkeys(self._rejected) | dict(fields), retries=retries)

    async def _complete(
        self, prompt: Prompt, params: SamplingParams, fields: Mapping[str, Any], retries: int | None = None
    ) -> Completion:
        """Fit the limit on tokens: raise it once for reasoning, and halve it while it overflows the context."""
        is_raised = self.reasons
        limit = params.max_tokens + _REASONING_TOKENS * is_raised
        while True:
            try:
                completion = await self._post(prompt, params._replace(max_tokens=limit), fields, retries)
                self.reasons |= completion.has_reasoned
                if is_raised or not (completion.is_cut_off and self.reasons):
                    return completion
            except CallFailed as failure:
                if failure.says(_TOO_LONG) and limit > _LEAST_TOKENS:
                    limit //= 2
                    continue
                if is_raised or not failure.says(_OUT_OF_TOKENS):
                    raise
            self.reasons = is_raised = True
            limit += _REASONING_TOKENS

    async def _check_health(self, failure: CallFailed) -> None:
        """Stop the job if `failure` would befall every row, which a typical call shows."""
        is_rate_limit = failure.status == 429 and not failure.says("too large")
        if is_rate_limit or failure.status in (401, 402) or failure.says(_NO_CREDIT):
            raise self._outage(failure)
        try:
            await self._complete(self._typical, self._params, {}, retries=0)
        except CallFailed as general:
            raise self._outage(general) from None

    async def complete(
        self, prompt: Prompt, params: SamplingParams, fields: Mapping[str, Any] | None = None
    ) -> Completion:
        """Raise `CallFailed` only if the fault is this call's: it is rejected, or fails twice, while others pass."""
        for retries in (None, 0):
            try:
                return await self._complete(prompt, params, fields or {}, retries)
            except CallFailed as error:
                failure = error
            await self._check_health(failure)
            if failure.is_about_content:
                break
        raise failure

    async def probe(
        self, prompt: Prompt, max_tokens: int, fields: Mapping[str, Any] | None = None
    ) -> Completion | None:
        """Return the reply to a small call, or None if the server does not take it."""
        try:
            return await self._post(prompt, SamplingParams(max_tokens), fields or {})
        except CallFailed as failure:
            if not failure.is_about_content and failure.status not in (404, 405):
                await self._check_health(failure)
            return None
