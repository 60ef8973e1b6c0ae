"""Clocks and races. Contestants take turns, so that a change in the machine's speed falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from keystitch.runtime import console

Result = TypeVar("Result")


class Timed(NamedTuple, Generic[Result]):
    seconds: float
    result: Result


Contestant = Callable[[], Timed[Result]]


def wall_time(work: Callable[[], Result], clock: Callable[[], float] = time.perf_counter) -> Timed[Result]:
    started = clock()
    result = work()
    return Timed(clock() - started, result)


def cpu_time(work: Callable[[], Result]) -> Timed[Result]:
    return wall_time(work, time.process_time)


def race(contestants: Mapping[str, Contestant[Result]], turns: int) -> dict[str, Timed[Result]]:
    """Run the contestants in their order, `turns` times. Return each one's median seconds and its last result."""
    outcomes: dict[str, list[Timed[Result]]] = {name: [] for name in contestants}
    for turn in range(turns):
        for name, contestant in contestants.items():
            outcomes[name].append(contestant())
            console.say(f"turn {turn + 1} of {turns}, {name}: {outcomes[name][-1].seconds:.1f} s")
    return {
        name: Timed(statistics.median(one.seconds for one in own), own[-1].result) for name, own in outcomes.items()
    }
