"""RESEAL on a chat model: guided search, in which placing a word is charged RESEAL's gate."""

from dataclasses import replace
from typing import cast

from keystitch.inference.matching.batch import indices_of
from keystitch.inference.matching.columns import Bools, Floats, Ints
from keystitch.inference.matching.planner import GuidedState
from keystitch.inference.methods import guided, relation_checks
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.guided_rules import GuidedRules
from keystitch.inference.methods.relation_gate import Placing, RelationGate
from keystitch.inference.methods.steering import Steering
from keystitch.inference.search.cohorts import Needs
from keystitch.inference.search.scheduler import Finished, Job, Search


class GatedRules(GuidedRules):
    """A plan's detail is its `RelationGate`."""

    def needs(self, states: GuidedState) -> Needs:
        """Ask the identifier about every step that would finish a keyword."""
        needs, match, steps = super().needs(states), states.match, self.planner.steps
        rows, columns = ((states.under_way | self.firsts) & (steps.tokens_left[match.search] == 0)).nonzero()
        cells = match.search[rows], columns
        has_gap = steps.is_first[cells] & steps.has_gap[cells] & (match.chars[rows] > 0)
        starts = (match.chars[rows] - steps.written[cells] + has_gap).tolist()
        for row, start, form, keyword in zip(
            rows, starts, steps.form[cells], steps.keyword[cells].tolist(), strict=True
        ):
            placing = Placing(f"{match.text[row]} "[:start] + form, keyword, indices_of(match.missing[row]))
            self.planner.plans.plan[match.search[row]].detail.ask(placing, start, len(placing.text))
        return needs

    def apply(self, before: GuidedState, rows: Ints, tokens: Ints) -> tuple[GuidedState, Bools, Floats]:
        after, allowed, penalty = super().apply(before, rows, tokens)
        old, match, met, asked = before.match, after.match, before.met.copy(), []
        plans, changed = (
            self.planner.plans.plan[match.search],
            (allowed & (old.missing != match.missing).any(1)).nonzero()[0],
        )
        for row in changed:
            spans = plans[row].matcher.locate(match.text[row])
            for keyword in indices_of(old.missing[row] & ~match.missing[row]):
                asked.append((row, placing := Placing(match.text[row], keyword, indices_of(old.missing[row]))))
                plans[row].detail.ask(placing, *spans[keyword])  # new only if the model spelt the word its own way
        for row, placing in asked:
            verdict = plans[row].detail[placing]
            met[row], penalty[row] = met[row] | verdict.met, penalty[row] - verdict.log_gate
        for row in changed:
            for number, (head, _, dependent) in enumerate(plans[row].detail.links):
                if match.missing[row, head] or match.missing[row, dependent]:  # the word has grown into another
                    met[row] &= ~(1 << number)
        return after._replace(met=met), allowed, penalty


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    model, derived = builder.model, builder.derived
    if not model.relation_models or not derived.links or builder.rescue:  # a rescue is for the words
        return guided.search(builder)
    _, identifier, guide = model.relation_models

    def meets_all(text: str) -> bool:
        [answers] = relation_checks.find(identifier, derived, [text])
        return all(relation_checks.is_met(answer, model.settings.gate_threshold) for answer in answers)

    def gated(search: Search) -> Search:
        gate = RelationGate(derived.links, derived.request.keywords, guide, model.settings)
        for head, _, dependent in derived.links:
            for keyword in (head, dependent):  # a gate each for link and label
                cast(Steering, search.selector).charges[keyword] += 2 * model.settings.gate_strength
        assert model.prompter
        rules = model.rules(GatedRules, model.prompter.end_tokens)
        return search._replace(rules=rules, task=replace(search.task, detail=gate))

    return guided.search(builder, meets_all, gated)
