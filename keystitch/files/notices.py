"""Warnings about how a file was read. A file may be read several times, and by a worker that has no terminal."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_sink: ContextVar[Callable[[str], object]] = ContextVar("sink", default=logging.getLogger("keystitch").warning)


def warn(message: str) -> None:
    _sink.get()(message)


@contextlib.contextmanager
def sent_to(show: Callable[[str], object]) -> Iterator[None]:
    """Each warning goes to `show` once, and not to the log."""
    token = _sink.set(functools.cache(show))
    try:
        yield
    finally:
        _sink.reset(token)
