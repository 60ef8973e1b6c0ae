"""The public generator."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keystitch.config.methods import RELATION_METHOD
from keystitch.config.server import ServerSettings
from keystitch.config.validation import validate
from keystitch.errors import RowError, UsageError
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.requests import Columns, Row
from keystitch.models.decoding import Decoding
from keystitch.models.identifiers.spacy_parser import SpacyParser
from keystitch.models.served import ServedDecoding
from keystitch.storage import Location
from keystitch.text.relations import RelationIdentifier

if TYPE_CHECKING:
    from keystitch.inference.methods.candidates import Candidate
    from keystitch.inference.methods.local import LocalModel
    from keystitch.inference.remote.model import RemoteModel
    from keystitch.inference.remote.repair import Text

    Result = list[Candidate] | list[Text] | RowError


class Generator:
    """A loaded model. Not for use from several threads at once."""

    def __init__(
        self,
        decoding: Decoding,
        device: str = "auto",
        batch_size: int | None = None,
        identifier: RelationIdentifier | None = None,
        *,
        one_text: bool = False,
    ) -> None:
        """Internal; use `load`."""
        self._model: LocalModel | RemoteModel
        self._usage: Callable[[], Counter[str]] = Counter
        self._precision: str | None = None
        if isinstance(decoding, ServedDecoding):
            from keystitch.inference.remote import model

            self._model = remote = model.RemoteModel(decoding)
            self._usage, self._has_relations = lambda: remote.usage, False
        else:
            from keystitch.inference.methods import local  # imports torch, which takes seconds

            self._model = local.LocalModel(decoding, device, batch_size, identifier, one_text=one_text)
            self._scheduler, self._context = self._model.scheduler, self._model.context
            self._precision = self._model.precision
            self._has_relations = bool(self._context.relation_models)
        self._counted = Counter[str]()
        self._kept: dict[str, Result] = {}
        """Of a call that did not finish."""
        self._several = decoding.settings.outputs > 1
        self._columns = decoding.columns(Columns())
        self._origin = {"method": decoding.method_name, "model": decoding.model_name}

    @classmethod
    def load(
        cls,
        model: Location | None = None,
        *,
        method: str | None = None,
        device: str = "auto",
        batch_size: int | None = None,
        identifier: Location | RelationIdentifier | None = None,
        server: str | Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Generator":
        """Load a folder, a hub name, a URI or `models:/name@alias`; without one, the default chat model.

        `identifier` is a model whose relation identifier is to be used, a spaCy pipeline, or an identifier of your own.
        `server` is the address of an OpenAI-compatible server that has `model`, or a recipe's whole `server` section.
        `settings` are those of a recipe's `decode` section, such as `beam=1`.
        """
        if device not in ("auto", "cpu", "cuda") or (batch_size is not None and batch_size < 1):
            raise UsageError("device is one of auto, cpu and cuda, and batch_size is 1 or more")
        if server is not None:
            if device != "auto" or batch_size or identifier:
                raise UsageError("device, batch_size and identifier need a model's weights, so not a server")
            section = {**(server if isinstance(server, Mapping) else {"url": server})}
            served = validate(ServerSettings, section | ({"model": os.fspath(model)} if model else {}), "server")
            return cls(ServedDecoding.at(served, method, settings))
        if isinstance(identifier, str | os.PathLike):
            settings, identifier = settings | {"identifier": os.fspath(identifier)}, None
        elif identifier is not None:
            if hasattr(identifier, "pipe_labels"):
                identifier = SpacyParser(identifier)
            if not hasattr(identifier, "labels") or not hasattr(identifier, "score"):
                raise UsageError(
                    "an identifier is a model's name, a spaCy pipeline, or an object with `labels` and `score`"
                )
            method = method or RELATION_METHOD
        return cls(Decoding.choose(model, method, settings), device, batch_size, identifier)

    @property
    def usage(self) -> dict[str, int]:
        """A server's `calls`, `prompt_tokens` and `completion_tokens` so far. Empty for a model in this process."""
        return dict(self._usage())

    def _uncounted_usage(self) -> Counter[str]:
        """Since this was last asked."""
        before, self._counted = self._counted, self._usage()
        return Counter({name: count - before[name] for name, count in self._counted.items()})

    def generate(self, requests: Iterable[Mapping[str, Any] | Sequence[Any]]) -> list[dict[str, Any]]:
        """One output row per request, in order. A request is a mapping of fields, or just its list of keywords.

        A request that fails gets an `error`, and the others go on. If a server fails, a `KeystitchError` is raised,
        and the next call does not pay again for the rows that were finished.
        """
        if isinstance(requests, str | Mapping):
            raise UsageError('generate takes a list of requests, such as [{"keywords": ["storm", "ferry"]}]')
        records = (request if isinstance(request, Mapping) else {"keywords": request} for request in requests)
        named = [{str(key): record[key] for key in record} for record in records]
        return self._generate_rows([self._columns.row(record, index) for index, record in enumerate(named)])

    def _output(self, row: Row, result: "Result") -> dict[str, Any]:
        return {**row.fields, **row.extra, **self._fields(result), **self._origin}

    def _answer_rows(self, rows: Sequence[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each row and its output, as they are finished."""
        return ((rows[index], self._output(rows[index], result)) for index, result in self._model.answer(rows))

    def _generate_rows(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        keys = [repr((index, row.fields, row.problem)) for index, row in enumerate(rows)]
        todo = [index for index, key in enumerate(keys) if key not in self._kept]
        for index, result in self._model.answer([rows[index] for index in todo]):
            self._kept[keys[todo[index]]] = result
        results, self._kept = self._kept, {}
        return [self._output(row, results[key]) for row, key in zip(rows, keys, strict=True)]

    def _fields(self, result: "Result") -> dict[str, Any]:
        if isinstance(result, RowError):
            failure = {"text": None, "spans": None, "score": None, "error": str(result), "error_code": result.code}
            failure |= dict.fromkeys(RELATION_FIELDS if self._has_relations else ())
            return failure | ({"candidates": None} if self._several else {})
        found = [
            {"text": text, "spans": [span and list(span) for span in spans], "score": score}
            for text, spans, score, _ in result
        ]
        return {**found[0], "error": None, "error_code": None, **(result[0].relations or {})} | (
            {"candidates": found} if self._several else {}
        )
