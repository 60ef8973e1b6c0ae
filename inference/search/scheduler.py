"""The search core: many searches share each step, and a finished one's place is refilled (IPS, algorithm 1)."""

import logging
from collections import deque
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

from keystitch.errors import RowError
from keystitch.inference.matching.columns import fitted
from keystitch.inference.runner.attention import BACKENDS, send
from keystitch.inference.runner.decoders import Decoder, Feed
from keystitch.inference.runner.scores import Head, Scores
from keystitch.inference.search.cohorts import Cohort, Finished, Search

Result = TypeVar("Result")

#: Prompts are read once this share of the slots is free: reading them one at a time would waste the matrix products.
_REFILL_SHARE = 1 / 8


#: The work for one request. It yields searches, is sent each one's results (best first), and may then yield more.
Job = Generator[list[Search], list[list[Finished]], Result]


def together(jobs: Sequence[Job[Result]]) -> Job[list[Result]]:
    """Several jobs as one, whose searches share the batch."""
    results: dict[int, Result] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while True:
        asked: dict[int, list[Search]] = {}
        for index, reply in replies.items():
            try:
                asked[index] = jobs[index].send(reply)
            except StopIteration as end:
                results[index] = end.value
        if not asked:
            return [results[index] for index in range(len(jobs))]
        found = iter((yield [search for searches in asked.values() for search in searches]))
        replies = {index: [next(found) for _ in searches] for index, searches in asked.items()}


@dataclass
class _Pending(Generic[Result]):
    index: int
    job: Job[Result]
    results: list[list[Finished]] = field(default_factory=list)
    open: int = 0


@dataclass
class _Slot:
    search: Search
    owner: _Pending[Any]
    finished: list[Finished]
    number: int = -1
    """Its row in its cohort's tables, which stays the same while its slot in the decoder moves."""


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


class _Batch:
    """The searches in flight. `slots` are in the decoder's order."""

    def __init__(self, decoder: Decoder, head: Head, capacity: int) -> None:
        self.decoder, self.head = decoder, head
        self.slots: list[_Slot] = []
        self._cohorts: dict[Hashable, Cohort] = {}
        self._unused = list(range(capacity))[::-1]
        self._slot_of = np.zeros(capacity, np.int64)
        self._starting: list[_Slot] = []
        decoder.reset(capacity)

    def place_of(self, slot: _Slot) -> int:
        return int(self._slot_of[slot.number])

    def admit(self, new: list[_Slot]) -> None:
        for slot in new:
            slot.number = self._unused.pop()
            self._slot_of[slot.number] = len(self.slots)
            self.slots.append(slot)
        self._starting += new
        self.decoder.prefill([slot.search.prompt for slot in new])

    def replace(self, old: _Slot, new: _Slot) -> None:
        """Hand a slot to a search that has the same prompt, so that the prompt is not read again."""
        place, new.number = self.place_of(old), old.number
        self.slots[place] = new
        self._starting.append(new)
        self.decoder.rewind(place)

    def release(self, slot: _Slot) -> None:
        place, last = self.place_of(slot), self.slots[-1]
        self.decoder.release(place)
        self.slots[place], self._slot_of[last.number] = last, place
        self.slots.pop()
        self._unused.append(slot.number)

    def _start(self) -> None:
        by_kind: dict[Hashable, list[_Slot]] = {}
        for slot in self._starting:
            by_kind.setdefault((slot.search.rules, type(slot.search.selector)), []).append(slot)
        self._starting = []
        for kind, slots in by_kind.items():
            if kind not in self._cohorts:
                self._cohorts[kind] = Cohort(slots[0].search)
            numbers = np.array([slot.number for slot in slots])
            self._cohorts[kind].admit(numbers, [slot.search for slot in slots], [slot.finished for slot in slots])

    def _scores(self, cohorts: Sequence[Cohort]) -> Scores:
        """Run the model on the cohorts' hypotheses, and return their scores in the cohorts' order."""
        feeds, needs = zip(*((cohort.feed(), cohort.needs()) for cohort in cohorts), strict=True)
        feed = np.concatenate(feeds, 1)
        feed[0] = self._slot_of[feed[0]]
        order = feed[0].argsort(kind="stable")
        features = self.decoder.step(Feed(*torch.from_numpy(feed.take(order, 1))))
        width = max(need.extra_token_ids.shape[1] for need in needs)
        extra = np.concatenate([fitted(need.extra_token_ids, width, -1) for need in needs])
        is_scored = np.concatenate([need.is_scored for need in needs])[order]
        is_scored[0] = True
        if not is_scored.all():
            features = features[send(torch.from_numpy(is_scored.nonzero()[0]), features)]
        rows = np.empty_like(order)
        rows[order] = is_scored.cumsum() - 1
        scored, penalty = order[is_scored], next(filter(None, (need.word_penalty for need in needs)), None)
        if penalty:
            nats = [need.word_penalty.nats if need.word_penalty else np.zeros(len(need.is_scored)) for need in needs]
            penalty = penalty._replace(nats=np.concatenate(nats)[scored])
        return self.head(features, extra[scored], max(cohort.top_tokens for cohort in cohorts), penalty).of(rows)

    def step(self) -> list[_Slot]:
        """Extend every search by one token, and return those that have ended."""
        self._start()
        cohorts = [cohort for cohort in self._cohorts.values() if cohort.size]
        scores, start, ended = self._scores(cohorts), 0, []
        for cohort in cohorts:
            own, start = scores.of(np.arange(start, start + cohort.size)), start + cohort.size
            ended += [self.slots[place] for place in self._slot_of[cohort.advance(own)].tolist()]
        return ended


