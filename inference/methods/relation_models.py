"""Loading the parts of a model that honour relations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError
from keystitch.inference.matching.relations import ConstraintExtractor
from keystitch.inference.methods.relation_queries import QueryBatcher
from keystitch.inference.runner.kernels import Kernels, replace_linears
from keystitch.inference.runner.loading import Loaded
from keystitch.models import networks
from keystitch.models.bundle import Bundle
from keystitch.models.decoding import GenerationConfig
from keystitch.models.identifiers.spacy_parser import SpacyBundle, SpacyParser
from keystitch.models.networks import Layout
from keystitch.text import pairs
from keystitch.text.relations import RelationIdentifier, Triple


class RelationModels(NamedTuple):
    """What a model has that can honour relations."""

    extract: ConstraintExtractor
    identifier: QueryBatcher
    """Reads finished texts."""
    guide: QueryBatcher
    """Reads prefixes."""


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


def load_relation_models(
    decoding: GenerationConfig, loaded: Loaded, layout: Layout, own: RelationIdentifier | None
) -> RelationModels | None:
    """`own` is the caller's identifier, which takes the place of any other."""
    bundle, identifying, settings = decoding.bundle, decoding.identifying, decoding.settings
    if own is None and identifying is None:
        if decoding.spec.identifier == "required":
            raise UsageError(
                f"{bundle.reference}: has no relation identifier, which {decoding.method} needs. "
                "Name one, as in --identifier spacy:en_core_web_sm."
            )
        return None
    if decoding.spec.identifier == "unused":
        raise UsageError(f"{decoding.method} has no use for an identifier. Choose reseal.")

    # These networks are small, so they stay in float32 beside a generator of 16 bits.
    kernels = Kernels("int8" if loaded.kernels.precision == "int8" else "float32", loaded.kernels.device)

    def part(owner: Bundle | None, name: str) -> Any:
        if (folder := owner.part(name) if owner else None) is None:
            return None
        if isinstance(owner, SpacyBundle):
            return SpacyParser.load(owner)
        from keystitch.models.identifiers import folders  # imports Transformers, which takes seconds

        network = folders.read(folder, kernels.device)
        replace_linears(network, kernels)
        return network

    identifier = part(identifying, "identifier") if own is None else own
    has_guide = own is None and settings.use_guide and decoding.spec.uses_guide
    guide, predictor = has_guide and part(identifying, "guide"), part(bundle, "predictor")
    parser: Any = predictor and (identifier if own is None and identifying is bundle else part(bundle, "identifier"))
    extract = ConstraintExtractor(
        bundle.task,
        identifier,
        TASKS[(identifying or bundle).task].has_facts,
        settings.keep_threshold,
        _tagging(bundle, loaded.model, layout) if bundle.part("tagger") else None,
        (lambda source: predictor.rate(source, parser.parse([source])[0])) if predictor else None,
    )
    return RelationModels(extract, QueryBatcher(identifier), QueryBatcher(guide or identifier))
