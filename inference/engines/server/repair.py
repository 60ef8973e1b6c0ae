"""One text for one request: ask, check, and repair what falls short by whatever the server can do."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from keystitch.config.generate import DecodeSettings
from keystitch.config.server import Repair
from keystitch.constraints.base import Violation
from keystitch.errors import ErrorCode, RowError
from keystitch.inference.engines.base import LIKELY_END, RETRY_TEMPERATURE, Candidate
from keystitch.inference.engines.server.client import CallFailed
from keystitch.inference.engines.server.dialect import SamplingParams
from keystitch.inference.engines.server.endpoint import Endpoint
from keystitch.inference.engines.server.grammar import keyword_grammar
from keystitch.inference.engines.server.places import Move, RepairPlanner
from keystitch.inference.engines.server.replies import Reply, Step
from keystitch.requests import prompts
from keystitch.requests.prompts import Message
from keystitch.requests.request import Request
from keystitch.text import sentences

#: In nats, for each keyword that a prefix leaves to fewer calls than there are such keywords.
_TOO_FEW_CALLS = 10.0
_MAX_FAULTS = 3


class Repairer:
    def __init__(
        self,
        endpoint: Endpoint,
        request: Request,
        settings: DecodeSettings,
        examples: Sequence[Request] | None,
        earlier: Sequence[str] = (),
    ) -> None:
        """`earlier` are the row's other texts, which this one must differ from."""
        self.endpoint, self.request, self.settings, self.earlier = endpoint, request, settings, earlier
        self.messages = prompts.conversation(request, settings.system, examples)
        self.document = prompts.few_shot(request, settings.system, examples)
        self.protected = request.dictated
        self.calls, self.most_calls = 0, endpoint.client.settings.calls_per_row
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
            settings.temperature or (RETRY_TEMPERATURE if sampled or self.earlier or request.attempt else 0.0),
            settings.top_p,
            int.from_bytes(hashlib.blake2b(key, digest_size=4).digest()) >> 1,
        )

    def _continuation(self) -> Repair | None:
        return next((way for way in ("prefix", "completions") if self.endpoint.can(way)), None)

    def _go_on(self, prefix: str, *, sampled: bool = False) -> Reply:
        way = self._continuation() if prefix or not self.endpoint.has_chat else None
        params = self._params(sampled=sampled)
        if way:
            prompt = self.messages if way == "prefix" else self.document
            return self.endpoint.write(prompt, params, self.protected, prefix)
        *before, last = self.messages
        opening = f"\nStart with: {prefix}" if prefix else ""
        return self.endpoint.write([*before, Message(last.role, last.content + opening)], params, self.protected)

    def _ask_again(self) -> Reply:
        """Every other time from the start, since a small model that is shown its text tends to repeat it."""
        if not self.nearest or not self.endpoint.has_chat or self.calls % 2 == 0:
            return self._go_on(self.request.starts_with or "", sampled=True)
        text = self.nearest[0]
        correction = prompts.correction(self.request, text)
        turns = [*self.messages, Message("assistant", text), Message("user", correction)]
        return self.endpoint.write(turns, self._params(sampled=self.calls > 1), self.protected)

    def _problems(self, text: str) -> list[Violation]:
        repeated = [Violation("outputs", "the text was written before")] * (text in self.earlier)
        return [*self.request.violations(text), *repeated]

    def _best_move(self) -> Move | None:
        left = self.most_calls - self.calls
        urgency = max(1, self.calls / 2)  # a model that has missed keywords so often will go on missing them

        def cost(move: Move) -> float:
            shortfall = 0 if move.is_final else _TOO_FEW_CALLS * max(0, move.unplaced + 1 - left)
            return move.cost + urgency * move.outlook + shortfall

        for move in sorted(self.moves, key=cost):
            if move.prefix in self.tried or not (move.is_final or (left and self._continuation())):
                continue
            self.tried.add(move.prefix)
            if not move.is_final or not self._problems(move.prefix):
                return move
        return None

    def _attempts(self) -> Iterator[tuple[Move, Reply]]:
        opening = Move(self.request.starts_with or "", 0.0)
        yield opening, self._go_on(opening.prefix)
        while True:
            left, request = self.most_calls - self.calls, self.request
            # Places that no log-probability has ranked are guesses, so the model is asked first.
            asks_first = not self.endpoint.dialect.has_logprobs and self.calls < self.most_calls // 3
            is_last_chance = left == 1 < self.calls or not self._continuation()
            if left and request.keywords and is_last_chance and self._has_grammar():
                grammar = keyword_grammar(request, self.nearest[0] if self.nearest else "")
                params = self._params(sampled=grammar in self.tried)
                self.tried.add(grammar)
                yield opening, self.endpoint.write(self.messages, params, self.protected, grammar=grammar)
            elif not (asks_first and self.endpoint.can("feedback")) and (move := self._best_move()):
                yield move, Reply(move.prefix, {}) if move.is_final else self._go_on(move.prefix)
            elif left:
                yield opening, self._ask_again()
            else:
                return

    def _has_grammar(self) -> bool:
        """Unless it is the only way, it waits until asking again has failed: a mask makes for worse text."""
        waits = self.endpoint.can("feedback") and self.calls < self.most_calls // 3
        return not waits and self.endpoint.can("grammar")

    def _text(self, text: str, steps: Mapping[int, Step], *, is_cut_off: bool = False) -> Candidate:
        score = sum(step.logprob for step in steps.values()) / len(steps) if steps else None
        stops = tuple(at for at, step in steps.items() if step.alternatives.get(".", -math.inf) >= LIKELY_END)
        return Candidate(text, score, None, is_cut_off, stops)

    def _search(self) -> Candidate | None:
        wants_stop = False
        for move, reply in self._attempts():
            if reply.is_refusal:
                raise RowError("not_an_answer", str(reply.fault))
            if self.request.is_phrase and not reply.text.endswith(self.protected):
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

    def run(self) -> Candidate:
        """Raises a `RowError` rather than give a near miss."""
        try:
            found = self._search() or self.unfinished
        except CallFailed as failure:
            if self.unfinished:
                return self.unfinished
            code: ErrorCode = "unsupported" if failure.is_about_content else "search_failed"
            raise RowError(code, f"the server answers other requests, but not this one ({failure})") from None
        if found:
            return found
        failed = f"no text kept every constraint in {self.calls} calls"
        if self.nearest and len(self.faults) < _MAX_FAULTS:
            text, violations = self.nearest
            raise RowError("search_failed", f"{failed}: {violations[0].message}", text)
        last = self.faults[-1]
        raise RowError("cut_off" if last.text else "not_an_answer", f"{failed}: {last.fault}", last.text or None)
