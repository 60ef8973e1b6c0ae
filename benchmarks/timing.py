"""Contestants take turns, so that a change in the machine's speed falls on all of them."""

import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from rich.box import SIMPLE_HEAD
from rich.table import Table

from keystitch.runtime import console, machine

Result = TypeVar("Result")
Contestant = Callable[[], tuple[float, Result]]


def timed(work: Callable[[], Result], clock: Callable[[], float] = time.perf_counter) -> Contestant[Result]:
    def run() -> tuple[float, Result]:
        started = clock()
        result = work()
        return clock() - started, result

    return run


def race(contestants: Mapping[str, Contestant[Result]], runs: int) -> dict[str, tuple[float, Result]]:
    """Each one's median seconds, and its last result."""
    outcomes: dict[str, list[tuple[float, Result]]] = {name: [] for name in contestants}
    for number in range(runs):
        for name, contestant in contestants.items():
            outcomes[name].append(contestant())
            console.say(f"run {number + 1} of {runs}, {name}: {outcomes[name][-1][0]:.1f} s")
    return {name: (statistics.median(seconds for seconds, _ in own), own[-1][1]) for name, own in outcomes.items()}


def report(rows: Mapping[str, Mapping[str, float]], ratios: Mapping[str, float | None], *, as_json: bool) -> None:
    columns: Sequence[str] = list(dict.fromkeys(column for row in rows.values() for column in row))
    table = Table("", *(column.replace("_", " ") for column in columns), box=SIMPLE_HEAD)
    for name, row in rows.items():
        table.add_row(name, *(f"{row[column]:,.2f}" if column in row else "" for column in columns))
    results = console.results()
    results.print(table)
    for key, ratio in ratios.items():
        results.print(f"{key}: {'does not count' if ratio is None else f'{ratio:.2f}'}")
    if as_json:
        details: dict[str, Any] = {"rows": rows, "machine": platform.machine(), "cores": machine.cores()}
        print(json.dumps({**ratios, **details}), file=console.stdout())
