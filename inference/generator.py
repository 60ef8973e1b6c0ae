"""The public generator."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keystitch.config.methods import RELATION_METHOD
from keystitch.errors import RowError, UsageError
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.requests import Columns, Row
from keystitch.models.decoding import Decoding
from keystitch.storage import Location
from keystitch.text.relations import RelationIdentifier

if TYPE_CHECKING:
    from keystitch.inference.methods.builder import Context
    from keystitch.inference.methods.candidates import Candidate
    from keystitch.inference.search.scheduler import Scheduler


class Generator:
    """A loaded model. Not for use from several threads at once."""

    def __init__(
        self,
        decoding: Decoding,
        device: str = "auto",
        batch_size: int | None = None,
        identifier: RelationIdentifier | None = None,
    ) -> None:
        """Internal; use `load`."""
        from keystitch.inference.methods.local import LocalModel  # imports torch, which takes seconds

        self._model = LocalModel(decoding, device, batch_size, identifier)
        self._scheduler: Scheduler = self._model.scheduler
        self._context: Context = self._model.context
        self._has_relations = bool(self._context.relation_models)
        self._several = decoding.settings.outputs > 1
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

    def _answer_rows(self, rows: Sequence[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's index and its output, as they are finished."""
        for index, result in self._model.answer(rows):
            yield index, {**rows[index].fields, **rows[index].extra, **self._fields(result), **self._origin}

    def _generate_rows(self, rows: Sequence[Row], on_row: Callable[[], None] = lambda: None) -> list[dict[str, Any]]:
        outputs: list[dict[str, Any]] = [{} for _ in rows]
        for index, output in self._answer_rows(rows):
            outputs[index] = output
            on_row()
        return outputs

    def _fields(self, result: "list[Candidate] | RowError") -> dict[str, Any]:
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
