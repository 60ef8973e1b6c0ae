"""Guided search: any chat model writes under the guarantee, with no training.

The model first writes as it would by itself. Only where that falls short of the request is a beam steered.
"""

import math
from collections.abc import Callable

from keystitch.errors import RowError
from keystitch.inference.matching.matcher import Matcher
from keystitch.inference.matching.paths import steps_of
from keystitch.inference.matching.planner import OVERRUN_TOKENS, Plan
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.greedy_pass import GreedyPass
from keystitch.inference.methods.guided_rules import TOP_TOKENS, GuidedRules
from keystitch.inference.methods.steering import MARGIN, Steering
from keystitch.inference.search.scheduler import Finished, Job, Search
from keystitch.inference.search.selection import Sampler
from keystitch.requests import prompts


def start(builder: SearchBuilder) -> tuple[list[int], Plan]:
    """Return the prompt, with `starts_with` as the start of the reply, and the plan."""
    model, request = builder.model, builder.request
    prompter, table, positions = model.prompter, model.token_table, model.layout.max_positions
    assert prompter
    prompt, keywords = prompter.encode(request), request.keywords
    if not prompter.chat:
        prompt.insert(0, model.layout.first_token)
    if request.starts_with:
        prompt += table.vocabulary.encode(request.starts_with if prompter.chat else f" {request.starts_with}")
    forced = sum(len(table.encode(f" {word}")) for word in (*(forms[0] for forms in keywords), request.ends_with or ""))
    least = max(request.least.words, 2 * request.least.sentences)
    room = positions - len(prompt) - OVERRUN_TOKENS - 1
    if room <= forced + least:
        raise RowError("unsupported", f"the request is too long for the model's {positions} positions")
    budget = min(request.token_budget(model.settings.max_tokens) + forced, room)
    matcher = Matcher(request if builder.rescue else prompts.with_variety(request, prompter.examples))
    return prompt, Plan(matcher, builder.style, budget, steps_of(table, matcher))


def search(
    builder: SearchBuilder,
    suffices: Callable[[str], bool] = lambda text: True,
    for_beam: Callable[[Search], Search] = lambda search: search,
) -> Job[list[Finished]]:
    """A method that builds on this one may ask more of a draft, and give the beam further rules."""
    (*prompt, last), plan = start(builder)
    if plan.matcher.write(plan.matcher.start, builder.request.starts_with or "") is None:
        return []
    model, settings = builder.model, builder.model.settings
    sampler = builder.selector if isinstance(builder.selector, Sampler) else None
    assert model.prompter
    rules = model.rules(GuidedRules, model.prompter.end_tokens)

    def run(selector: GreedyPass | Steering) -> Search:
        return Search(prompt, last, rules, plan, selector, settings.length_penalty, top_tokens=TOP_TOKENS)

    greedy, found = GreedyPass(sampler), []
    # A first revision searches at once, since a beam gives several texts to choose from.
    if settings.draft_first and not builder.rescue and builder.request.attempt != 1:
        [found] = yield [run(greedy)]
    if settings.verify and found and found[0].state.is_cut_off and greedy.draft and greedy.draft.ran_out_of_tokens:
        return found  # a beam would run out of them too
    kept = [one for one in found if suffices(one.state.text) and not (settings.verify and one.state.is_cut_off)]
    if kept and not (settings.entailment_model and builder.request.source):  # which needs texts to choose from
        return kept
    width = max(builder.selector.width, settings.beam)
    margin = math.inf if builder.rescue else settings.beam_margin or MARGIN
    return kept + (yield [for_beam(run(Steering(plan, sampler, width, greedy.draft, margin)))])[0] or found
