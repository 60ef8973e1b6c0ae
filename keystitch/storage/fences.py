"""Fencing: a process that has lost its lease can change no file, however long it was paused or cut off.

`storage.writing` and `storage.remove` are the only ways to change a file, and both call `check`. Holding a lease puts
its fence in force. A worker in another process or thread is handed `current()`, and works inside `enforcing`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

#: Each raises once its lease is no longer held. They can be pickled.
Fences = tuple[Callable[[], None], ...]

_in_force = ContextVar[Fences]("fences", default=())


def current() -> Fences:
    return _in_force.get()


@contextlib.contextmanager
def enforcing(fences: Fences) -> Iterator[None]:
    token = _in_force.set(fences)
    try:
        yield
    finally:
        _in_force.reset(token)


def check() -> None:
    for fence in current():
        fence()
