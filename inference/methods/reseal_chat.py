"""RESEAL on a chat model: guided search, in which placing a word is charged RESEAL's gate."""

from collections.abc import Hashable, Sequence
from typing import Any

from keystitch.inference.matching.planner import GuidedState
from keystitch.inference.methods import guided, relation_checks
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.relation_gate import Placing, RelationGate
from keystitch.inference.methods.steering import GuidedRules
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Outcome


class GatedRules(GuidedRules):
    def __init__(self, rules: GuidedRules, gate: RelationGate) -> None:
        super().__init__(rules.planner, rules.end_tokens)
        self.gate = gate
        for head, _, dependent in gate.links:
            self.charges[[head, dependent]] += 2 * gate.settings.gate_strength  # a gate each for link and label

    def extra_token_ids(self, state: GuidedState) -> Sequence[int]:
        for keyword, text, start in self.planner.completions(state):
            self.gate.ask(Placing(text, keyword, state.missing), start, len(text))
        return super().extra_token_ids(state)

    def apply(self, state: GuidedState, token: int, action: Any) -> Outcome | None:
        if (outcome := super().apply(state, token, action)) is None:
            return None
        after, penalty, _ = outcome
        met = state.met
        for keyword in set(state.missing).difference(after.missing):
            placing = Placing(after.text, keyword, state.missing)
            self.gate.ask(placing, *after.spans[keyword])  # new only if the model spelt the word its own way
            verdict = self.gate[placing]
            met, penalty = met | verdict.met, penalty - verdict.log_gate
        for number, (head, _, dependent) in enumerate(self.gate.links):
            if head in after.missing or dependent in after.missing:  # the word has grown into another
                met &= ~(1 << number)
        return Outcome(after._replace(met=met), penalty)

    def kind(self, state: GuidedState) -> Hashable:
        return super().kind(state), state.met


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    model, derived = builder.model, builder.derived
    if not model.relation_models or not derived.links or builder.rescue:  # a rescue is for the words
        return guided.search(builder)
    _, identifier, guide = model.relation_models

    def meets_all(text: str) -> bool:
        [answers] = relation_checks.find(identifier, derived, [text])
        return all(relation_checks.is_met(answer, model.settings.gate_threshold) for answer in answers)

    gate = RelationGate(derived.links, derived.request.keywords, guide, model.settings)
    return guided.search(builder, meets_all, lambda rules: GatedRules(rules, gate))
