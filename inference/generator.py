"""The public generator."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from keystitch import storage
from keystitch.config.generate import GenerateSettings
from keystitch.config.methods import RELATION_METHOD
from keystitch.config.server import ServerSettings
from keystitch.config.validation import validate
from keystitch.errors import UsageError
from keystitch.files import frames, outputs
from keystitch.files.requests import Columns, Row
from keystitch.inference.engines.base import Engine
from keystitch.inference.rows import RowWriter
from keystitch.models import backends
from keystitch.models.decoding import GenerationConfig
from keystitch.models.identifiers.spacy_parser import SpacyParser
from keystitch.models.served import ServerConfig
from keystitch.storage import Location
from keystitch.text.relations import RelationIdentifier


class Generator:
    """A loaded model. Not for use from several threads at once."""

    def __init__(self, decoding: GenerationConfig, device: str = "auto", *options: Any, lazy: bool = False) -> None:
        """Internal; use `load`. `options` are the further ones of `RowWriter`."""
        self._decoding, self._columns = decoding, decoding.columns(Columns())
        self._options: tuple[Any, ...] = (device, *options)
        if not lazy:
            self._writer = RowWriter(decoding, *self._options)

    @functools.cached_property
    def _writer(self) -> RowWriter:
        return RowWriter(self._decoding, *self._options)

    @property
    def _engine(self) -> Engine:
        return self._writer.engine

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
        lazy: bool = False,
        **settings: Any,
    ) -> "Generator":
        """Load a folder, a hub name, a URI or `models:/name@alias`; without one, the default chat model.

        `identifier` is a model whose relation identifier is to be used, a spaCy pipeline, or an identifier of your own.
        `server` is the address of an OpenAI-compatible server that has `model`, or a recipe's whole `server` section.
        With `lazy`, the weights are loaded only when this process needs them, which for a Ray Dataset is never.
        `settings` are those of a recipe's `decode` section, such as `beam=1`. Among them, `constraints` may also
        hold instances of `keystitch.Constraint`. `backend` chooses the engine, and `vllm` is a recipe's section.
        """
        if device not in ("auto", "cpu", "cuda") or (batch_size is not None and batch_size < 1):
            raise UsageError("device is one of auto, cpu and cuda, and batch_size is 1 or more")
        if server is not None:
            if device != "auto" or batch_size or identifier:
                raise UsageError("device, batch_size and identifier need a model's weights, so not a server")
            section = {**(server if isinstance(server, Mapping) else {"url": server})}
            served = validate(ServerSettings, section | ({"model": os.fspath(model)} if model else {}), "server")
            return cls(ServerConfig.at(served, method, settings), lazy=lazy)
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
        return cls(GenerationConfig.choose(model, method, settings), device, batch_size, identifier, lazy=lazy)

    @property
    def usage(self) -> dict[str, int]:
        """A server's `calls`, `prompt_tokens` and `completion_tokens` so far. Empty for a model in this process."""
        return dict(self._engine.usage) if "_writer" in vars(self) else {}

    def generate(
        self, requests: Any, *, pass_columns: Iterable[str] = (), actors: int | None = None, gpus: int | None = None
    ) -> Any:
        """Answer each request. A table gives the same kind of table, and any other iterable gives a list of rows.

        A request is a mapping of fields, its list of keywords, or a table's row. A table is a pandas or Polars frame,
        an Arrow table, a Hugging Face data set or a Ray Dataset. `pass_columns` are your own, although they have or
        resemble a field's name. `actors` and `gpus` limit what a Ray Dataset may use of its cluster.

        A request that fails gets an `error`, and the others go on. If a server fails, a `KeystitchError` is raised,
        and the next call does not pay again for the rows that were finished.
        """
        columns = replace(self._columns, own=tuple(pass_columns)) if pass_columns else self._columns
        if frames.is_of(requests, "ray.data.dataset", "Dataset"):
            return self._on_ray(requests, columns, {"actors": actors, "gpus": gpus})
        if actors or gpus:
            raise UsageError("actors and gpus are for a Ray Dataset")

        def answer(records: list[dict[str, Any]], start: int) -> pa.Table:
            return self._added_columns([columns.row(record, at) for at, record in enumerate(records, start)])

        if (table := frames.with_outputs(requests, answer)) is not None:
            return table
        rows = [columns.row(record, at) for at, record in enumerate(frames.records_of(requests))]
        return self._writer.write_all(rows)

    def _added_columns(self, rows: list[Row]) -> pa.Table:
        """Return what the outputs add to their requests. The types are the same whichever rows fail."""
        [(_, names)] = self._writer.write([Row(0, {}, {}, problem="it is empty")])  # This has no other columns.
        added = [{name: row.get(name) for name in names} for row in (self._writer.write_all(rows) if rows else ())]
        return outputs.to_table(added, pa.schema([])).select(list(names))

    def _on_ray(self, dataset: Any, columns: Columns, limits: Mapping[str, int | None]) -> Any:
        from keystitch.runtime import ray_data

        decoding, (device, *options) = self._decoding, self._options
        needs, has_queue = ray_data.Needs(), True
        if configure := decoding.for_workers():
            needs, has_queue = ray_data.Needs(*backends.needs_of_a_copy(decoding)), backends.may_use_vllm(decoding)
        else:
            if any(limits.values()):
                raise UsageError("actors and gpus are for a model's weights. With a server, set its concurrency.")
            configure, limits, device = lambda: decoding, {"actors": 1}, "cpu"
        ray_data.send_modules_of(decoding.constraints)
        settings = validate(GenerateSettings, {**limits, "device": device}, "generate")
        load = functools.partial(_load_in_actor, configure, options, columns)
        return ray_data.map_blocks(dataset, load, settings, needs, has_queue=has_queue)


def _load_in_actor(
    configure: Callable[[], GenerationConfig],
    options: Sequence[Any],
    columns: Columns,
    device: str,
    memory_share: float,
) -> Callable[[pa.Table], pa.Table]:
    generator = Generator(replace(configure(), memory_share=memory_share), device, *options)

    def row_of(record: dict[str, Any]) -> Row:
        """A Dataset's rows have no position. Without an id, the request itself seeds its random choices."""
        row = columns.row(record, 0)
        if row.fields["id"] == 0 and record.get("id") is None:
            row.fields["id"] = storage.fingerprint(repr(row.fields))
        return row

    return lambda block: frames.with_outputs(block, lambda rows, _: generator._added_columns(list(map(row_of, rows))))
