"""Results go to standard output, progress and warnings to standard error, and the libraries' chatter to a log."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from keystitch.runtime import credentials

#: Takes the share of the work that is done, and a few words on it.
Advance = Callable[[float, str], None]

_LOG_LINE_SECONDS = 15
_streams: dict[int, IO[str]] = {}


def stdout() -> IO[str]:
    return _streams.get(1, sys.stdout)


def _console(descriptor: int) -> Console:
    file = _streams.get(descriptor, sys.stdout if descriptor == 1 else sys.stderr)
    return Console(file=file, highlight=False, markup=False, emoji=False, width=None if file.isatty() else 200)


def results() -> Console:
    return _console(1)


_bars: list[Progress] = []


def say(message: str, style: str = "") -> None:
    (_bars[-1].console if _bars else _console(2)).print(credentials.hidden(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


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
