"""The public generator."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from keystitch.config.methods import RELATION_METHOD, pair_format_of
from keystitch.config.tasks import TASKS
from keystitch.errors import RowError, UsageError
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.requests import Columns, Row
from keystitch.inference.constraints.spelling import Spelling
from keystitch.inference.methods.answering import answer
from keystitch.inference.methods.builder import Context, PlainPrompt
from keystitch.inference.methods.candidates import Candidate
from keystitch.inference.methods.entailment import Entailment
from keystitch.inference.methods.prompting import Prompter
from keystitch.inference.methods.relation_models import load_relation_models
from keystitch.inference.runner.architectures import Network, read_network
from keystitch.inference.runner.decoders import CachedDecoder, TransformersDecoder
from keystitch.inference.runner.kernels import linear_maker
from keystitch.inference.runner.scores import Head
from keystitch.inference.search.scheduler import Job, Scheduler
from keystitch.models import networks
from keystitch.models.decoding import Decoding
from keystitch.models.networks import Layout
from keystitch.models.vocabulary import Vocabulary
from keystitch.runtime import machine
from keystitch.storage import Location
from keystitch.text.pairs import END, EOS
from keystitch.text.relations import RelationIdentifier

#: Hypotheses in a batch, unless `batch_size` says otherwise.
_HYPOTHESES = {"cpu": 240, "cuda": 1280}


def _shortlist(decoding: Decoding, vocabulary: Vocabulary) -> torch.Tensor | None:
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


def _searches_in_memory(network: Network, tokens: int, device: torch.device) -> int:
    """How many searches of this many tokens have room for their caches in a quarter of the device's memory."""
    stack = network.decoder
    per_token = 2 * len(stack.layers) * stack.key_heads * stack.head_size * network.output_weight.element_size()
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else machine.memory_bytes()
    return int(memory / 4 / (per_token * tokens))


def _plain_prompt(model: Any, tokenizer_json: str) -> PlainPrompt:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    forced = model.config.bos_token_id if model.config.model_type == "bart" else None
    forced = model.generation_config.forced_bos_token_id or forced
    return PlainPrompt(lambda text: tokenizer.encode(text).ids, () if forced is None else (forced,))


