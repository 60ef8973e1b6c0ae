"""Guided search: any chat model writes under the guarantee, with no training.

The model first writes as it would by itself. Only where that falls short of the request is a beam steered.
"""

import math
from collections.abc import Callable

from keystitch.errors import RowError
from keystitch.inference.constraints.drafts import usable_keywords
from keystitch.inference.constraints.matcher import OVERRUN_TOKENS, Matcher
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.steering import TOP_TOKENS, Draft, MatcherRules, Steering
from keystitch.inference.search.scheduler import Finished, Job, Search
from keystitch.inference.search.selection import Sampler

_TOKENS_PER_WORD = 3


def start(builder: SearchBuilder) -> tuple[list[int], MatcherRules]:
    """The prompt, with `starts_with` as the start of the reply, and the rules."""
    context, request = builder.context, builder.request
    prompter, table, positions = context.prompter, context.token_table, context.layout.max_positions
    assert prompter
    prompt, keywords = prompter.encode(request), usable_keywords(request)
    if not prompter.chat:
        prompt.insert(0, context.layout.first_token)
    if request.starts_with:
        prompt += table.vocabulary.encode(request.starts_with if prompter.chat else f" {request.starts_with}")
    forced = sum(
        len(table.vocabulary.encode(f" {word}")) for word in (*(k[0] for k in keywords), request.ends_with or "")
    )
    least = max(request.min_words or 0, 2 * (request.min_sentences or 0))
    room = positions - len(prompt) - OVERRUN_TOKENS - 1
    if room <= forced + least:
        raise RowError("unsupported", f"the request is too long for the model's {positions} positions")
    budget = min(max(context.settings.max_tokens, _TOKENS_PER_WORD * least) + forced, room)
    matcher = Matcher(request, keywords, table, builder.constraints.style, budget, styled=not builder.rescue)
    return prompt, MatcherRules(matcher, prompter.end_tokens)


def search(
    builder: SearchBuilder,
    suffices: Callable[[str], bool] = lambda text: True,
    for_beam: Callable[[MatcherRules], MatcherRules] = lambda rules: rules,
) -> Job[list[Finished]]:
    """A method that builds on this one may ask more of a draft, and give the beam further rules."""
    (*prompt, last), rules = start(builder)
    settings = builder.context.settings
    sampler = builder.selector if isinstance(builder.selector, Sampler) else None

    def run(selector: Draft | Steering) -> Search:
        state = rules.matcher.start()
        return Search(prompt, last, state, selector.rules, selector, settings.length_penalty, top_tokens=TOP_TOKENS)

    draft, found = None, []
    if settings.draft_first and not builder.rescue:
        [found] = yield [run(draft := Draft(rules, sampler))]
    kept = [one for one in found if suffices(one.state.text)]
    if kept and not (settings.entailment_model and builder.request.source):  # which needs texts to choose from
        return kept
    width = max(builder.selector.width, settings.beam)
    steering = Steering(for_beam(rules), sampler, width, draft, settings.length_penalty)
    steering.margin = math.inf if builder.rescue else settings.beam_margin or steering.margin
    return kept + (yield [run(steering)])[0] or found
