"""Guided search: any chat model writes under the guarantee, with no training.

The model first writes as it would by itself. Only where that falls short of the request is a beam steered.
"""

import math
from collections.abc import Callable

from keystitch.errors import RowError
from keystitch.inference.matching.matcher import Matcher
from keystitch.inference.matching.planner import OVERRUN_TOKENS, Planner
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.steering import TOP_TOKENS, GreedyPass, GuidedRules, Steering
from keystitch.inference.search.scheduler import Finished, Job, Search
from keystitch.inference.search.selection import Sampler


def start(builder: SearchBuilder) -> tuple[list[int], GuidedRules]:
    """Return the prompt, with `starts_with` as the start of the reply, and the rules."""
    model, request = builder.model, builder.request
    prompter, table, positions = model.prompter, model.token_table, model.layout.max_positions
    assert prompter
    prompt, keywords = prompter.encode(request), request.keywords
    if not prompter.chat:
        prompt.insert(0, model.layout.first_token)
    if request.starts_with:
        prompt += table.vocabulary.encode(request.starts_with if prompter.chat else f" {request.starts_with}")
    forced = sum(
        len(table.vocabulary.encode(f" {word}")) for word in (*(k[0] for k in keywords), request.ends_with or "")
    )
    least = max(request.least.words, 2 * request.least.sentences)
    room = positions - len(prompt) - OVERRUN_TOKENS - 1
    if room <= forced + least:
        raise RowError("unsupported", f"the request is too long for the model's {positions} positions")
    budget = min(request.token_budget(model.settings.max_tokens) + forced, room)
    return prompt, GuidedRules(Planner(Matcher(request), table, builder.style, budget), prompter.end_tokens)


def search(
    builder: SearchBuilder,
    suffices: Callable[[str], bool] = lambda text: True,
    for_beam: Callable[[GuidedRules], GuidedRules] = lambda rules: rules,
) -> Job[list[Finished]]:
    """A method that builds on this one may ask more of a draft, and give the beam further rules."""
    (*prompt, last), rules = start(builder)
    if (state := rules.planner.start()) is None:
        return []
    settings = builder.model.settings
    sampler = builder.selector if isinstance(builder.selector, Sampler) else None

    def run(selector: GreedyPass | Steering) -> Search:
        return Search(prompt, last, state, selector.rules, selector, settings.length_penalty, top_tokens=TOP_TOKENS)

    draft, found = None, []
    # A first revision searches at once, since a beam gives several texts to choose from.
    if settings.draft_first and not builder.rescue and builder.request.attempt != 1:
        [found] = yield [run(draft := GreedyPass(rules, sampler))]
    if settings.verify and found and found[0].state.is_cut_off and draft and draft.ran_out_of_tokens:
        return found  # a beam would run out of them too
    kept = [one for one in found if suffices(one.state.text) and not (settings.verify and one.state.is_cut_off)]
    if kept and not (settings.entailment_model and builder.request.source):  # which needs texts to choose from
        return kept
    width = max(builder.selector.width, settings.beam)
    steering = Steering(for_beam(rules), sampler, width, draft, settings.length_penalty)
    steering.margin = math.inf if builder.rescue else settings.beam_margin or steering.margin
    return kept + (yield [run(steering)])[0] or found
