"""A lease in storage, so that one process at a time works on a folder.

It is taken by creating the next numbered file, which only one contender can do. Its holder rewrites that file as a
heartbeat. A contender watches for the beat instead of comparing times, so no two clocks need agree.

The holder also leaves an empty file with a random name. The lease is held while that file is there and no higher
number is, which one listing tells any worker. It also holds when the folder is deleted and the numbers start again.
"""

import contextlib
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from keystitch import storage
from keystitch.errors import KeystitchError
from keystitch.storage import fences, threads

FORMAT_VERSION = 1
_BEATS_PER_TERM = 6


class Busy(KeystitchError):
    """A live process holds the lease."""


class Lost(KeystitchError):
    """This process held the lease, and no longer does."""


def _highest(names: list[str]) -> int:
    return max((int(name.removesuffix(".json")) for name in names if name.endswith(".json")), default=0)


@dataclass(frozen=True)
class _Fence:
    folder: str
    number: int
    token: str

    def __call__(self) -> None:
        names = storage.children(self.folder)
        if self.token not in names or _highest(names) > self.number:
            raise Lost(f"{self.folder}: this process lost its lease, as another took over its work or removed it")


class Lease:
    def __init__(self, folder: str, seconds: float, say: Callable[[str], None] = lambda message: None) -> None:
        self.folder, self.seconds, self._say = folder, seconds, say
        self.number, self._beats, self._token = 0, 0, f"{uuid.uuid4().hex}.token"
        self._renewing = threading.Lock()

    @property
    def fence(self) -> _Fence:
        return _Fence(self.folder, self.number, self._token)

    def _path(self, number: int) -> str:
        return storage.join(self.folder, f"{number:09}.json")

    def _last(self) -> int:
        return _highest(storage.children(self.folder))

    def _content(self, *, released: bool = False) -> dict[str, Any]:
        self._beats += 1
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        own = {"holder": holder, "seconds": self.seconds, "beat": self._beats, "released": released}
        return {"format_version": FORMAT_VERSION, **own}

    def _outwait(self, number: int) -> None:
        """Returns once the holder has let go, or has been silent for its whole term."""

        def read() -> dict[str, Any]:
            try:
                if storage.size(self._path(number)):
                    return storage.read_versioned(self._path(number), FORMAT_VERSION)
            except (KeystitchError, FileNotFoundError):
                if self._last() > number:
                    raise Busy("another process has just taken over") from None
                raise
            return {"holder": "a process that has just begun", "seconds": self.seconds, "released": False}

        first, started = read(), time.monotonic()
        if not first["released"]:
            self._say(f"{first['holder']} has the lease; waiting up to {first['seconds']:g} s for a sign of life")
        while not (latest := read())["released"] and time.monotonic() - started < first["seconds"]:
            if latest != first:
                raise Busy(f"{first['holder']} is at work")
            time.sleep(first["seconds"] / _BEATS_PER_TERM / 5)

    def take(self) -> None:
        if last := self._last():
            self._outwait(last)
        self.number, earlier = last + 1, storage.children(self.folder)
        # A very late contender could create a number that has been cleared away, so look again.
        if not storage.create_json(self._path(self.number), self._content()) or self._last() > self.number:
            raise Busy("another process has just begun")
        storage.write_bytes(storage.join(self.folder, self._token), b"")
        for name in earlier:
            storage.remove(storage.join(self.folder, name))

    def check(self, *, released: bool = False) -> None:
        """Renew the lease, so that nobody can take it for a whole term. Raises `Lost` if it is too late for that."""
        with self._renewing, fences.enforcing((self.fence,)):
            storage.write_json(self._path(self.number), self._content(released=released))
            self.fence()

    def release(self) -> None:
        """Let the next command in at once, and shut out any worker of this one that is still running."""
        self.check(released=True)
        storage.remove(storage.join(self.folder, self._token))


def is_held(folder: str, seconds: float) -> bool:
    """Return whether a live process holds the lease. This waits for its next beat, and changes nothing."""
    watcher = Lease(folder, seconds)
    try:
        if last := watcher._last():
            watcher._outwait(last)
    except Busy:
        return True
    return False


@contextlib.contextmanager
def holding(folder: str, seconds: float, say: Callable[[str], None] = lambda message: None) -> Iterator[Lease]:
    """Raises `Busy` if another holds the lease. If it is lost, the block is interrupted and can write nothing more."""
    lease, lost = Lease(folder, seconds, say), threading.Event()
    lease.take()

    def beat() -> None:
        try:
            lease.check()
        except Lost:
            if not lost.is_set():
                lost.set()
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def interrupt(*_: object) -> None:
        if lost.is_set():
            raise KeyboardInterrupt

    # A job that a script starts in the background is born ignoring this signal.
    is_deaf = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    )
    if is_deaf:
        signal.signal(signal.SIGINT, interrupt)
    try:
        with (
            threads.in_background(beat, seconds / _BEATS_PER_TERM, at_end=False),
            fences.enforcing((*fences.current(), lease.fence)),
        ):
            yield lease
    except KeyboardInterrupt:
        if lost.is_set():
            lease.check()
        raise
    finally:
        if is_deaf:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        with contextlib.suppress(Exception):  # then it lapses by itself
            threads.within(seconds, lease.release)
