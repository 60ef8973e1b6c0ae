"""Which method and settings a model is decoded with. Known without loading it, since a job's identity has them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS, RELATION_METHOD, Method, MethodSpec, methods_for
from keystitch.config.validation import merge, validate
from keystitch.errors import UsageError, suggestion
from keystitch.models import loading
from keystitch.models.bundle import Bundle
from keystitch.storage import Location


@dataclass(frozen=True)
class Decoding:
    bundle: Bundle
    method: Method
    settings: DecodeSettings
    identifier_model: Bundle | None = None
    """The model that `settings.identifier` names."""

    @classmethod
    def choose(
        cls, model: Location | None, method: str | None, changes: Mapping[str, Any], *, inherit: bool = True
    ) -> "Decoding":
        """The model's own method and, with `inherit`, its settings, under the caller's."""
        if method is not None and method not in METHODS:
            raise UsageError(f"no method {method!r}. {suggestion(method, METHODS)}")
        bundle = loading.resolve(model)
        if bundle.method and bundle.method not in METHODS:
            raise UsageError(f"{bundle.reference}: this release has no method {bundle.method!r}. Upgrade keystitch.")
        usable = methods_for(bundle.method)
        method = method or (RELATION_METHOD if changes.get("identifier") else None)
        if method is not None and method not in usable:
            trained = f"trained for {bundle.method}" if bundle.method else "not trained by keystitch"
            raise UsageError(f"{bundle.reference}: was {trained}, so its methods are: {', '.join(usable)}")
        own = bundle.description.get("decode", {}) if inherit else {}
        return cls(bundle, method or usable[0], validate(DecodeSettings, own, bundle.reference)).changed(changes)

    def changed(self, changes: Mapping[str, Any]) -> "Decoding":
        settings = validate(DecodeSettings, merge(self.settings.model_dump(), changes), "decode settings")
        if settings.top_p < 1 and not settings.temperature:
            raise UsageError("top_p applies to sampling, so give a temperature too")
        if self.spec.banked and settings.temperature:
            raise UsageError(f"{self.method} is a beam search, so it cannot sample. Set the temperature to 0.")
        if settings.words_per_keyword and not self.bundle.description.get("trained_with", {}).get("length_hints"):
            raise UsageError(f"{self.bundle.reference}: words_per_keyword needs a model trained with length hints")
        identifier_model = self.identifier_model if settings.identifier == self.settings.identifier else None
        if settings.identifier:
            identifier_model = identifier_model or loading.resolve(settings.identifier)
            if not identifier_model.part("identifier"):
                raise UsageError(f"{identifier_model.reference}: has no relation identifier")
            settings = settings.model_copy(update={"identifier": identifier_model.reference})
        return replace(self, settings=settings, identifier_model=identifier_model)

    @property
    def spec(self) -> MethodSpec:
        return METHODS[self.method]

    @property
    def identifying(self) -> Bundle | None:
        """The model that has the relation identifier."""
        return self.identifier_model or (self.bundle if self.bundle.part("identifier") else None)

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the text."""
        decode = self.settings.model_dump(mode="json") | {
            "identifier": self.identifier_model and self.identifier_model.fingerprint
        }
        return {"model": self.bundle.fingerprint, "method": self.method, "decode": decode}

    @property
    def model_name(self) -> str:
        """Names the model in output rows. A folder's place is no part of it."""
        reference = self.bundle.reference
        return f"{reference.rpartition('/')[2] if reference.startswith('/') else reference}#{self.bundle.fingerprint}"
