"""Our own engine, in PyTorch: a model's weights, the scheduler that runs them, and a job for each row."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from keystitch.config.methods import pair_format_of
from keystitch.errors import UsageError
from keystitch.inference.engines.base import Result
from keystitch.inference.methods.answering import answer
from keystitch.inference.methods.builder import LoadedModel, PlainPrompt
from keystitch.inference.methods.entailment import Entailment
from keystitch.inference.methods.mcmc import load_classifier
from keystitch.inference.methods.prompting import Prompter
from keystitch.inference.methods.relation_models import load_relation_models
from keystitch.inference.runner import loading, precision
from keystitch.inference.runner.decoders import CachedDecoder, TransformersDecoder
from keystitch.inference.runner.scores import Head
from keystitch.inference.runner.stacks import Network
from keystitch.inference.search.scheduler import Scheduler
from keystitch.models import datastore, networks
from keystitch.models.chat_layout import layout_of
from keystitch.models.decoding import GenerationConfig
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.request import Request
from keystitch.runtime import console, machine
from keystitch.text.pairs import END, EOS
from keystitch.text.relations import RelationIdentifier

#: Hypotheses in a batch, unless `batch_size` says otherwise.
_HYPOTHESES = {"cpu": 240, "cuda": 1280}


def _shortlist(decoding: GenerationConfig, vocabulary: Vocabulary) -> torch.Tensor | None:
    """The commonest tokens of the training data, every single byte or character that spells others, and the tags."""
    size = decoding.settings.shortlist
    if size is None:
        return None
    path = decoding.bundle.part("token_counts")
    if path is None:
        raise UsageError(f"{decoding.bundle.reference}: a shortlist needs a model that keystitch trained")
    commonest = load_file(path)["counts"].argsort(descending=True, stable=True)[:size].tolist()
    letters = [token for token, spelling in vocabulary.spellings.items() if len(spelling) == 1]
    return torch.tensor(sorted({*commonest, *letters, *vocabulary.tags.values()}))


def _datastore(decoding: GenerationConfig) -> datastore.Datastore | None:
    path = decoding.can_retrieve and decoding.settings.datastore_weight and decoding.bundle.part(datastore.PART)
    return datastore.Datastore.read(path) if path else None


def _searches_in_memory(network: Network, tokens: int, device: torch.device, share: float) -> int:
    """How many searches of this many tokens have room for their caches in a quarter of a share of the memory."""
    stack = network.decoder
    per_token = 2 * len(stack.layers) * stack.key_heads * stack.head_size * network.like.element_size()
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else machine.memory_bytes()
    return int(share * memory / 4 / (per_token * tokens))


def _plain_prompt(loaded: loading.Loaded, tokenizer_json: str) -> PlainPrompt:
    tokenizer = functools.cache(lambda: Tokenizer.from_str(tokenizer_json))
    forced = loaded.config.bos_token_id if loaded.config.model_type == "bart" else None
    forced = (loaded.model and loaded.model.generation_config.forced_bos_token_id) or forced
    return PlainPrompt(lambda text: tokenizer().encode(text).ids, () if forced is None else (forced,))


class LocalEngine:
    @torch.no_grad()
    def __init__(
        self,
        decoding: GenerationConfig,
        device: str,
        batch_size: int | None,
        identifier: RelationIdentifier | None,
        *,
        one_text: bool,
    ) -> None:
        bundle, settings, place = decoding.bundle, decoding.settings, networks.choose_device(device)
        loaded = loading.load(bundle, precision.resolve(decoding, place, one_text=one_text), place)
        config, kernels, network, model = loaded
        if decoding.spec.takes_instruction and config.is_encoder_decoder:
            raise UsageError(f"{bundle.reference}: {decoding.method} needs a decoder-only model. Choose dba.")
        tokenizer_json = networks.tokenizer_json(networks.weights_folder(bundle))
        tags = bundle.description.get("tags") or {EOS.kind: networks.end_token(config)}
        vocabulary = Vocabulary(tokenizer_json, tags)
        if network is None and (settings.precision == "int8" or settings.shortlist):
            raise UsageError(f"{bundle.reference}: int8 and shortlist are not available for {config.model_type}")
        self.precision: str | None = kernels.precision
        if network is None and not bundle.method:
            console.warn(f"{bundle.reference}: this {config.model_type} model runs on Transformers, which is slower")
        set_aside = tags[END.kind] if bundle.method and pair_format_of(bundle.method).end_mark else None
        width = 1 if settings.temperature else max(settings.beam, settings.outputs)
        capacity = _HYPOTHESES[place.type] // max(width, 2)
        if network and decoding.spec.takes_instruction:
            capacity = min(capacity, _searches_in_memory(network, settings.max_tokens, place, decoding.memory_share))
        self.scheduler = Scheduler(
            CachedDecoder(network) if network else TransformersDecoder(model),
            Head(network, kernels, set_aside, _shortlist(decoding, vocabulary)),
            batch_size or max(1, capacity),
        )
        layout = layout_of(config, vocabulary, bundle.description.get("chat"))
        if network and network.max_positions:
            layout = replace(layout, max_positions=network.max_positions)
        self.model = LoadedModel(
            decoding.method,
            layout,
            settings,
            bundle.description.get("trained_with", {}),
            None if bundle.method else _plain_prompt(loaded, tokenizer_json),
            load_relation_models(decoding, loaded, layout, identifier),
            None if bundle.method or layout.encoder_decoder else Prompter(decoding, vocabulary),
            Entailment(settings.entailment_model, place) if settings.entailment_model else None,
            load_classifier(bundle, place),
            _datastore(decoding),
        )
        self.has_relations, self.usage = bool(self.model.relation_models), Counter[str]()

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Result]]:
        return self.scheduler.run(answer(self.model, request) for request in requests)
