"""Which key a server gets. A key goes only to a server that it is meant for."""

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from keystitch.errors import UsageError

_OPENAI_KEY, _OPENAI_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"
_PROVIDER_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


class Key(NamedTuple):
    variable: str
    """The environment variable that holds the server's key, or would hold it."""
    value: str
    is_provider: bool
    """Whether the other `OPENAI_` variables, such as the organisation and custom headers, are for this server."""


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_provider(url: str) -> bool:
    """`OPENAI_API_KEY` belongs to the server in `OPENAI_BASE_URL`, or else to OpenAI."""
    origin = re.match(r"\w+://[^/]*", url.lower())
    assert origin
    if named := os.environ.get(_OPENAI_URL):
        return f"{named.strip().lower()}/".startswith(f"{origin[0]}/")
    return re.fullmatch(r"https://(\w+\.)?api\.openai\.com(:443)?", origin[0]) is not None


def key_for(url: str) -> Key:
    """The key of `gpu-1.example` is in `KEYSTITCH_API_KEY_GPU__1_EXAMPLE`. Hyphens and dots must differ in the name."""
    host = (urlsplit(url).hostname or "").upper().replace("_", "___").replace("-", "__")
    variable = "KEYSTITCH_API_KEY_" + re.sub("[.:]", "_", host)
    is_provider = _is_provider(url)
    if variable not in os.environ and (is_provider or is_loopback(url)):
        variable = _OPENAI_KEY
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"{variable} has a character that no key has")
    return Key(variable, value, is_provider)


def headers(key: Key) -> dict[str, str]:
    """Return the headers that carry the key. Only the provider also gets those that OpenAI's own client would add."""
    found = {"Authorization": f"Bearer {key.value or 'none'}"}
    if key.is_provider:
        found |= {name: value for name, variable in _PROVIDER_HEADERS.items() if (value := os.environ.get(variable))}
        lines = (line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
        found |= {name.strip().title(): value.strip() for name, colon, value in lines if colon}
    return found
