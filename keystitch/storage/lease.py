"""A lease in storage, so that one process at a time works on a folder.

It is taken by creating the next numbered file, which only one contender can do. Its holder rewrites that file as a
heartbeat. A contender watches for the beat instead of comparing times, so no two clocks need agree.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from keystitch import storage
from keystitch.errors import KeystitchError
from keystitch.storage import threads

FORMAT_VERSION = 1
_BEATS_PER_TERM = 6


class Busy(KeystitchError):
    """A live process holds the lease."""


class Lease:
    def __init__(self, folder: str, seconds: float, say: Callable[[str], None] = lambda message: None) -> None:
        self.folder, self.seconds, self._say = folder, seconds, say
        self.number, self._beats = 0, 0
        self._renewing = threading.Lock()

    def _path(self, number: int) -> str:
        return storage.join(self.folder, f"{number:09}.json")

    def _numbers(self) -> list[int]:
        return [int(name[:-5]) for name in storage.children(self.folder) if name.endswith(".json")]

    def _content(self, *, released: bool = False) -> dict[str, Any]:
        self._beats += 1
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        own = {"holder": holder, "seconds": self.seconds, "beat": self._beats, "released": released}
        return {"format_version": FORMAT_VERSION, **own}

    def _outwait(self, number: int) -> None:
        """Returns once the holder has let go, or has been silent for its whole term."""

        def read() -> dict[str, Any]:
            try:
                return storage.read_versioned(self._path(number), FORMAT_VERSION)
            except KeystitchError:
                if max(self._numbers(), default=0) > number:
                    raise Busy("another process has just taken over") from None
                raise

        first, started = read(), time.monotonic()
        if not first["released"]:
            self._say(f"{first['holder']} has the lease; waiting up to {first['seconds']:g} s for a sign of life")
        while not (latest := read())["released"] and time.monotonic() - started < first["seconds"]:
            if latest != first:
                raise Busy(f"{first['holder']} is at work")
            time.sleep(first["seconds"] / _BEATS_PER_TERM / 5)

    def take(self) -> None:
        if last := max(self._numbers(), default=0):
            self._outwait(last)
        self.number = last + 1
        # A very late contender could create a number that has been cleared away, so look again.
        if not storage.create_json(self._path(self.number), self._content()) or max(self._numbers()) > self.number:
            raise Busy("another process has just begun")
        for number in self._numbers():
            if number < self.number:
                storage.remove(self._path(number))

    def renew(self, *, released: bool = False) -> bool:
        """Whether the lease is still ours. If so, nobody can take it for a whole term."""
        with self._renewing:
            storage.write_json(self._path(self.number), self._content(released=released))
            return max(self._numbers()) == self.number

    def check(self) -> None:
        if not self.renew():
            raise KeystitchError("this process was silent for so long that another took over its work")


@contextlib.contextmanager
def holding(folder: str, seconds: float, say: Callable[[str], None] = lambda message: None) -> Iterator[Lease]:
    """Raises `Busy` if another holds the lease. If it is lost, the block is interrupted."""
    lease, lost = Lease(folder, seconds, say), threading.Event()
    lease.take()

    def beat() -> None:
        if not lost.is_set() and not lease.renew():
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
        with threads.in_background(beat, seconds / _BEATS_PER_TERM, at_end=False):
            yield lease
    except KeyboardInterrupt:
        if lost.is_set():
            lease.check()
        raise
    finally:
        if is_deaf:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        with contextlib.suppress(Exception):  # then it lapses by itself
            threads.within(seconds, lambda: lease.renew(released=True))
