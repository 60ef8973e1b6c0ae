"""Calls to an OpenAI-compatible server: counting them, and telling a row's failure from the server's."""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import openai

from keystitch.config.server import KEY_VARIABLE, ServerSettings
from keystitch.errors import KeystitchError, UsageError, first_line, suggestion

_CONNECT_SECONDS, _LIST_SECONDS = 5, 10
#: The statuses that are about one call's content, and not about the server.
_REJECTIONS = (400, 413, 422)


class Rejected(Exception):
    """The server will not take this call, although it may take others."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """For any number of threads. The `openai` client backs off, and honours `Retry-After` of up to two minutes."""

    def __init__(self, settings: ServerSettings) -> None:
        assert settings.url
        self.settings, self._key = settings, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} has a character that no key has")
        self._api = openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            timeout=openai.Timeout(settings.timeout_seconds, connect=_CONNECT_SECONDS),
            max_retries=settings.retries,
        )
        self._usage = Counter(calls=0, prompt_tokens=0, completion_tokens=0)
        self._started, self._counting = 0, threading.Lock()
        self.halt: BaseException | None = None
        """Once this is set, every further call raises it."""

    @property
    def usage(self) -> Counter[str]:
        """Of the calls that were answered."""
        with self._counting:
            return self._usage.copy()

    def _cause(self, error: openai.APIError) -> str:
        """Some servers repeat the key that they refuse."""
        said = error.body.get("message") if isinstance(error.body, Mapping) else None
        cause = first_line(Exception(said) if said else error.__cause__ or error)
        status = f"{error.status_code}: " if isinstance(error, openai.APIStatusError) else ""
        return status + (cause.replace(self._key, "***") if self._key else cause)[:300]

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

    def post(self, route: str, body: Mapping[str, Any], *, retries: int | None = None) -> Mapping[str, Any]:
        """The reply's first choice. Anything but `Rejected` is the server's failure, and stops the job."""
        fields = {"model": self.settings.model, **body, **self.settings.extra_body}
        api = self._api if retries is None else self._api.with_options(max_retries=retries)
        self._start_call()
        try:
            reply = api.post(route, body={key: one for key, one in fields.items() if one is not None}, cast_to=object)
        except openai.APIError as error:
            with self._counting:
                self._started -= 1
            raise self._failure(error) from None
        except ValueError:  # it is not JSON
            reply = None
        choices = reply.get("choices") if isinstance(reply, Mapping) else None
        if not choices or not isinstance(choices, list) or not isinstance(choices[0], Mapping):
            raise KeystitchError(f"{self.settings.url}{route}: its reply is not that of an OpenAI-compatible server")
        used = reply.get("usage") or {}
        with self._counting:
            self._usage.update(calls=1, **{key: used.get(key) or 0 for key in ("prompt_tokens", "completion_tokens")})
        return choices[0]

    def _failure(self, error: openai.APIError) -> Exception:
        url, cause, status = self.settings.url, self._cause(error), getattr(error, "status_code", None)
        if status in (401, 403):
            problem = f"refuses the key in {KEY_VARIABLE}" if self._key else f"wants a key. Put it in {KEY_VARIABLE}"
            return UsageError(f"{url}: {problem} ({cause})")
        if status in (*_REJECTIONS, 404, 405, 500, 501):
            return Rejected(int(status or 0), cause)
        if isinstance(error, openai.APITimeoutError):
            cause = f"no reply in {self.settings.timeout_seconds:g} seconds, which is server.timeout_seconds"
        return KeystitchError(f"{url}: is not answering ({cause})")


def is_about_content(rejection: Rejected) -> bool:
    return rejection.status in _REJECTIONS
