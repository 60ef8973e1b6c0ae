"""Staged IPS (Nie et al., 2023, algorithm 1): one search for each segment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Move, Sampler
from keystitch.text import pairs


@dataclass
class Stage(DecodingRules):
    """One stage of IPS: writes a segment, and ends by placing the `coming` keyword (its index and its word)."""

    coming: tuple[int, str] = (0, "")

    def _keyword_token_ids(self, state: DecodeState) -> Sequence[int]:
        return self.eos, self.vocabulary.tags[pairs.GLUE.kind]

    def _keyword_moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        moves = [Move(extra_logprobs[0], self.eos, Placement(*self.coming, glued=False))]
        if self.matcher.may_glue(state.match):
            moves.append(Move(extra_logprobs[1], self.eos, Placement(*self.coming, glued=True)))
        return moves

    def _ends_at_keyword(self) -> bool:
        return True


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    """n + 1 searches, each for one segment given the text so far. Where there is a choice of keyword, each is tried."""
    matcher, settings = builder.matcher, builder.model.settings
    keywords = matcher.keywords
    kept = [Finished(0.0, 0.0, 0, DecodeState(matcher.start))]
    for stage in range(len(keywords) + 1):
        if isinstance(builder.selector, Sampler):
            builder = replace(builder, selector=replace(builder.selector, seed=(*builder.selector.seed, stage)))
        parents, searches = [], []
        for parent in kept:
            match = parent.state.match
            choices = [(index, word) for index in matcher.due(match) for word in keywords[index]]
            for index, word in choices or [(-1, "")]:
                later = [keywords[other][0] for other in match.missing if other != index]
                source = pairs.staged_source(match.text and " " + match.text, [word, *later] if word else [])
                parents.append(parent)
                searches.append(builder.build(Stage, source, parent.state, coming=(index, word)))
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
    return kept