class Scheduler:
    def __init__(self, decoder: Decoder, head: Head, capacity: int) -> None:
        self.decoder, self.head, self.capacity = decoder, head, capacity

    @torch.inference_mode()
    def _work(self, batch: _Batch, waiting: deque[_Slot]) -> list[_Slot]:
        """Refill the batch, take one step, and return the searches that have ended."""
        free = self.capacity - len(batch.slots)
        with sdpa_kernel(BACKENDS):
            if waiting and (not batch.slots or (self.decoder.refills and free >= self.capacity * _REFILL_SHARE)):
                batch.admit([waiting.popleft() for _ in range(min(free, len(waiting)))])
            return batch.step()

    def run(self, jobs: Iterable[Job[Result]]) -> Iterator[tuple[int, Result | RowError]]:
        """Each job's index and result, as they finish."""
        upcoming = (_Pending(index, job) for index, job in enumerate(jobs))
        waiting: deque[_Slot] = deque()
        batch: _Batch | None = None

        def resume(pending: _Pending[Result]) -> Iterator[tuple[int, Result | RowError]]:
            try:
                searches = pending.job.send(pending.results) if pending.results else next(pending.job)
            except StopIteration as end:
                yield pending.index, end.value
            except RowError as error:
                yield pending.index, error
            else:
                pending.results, pending.open = [[] for _ in searches], len(searches)
                waiting.extend(map(_Slot, searches, [pending] * len(searches), pending.results))

        while True:
            in_flight = batch.slots if batch else []
            while len(in_flight) + len(waiting) < self.capacity and (pending := next(upcoming, None)):
                yield from resume(pending)
            if not in_flight and not waiting:
                return
            try:
                batch = batch or _Batch(self.decoder, self.head, self.capacity)
                ended = self._work(batch, waiting)
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error) or self.capacity == 1:
                    raise
                waiting.extendleft(batch.slots if batch else ())
                self.capacity, batch = self.capacity // 2, None
                logging.getLogger(__name__).warning("out of memory; going on with %d searches at once", self.capacity)
                continue
            successors: dict[int, _Slot] = {}
            for slot in ended:
                slot.finished.sort(key=lambda finished: -finished.score)
                slot.owner.open -= 1
                if not slot.owner.open:
                    yield from resume(slot.owner)
                    if slot.owner.open and self.decoder.refills and waiting[-1].search.prompt == slot.search.prompt:
                        successors[slot.number] = waiting.pop()
            with torch.inference_mode():
                for slot in sorted(ended, key=batch.place_of, reverse=True):  # so that no ended slot is moved
                    if successor := successors.get(slot.number):
                        batch.replace(slot, successor)
                    else:
                        batch.release(slot)
