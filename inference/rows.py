"""From request rows to output rows, through the revision loop and an engine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from keystitch.errors import RowError
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.requests import Row
from keystitch.inference.engines.base import Result
from keystitch.inference.engines.loading import load_engine
from keystitch.inference.revision.loop import RevisionLoop
from keystitch.inference.revision.verifier import Verifier
from keystitch.models.decoding import GenerationConfig
from keystitch.requests.request import FIELDS, Request
from keystitch.text.relations import RelationIdentifier


def _given(row: Row) -> dict[str, Any]:
    return {name: value for name, value in row.fields.items() if name in FIELDS} | row.extra


class RowWriter:
    """The bulk job, `--sample` and the public `Generator` all write their rows with one of these."""

    def __init__(
        self,
        decoding: GenerationConfig,
        device: str = "auto",
        batch_size: int | None = None,
        identifier: RelationIdentifier | None = None,
        *,
        one_text: bool = False,
    ) -> None:
        self.decoding = decoding
        self.engine = load_engine(decoding, device, batch_size, identifier, one_text=one_text)
        settings, is_chat = decoding.settings, decoding.is_prompted_in_words
        verifier = Verifier(
            settings.claim_checker, is_on=settings.verify, is_chat=is_chat, device=device, engine=self.engine
        )
        self.loop = RevisionLoop(self.engine, verifier, settings.revisions)
        self._counted = Counter[str]()
        self._kept: dict[str, dict[str, Any]] = {}
        """The results of a call to `write_all` that did not finish."""

    def new_usage(self) -> Counter[str]:
        """Return the calls and tokens used since the previous call."""
        before, self._counted = self._counted, self.engine.usage
        return Counter({name: count - before[name] for name, count in self._counted.items()})

    def _results(self, rows: Sequence[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row's index and the columns that its output adds, as they are finished."""
        requests: dict[int, Request] = {}
        for index, row in enumerate(rows):
            try:
                requests[index] = self.decoding.request(row)
            except RowError as error:
                yield index, self._failure(error)
        indices = list(requests)
        for position, result in self.loop.generate(list(requests.values())):
            yield indices[position], self._columns(requests[indices[position]], result)

    def write(self, rows: Sequence[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yield each row and its output, as they are finished."""
        for index, added in self._results(rows):
            yield rows[index], {**_given(rows[index]), **added}

    def write_all(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Return the outputs in order. After a failure, the next call does not pay again for the finished rows."""
        keys = [repr((index, row.fields, row.problem)) for index, row in enumerate(rows)]
        todo = [index for index, key in enumerate(keys) if key not in self._kept]
        for index, added in self._results([rows[index] for index in todo]):
            self._kept[keys[todo[index]]] = added
        results, self._kept = self._kept, {}
        return [{**_given(row), **results[key]} for row, key in zip(rows, keys, strict=True)]

    def _last_columns(self, candidates: list[dict[str, Any]] | None) -> dict[str, Any]:
        several = {"candidates": candidates} if self.decoding.settings.outputs > 1 else {}
        return several | {"method": self.decoding.method_name, "model": self.decoding.model_name}

    def _failure(self, error: RowError) -> dict[str, Any]:
        failure = {"text": None, "spans": None, "score": None, "error": str(error), "error_code": error.code}
        failure |= {"rejected_text": error.rejected_text}
        return failure | dict.fromkeys(RELATION_FIELDS if self.engine.has_relations else ()) | self._last_columns(None)

    def _columns(self, request: Request, result: Result) -> dict[str, Any]:
        if isinstance(result, RowError):
            return self._failure(result)
        found = [
            {"text": one.text, "spans": [span and list(span) for span in request.locate(one.text)], "score": one.score}
            for one in result[: self.decoding.settings.outputs]
        ]
        return {
            **found[0],
            "error": None,
            "error_code": None,
            "rejected_text": None,
            **(result[0].relations or {}),
            **self._last_columns(found),
        }
