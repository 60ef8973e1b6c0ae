"""Keeping credentials out of messages, logs and stored settings."""

import logging
import os
import re
from collections.abc import Iterable

_WORDS = r"secret|passw|credential|signature|authorization|custom_headers|(?:access|api|admin)[_-]?key|token(?![a-z])"
_NAME = rf"[\w.-]*(?:{_WORDS})[\w.-]*"
_IN_URI = re.compile(r"(://[^/:@\s]*:|https?://(?=[^/:\s]*@))[^/\s]*(?=@)")
_ASSIGNED = re.compile(rf"((?:[?&]key|(?:[?&]|--)(?:{_NAME}|sig))(?:=|', '| (?!-)))[^&\s'\"]+", re.IGNORECASE)
#: A field in JSON, in YAML or after `--set`. A small number, a switch, a list or a mapping is no secret.
_FIELD = re.compile(
    rf"""(?<![\w-])(?:{_NAME}|key)['"]?\s*[:=]\s*+(?![\[{{]|(?:[\d.]{{1,6}}|true|false|null|none)\b)"""
    r"""['"]?+((?<=")(?:\\.|[^"\\])+|(?<=')[^']+|(?<!['"])[^,}\n]+)""",
    re.IGNORECASE,
)
#: A shorter value of a variable is a switch, and would match ordinary text.
_SHORTEST = 8


def is_secret_name(name: str) -> bool:
    return re.fullmatch(_NAME, name, re.IGNORECASE) is not None


def field_secrets(text: str) -> list[str]:
    """Return the values of the fields in `text` that are named like a secret."""
    return _FIELD.findall(text)


def hidden(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` without `secrets`, or those in variables, URIs, options and `server.extra_body`."""
    variables = (value for name, value in os.environ.items() if value in text and is_secret_name(name))
    for secret in (*secrets, *(value for value in variables if len(value) >= _SHORTEST and value[0] != "/")):
        text = text.replace(secret, "***") if secret else text
    before, setting, fields = text.partition("extra_body")  # elsewhere, `password: ...` may be a user's prose
    text = before + _FIELD.sub(lambda field: field[0].removesuffix(field[1]) + "***", setting + fields)
    return _ASSIGNED.sub(r"\1***", _IN_URI.sub(r"\1***", text))


def hidden_value(name: str, value: str) -> str:
    """Return a setting's value without secrets, of which its name may be the only sign."""
    return "***" if "extra_body" in name and field_secrets(f"{name}={value}") else hidden(value)


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hidden(super().format(record))
