"""Keywords to sentence by plain beam search, which guarantees no keyword."""

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.rules import DecodingRules
from keystitch.inference.search.scheduler import Finished, Job


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    return (yield [builder.build(DecodingRules, builder.listed())])[0]
