"""Settings of a model behind an OpenAI-compatible server."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from keystitch.config.base import Settings
from keystitch.constraints import JOB_FIELDS

#: The decode settings that a server can honour. The others belong to a search, or to weights in this process.
DECODE_SETTINGS = (
    *(
        "instruction",
        "template",
        "system",
        "examples",
        *JOB_FIELDS,
        "constraints",
        "revisions",
        "verify",
        "claim_checker",
    ),
    *("outputs", "temperature", "top_p", "seed", "max_tokens"),
)
#: Those of this section that decide the text. The address is not among them: a server may come back at another.
IDENTITY_SETTINGS = {"repair", "calls_per_row", "extra_body"}

Repair = Literal["prefix", "completions", "grammar", "feedback"]


class ServerSettings(Settings):
    url: str | None = None
    """An [OpenAI-compatible server](servers.md) for `generate`, such as `http://gpu-1:8000/v1`."""
    model: str | None = None
    """The model's name on that server."""
    repair: Literal["auto", Repair] = "auto"
    """How a text that falls short is repaired: `prefix`, `completions`, `grammar` or `feedback`. `auto` probes."""
    calls_per_row: Annotated[int, Field(ge=1, le=100)] = 10
    """Calls for one text, after which its row fails."""
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 16
    """Calls in flight."""
    max_calls: PositiveInt | None = None
    """Stop after this many calls. The same command goes on, with as many again."""
    timeout_seconds: PositiveFloat = 120.0
    """For the whole of one reply."""
    retries: NonNegativeInt = 8
    """How often a call is repeated after a 429, a 5xx, a timeout or a lost connection."""
    extra_body: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """Further fields for every call, such as `reasoning_effort`. `null` takes one of ours out."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give the server's address, such as http://gpu-1:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("an address holds no password or parameter. The key goes in an environment variable")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return f"{parts.scheme}://{parts.netloc}{path}"
