"""The infilling baseline: T5's objective, all segments in one sequence."""

from collections.abc import Sequence

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Move
from keystitch.text import pairs


class Infill(DecodingRules):
    """Each numbered mark places a keyword. Only the next mark is allowed, so none can be dropped."""

    def _keyword_token_ids(self, state: DecodeState) -> Sequence[int]:
        tags = self.vocabulary.tags
        return tags[pairs.SLOTS[state.match.missing[0] + 1].kind], tags[pairs.GLUE.kind]

    def _keyword_moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        index, (slot, glue) = state.match.missing[0], self._keyword_token_ids(state)
        word = self.matcher.keywords[index][0]
        moves = [Move(extra_logprobs[0], slot, Placement(index, word, False, (slot,)))]
        if self.matcher.may_glue(state.match):
            moves.append(Move(extra_logprobs[1], glue, Placement(index, word, True, (glue, slot))))
        return moves


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    source = pairs.infill_source([choices[0] for choices in builder.matcher.keywords])
    first_slot = builder.model.layout.vocabulary.tags[pairs.SLOTS[0].kind]
    return (yield [builder.build(Infill, source, DecodeState(builder.matcher.start, queue=(first_slot,)))])[0]
