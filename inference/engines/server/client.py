"""Calls to an OpenAI-compatible server: sending them, counting them, and naming what went wrong.

They go through aiohttp, since the `openai` client alone takes several times as long for a call as all else in a row.
"""

import asyncio
import contextlib
import email.utils
import functools
import json
import random
import re
import time
import urllib.request
from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from keystitch import __version__
from keystitch.config.server import ServerSettings
from keystitch.errors import KeystitchError, UsageError, first_line, suggestion
from keystitch.inference.engines.server import keys
from keystitch.inference.engines.server.completions import Completion, parse_completion
from keystitch.runtime import credentials

_CONNECT_SECONDS, _LIST_SECONDS = 5, 10
#: Uvicorn, under vLLM and SGLang, closes an idle connection after five seconds.
_KEEP_ALIVE_SECONDS = 4
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.5, 8.0, 120.0


class CallFailed(Exception):
    """One call got no usable reply. The server may still answer others."""

    def __init__(self, status: int | None, message: str, retry_after: float = 0.0) -> None:
        super().__init__(f"{status}: {message}" if status else message)
        self.status, self.retry_after = status, retry_after

    @property
    def is_about_content(self) -> bool:
        return self.status in (400, 413, 422)

    @property
    def is_transient(self) -> bool:
        may_pass = self.status is None or self.status in (408, 409, 429) or self.status >= 500
        return may_pass and self.retry_after <= _LONGEST_RETRY_AFTER

    def says(self, pattern: str) -> bool:
        return re.search(pattern, str(self), re.IGNORECASE) is not None


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that the server asks for, or 0. It may state milliseconds, seconds or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            return max(0.0, unit * float(headers[name]))
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0


def _proxy_for(url: str) -> str | None:
    """aiohttp's own `trust_env` would look this up again for every call, on another thread."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or keys.is_loopback(url) or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _json_or_text(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return content.decode(errors="replace").strip()


class Client:
    """For the coroutines of one event loop. It follows no redirect, and takes no proxy to this machine."""

    def __init__(self, settings: ServerSettings) -> None:
        assert settings.url
        self.settings, self.url, self.key = settings, settings.url, keys.key_for(settings.url)
        self.usage = Counter(calls=0, prompt_tokens=0, completion_tokens=0)
        """The calls that were answered, and their tokens."""
        self._started = 0

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        tls: Any = True
        if self.url.startswith("https:"):
            import httpx2

            tls = httpx2.create_ssl_context()  # which trusts the system's certificates on any platform
        own = {"Content-Type": "application/json", "User-Agent": f"keystitch/{__version__}"}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=tls),
            headers=own | keys.headers(self.key),
            proxy=_proxy_for(self.url),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    def _shown(self, cause: object) -> str:
        """Return the server's own words, without the secrets that it may have repeated."""
        for name in ("error", "message"):
            cause = (cause.get(name) or cause) if isinstance(cause, Mapping) else cause
        line = first_line(cause if isinstance(cause, Exception) else Exception(cause or "it gives no cause"))
        secrets = [self.key.value, *credentials.field_secrets(json.dumps(self.settings.extra_body))]
        return "an HTML page" if line.startswith("<") else credentials.hidden(line, secrets)[:300]

    async def _send(self, route: str, body: bytes | None, seconds: float) -> tuple[Mapping[str, str], bytes]:
        """Return the headers and the content of a successful reply. `seconds` bounds the whole of it."""
        timeout = aiohttp.ClientTimeout(total=seconds, connect=_CONNECT_SECONDS)
        try:
            async with self._session.request(
                "POST" if body else "GET", self.url + route, data=body, timeout=timeout, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            raise CallFailed(None, self._shown(error)) from None
        except TimeoutError:
            raise CallFailed(None, f"no whole reply in {seconds:g} seconds, which is server.timeout_seconds") from None
        if response.status < 300:
            return response.headers, content
        target = response.status < 400 and response.headers.get("location")
        cause = f"it redirects to {target}, and no redirect is followed" if target else _json_or_text(content)
        raise CallFailed(response.status, self._shown(cause), _retry_after(response.headers))

    async def check_model(self) -> None:
        """Fail at once on a wrong address or name. llama.cpp would answer to any name."""
        try:
            listing = _json_or_text((await self._send("/models", None, _LIST_SECONDS))[1])
        except CallFailed as failure:
            if failure.status:  # not every server has a list, nor may every key read it
                return
            cause = f"no reply in {_LIST_SECONDS} seconds" if failure.says("timeout_seconds") else failure
            raise UsageError(f"{self.url}: no server answers there ({cause})") from None
        name, entries = str(self.settings.model), listing.get("data") if isinstance(listing, Mapping) else None
        listed = [one for one in entries if isinstance(one, Mapping)] if isinstance(entries, list) else []
        names = {str(known) for one in listed for known in (one.get("id"), *(one.get("aliases") or ()))}
        if names and not any(name in (one, one.removesuffix(":latest"), one.rpartition("/")[2]) for one in names):
            raise UsageError(f"{self.url}: serves no model {name!r}. {suggestion(name, names)}")

    async def _complete(self, route: str, body: bytes) -> Completion:
        headers, content = await self._send(route, body, self.settings.timeout_seconds)
        try:
            return parse_completion(content)
        except ValueError as fault:
            match said := _json_or_text(content):  # some gateways send an error with status 200
                case {"error": {"code": code}} if re.fullmatch(r"[45]\d\d", str(code)):
                    raise CallFailed(int(code), self._shown(said), _retry_after(headers)) from None
                case {"error": dict() | str()}:
                    raise CallFailed(502, self._shown(said), _retry_after(headers)) from None
            cause = fault if isinstance(said, dict) else "it is no JSON object"
            raise CallFailed(200, f"the reply is not that of an OpenAI-compatible server; {cause}") from None

    async def post(self, route: str, body: Mapping[str, Any], *, retries: int | None = None) -> Completion:
        """Return the server's reply, or raise `CallFailed` after the retries. Fields that are None are not sent."""
        fields = {"model": self.settings.model, **body, **self.settings.extra_body}
        content = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        if self._started == self.settings.max_calls:
            raise KeystitchError(f"stopped at the limit of {self._started:,} calls")
        self._started += 1
        left, pause = self.settings.retries if retries is None else retries, _FIRST_PAUSE
        while True:
            try:
                completion = await self._complete(route, content)
                break
            except CallFailed as failure:
                if failure.status == 200:
                    self.usage["calls"] += 1
                    raise
                if not (left and failure.is_transient):
                    self._started -= 1
                    raise
                await asyncio.sleep(failure.retry_after or pause * random.uniform(0.75, 1))
                left, pause = left - 1, min(2 * pause, _LONGEST_PAUSE)
        self.usage["calls"] += 1
        self.usage["prompt_tokens"] += completion.prompt_tokens
        self.usage["completion_tokens"] += completion.completion_tokens
        return completion
