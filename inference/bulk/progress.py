"""How far a running bulk job has come. Its driver records this for `keystitch status`, and nothing resumes from it."""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping

from typing_extensions import TypedDict

from keystitch import storage
from keystitch.errors import KeystitchError, message
from keystitch.runtime import credentials
from keystitch.storage import fences, threads

FORMAT_VERSION = 1
FILE = "_progress.json"
_SAVE_SECONDS = 2.0
#: The rate is that of the latest saves that brought new rows, so it follows a server that slows down.
_RATE_SAVES = 150


class Progress(TypedDict):
    """`_progress.json`."""

    format_version: int
    rows: int
    done: int
    """Rows that have a text or an error."""
    errors: dict[str, int]
    usage: dict[str, int]
    rows_per_second: float | None
    stopped_by: str | None
    """What ended the job early, if it lived to say so."""


class Tally:
    """The job adds rows to it on one thread, and another thread reads it."""

    def __init__(self, rows: int, done: int, errors: Mapping[str, int], usage: Mapping[str, int]) -> None:
        self._rows, self._done, self._errors, self._usage = rows, done, Counter(errors), Counter(usage)
        self._marks = deque([(time.monotonic(), done)], _RATE_SAVES)
        self._lock = threading.Lock()

    def add(self, rows: int, errors: Mapping[str, int], usage: Mapping[str, int]) -> None:
        """Count further finished rows, the error codes among them, and the calls and tokens that they took."""
        with self._lock:
            self._done += rows
            self._errors.update(errors)
            self._usage.update(usage)

    def read(self, stopped_by: str | None = None) -> Progress:
        with self._lock:
            now, (since, before) = time.monotonic(), self._marks[0]
            if self._done > self._marks[-1][1]:
                self._marks.append((now, self._done))
            return {
                "format_version": FORMAT_VERSION,
                "rows": self._rows,
                "done": min(self._done, self._rows),
                "errors": dict(self._errors),
                "usage": dict(self._usage),
                "rows_per_second": (self._done - before) / (now - since) if self._done > before else None,
                "stopped_by": stopped_by,
            }


@contextlib.contextmanager
def recording(
    folder: str, rows: int, done: int = 0, errors: Mapping[str, int] = {}, usage: Mapping[str, int] = {}
) -> Iterator[Tally]:
    """Keep the record in a job's `folder` current. `done`, `errors` and `usage` are those of its earlier runs.

    The record stays only if the block is left by an error.
    """
    tally, path, held = Tally(rows, done, errors, usage), storage.join(folder, FILE), fences.current()

    def save(stopped_by: str | None = None) -> None:
        with fences.enforcing(held):
            storage.write_json(path, tally.read(stopped_by))

    save()
    try:
        with threads.in_background(save, _SAVE_SECONDS, at_end=False):
            yield tally
    except BaseException as error:
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else getattr(error, "cause", message(error))
        with contextlib.suppress(KeystitchError, OSError):  # the store may be what has failed
            threads.within(_SAVE_SECONDS, lambda: save(credentials.hidden(cause)))
        raise
    storage.remove(path)


def read(folder: str) -> Progress | None:
    path = storage.join(folder, FILE)
    try:
        return storage.read_record(path, Progress, FORMAT_VERSION)
    except KeystitchError:
        if storage.exists(path):
            raise
        return None
