"""What this process may use, and that it leaves nothing behind."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def cores() -> int:
    """Return how many cores this process may run on, within its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def memory_bytes() -> int:
    """Return the memory that this process may use, within its container's limit."""
    size = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


@contextlib.contextmanager
def no_children_left() -> Iterator[None]:
    """End the processes that were started inside the block and outlive it, as engines' workers do after Ctrl-C."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        started = [child for child in psutil.Process().children() if child not in before]
        for child in list(started):
            with contextlib.suppress(psutil.Error):
                started += child.children(recursive=True)
        end_processes(started)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the processes that are started inside the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
