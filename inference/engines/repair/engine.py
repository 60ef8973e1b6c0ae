"""What the engines that write and repair share: many rows at once, as coroutines on one event loop."""

import abc
import asyncio
import contextlib
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from keystitch.config.generate import DecodeSettings
from keystitch.errors import RowError, UsageError
from keystitch.inference.engines.base import Candidate, Result
from keystitch.inference.engines.repair.repairer import Repairer
from keystitch.inference.engines.repair.writer import SamplingParams, Writer
from keystitch.requests.prompts import Message
from keystitch.requests.request import Request

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
_Finished: TypeAlias = tuple[int, Outcome | None, Exception | None]


class EventLoop:
    """An event loop on a thread of its own, so that calls go on while the caller verifies and saves other rows."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # A daemon, so that Ctrl-C does not wait for a slow reply.
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()

    def wait_for(self, work: Coroutine[Any, Any, Outcome]) -> Outcome:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Stop once `last` has run. The garbage collector may call this on any thread, so the wait is bounded."""
        done = asyncio.run_coroutine_threadsafe(last(), self._loop)
        done.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        with contextlib.suppress(TimeoutError):
            done.result(timeout=1)

    def as_finished(
        self,
        work: Callable[[Item], Coroutine[Any, Any, Outcome]],
        items: Iterable[Item],
        may_start: Callable[[int], bool],
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each item's index and outcome. `may_start` is told how many are under way or not yet yielded.

        After an exception no further item starts, and it is raised once those under way have been yielded.
        """
        waiting, under_way, failure = deque(enumerate(items)), 0, None
        finished: queue.SimpleQueue[list[_Finished[Outcome]]] = queue.SimpleQueue()
        fresh: list[_Finished[Outcome]] = []
        tasks: dict[int, asyncio.Task[None]] = {}

        def hand_over() -> None:
            finished.put(fresh.copy())
            fresh.clear()

        async def run(index: int, item: Item) -> None:
            try:
                fresh.append((index, await work(item), None))
            except Exception as error:
                fresh.append((index, None, error))
            if len(fresh) == 1:  # those of one turn of the loop go together, since a switch of threads is costly
                self._loop.call_soon(hand_over)
            del tasks[index]

        def start(batch: list[tuple[int, Item]]) -> None:
            tasks.update({index: self._loop.create_task(run(index, item)) for index, item in batch})

        try:
            while True:
                batch: list[tuple[int, Item]] = []
                while waiting and not failure and may_start(under_way):
                    batch.append(waiting.popleft())
                    under_way += 1
                if batch:
                    self._loop.call_soon_threadsafe(start, batch)
                if not under_way:
                    break
                for index, outcome, error in finished.get():
                    under_way, failure = under_way - 1, failure or error
                    if outcome is not None:
                        yield index, outcome
        finally:
            if under_way and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks.values()])
        if failure:
            raise failure


class RepairEngine(abc.ABC):
    """An engine whose model writes by itself, after which a text that falls short is repaired."""

    precision: str | None = None
    has_relations = False
    has_chat: bool
    """Whether the model takes any conversation, so that `ask` can be used."""

    def __init__(self, settings: DecodeSettings) -> None:
        self.settings, self.loop = settings, EventLoop()

    @abc.abstractmethod
    def writer(self, request: Request) -> Writer:
        """Return the model with the prompt of `request`, or raise a `RowError` if it cannot take that request."""

    @abc.abstractmethod
    async def _reply(self, messages: Sequence[Message], params: SamplingParams) -> str:
        """Return the model's own answer, or raise a `RowError` if it rejects this conversation alone."""

    @abc.abstractmethod
    def _may_start(self, under_way: int) -> bool:
        """Return whether one more row or conversation may start."""

    async def _texts(self, request: Request) -> Result:
        texts: list[Candidate] = []
        try:
            if request.relations:
                raise RowError("unsupported", "relations need reseal, with an identifier and the model's weights")
            while len(texts) < self.settings.outputs:
                earlier = [one.text for one in texts]
                texts.append(await Repairer(self.writer(request), request, self.settings, earlier).run())
        except RowError as error:
            if not texts:
                return error
        return sorted(texts, key=lambda one: -(one.score or 0))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Result]]:
        return self.loop.as_finished(self._texts, requests, self._may_start)

    async def _answer(self, params: SamplingParams, messages: Sequence[Message]) -> str:
        try:
            return await self._reply(messages, params)
        except RowError:
            return ""

    def ask(self, conversations: Sequence[Sequence[Message]], max_tokens: int = 16) -> list[str]:
        """Return the model's greedy, unconstrained reply to each conversation, in order and without its reasoning.

        A reply is cut at `max_tokens`, and is empty if the model refuses or its conversation is rejected. The calls run
        at once and count in `usage`. This may be called between two results of `generate`.
        """
        if not self.has_chat:
            raise UsageError("only a chat model can be asked a question")
        answer = functools.partial(self._answer, SamplingParams(max_tokens))
        replies = dict(self.loop.as_finished(answer, conversations, self._may_start))
        return [replies[index] for index in range(len(conversations))]