class Generator:
    """A loaded model. Not for use from several threads at once."""

    @torch.no_grad()
    def __init__(
        self,
        decoding: Decoding,
        device: str = "auto",
        batch_size: int | None = None,
        identifier: RelationIdentifier | None = None,
    ) -> None:
        """Internal; use `load`."""
        bundle, settings, place = decoding.bundle, decoding.settings, networks.choose_device(device)
        make = linear_maker(settings.precision, place)
        model = networks.load_generator(bundle).requires_grad_(False).to(place)
        if decoding.spec.takes_instruction and model.config.is_encoder_decoder:
            raise UsageError(f"{bundle.reference}: {decoding.method} needs a decoder-only model. Choose dba.")
        if settings.precision == "bfloat16":
            for weight in model.parameters():  # but not the buffers, where rotary frequencies need their precision
                weight.data = weight.data.bfloat16()
        tokenizer_json = networks.tokenizer_json(networks.weights_folder(bundle))
        tags = bundle.description.get("tags") or {EOS.kind: networks.end_token(model.config)}
        vocabulary = Vocabulary(tokenizer_json, tags)
        network = read_network(model, make)
        if network is None and (settings.precision == "int8" or settings.shortlist):
            raise UsageError(f"{bundle.reference}: int8 and shortlist are not available for {model.config.model_type}")
        set_aside = tags[END.kind] if bundle.method and pair_format_of(bundle.method).end_mark else None
        width = 1 if settings.temperature else max(settings.beam, settings.outputs)
        capacity = _HYPOTHESES[place.type] // max(width, 2)
        if network and decoding.spec.takes_instruction:
            capacity = min(capacity, _searches_in_memory(network, settings.max_tokens, place))
        self._scheduler = Scheduler(
            CachedDecoder(network) if network else TransformersDecoder(model),
            Head(network, make, set_aside, _shortlist(decoding, vocabulary)),
            place,
            batch_size or max(1, capacity),
        )
        layout = Layout.of(model.config, vocabulary)
        self._source_suffices = TASKS[bundle.task].main_field == "source"
        self._context = Context(
            decoding.method,
            layout,
            Spelling(vocabulary),
            settings,
            bundle.description.get("trained_with", {}),
            None if bundle.method else _plain_prompt(model, tokenizer_json),
            load_relation_models(decoding, model, layout, identifier),
            None if bundle.method or layout.encoder_decoder else Prompter(decoding, vocabulary),
            Entailment(settings.entailment_model, place) if settings.entailment_model else None,
        )
        self._columns = decoding.columns(Columns())
        self._origin = {"method": decoding.method, "model": decoding.model_name}

    @classmethod
    def load(
        cls,
        model: Location | None = None,
        *,
        method: str | None = None,
        device: str = "auto",
        batch_size: int | None = None,
        identifier: Location | RelationIdentifier | None = None,
        **settings: Any,
    ) -> "Generator":
        """Load a folder, a hub name, a URI or `models:/name@alias`; without one, the default chat model.

        `identifier` is a model whose relation identifier is to be used, or an object of your own that is one.
        `settings` are those of a recipe's `decode` section, such as `beam=1`.
        """
        if device not in ("auto", "cpu", "cuda") or (batch_size is not None and batch_size < 1):
            raise UsageError("device is one of auto, cpu and cuda, and batch_size is 1 or more")
        if isinstance(identifier, str | os.PathLike):
            settings, identifier = settings | {"identifier": os.fspath(identifier)}, None
        elif identifier is not None:
            if not hasattr(identifier, "labels") or not hasattr(identifier, "score"):
                raise UsageError("an identifier is a model's name, or an object with `labels` and `score`")
            method = method or RELATION_METHOD
        return cls(Decoding.choose(model, method, settings), device, batch_size, identifier)

    def generate(self, requests: Iterable[Mapping[str, Any] | Sequence[Any]]) -> list[dict[str, Any]]:
        """One output row per request, in order. A request is a mapping of fields, or just its list of keywords.

        A request that fails gets an `error`, and the others go on.
        """
        if isinstance(requests, str | Mapping):
            raise UsageError('generate takes a list of requests, such as [{"keywords": ["storm", "ferry"]}]')
        records = (request if isinstance(request, Mapping) else {"keywords": request} for request in requests)
        named = [{str(key): record[key] for key in record} for record in records]
        rows = [self._columns.row(record, index) for index, record in enumerate(named)]
        if (columns := self._columns.without_misfits(rows)) is not self._columns:
            rows = [columns.row(record, index) for index, record in enumerate(named)]
        for warning in columns.warnings(name for row in rows for name in row.extra):
            warnings.warn(warning, stacklevel=2)
        return self._generate_rows(rows)

    def _job(self, row: Row) -> Job[list[Candidate]]:
        return (yield from answer(self._context, row.request(source_suffices=self._source_suffices)))

    def _generate_rows(self, rows: Sequence[Row], on_row: Callable[[], None] = lambda: None) -> list[dict[str, Any]]:
        outputs: list[dict[str, Any]] = [{} for _ in rows]
        for index, result in self._scheduler.run(map(self._job, rows)):
            outputs[index] = {**rows[index].fields, **rows[index].extra, **self._fields(result), **self._origin}
            on_row()
        return outputs

    def _fields(self, result: list[Candidate] | RowError) -> dict[str, Any]:
        several = self._context.settings.outputs > 1
        if isinstance(result, RowError):
            failure = {"text": None, "spans": None, "score": None, "error": str(result), "error_code": result.code}
            failure |= dict.fromkeys(RELATION_FIELDS if self._context.relation_models else ())
            return failure | ({"candidates": None} if several else {})
        found = [
            {"text": text, "spans": [span and list(span) for span in spans], "score": score}
            for text, spans, score, _ in result
        ]
        return {**found[0], "error": None, "error_code": None, **(result[0].relations or {})} | (
            {"candidates": found} if several else {}
        )
