"""The infilling baseline: T5's objective, all segments in one sequence."""

from collections.abc import Sequence

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.rules import DecodingRules, Placement, Task, first_state
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.text import pairs


class Infill(DecodingRules):
    """Each numbered mark places a keyword. Only the next mark is allowed, so none can be dropped."""

    def placements(self, task: Task) -> Sequence[Placement]:
        glue, slots = self.tags[pairs.GLUE.kind], (self.tags[slot.kind] for slot in pairs.SLOTS[1:])
        return [
            Placement(index, forms[0], glued, (glue, slot) if glued else (slot,))
            for index, (forms, slot) in enumerate(zip(task.matcher.keywords, slots, strict=False))
            for glued in (False, True)
        ]


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    source = pairs.infill_source([choices[0] for choices in builder.matcher.keywords])
    first_slot = builder.model.layout.vocabulary.tags[pairs.SLOTS[0].kind]
    return (yield [builder.build(Infill, source, first_state(builder.matcher, (first_slot,)))])[0]
