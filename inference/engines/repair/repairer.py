"""One text for one request: ask, check, and repair what falls short by whatever its writer can do."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from keystitch.config.generate import DecodeSettings
from keystitch.constraints.base import Violation
from keystitch.errors import RowError
from keystitch.inference.engines.base import LIKELY_END, RETRY_TEMPERATURE, Candidate
from keystitch.inference.engines.repair.grammar import keyword_grammar
from keystitch.inference.engines.repair.places import Move, RepairPlanner
from keystitch.inference.engines.repair.replies import Reply, Step
from keystitch.inference.engines.repair.writer import SamplingParams, Writer
from keystitch.requests.request import Request
from keystitch.text import sentences

#: In nats, for each keyword that a prefix leaves to fewer calls than there are such keywords.
_TOO_FEW_CALLS = 10.0
_MAX_FAULTS = 3


class Repairer:
    def __init__(self, writer: Writer, request: Request, settings: DecodeSettings, earlier: Sequence[str] = ()) -> None:
        """`earlier` are the row's other texts, which this one must differ from."""
        self.writer, self.request, self.settings, self.earlier = writer, request, settings, earlier
        self.calls, self.most_calls = 0, writer.most_attempts
        self.opening = Move(request.starts_with or "", 0.0)
        self.moves: list[Move] = []
        self.tried: set[str] = set()
        self.nearest: tuple[str, list[Violation]] | None = None
        self.faults: list[Reply] = []
        self.unfinished: Candidate | None = None
        """A text that meets the request, but stops in mid-sentence where the first draft did not."""

    def _params(self, *, sampled: bool = False) -> SamplingParams:
        settings, request = self.settings, self.request
        key = repr(
            (settings.seed, request.id, len(self.earlier), self.calls + self.most_calls * request.attempt)
        ).encode()
        self.calls += 1
        return SamplingParams(
            request.token_budget(settings.max_tokens),
            settings.temperature or (RETRY_TEMPERATURE if sampled or self.earlier or request.is_repeated else 0.0),
            settings.top_p,
            int.from_bytes(hashlib.blake2b(key, digest_size=4).digest()) >> 1,
        )

    async def _can_continue(self) -> bool:
        return await self.writer.can("prefix") or await self.writer.can("completions")

    async def _ask_again(self) -> Reply:
        """Every other time from the start, since a small model that is shown its text tends to repeat it."""
        if not self.nearest or not self.writer.has_chat or self.calls % 2 == 0:
            return await self.writer.go_on(self.opening.prefix, self._params(sampled=True))
        return await self.writer.correct(self.nearest[0], self._params(sampled=self.calls > 1))

    def _problems(self, text: str) -> list[Violation]:
        repeated = [Violation("outputs", "the text was written before")] * (text in self.earlier)
        return [*self.request.violations(text), *repeated]

    def _best_move(self, *, may_call: bool) -> Move | None:
        left = self.most_calls - self.calls
        urgency = max(1, self.calls / 2)  # a model that has missed keywords so often will go on missing them

        def cost(move: Move) -> float:
            shortfall = 0 if move.is_final else _TOO_FEW_CALLS * max(0, move.unplaced + 1 - left)
            discarded = self.writer.token_cost * move.discarded
            return move.cost + urgency * move.outlook + shortfall + discarded

        for move in sorted(self.moves, key=cost):
            if move.prefix in self.tried or not (move.is_final or may_call):
                continue
            self.tried.add(move.prefix)
            if not move.is_final or not self._problems(move.prefix):
                return move
        return None

    async def _next_attempt(self) -> tuple[Move, Reply] | None:
        left, request, writer = self.most_calls - self.calls, self.request, self.writer
        if not self.calls:
            return self.opening, await writer.go_on(self.opening.prefix, self._params())
        can_continue = await self._can_continue()
        may_ask = self.calls < self.most_calls // 3 and await writer.can("feedback")
        is_last_chance = left == 1 < self.calls or not can_continue
        # Unless it is the only way, a grammar waits until asking again has failed: a mask makes for worse text.
        if left and request.keywords and is_last_chance and not may_ask and await writer.can("grammar"):
            grammar = keyword_grammar(request, self.nearest[0] if self.nearest else "")
            params = self._params(sampled=grammar in self.tried)
            self.tried.add(grammar)
            return self.opening, await writer.follow(grammar, params)
        # Places that no log-probability has ranked are guesses, so the model is asked first.
        if (writer.has_logprobs or not may_ask) and (move := self._best_move(may_call=bool(left) and can_continue)):
            return move, Reply(move.prefix, {}) if move.is_final else await writer.go_on(move.prefix, self._params())
        return (self.opening, await self._ask_again()) if left else None

    def _text(self, text: str, steps: Mapping[int, Step], *, is_cut_off: bool = False) -> Candidate:
        score = sum(step.logprob for step in steps.values()) / len(steps) if steps else None
        stops = tuple(at for at, step in steps.items() if step.alternatives.get(".", -math.inf) >= LIKELY_END)
        return Candidate(text, score, None, is_cut_off, stops)

    async def _search(self) -> Candidate | None:
        wants_stop = False
        while attempt := await self._next_attempt():
            move, reply = attempt
            if reply.is_refusal:
                raise RowError("not_an_answer", str(reply.fault))
            if self.request.is_phrase and not reply.text.endswith(self.request.dictated):
                reply = replace(reply, text=reply.text.removesuffix("."))
            kept = move.cut if reply.text.startswith(move.prefix) else 0
            steps = {at: step for at, step in move.steps.items() if at < kept} | dict(reply.steps)
            violations = self._problems(reply.text)
            if self.calls == 1:
                wants_stop = sentences.ends_sentence(reply.text) and not self.request.ends_with
            if reply.fault:
                self.faults.append(reply)
                if len(self.faults) == _MAX_FAULTS:
                    return None
            elif violations:
                if not self.nearest or len(violations) <= len(self.nearest[1]):
                    self.nearest = reply.text, violations
            elif not wants_stop or sentences.ends_sentence(reply.text):
                return self._text(reply.text, steps)
            else:
                self.unfinished = self.unfinished or self._text(reply.text, steps, is_cut_off=True)
            if reply.text:
                planner = RepairPlanner(self.request, reply.text, steps, violations, replace(move, steps={}))
                self.moves += planner.moves(may_end=not reply.fault)
        return None

    async def run(self) -> Candidate:
        """Raises a `RowError` rather than give a near miss."""
        try:
            found = await self._search() or self.unfinished
        except RowError:
            if self.unfinished:
                return self.unfinished
            raise
        if found:
            return found
        failed = f"no text kept every constraint in {self.calls} calls"
        if self.nearest and len(self.faults) < _MAX_FAULTS:
            text, violations = self.nearest
            raise RowError("search_failed", f"{failed}: {violations[0].message}", text)
        last = self.faults[-1]
        raise RowError("cut_off" if last.text else "not_an_answer", f"{failed}: {last.fault}", last.text or None)
