"""Staged IPS (Nie et al., 2023, algorithm 1): one search for each segment."""

from collections.abc import Sequence
from dataclasses import replace

from keystitch.inference.matching.batch import indices_of
from keystitch.inference.matching.columns import Ints, unstack
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.rules import DecodeState, DecodingRules, FinishedText, Placement, Task, first_state
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Outcomes, Sampler
from keystitch.text import pairs


class Stage(DecodingRules):
    """One stage of IPS writes a segment, and ends by placing a keyword. The task's detail is its index and form."""

    def placements(self, task: Task) -> Sequence[Placement]:
        index, form = task.detail
        ends = {False: self.eos, True: self.tags[pairs.GLUE.kind]}
        return [Placement(index, form, glued, (end,)) for glued, end in ends.items() if form]

    def results(self, states: DecodeState) -> Sequence[DecodeState]:
        """The next stage goes on from the whole state."""
        return unstack(states)

    def apply(self, states: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Outcomes:
        outcomes = super().apply(states, rows, tokens, actions)
        return outcomes._replace(done=outcomes.done | (actions >= 0))


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    """n + 1 searches, each for one segment given the text so far. Where there is a choice of keyword, each is tried."""
    matcher, settings = builder.matcher, builder.model.settings
    keywords = matcher.keywords
    kept = [Finished(0.0, 0.0, 0, first_state(matcher))]
    for stage in range(len(keywords) + 1):
        if isinstance(builder.selector, Sampler):
            builder = replace(builder, selector=replace(builder.selector, seed=(*builder.selector.seed, stage)))
        parents, searches = [], []
        for parent in kept:
            match = parent.state.match
            choices = [(index, word) for index in matcher.due_after(match) for word in keywords[index]]
            for index, word in choices or [(-1, "")]:
                later = [keywords[other][0] for other in indices_of(match.missing) if other != index]
                source = pairs.staged_source(match.text and " " + match.text, [word, *later] if word else [])
                parents.append(parent)
                searches.append(builder.build(Stage, source, parent.state, (index, word)))
        results = yield searches
        # A stage is ranked by its own segment, as in the paper; a text's score is the mean over its stages.
        ranked = [
            Finished(parent.score + segment.score / (len(keywords) + 1), 0.0, 0, segment.state)
            for parent, segments in zip(parents, results, strict=True)
            for segment in segments
        ]
        ranked.sort(key=lambda finished: -finished.score)
        kept = ranked[: builder.selector.width if builder.rescue else min(settings.outputs, builder.selector.width)]
        if not kept:
            break
    return [one._replace(state=FinishedText(one.state.text, one.state.is_cut_off, 0)) for one in kept]
