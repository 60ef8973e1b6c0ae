"""RESEAL (Chen, Yang and Wan, 2022): DBA's rules, with probability surgery and banks by the relations met."""

import math
from typing import Any

import numpy as np

from keystitch.inference.matching.batch import indices_of
from keystitch.inference.matching.columns import FloatRows, Floats, Ints
from keystitch.inference.methods import dba
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.dba import Allocation, Continuation, banked_search
from keystitch.inference.methods.relation_gate import Placing, RelationGate
from keystitch.inference.methods.rules import DecodeState
from keystitch.inference.search.cohorts import Needs
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import FREE, Moves, Outcomes


def log_mass(log_probabilities: FloatRows, log_gates: FloatRows) -> Floats:
    """What is left of each distribution when these tokens are gated. Dividing by it renormalises."""
    probabilities = np.exp(log_probabilities)
    others = np.maximum(1 - probabilities.sum(1), 1e-6)  # below that, it is rounding
    return np.log(others + (probabilities * np.exp(log_gates)).sum(1))


class Reseal(Allocation):
    """A task's detail is its `RelationGate`."""

    def banks(self, states: DecodeState) -> tuple[Ints, Ints]:
        """By relations alone, a text that puts a word off outbids every one that has paid for it, and rambles on."""
        return np.bitwise_count(states.met).astype(np.int64), super().banks(states)[0] * self.settings.bank_words

    def needs(self, states: DecodeState) -> Needs:
        """Ask the identifier about every placement that could complete a triple."""
        needs, match, tasks = super().needs(states), states.match, self.tasks
        may_meet = (match.last_keyword >= 0) & (match.last != ord(" "))
        self._cells = rows, columns = (self.offers.placements & may_meet[:, None]).nonzero()
        search, missing = match.search[rows], list(map(indices_of, match.missing.tolist()))
        gaps = np.where(tasks.is_spaced[search, columns], " ", "").astype(object)
        forms, keywords = tasks.form[search, columns], tasks.keyword[search, columns].tolist()
        placings = map(Placing, match.text[rows] + gaps + forms, keywords, [missing[row] for row in rows])
        self._asked: list[tuple[Any, Placing]] = list(zip(tasks.detail[search], placings, strict=True))
        for (gate, placing), form in zip(self._asked, forms, strict=True):
            gate.ask(placing, len(placing.text) - len(form), len(placing.text))
        return needs

    def moves(self, states: DecodeState, extra_logprobs: FloatRows) -> Moves:
        """Surgery acts on a word's first token. One that several words start with gets their mildest gate."""
        moves, offers = super().moves(states, extra_logprobs), self.offers
        gates, is_first = np.zeros(offers.placements.shape), offers.firsts >= 0
        gates[self._cells] = [gate[placing].log_gate for gate, placing in self._asked]
        rows, columns = offers.placements.nonzero()
        self._token_gates = np.where(is_first, -math.inf, 0.0)
        np.maximum.at(
            self._token_gates, (rows, self.tasks.first[states.match.search[rows], columns]), gates[rows, columns]
        )
        firsts = np.where(is_first, self._placing_gains(states, extra_logprobs), -math.inf)
        bonus = np.where(self._token_gates.any(1), -log_mass(firsts, self._token_gates), 0.0)
        moves.gains[:, 1:] += gates + bonus[:, None]
        return moves._replace(free_gain=moves.free_gain + bonus)

    def apply(self, states: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Outcomes:
        after, allowed, penalty, _ = outcomes = super().apply(states, rows, tokens, actions)
        is_gated = (self.offers.firsts[rows] == tokens[:, None]) & (actions == FREE)[:, None]
        penalty -= (self._token_gates[rows] * is_gated).sum(1)
        match = after.match
        for row in (allowed & (match.missing_count < states.match.missing_count[rows])).nonzero()[0].tolist():
            # The word was placed, or spelt out by the model itself.
            placing = Placing(
                match.text[row], int(match.last_keyword[row]), indices_of(states.match.missing[rows[row]])
            )
            after.met[row] |= self.tasks.detail[match.search[row]][placing].met
        return outcomes


class ResealContinuation(Reseal, Continuation):
    """On a language model that was never taught to stop after one sentence."""


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    relation_models, links = builder.model.relation_models, builder.derived.links
    # A rescue is for the words, which DBA's banks are surer to place.
    if not relation_models or not links or builder.rescue:
        return dba.search(builder)
    gate = RelationGate(links, builder.matcher.keywords, relation_models.guide, builder.model.settings)
    return banked_search(builder, Reseal, ResealContinuation, gate)
