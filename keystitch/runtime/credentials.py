"""Keeping credentials out of messages, logs and stored settings."""

import logging
import os
import re

_NAME = r"[\w.-]*(?:secret|passw|credential|signature|access[_-]?key|api[_-]?key|token(?![a-z]))[\w.-]*"
_IN_URI = re.compile(r"(://[^/:@\s]*:)[^/\s]*(?=@)")
_ASSIGNED = re.compile(rf"((?:[?&]|--)(?:{_NAME}|sig)(?:=|', '| (?!-)))[^&\s'\"]+", re.IGNORECASE)
#: A shorter value of a variable is a switch, and would match ordinary text.
_SHORTEST = 8


def is_secret_name(name: str) -> bool:
    return re.fullmatch(_NAME, name, re.IGNORECASE) is not None


def hidden(text: str) -> str:
    """`text` without passwords in URIs, secret options and parameters, or the values of secret variables."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST and value in text and not value.startswith("/") and is_secret_name(name):
            text = text.replace(value, "***")
    return _ASSIGNED.sub(r"\1***", _IN_URI.sub(r"\1***", text))


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hidden(super().format(record))
