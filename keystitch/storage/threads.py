"""Calls on another thread: one with a deadline, and one that repeats."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """For a first contact with a service, whose client would go on trying for minutes."""
    outcome: Future[Result] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return outcome.result()


@contextlib.contextmanager
def in_background(poll: Callable[[], None], seconds: float = 1.0, *, at_end: bool = True) -> Iterator[None]:
    """Call `poll` now and then while the block runs, and with `at_end` once more when it is done."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            try:
                poll()
            except Exception:  # watching a job must not end it
                logging.getLogger(__name__).exception("a background call failed")

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(timeout=30)
    if at_end:
        poll()
