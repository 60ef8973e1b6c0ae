"""The search core: many searches share each step, and a finished one's place is refilled (IPS, algorithm 1)."""

import logging
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

from keystitch.errors import RowError
from keystitch.inference.runner.attention import BACKENDS, send
from keystitch.inference.runner.decoders import Decoder, Feed
from keystitch.inference.runner.scores import Head, Scores
from keystitch.inference.search.selection import Hypothesis, Options, Rules, Selector

Result = TypeVar("Result")

#: Prompts are read once this share of the slots is free: reading them one at a time would waste the matrix products.
_REFILL_SHARE = 1 / 8


class Search(NamedTuple):
    prompt: list[int]
    first_token: int
    state: Any
    rules: Rules
    selector: Selector
    length_penalty: float
    margin: float = math.inf
    """A hypothesis is dropped when it is this many nats behind a finished one, at that one's rate per token."""
    total_credit: float = 0.0
    """Nats that the rules add on the way to any finished hypothesis. A search starts this far below zero."""
    top_tokens: int = 0
    """How many of each hypothesis's likeliest tokens the selector needs at hand, if more than about its width."""


class Finished(NamedTuple):
    score: float
    """`log_probability` over `length` to the power of the length penalty."""
    log_probability: float
    length: int
    state: Any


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
    alive: list[Hypothesis] = field(default_factory=list)
    successor: "_Slot | None" = None
    """The job's next search, if that has the same prompt. It takes over this slot, so the prompt is not read again."""

    def start(self) -> None:
        self.finished.clear()
        self.alive = [Hypothesis(-self.search.total_credit, 0, self.search.state, self.search.first_token)]

    def advance(self, options: list[Options], scores: Scores) -> None:
        search, self.alive = self.search, []
        for child in search.selector.select(search.rules, options, scores):
            if not math.isfinite(child.score):
                continue
            if child.done:
                score = child.score / child.length**search.length_penalty
                self.finished.append(Finished(score, child.score, child.length, child.state))
            else:
                self.alive.append(child)
        if not self.finished or not self.alive:
            return
        # Enough finished hypotheses end the search, as in fairseq, but not while the likeliest of all is unfinished.
        is_enough = len({search.rules.identity(done.state) for done in self.finished}) >= search.selector.width
        if is_enough and max(done.log_probability for done in self.finished) >= max(h.score for h in self.alive):
            self.alive = []
        elif search.margin < math.inf:
            rate = max(done.log_probability / done.length for done in self.finished)
            self.alive = [child for child in self.alive if child.score > rate * child.length - search.margin]


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


class Scheduler:
    def __init__(self, decoder: Decoder, head: Head, capacity: int) -> None:
        self.decoder, self.head, self.capacity = decoder, head, capacity

    def _step(self, slots: list[_Slot]) -> None:
        entries: list[tuple[int, int, int, int]] = []
        offers, extra_token_ids, scored = [], [], []
        for number, slot in enumerate(slots):
            rules = slot.search.rules
            for beam, hypothesis in enumerate(slot.alive):
                free_token_penalty, tokens = (
                    rules.free_token_penalty(hypothesis.state),
                    rules.extra_token_ids(hypothesis.state),
                )
                if (
                    is_scored := bool(tokens) or free_token_penalty < math.inf
                ):  # inside a forced keyword, nothing is chosen
                    scored.append(len(entries))
                    extra_token_ids.append(tokens)
                offers.append((free_token_penalty, len(scored) - 1 if is_scored else -1))
                entries.append((number, beam, hypothesis.parent, hypothesis.token))
        features = self.decoder.step(Feed(*torch.from_numpy(np.array(entries, np.int64).T.copy())))
        widest = max(slot.search.selector.width for slot in slots)
        count = max(min(widest + 3, 24), *(slot.search.top_tokens for slot in slots))
        if len(scored) < len(entries):
            features = features[send(torch.tensor(scored or [0]), features)]
        scores = self.head(features, extra_token_ids or [()], count)
        remaining = iter(offers)
        for slot in slots:
            rules, options = slot.search.rules, []
            for hypothesis, (free_token_penalty, row) in zip(slot.alive, remaining, strict=False):
                state, values = hypothesis.state, scores.extra_logprobs[row]
                options.append(
                    Options(
                        hypothesis,
                        rules.moves(state, values),
                        free_token_penalty - rules.free_token_bonus(state, values),
                        row,
                    )
                )
            slot.advance(options, scores)

    @torch.inference_mode()
    def _hand_on(self, slots: list[_Slot]) -> None:
        """Free the slots that are done."""
        for number in reversed(range(len(slots))):
            if slots[number].alive:
                continue
            if successor := slots[number].successor:
                slots[number] = successor
                successor.start()
                self.decoder.rewind(number)
            else:
                self.decoder.release(number)
                slots[number] = slots[-1]
                slots.pop()

    @torch.inference_mode()
    def _work(self, slots: list[_Slot], waiting: deque[_Slot]) -> None:
        """Refill the batch, and take one step."""
        free = self.capacity - len(slots)
        with sdpa_kernel(BACKENDS):
            if waiting and (not slots or (self.decoder.refills and free >= self.capacity * _REFILL_SHARE)):
                new = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                for slot in new:
                    slot.start()
                slots += new
                self.decoder.prefill([slot.search.prompt for slot in new])
            self._step(slots)

    def run(self, jobs: Iterable[Job[Result]]) -> Iterator[tuple[int, Result | RowError]]:
        """Each job's index and result, as they finish."""
        upcoming = (_Pending(index, job) for index, job in enumerate(jobs))
        waiting: deque[_Slot] = deque()
        slots: list[_Slot] = []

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

        is_ready = False
        while True:
            while len(slots) + len(waiting) < self.capacity and (pending := next(upcoming, None)):
                yield from resume(pending)
            if not slots and not waiting:
                return
            try:
                if not is_ready:
                    self.decoder.reset(self.capacity)
                    is_ready = True
                self._work(slots, waiting)
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error) or self.capacity == 1:
                    raise
                self.capacity, is_ready = self.capacity // 2, False
                logging.getLogger(__name__).warning("out of memory; going on with %d searches at once", self.capacity)
                waiting.extendleft(slots)
                slots.clear()
                continue
            for slot in (slot for slot in reversed(slots) if not slot.alive):
                slot.finished.sort(key=lambda finished: -finished.score)
                slot.owner.open -= 1
                if not slot.owner.open:
                    yield from resume(slot.owner)
                    if slot.owner.open and self.decoder.refills and waiting[-1].search.prompt == slot.search.prompt:
                        slot.successor = waiting.pop()
            self._hand_on(slots)
