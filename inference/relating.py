"""Loading the parts of a model that honour relations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from keystitch import networks, pairs
from keystitch.bundle import Bundle
from keystitch.decoding import Decoding
from keystitch.errors import UsageError
from keystitch.inference.demands import Deriver
from keystitch.inference.kernels import linear_maker, replace_linears
from keystitch.inference.methods import Relating
from keystitch.inference.reseal import Inquiry
from keystitch.networks import Layout
from keystitch.relations import FACT_TASKS, RelationIdentifier, Triple
from keystitch.settings import BANKED, UNCONSTRAINED


def _tagging(bundle: Bundle, model: Any, layout: Layout) -> Callable[[Sequence[Triple]], dict[str, float]]:
    encoder, tagger = model.get_encoder(), networks.new_tagger(model, bundle).to(model.device)
    marks = [layout.vocabulary.tags[tag.kind] for tag in (pairs.HEAD, pairs.TAIL)]

    @torch.inference_mode()
    def tag(triples: Sequence[Triple]) -> dict[str, float]:
        prompt = layout.frame(layout.ids(pairs.triples_source(triples)))[0]
        if len(prompt) > layout.max_positions:  # the search will refuse it
            return {}
        places = [place + 1 for place, token in enumerate(prompt) if token in marks]
        hidden = encoder(input_ids=torch.tensor([prompt], device=next(tagger.parameters()).device))[0][0, places]
        chances: dict[str, list[float]] = {}
        names = (name for head, _, tail in triples for name in (head, tail))
        for name, chance in zip(names, tagger(hidden.float())[:, 0].sigmoid().tolist(), strict=True):
            chances.setdefault(name, []).append(chance)
        return {name: sum(own) / len(own) for name, own in chances.items()}

    return tag


def load_relating(decoding: Decoding, model: Any, layout: Layout, own: RelationIdentifier | None) -> Relating | None:
    """`own` is the caller's identifier, which takes the place of any other."""
    bundle, identifying, settings = decoding.bundle, decoding.identifying, decoding.settings
    if own is None and identifying is None:
        if decoding.method in ("reseal", "rerank"):
            raise UsageError(
                f"{bundle.reference}: has no relation identifier, which {decoding.method} needs. Name one."
            )
        return None
    if decoding.method not in (*BANKED, *UNCONSTRAINED):
        raise UsageError(f"{decoding.method} has no use for an identifier. Choose reseal.")
    from keystitch.identifiers import folders

    def part(owner: Bundle | None, name: str) -> Any:
        if (folder := owner.part(name) if owner else None) is None:
            return None
        network = folders.read(folder, model.device)
        replace_linears(network, linear_maker(settings.precision, model.device))
        return network

    identifier = part(identifying, "identifier") if own is None else own
    has_guide = own is None and settings.use_guide and decoding.method == "reseal"
    guide, predictor = has_guide and part(identifying, "guide"), part(bundle, "predictor")
    parser: Any = predictor and (identifier if own is None and identifying is bundle else part(bundle, "identifier"))
    derive = Deriver(
        bundle.task,
        identifier,
        (identifying or bundle).task in FACT_TASKS,
        settings.keep_threshold,
        _tagging(bundle, model, layout) if bundle.part("tagger") else None,
        (lambda source: predictor.rate(source, parser.parse([source])[0])) if predictor else None,
    )
    return Relating(derive, Inquiry(identifier), Inquiry(guide or identifier))
