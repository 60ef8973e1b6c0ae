"""Failures that carry a message meant for the user."""

import difflib
from collections.abc import Iterable
from typing import Literal

ErrorCode = Literal[
    "invalid_request", "unsatisfiable", "unsupported", "search_failed", "cut_off", "not_an_answer", "unsupported_claim"
]


class KeystitchError(Exception):
    """A job could not be finished. The command line exits with 1."""


class UsageError(KeystitchError):
    """A bad option, recipe or file. The command line exits with 2."""


class RowError(Exception):
    """One request failed. It becomes that row's `error`, and the job goes on."""

    def __init__(self, code: ErrorCode, message: str, rejected_text: str | None = None) -> None:
        """`rejected_text` is the best attempt, for a person to finish."""
        super().__init__(message)
        self.code, self.rejected_text = code, rejected_text


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """A library's message, cut to what fits in one of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" *")]
    return lines[0] if lines else type(error).__name__


def message(error: BaseException) -> str:
    """Of one of our errors, or of the operating system's."""
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
