"""Calls to an OpenAI-compatible server: sending them, counting them, and naming what went wrong."""

import contextlib
import json
import re
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import httpx2
import openai
from pydantic import ValidationError

from keystitch.config.server import ServerSettings
from keystitch.errors import KeystitchError, UsageError, first_line, suggestion
from keystitch.inference.engines.server import keys
from keystitch.inference.engines.server.replies import Completion
from keystitch.runtime import credentials
from keystitch.storage import threads

_CONNECT_SECONDS, _LIST_SECONDS = 5, 10


class CallFailed(Exception):
    """One call got no usable reply. The server may still answer others."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(f"{status}: {message}" if status else message)
        self.status = status

    @property
    def is_about_content(self) -> bool:
        return self.status in (400, 413, 422)

    def says(self, pattern: str) -> bool:
        return re.search(pattern, str(self), re.IGNORECASE) is not None


class _HttpClient(httpx2.Client):
    """What the `openai` client sends through. It follows no redirect, and takes no proxy to this machine."""

    def __init__(self, settings: ServerSettings, key: keys.Key) -> None:
        direct = {"http://": None} if keys.is_loopback(str(settings.url)) else {}
        super().__init__(mounts=direct, limits=httpx2.Limits(max_connections=None))
        self._key = key

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Bound the time of the whole reply, and give an error that came with status 200 its own status."""
        if not self._key.is_provider:  # the library has added headers from the environment, which are another server's
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key.value or 'none'}"}
            request = self.build_request(
                request.method, request.url, content=request.content, headers=headers, extensions=request.extensions
            )
        with contextlib.ExitStack() as stack:

            def exchange() -> httpx2.Response:
                response = httpx2.Client.send(self, request, stream=True)
                stack.callback(response.close)
                response.read()
                return response

            try:
                response = threads.within(request.extensions["timeout"]["read"], exchange)
            except TimeoutError as error:
                raise httpx2.ReadTimeout(str(error), request=request) from None
        with contextlib.suppress(ValueError):
            match response.json() if response.is_success else None:
                case {"choices": [_, *_]}:
                    pass
                case {"error": {"code": code}} if re.fullmatch(r"[45]\d\d", str(code)):
                    response.status_code = int(code)
                case {"error": dict() | str()}:
                    response.status_code = 502
        return response


class Client:
    """Safe for any number of threads. The `openai` client backs off, and honours `Retry-After` of up to two minutes."""

    def __init__(self, settings: ServerSettings) -> None:
        assert settings.url
        self.settings, self.key = settings, keys.key_for(settings.url)
        self._api = openai.OpenAI(
            base_url=settings.url,
            api_key=self.key.value or "none",
            timeout=openai.Timeout(settings.timeout_seconds, connect=_CONNECT_SECONDS),
            max_retries=settings.retries,
            http_client=_HttpClient(settings, self.key),
        )
        self._usage = Counter(calls=0, prompt_tokens=0, completion_tokens=0)
        self._started, self._counting = 0, threading.Lock()
        self.halt: BaseException | None = None
        """Once this is set, every further call raises it."""

    @property
    def usage(self) -> Counter[str]:
        """The calls that were answered, and their tokens."""
        with self._counting:
            return self._usage.copy()

    def _cause(self, error: openai.APIError) -> str:
        """Return the server's own words, without the secrets that it may have repeated."""
        if isinstance(error, openai.APIStatusError) and error.response.has_redirect_location:
            cause = f"it redirects to {error.response.headers['location']}, and no redirect is followed"
        else:
            said = error.body.get("message", error.body) if isinstance(error.body, Mapping) else error.body
            cause = first_line(Exception(said) if said else error.__cause__ or error)
        secrets = [self.key.value, *credentials.field_secrets(json.dumps(self.settings.extra_body))]
        return "an HTML page" if cause.startswith("<") else credentials.hidden(cause, secrets)[:300]

    def check_model(self) -> None:
        """Fail at once on a wrong address or name. llama.cpp would answer to any name."""
        url, name = self.settings.url, str(self.settings.model)
        try:
            listing = self._api.with_options(max_retries=0, timeout=_LIST_SECONDS).get("/models", cast_to=object)
        except openai.APIConnectionError as error:
            raise UsageError(f"{url}: no server answers there ({self._cause(error)})") from None
        except (openai.APIError, ValueError):  # not every server has a list, nor may every key read it
            return
        entries = listing.get("data") if isinstance(listing, Mapping) else None
        listed = [one for one in entries if isinstance(one, Mapping)] if isinstance(entries, list) else []
        names = {str(known) for one in listed for known in (one.get("id"), *(one.get("aliases") or ()))}
        if names and not any(name in (one, one.removesuffix(":latest"), one.rpartition("/")[2]) for one in names):
            raise UsageError(f"{url}: serves no model {name!r}. {suggestion(name, names)}")

    def _start_call(self) -> None:
        with self._counting:
            if self.halt:
                raise self.halt
            if self._started == self.settings.max_calls:
                raise KeystitchError(f"stopped at the limit of {self._started:,} calls")
            self._started += 1

    def _count(self, **amounts: int) -> None:
        with self._counting:
            self._usage.update(amounts)

    def post(self, route: str, body: Mapping[str, Any], *, retries: int | None = None) -> Completion:
        """Return the server's reply, or raise `CallFailed`. Fields that are None are not sent."""
        fields = {"model": self.settings.model, **body, **self.settings.extra_body}
        api = self._api if retries is None else self._api.with_options(max_retries=retries)
        self._start_call()
        try:
            reply = api.post(route, body={key: one for key, one in fields.items() if one is not None}, cast_to=bytes)
        except openai.APIError as error:
            with self._counting:
                self._started -= 1
            late = f"no whole reply in {self.settings.timeout_seconds:g} seconds, which is server.timeout_seconds"
            cause = late if isinstance(error, openai.APITimeoutError) else self._cause(error)
            raise CallFailed(getattr(error, "status_code", None), cause) from None
        self._count(calls=1)
        try:
            completion = Completion.model_validate_json(reply)
        except ValidationError as failure:
            fault = failure.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault["loc"] else "it is no JSON object"
            raise CallFailed(200, f"the reply is not that of an OpenAI-compatible server; {cause}") from None
        self._count(prompt_tokens=completion.prompt_tokens or 0, completion_tokens=completion.completion_tokens or 0)
        return completion
