"""The public generator."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from keystitch.config.methods import RELATION_METHOD
from keystitch.config.server import ServerSettings
from keystitch.config.tasks import TASKS
from keystitch.config.validation import validate
from keystitch.errors import RowError, UsageError
from keystitch.files.frames import records_of
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.requests import Columns, Row
from keystitch.inference.engines.base import Result
from keystitch.inference.engines.loading import load_engine
from keystitch.inference.revision.loop import RevisionLoop
from keystitch.models.decoding import Decoding
from keystitch.models.identifiers.spacy_parser import SpacyParser
from keystitch.models.served import ServedDecoding
from keystitch.requests.request import Request
from keystitch.storage import Location
from keystitch.text.relations import RelationIdentifier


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
        self._engine = load_engine(decoding, device, batch_size, identifier, one_text=one_text)
        self._loop = RevisionLoop(self._engine, decoding.settings.revisions)
        self._precision = self._engine.precision
        self._settings, self._constraints = decoding.settings.model_dump(), decoding.constraints
        self._source_suffices = TASKS[decoding.bundle.task].main_field == "source"
        self._counted = Counter[str]()
        self._kept: dict[str, dict[str, Any]] = {}
        """The results of a call that did not finish."""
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
        `settings` are those of a recipe's `decode` section, such as `beam=1`. Among them, `constraints` may also
        hold instances of `keystitch.Constraint`.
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
        return dict(self._engine.usage)

    def _uncounted_usage(self) -> Counter[str]:
        """Return the calls and tokens used since the previous call."""
        before, self._counted = self._counted, self._engine.usage
        return Counter({name: count - before[name] for name, count in self._counted.items()})

    def generate(self, requests: Iterable[Any], *, pass_columns: Iterable[str] = ()) -> list[dict[str, Any]]:
        """Return one output row per request, in order.

        A request is a mapping of fields, its list of keywords, or a row of a data frame. `pass_columns` are your own,
        although they have or resemble a field's name.

        A request that fails gets an `error`, and the others go on. If a server fails, a `KeystitchError` is raised,
        and the next call does not pay again for the rows that were finished.
        """
        columns = replace(self._columns, own=tuple(pass_columns)) if pass_columns else self._columns
        return self._generate_rows([columns.row(record, index) for index, record in enumerate(records_of(requests))])

    def _results(self, rows: Sequence[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row's index and the columns that its output adds, as they are finished."""
        requests: dict[int, Request] = {}
        for index, row in enumerate(rows):
            try:
                request = row.request(source_suffices=self._source_suffices)
                requests[index] = request.for_job(self._settings, self._constraints)
            except RowError as error:
                yield index, self._failure(error)
        indices = list(requests)
        for position, result in self._loop.generate(list(requests.values())):
            yield indices[position], self._columns_of(requests[indices[position]], result)

    def _answer_rows(self, rows: Sequence[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yield each row and its output, as they are finished."""
        return (
            (rows[index], {**rows[index].fields, **rows[index].extra, **added}) for index, added in self._results(rows)
        )

    def _generate_rows(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        keys = [repr((index, row.fields, row.problem)) for index, row in enumerate(rows)]
        todo = [index for index, key in enumerate(keys) if key not in self._kept]
        for index, added in self._results([rows[index] for index in todo]):
            self._kept[keys[todo[index]]] = added
        results, self._kept = self._kept, {}
        return [{**row.fields, **row.extra, **results[key]} for row, key in zip(rows, keys, strict=True)]

    def _failure(self, error: RowError) -> dict[str, Any]:
        failure = {"text": None, "spans": None, "score": None, "error": str(error), "error_code": error.code}
        failure |= dict.fromkeys(RELATION_FIELDS if self._engine.has_relations else ())
        return failure | ({"candidates": None} if self._several else {}) | self._origin

    def _columns_of(self, request: Request, result: Result) -> dict[str, Any]:
        if isinstance(result, RowError):
            return self._failure(result)
        found = [
            {"text": one.text, "spans": [span and list(span) for span in request.locate(one.text)], "score": one.score}
            for one in result
        ]
        several = {"candidates": found} if self._several else {}
        return {**found[0], "error": None, "error_code": None, **(result[0].relations or {}), **several, **self._origin}
