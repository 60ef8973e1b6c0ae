"""A model behind a server. Only its name is known here."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import CHAT_METHOD, METHODS
from keystitch.config.recipe import Recipe
from keystitch.config.server import DECODE_SETTINGS, IDENTITY_SETTINGS, ServerSettings
from keystitch.errors import UsageError
from keystitch.files.requests import Columns
from keystitch.models.bundle import Bundle
from keystitch.models.decoding import GenerationConfig
from keystitch.requests import prompts
from keystitch.requests.request import Request, parse_request
from keystitch.runtime import credentials
from keystitch.storage import Location

_WEIGHTS_ONLY = {"engine", "actors", "gpus", "device", "batch_size"}


@dataclass(frozen=True, kw_only=True)
class ServerConfig(GenerationConfig):
    """It has the prompts and the fields of `guided`, and no search."""

    server: ServerSettings

    @classmethod
    def at(
        cls, server: ServerSettings, method: str | None, changes: Mapping[str, Any], columns: Columns | None = None
    ) -> "ServerConfig":
        if not server.url:
            raise UsageError("the server's settings need its address: give --server or server.url")
        if not server.model:
            raise UsageError(f"{server.url}: name the model that it serves, with --model or server.model")
        if method not in (None, CHAT_METHOD):
            raise UsageError(f"{method} needs a model's weights. A server takes no --method.")
        if unusable := [
            name for name in changes if name in {"vllm", *DecodeSettings.model_fields} - {*DECODE_SETTINGS}
        ]:
            raise UsageError(f"{unusable[0]} needs a model's weights. A server takes: {', '.join(DECODE_SETTINGS)}")
        settings = DecodeSettings(max_tokens=METHODS[CHAT_METHOD].defaults["max_tokens"])
        return cls(Bundle(server.model, Path()), CHAT_METHOD, settings, server=server).changed(changes, columns)

    @classmethod
    def for_recipe(
        cls, model: Location | None, method: str | None, recipe: Recipe, flags: Mapping[str, Any], columns: Columns
    ) -> GenerationConfig:
        running = recipe.generate.model_dump(exclude_defaults=True, include=_WEIGHTS_ONLY)
        if unusable := [name for name, value in running.items() if value != "local"]:
            raise UsageError(f"{unusable[0]} is for a model's weights. With a server, set --concurrency.")
        if recipe.vllm:
            raise UsageError("the vllm section is for a model's weights. A server has settings of its own.")
        server = recipe.server.model_copy(update={"model": str(model)} if model else {})
        return cls.at(server, method, recipe.decode_changes(CHAT_METHOD) | dict(flags), columns)

    @functools.cached_property
    def examples(self) -> list[Request] | None:
        given = self.settings.examples
        return None if given is None else [parse_request(one, 0) for one in given if not isinstance(one, str)]

    def conversation(self, request: Request) -> list[prompts.Message]:
        return prompts.conversation(request, self.settings.system, self.examples)

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "model": self.bundle.reference,
            "method": self.method_name,
            "decode": {name: self._stated[name] for name in DECODE_SETTINGS},
            # As text, since a key that only one of two jobs has is otherwise taken for a newer release's.
            "server": credentials.hidden(self.server.model_dump_json(include=IDENTITY_SETTINGS)),
        }

    def for_workers(self) -> None:
        """One process keeps a server busy, and can count its calls."""

    @property
    def method_name(self) -> str:
        return "server"

    @property
    def model_name(self) -> str:
        return self.bundle.reference
