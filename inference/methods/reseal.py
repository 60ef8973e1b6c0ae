"""RESEAL (Chen, Yang and Wan, 2022): DBA's rules, with probability surgery and banks by the relations met."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keystitch.inference.constraints.drafts import Draft
from keystitch.inference.constraints.relations import Link
from keystitch.inference.methods import dba
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.dba import Allocation, Continuation, banked_search
from keystitch.inference.methods.relation_queries import Probabilities
from keystitch.inference.methods.writing import Cursor, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Move, Outcome
from keystitch.text import relations


def log_gate(probability: float, strength: float, threshold: float) -> float:
    """g(p) is 1 from ρ on, and exp(−λ(1−p)) below it."""
    return 0.0 if probability >= threshold else -strength * (1 - probability)


def log_mass(log_probabilities: Iterable[float], log_gates: Iterable[float]) -> float:
    """What is left of the distribution when these tokens are gated. Dividing by it renormalises."""
    pairs = [(math.exp(value), math.exp(gate)) for value, gate in zip(log_probabilities, log_gates, strict=True)]
    others = max(1 - sum(probability for probability, _ in pairs), 1e-6)  # below that, it is rounding
    return math.log(others + sum(probability * gate for probability, gate in pairs))


class Verdict(NamedTuple):
    """Of placing one word after one prefix."""

    log_gate: float = 0.0
    met: int = 0
    """A bit for each link."""


@dataclass
class Reseal(Allocation):
    links: Sequence[Link] = ()
    batcher: Any = None
    _verdicts: dict[tuple[str, int, tuple[int, ...]], Verdict] = field(default_factory=dict)
    _gates: dict[Hashable, dict[int, float]] = field(default_factory=dict)

    def identity(self, state: Cursor) -> Hashable:
        return super().identity(state), state.met

    def bank(self, state: Cursor) -> int:
        return state.met.bit_count()

    def sub_bank(self, state: Cursor) -> int:
        """By relations alone, a text that puts a word off outbids every one that has paid for it, and rambles on."""
        return super().bank(state) if self.settings.bank_words else 0

    @staticmethod
    def _key(draft: Draft, placement: Placement) -> tuple[str, int, tuple[int, ...]]:
        gap = " " if draft.text and not placement.glued else ""
        return draft.text + gap + placement.word, placement.keyword, draft.remaining

    def _ask(self, draft: Draft, placement: Placement) -> None:
        """About each triple that placing this word would complete, on the prefix and the whole of the word."""
        key = text, word, remaining = self._key(draft, placement)
        if key in self._verdicts:
            return
        new, bits, groups = [(len(text) - len(placement.word), len(text))], [], []
        for number, (head, triple, dependent) in enumerate(self.links):
            partner = dependent if head == word else head if dependent == word else None
            if partner is not None and partner not in remaining:
                old = relations.mentions(draft.text, self.constraints.keywords[partner])
                bits.append(1 << number)
                groups.append(
                    relations.queries(text, new if head == word else old, triple[1], old if head == word else new)
                )

        def tell(answers: list[Probabilities]) -> None:
            strength, threshold = self.settings.gate_strength, self.settings.gate_threshold
            self._verdicts[key] = Verdict(
                sum(log_gate(probability, strength, threshold) for answer in answers for probability in answer),
                sum(bit for bit, answer in zip(bits, answers, strict=True) if min(answer) >= threshold),
            )

        if groups:
            self._verdicts[key] = Verdict()
            self.batcher.ask(groups, tell)

    def _watched_for_keywords(self, state: Cursor) -> Sequence[int]:
        draft = state.draft
        firsts, placements = self._placements(draft)
        if len(draft.remaining) < len(draft.spans) and not draft.text.endswith(" "):
            for _, placement in placements:
                self._ask(draft, placement)
        self._gates.clear()
        return firsts

    def _verdict(self, draft: Draft, placement: Placement) -> Verdict:
        return self._verdicts.get(self._key(draft, placement), Verdict())

    def _token_gates(self, draft: Draft) -> dict[int, float]:
        """Surgery acts on a word's first token. One that several words start with gets their mildest gate."""
        if (key := (draft.text, draft.remaining)) not in self._gates:
            self.batcher.settle()
            firsts, placements = self._placements(draft)
            gates = self._gates[key] = dict.fromkeys(firsts, -math.inf)
            for first, placement in placements:
                gates[firsts[first]] = max(gates[firsts[first]], self._verdict(draft, placement).log_gate)
        return self._gates[key]

    def free_token_bonus(self, state: Cursor, watched: Sequence[float]) -> float:
        if state.queue or state.partial or not state.draft.remaining:
            return super().free_token_bonus(state, watched)
        gates = self._token_gates(state.draft).values()
        return -log_mass(watched[: len(gates)], gates) if any(gates) else 0.0

    def _keyword_moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        free_token_bonus = self.free_token_bonus(state, watched)
        return [
            Move(gain + self._verdict(state.draft, placement).log_gate + free_token_bonus, token, placement)
            for gain, token, placement in super()._keyword_moves(state, watched)
        ]

    def apply(self, state: Cursor, token: int, action: Any) -> Outcome | None:
        if (outcome := super().apply(state, token, action)) is None:
            return None
        after, penalty, done = outcome
        before, met = state.draft.remaining, state.met
        if action is None and before and not state.partial:
            penalty -= self._token_gates(state.draft).get(token, 0.0)
        if len(after.draft.remaining) < len(before):  # placed, or spelt out by the model itself
            word = next(index for index in before if index not in after.draft.remaining)
            met |= self._verdicts.get((after.draft.text, word, before), Verdict()).met
        return Outcome(after._replace(met=met) if met != after.met else after, penalty, done)


class ResealContinuation(Reseal, Continuation):
    """On a language model that was never taught to stop after one sentence."""


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    relation_models, links = builder.context.relation_models, builder.derived.links
    if (
        not relation_models or not links or builder.rescue
    ):  # a rescue is for the words, which DBA's banks are surer to place
        return dba.search(builder)
    return banked_search(builder, Reseal, ResealContinuation, links=links, batcher=relation_models.guide)
