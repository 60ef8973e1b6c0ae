"""RESEAL on a chat model: guided search, in which placing a word is charged RESEAL's gate."""

from collections.abc import Hashable, Sequence
from typing import Any

from keystitch.inference.constraints.matcher import State
from keystitch.inference.methods import guided, relation_checks
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.steering import MatcherRules
from keystitch.inference.methods.verdicts import Placing, Verdicts
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Outcome


class GatedRules(MatcherRules):
    def __init__(self, rules: MatcherRules, verdicts: Verdicts) -> None:
        super().__init__(rules.matcher, rules.end_tokens)
        self.verdicts = verdicts
        for head, _, dependent in verdicts.links:
            self.charges[[head, dependent]] += 2 * verdicts.settings.gate_strength  # a gate each for link and label

    def extra_token_ids(self, state: State) -> Sequence[int]:
        for keyword, text, start in self.matcher.completions(state):
            self.verdicts.ask(Placing(text, keyword, state.missing), start, len(text))
        return super().extra_token_ids(state)

    def apply(self, state: State, token: int, action: Any) -> Outcome | None:
        if (outcome := super().apply(state, token, action)) is None:
            return None
        after, penalty, _ = outcome
        met = state.met
        for keyword in set(state.missing).difference(after.missing):
            placing = Placing(after.text, keyword, state.missing)
            self.verdicts.ask(placing, *after.spans[keyword])  # new only if the model spelt the word its own way
            verdict = self.verdicts[placing]
            met, penalty = met | verdict.met, penalty - verdict.log_gate
        for number, (head, _, dependent) in enumerate(self.verdicts.links):
            if head in after.missing or dependent in after.missing:  # the word has grown into another
                met &= ~(1 << number)
        return Outcome(after._replace(met=met), penalty)

    def kind(self, state: State) -> Hashable:
        return super().kind(state), state.met


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    context, derived = builder.context, builder.derived
    if not context.relation_models or not derived.links or builder.rescue:  # a rescue is for the words
        return guided.search(builder)
    _, identifier, guide = context.relation_models

    def meets_all(text: str) -> bool:
        [answers] = relation_checks.find(identifier, derived, [text])
        return all(relation_checks.is_met(answer, context.settings.gate_threshold) for answer in answers)

    verdicts = Verdicts(derived.links, derived.request.keywords, guide, context.settings)
    return guided.search(builder, meets_all, lambda rules: GatedRules(rules, verdicts))
