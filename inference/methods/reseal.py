"""RESEAL (Chen, Yang and Wan, 2022): DBA's rules, with probability surgery and banks by the relations met."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keystitch.inference.matching.matcher import PartialText
from keystitch.inference.methods import dba
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.dba import Allocation, Continuation, banked_search
from keystitch.inference.methods.relation_gate import Placing, RelationGate, Verdict
from keystitch.inference.methods.rules import DecodeState, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Move, Outcome


def log_mass(log_probabilities: Iterable[float], log_gates: Iterable[float]) -> float:
    """What is left of the distribution when these tokens are gated. Dividing by it renormalises."""
    pairs = [(math.exp(value), math.exp(gate)) for value, gate in zip(log_probabilities, log_gates, strict=True)]
    others = max(1 - sum(probability for probability, _ in pairs), 1e-6)  # below that, it is rounding
    return math.log(others + sum(probability * gate for probability, gate in pairs))


@dataclass
class Reseal(Allocation):
    gate: RelationGate = field(kw_only=True)
    _gates: dict[Hashable, dict[int, float]] = field(default_factory=dict)

    def identity(self, state: DecodeState) -> Hashable:
        return super().identity(state), state.met

    def bank(self, state: DecodeState) -> int:
        return state.met.bit_count()

    def sub_bank(self, state: DecodeState) -> int:
        """By relations alone, a text that puts a word off outbids every one that has paid for it, and rambles on."""
        return super().bank(state) if self.settings.bank_words else 0

    @staticmethod
    def _placing(match: PartialText, placement: Placement) -> Placing:
        gap = " " if match.text and not placement.glued else ""
        return Placing(match.text + gap + placement.word, placement.keyword, match.missing)

    def _keyword_token_ids(self, state: DecodeState) -> Sequence[int]:
        match = state.match
        firsts, placements = self._placements(match)
        if len(match.missing) < len(match.spans) and not match.text.endswith(" "):
            for _, placement in placements:
                placing = self._placing(match, placement)
                self.gate.ask(placing, len(placing.text) - len(placement.word), len(placing.text))
        self._gates.clear()
        return firsts

    def _verdict(self, match: PartialText, placement: Placement) -> Verdict:
        return self.gate[self._placing(match, placement)]

    def _token_gates(self, match: PartialText) -> dict[int, float]:
        """Surgery acts on a word's first token. One that several words start with gets their mildest gate."""
        if (key := (match.text, match.missing)) not in self._gates:
            firsts, placements = self._placements(match)
            gates = self._gates[key] = dict.fromkeys(firsts, -math.inf)
            for first, placement in placements:
                gates[firsts[first]] = max(gates[firsts[first]], self._verdict(match, placement).log_gate)
        return self._gates[key]

    def free_token_bonus(self, state: DecodeState, extra_logprobs: Sequence[float]) -> float:
        if state.queue or state.match.partial or not state.match.missing:
            return super().free_token_bonus(state, extra_logprobs)
        gates = self._token_gates(state.match).values()
        return -log_mass(extra_logprobs[: len(gates)], gates) if any(gates) else 0.0

    def _keyword_moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        free_token_bonus = self.free_token_bonus(state, extra_logprobs)
        return [
            Move(gain + self._verdict(state.match, placement).log_gate + free_token_bonus, token, placement)
            for gain, token, placement in super()._keyword_moves(state, extra_logprobs)
        ]

    def apply(self, state: DecodeState, token: int, action: Any) -> Outcome | None:
        if (outcome := super().apply(state, token, action)) is None:
            return None
        after, penalty, done = outcome
        before, met = state.match.missing, state.met
        if action is None and before and not state.match.partial:
            penalty -= self._token_gates(state.match).get(token, 0.0)
        if len(after.match.missing) < len(before):  # placed, or spelt out by the model itself
            word = next(index for index in before if index not in after.match.missing)
            met |= self.gate[Placing(after.match.text, word, before)].met
        return Outcome(after._replace(met=met) if met != after.met else after, penalty, done)


class ResealContinuation(Reseal, Continuation):
    """On a language model that was never taught to stop after one sentence."""


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    relation_models, links = builder.model.relation_models, builder.derived.links
    # A rescue is for the words, which DBA's banks are surer to place.
    if not relation_models or not links or builder.rescue:
        return dba.search(builder)
    gate = RelationGate(links, builder.matcher.keywords, relation_models.guide, builder.model.settings)
    return banked_search(builder, Reseal, ResealContinuation, gate=gate)
