"""The public generator."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from keystitch.config.methods import RELATION_METHOD
from keystitch.config.server import ServerSettings
from keystitch.config.validation import validate
from keystitch.errors import UsageError
from keystitch.files.frames import records_of
from keystitch.files.requests import Columns
from keystitch.inference.rows import RowWriter
from keystitch.models.decoding import GenerationConfig
from keystitch.models.identifiers.spacy_parser import SpacyParser
from keystitch.models.served import ServerConfig
from keystitch.storage import Location
from keystitch.text.relations import RelationIdentifier


class Generator:
    """A loaded model. Not for use from several threads at once."""

    def __init__(self, decoding: GenerationConfig, *options: Any) -> None:
        """Internal; use `load`. `options` are those of `RowWriter`."""
        self._writer, self._columns = RowWriter(decoding, *options), decoding.columns(Columns())
        self._engine = self._writer.engine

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
            return cls(ServerConfig.at(served, method, settings))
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
        return cls(GenerationConfig.choose(model, method, settings), device, batch_size, identifier)

    @property
    def usage(self) -> dict[str, int]:
        """A server's `calls`, `prompt_tokens` and `completion_tokens` so far. Empty for a model in this process."""
        return dict(self._engine.usage)

    def generate(self, requests: Iterable[Any], *, pass_columns: Iterable[str] = ()) -> list[dict[str, Any]]:
        """Return one output row per request, in order.

        A request is a mapping of fields, its list of keywords, or a row of a data frame. `pass_columns` are your own,
        although they have or resemble a field's name.

        A request that fails gets an `error`, and the others go on. If a server fails, a `KeystitchError` is raised,
        and the next call does not pay again for the rows that were finished.
        """
        columns = replace(self._columns, own=tuple(pass_columns)) if pass_columns else self._columns
        return self._writer.write_all([columns.row(record, index) for index, record in enumerate(records_of(requests))])
