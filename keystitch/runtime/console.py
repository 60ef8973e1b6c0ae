"""Results go to standard output, progress and warnings to standard error, and the libraries' chatter to a log."""

import contextlib
import io
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.segment import Segment

from keystitch.runtime import credentials

#: Takes the share of the work that is done, and a few words on it.
Advance = Callable[[float, str], None]

_LOG_LINE_SECONDS = 15
_streams: dict[int, IO[str]] = {}
#: What a terminal would act on, and the stand-ins for bytes that are not text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
#: What would also let a name in a message start a line of its own, or turn the line around.
_LAYOUT = re.compile("[\n\u2028-\u202e\u2066-\u2069]")


def _escaped(text: str, pattern: re.Pattern[str] = _CONTROLS) -> str:
    """The escapes are JSON's, so that a line of JSON keeps its meaning."""
    return pattern.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def printable(text: str) -> str:
    """Return `text` as one line that a terminal shows and does not act on, for what quotes a file or a server."""
    return _escaped(_escaped(text), _LAYOUT)


class _EscapingStream(io.TextIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, text: str) -> int:
        _stream(self._descriptor).write(_escaped(text))
        return len(text)

    def flush(self) -> None:
        _stream(self._descriptor).flush()

    def close(self) -> None:
        """The stream outlives this view of it, so it is not even flushed."""


class _EscapingConsole(Console):
    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        for text, style, control in super().render(*arguments, **options):
            yield Segment(text if control else _escaped(text), style, control)


def _stream(descriptor: int) -> IO[str]:
    return _streams.get(descriptor, sys.stdout if descriptor == 1 else sys.stderr)


def stdout() -> IO[str]:
    """Return the stream for results. It escapes every control character but line feeds and tabs."""
    return cast(IO[str], _EscapingStream(1))


def stderr() -> IO[str]:
    return cast(IO[str], _EscapingStream(2))


def _console(descriptor: int) -> Console:
    file = _stream(descriptor)
    return _EscapingConsole(file=file, highlight=False, markup=False, emoji=False, width=None if file.isatty() else 200)


def results() -> Console:
    return _console(1)


_bars: list[Progress] = []


def say(message: str, style: str = "") -> None:
    (_bars[-1].console if _bars else _console(2)).print(credentials.hidden(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"warning: {printable(credentials.hidden(message))}", "yellow")


def skipped(stage: str) -> None:
    say(f"{stage}: up to date, skipped", "dim")


@contextlib.contextmanager
def chatter_to(log: Path) -> Iterator[None]:
    """Send all that libraries and their processes print to `log`. They write to the descriptors, so those move."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            _streams[descriptor] = os.fdopen(os.dup(descriptor), "w", 1, encoding="utf-8", errors="backslashreplace")
            os.dup2(file.fileno(), descriptor)
    handler = logging.StreamHandler()
    handler.setFormatter(credentials.Formatter("%(asctime)s %(name)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    try:
        yield
    finally:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            with contextlib.suppress(OSError):
                stream.flush()
            original = _streams.pop(descriptor)
            os.dup2(original.fileno(), descriptor)
            with contextlib.suppress(OSError):
                original.close()


@contextlib.contextmanager
def progress(stage: str) -> Iterator[Advance]:
    """A bar on a terminal; elsewhere, such as in a scheduler's log, a line now and then."""
    console = _console(2)
    if not console.is_terminal:
        said = -float(_LOG_LINE_SECONDS)

        def log_line(share: float, detail: str) -> None:
            nonlocal said
            if time.monotonic() - said >= _LOG_LINE_SECONDS:
                said = time.monotonic()
                say(f"{stage}: {share:.0%} {detail}")

        yield log_line
        return
    detail = TextColumn("{task.fields[detail]}", markup=False)
    columns = (TextColumn(f"{stage:<9}"), BarColumn(24), TaskProgressColumn(), TimeElapsedColumn(), detail)
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(stage, total=1, detail="starting")
        _bars.append(bar)
        try:
            yield lambda share, detail: bar.update(task, completed=min(share, 0.999), detail=detail)
            bar.update(task, completed=1)
        finally:
            _bars.pop()


def duration(seconds: float) -> str:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    return next(
        (f"{seconds / size:.1f} {unit}" for size, unit in units if seconds >= 2 * size), f"{seconds:.0f} seconds"
    )


def usage(counts: Mapping[str, float]) -> str:
    return "{calls:,.0f} calls, {prompt_tokens:,.0f} tokens in and {completion_tokens:,.0f} out".format_map(counts)


def pace(unit: str, total: int) -> Callable[[int], str]:
    """From how many are done to a few words on the rate and the time left. The clock starts with the first call."""
    first: list[tuple[int, float]] = []

    def describe(done: int) -> str:
        if not first:
            first.append((done, time.monotonic()))
        count, seconds = done - first[0][0], time.monotonic() - first[0][1]
        if count <= 0 or seconds <= 0:
            return f"{done:,} of {total:,} {unit}"
        rate = count / seconds
        speed = f"{rate:,.1f} a second" if rate >= 1 else f"{60 * rate:.1f} a minute"
        return f"{done:,} of {total:,} {unit}, {speed}, {duration((total - done) / rate)} left"

    return describe
