"""Which method and settings a model is decoded with. Known without loading it, since a job's identity has them."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from keystitch.config.generate import PROMPT_SETTINGS, DecodeSettings
from keystitch.config.methods import CHAT_METHOD, METHODS, RELATION_METHOD, Method, MethodSpec, methods_for
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.config.validation import merge, validate
from keystitch.config.vllm import IDENTITY_ARGUMENTS
from keystitch.constraints import custom
from keystitch.constraints.base import Constraint
from keystitch.errors import UsageError, suggestion
from keystitch.files.bans import read_bans
from keystitch.files.examples import read_examples
from keystitch.files.requests import Columns, Row
from keystitch.models import backends, chat, loading
from keystitch.models.bundle import STARTER, Bundle
from keystitch.models.identifiers import spacy_parser
from keystitch.models.loading import DEFAULT_MODEL
from keystitch.requests.request import Request
from keystitch.storage import Location, fingerprint

#: A model names no code, no file and no program to run it.
_NOT_INHERITED = {"constraints", "avoid_file", "backend"}
_NAME_A_MODEL = f"Without --model, the model is {DEFAULT_MODEL}. Name another, such as --model {STARTER}."


def _prompts(settings: Mapping[str, Any]) -> list[str]:
    return [name for name in PROMPT_SETTINGS if settings.get(name) is not None]


def _chat_template(bundle: Bundle) -> str | None:
    return None if bundle.method else chat.read_template(bundle.folder)


def _identifier_model(reference: str) -> Bundle:
    if reference.startswith(spacy_parser.PREFIX):
        return spacy_parser.resolve(reference)
    if not (bundle := loading.resolve(reference)).part("identifier"):
        raise UsageError(f"{bundle.reference}: has no relation identifier")
    return bundle


@dataclass(frozen=True)
class GenerationConfig:
    bundle: Bundle
    method: Method
    settings: DecodeSettings
    identifier_model: Bundle | None = None
    """The model that `settings.identifier` names."""
    constraints: tuple[Constraint, ...] = ()
    """The user's own: those that `settings.constraints` named, and any that a program gave."""
    vllm: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """A recipe's section of that name, which `changed` takes under the key `vllm`."""
    memory_share: float = 1.0
    """The part of its device's memory that is this copy of the model's."""

    @classmethod
    def choose(
        cls, model: Location | None, method: str | None, changes: Mapping[str, Any], *, inherit: bool = True
    ) -> "GenerationConfig":
        """Apply the caller's `changes` to the model's own method and settings.

        Without `inherit`, `changes` are the whole of a recipe's or a job's settings, which several methods may share.
        """
        chosen = cls._with_defaults(model, method, changes, inherit=inherit)
        if inherit:
            chosen._refuse_ignored(changes, is_default_model=not model)
        return chosen.changed(changes)

    @classmethod
    def _with_defaults(
        cls, model: Location | None, method: str | None, changes: Mapping[str, Any], *, inherit: bool
    ) -> "GenerationConfig":
        """`changes` only decide the method, where that is not named."""
        if method is not None and method not in METHODS:
            raise UsageError(f"no method {method!r}. {suggestion(method, METHODS)}")
        method = method or (RELATION_METHOD if changes.get("identifier") else None)
        if not model and method and not METHODS[method].for_model(is_chat=True).takes_instruction:
            raise UsageError(f"{method} is not a method for chat models. {_NAME_A_MODEL}")
        bundle = loading.resolve(model or DEFAULT_MODEL)
        if bundle.method and bundle.method not in METHODS:
            raise UsageError(f"{bundle.reference}: this release has no method {bundle.method!r}. Upgrade keystitch.")
        usable = methods_for(bundle.method)
        if method is not None and method not in usable:
            trained = f"trained for {bundle.method}" if bundle.method else "not trained by keystitch"
            raise UsageError(f"{bundle.reference}: was {trained}, so its methods are: {', '.join(usable)}")
        is_chat = bool(_chat_template(bundle))
        if not method and not bundle.method and (_prompts(changes) or is_chat):
            method = CHAT_METHOD
        method = method or usable[0]
        defaults = METHODS[method].for_model(is_chat=is_chat).defaults
        own = {**defaults, **(bundle.description.get("decode", {}) if inherit else {})}
        own = {name: own[name] for name in own.keys() - _NOT_INHERITED}
        return cls(bundle, method, validate(DecodeSettings, own, bundle.reference))

    @classmethod
    def for_recipe(
        cls, model: Location | None, method: str | None, recipe: Recipe, flags: Mapping[str, Any], columns: Columns
    ) -> "GenerationConfig":
        """A recipe's settings depend on the method, which may depend on them. `flags` overrule those for one method."""
        common = recipe.decode.model_dump(mode="json", exclude_unset=True)
        if not model and not method and "method" in recipe.model_fields_set:
            method = recipe.method
        chosen = cls._with_defaults(model, method, common, inherit=True)
        changes = recipe.decode_changes(chosen.method) | {"vllm": recipe.vllm} | dict(flags)
        chosen._refuse_ignored(changes, is_default_model=not model)
        return chosen.changed(changes, columns)

    def _refuse_ignored(self, changes: Mapping[str, Any], *, is_default_model: bool) -> None:
        """Refuse a setting that the method would ignore, unless it repeats what a named model has already."""
        spec, stated = self.spec, {} if is_default_model else self.settings.model_dump()
        is_used = {
            ("keyword_weight",): spec.retrieves,
            ("keyword_credit", "keyword_banks"): spec.takes_credit,
            ("words_per_keyword", "shortfall_penalty", "shortlist"): self.bundle.method,
            ("mcmc_steps",): spec.is_random,
            ("draft_first",): spec.takes_instruction,
            ("gate_threshold", "prefer_met", "keep_threshold"): spec.identifier != "unused",
            ("gate_strength", "use_guide"): spec.uses_guide,
            ("bank_words",): spec.uses_guide and not spec.takes_instruction,
        }
        for name in (name for names, used in is_used.items() if not used for name in names):
            if changes.get(name) not in (None, stated.get(name)):
                advice = _NAME_A_MODEL if is_default_model else "Leave it out, or choose another method."
                raise UsageError(f"{name} has no effect on {self.method} with this model. {advice}")

    def changed(self, changes: Mapping[str, Any], columns: Columns | None = None) -> Self:
        """`columns` are for reading files of examples."""
        changes = dict(changes)
        constraints = custom.load_constraints(changes.pop("constraints", None) or ()) or self.constraints
        vllm = validate(Recipe, {"vllm": changes.pop("vllm")}, "settings").vllm if "vllm" in changes else self.vllm
        settings = validate(DecodeSettings, merge(self.settings.model_dump(), changes), "decode settings")
        if (stated := settings.model_dump())["avoid_file"]:  # so that the job records the bans, and workers have them
            bans = [*stated["avoid"], *read_bans((), stated["avoid_file"], columns.encoding if columns else None)]
            settings = validate(DecodeSettings, stated | {"avoid": bans, "avoid_file": ()}, "decode settings")
        self._check_prompt(_prompts(settings.model_dump()))
        if settings.examples:
            readers = replace(columns or Columns(), template=settings.template)
            settings = settings.model_copy(
                update={"examples": read_examples(settings.examples, readers, settings.instruction)}
            )
        self._check_sampling(settings)
        if settings.words_per_keyword and not self.bundle.description.get("trained_with", {}).get("length_hints"):
            raise UsageError(f"{self.bundle.reference}: words_per_keyword needs a model trained with length hints")
        if settings.datastore_weight not in (0, 1) and not self.can_retrieve:
            raise UsageError(
                f"{self.bundle.reference}: datastore_weight needs single-pass, and a datastore in the model"
            )
        identifier_model = self.identifier_model if settings.identifier == self.settings.identifier else None
        if settings.identifier:
            identifier_model = identifier_model or _identifier_model(settings.identifier)
            settings = settings.model_copy(update={"identifier": identifier_model.reference})
        chosen = replace(self, settings=settings, identifier_model=identifier_model, constraints=constraints, vllm=vllm)
        backends.check(chosen)
        return chosen

    def _check_sampling(self, settings: DecodeSettings) -> None:
        for name, is_set in {"top_p": settings.top_p < 1, "mbr_samples": settings.mbr_samples}.items():
            if is_set and not settings.temperature:
                raise UsageError(f"{name} applies to sampling, so give a temperature too")
        if self.spec.banked and settings.temperature:
            raise UsageError(f"{self.method} is a beam search, so it cannot sample. Set the temperature to 0.")
        if self.spec.is_random and settings.temperature:
            raise UsageError(
                f"{self.method} draws by itself, and takes no temperature. Another seed gives other texts."
            )
        if 0 < settings.mbr_samples < (least := max(3, settings.outputs)):
            raise UsageError(f"mbr_samples: {settings.mbr_samples} leaves no choice. Give {least} or more.")
        if settings.mbr_samples and settings.entailment_model:
            raise UsageError("mbr_samples and entailment_model each choose among a row's texts. Give one of them.")

    def _check_prompt(self, named: list[str]) -> None:
        if self.spec.takes_instruction or not named:
            return
        if not self.takes_instruction:
            raise UsageError(f"{named[0]} is for {CHAT_METHOD} with a chat model. {self.method} takes no prompt.")
        if unusable := [name for name in named if name not in ("instruction", "template")]:
            raise UsageError(f"{unusable[0]} is for {CHAT_METHOD}. A trained model keeps the prompt of its training.")

    @property
    def takes_instruction(self) -> bool:
        return self.spec.follows_instructions(self.bundle.description.get("trained_with", {}))

    @property
    def can_retrieve(self) -> bool:
        return self.spec.retrieves and "datastore" in self.bundle.description

    @property
    def is_prompted_in_words(self) -> bool:
        return self.spec.takes_instruction or "chat" in self.bundle.description

    @property
    def spec(self) -> MethodSpec:
        spec = METHODS[self.method]
        return spec.for_model(is_chat=bool(spec.on_chat and self.chat_template))

    @property
    def identifying(self) -> Bundle | None:
        """The model that has the relation identifier."""
        return self.identifier_model or (self.bundle if self.bundle.part("identifier") else None)

    @property
    def _stated(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json") | {"constraints": list(map(custom.fingerprint, self.constraints))}

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the text."""
        decode = self._stated | {"identifier": self.identifier_model and self.identifier_model.fingerprint}
        template = {"chat_template": fingerprint(self.chat_template)} if self.spec.takes_instruction else {}
        decisive = {name: self.vllm[name] for name in IDENTITY_ARGUMENTS if name in self.vllm}
        weights = [one.weights_fingerprint for one in (self.bundle, self.identifier_model) if one]
        return {
            "model": self.bundle.fingerprint,
            "weights": weights,
            "method": self.method,
            "decode": decode,
            **template,
            "vllm": json.dumps(decisive),  # as text, so that an argument which only one job has is a difference
        }

    @property
    def chat_template(self) -> str | None:
        return _chat_template(self.bundle)

    def columns(self, given: Columns) -> Columns:
        """Return how request files are read for this model."""
        instruction = {"instruction": self.settings.instruction} if self.settings.instruction else {}
        defaults = {**instruction, **given.defaults}
        return replace(given, task=self.bundle.task, template=self.settings.template, defaults=defaults)

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        return self.settings.model_dump()

    def request(self, row: Row) -> Request:
        """Return a row's request under this job's constraints, or raise its `RowError`."""
        request = row.request(source_suffices=TASKS[self.bundle.task].main_field == "source")
        request = replace(request, template_facts=row.template_facts(self.settings.template))
        by_default = self._values["grounded"] is None and self.settings.verify and self.is_prompted_in_words
        grounded = {"grounded": True} if by_default and request.facts else {}
        return request.for_job(self._values | grounded, self.constraints)

    def unverified(self) -> Self:
        """Return the configuration without verification, which is how the jobs of earlier releases were run."""
        update = {"verify": False, "grounded": bool(self._values["grounded"])}
        return replace(self, settings=self.settings.model_copy(update=update))

    def for_workers(self) -> Callable[[], "GenerationConfig"] | None:
        """Return a small picklable function that rebuilds this on another machine, or None if one process suffices."""
        settings = self.settings.model_dump() | {"constraints": self.constraints, "vllm": self.vllm}
        return functools.partial(_rebuilt, self.bundle.reference, self.bundle.fingerprint, self.method, settings)

    @property
    def method_name(self) -> str:
        """Names the method in output rows."""
        return self.method

    @property
    def model_name(self) -> str:
        """Names the model in output rows. A folder's place is no part of it."""
        reference = self.bundle.reference
        return f"{reference.rpartition('/')[2] if reference.startswith('/') else reference}#{self.bundle.fingerprint}"


def _rebuilt(reference: str, expected: str, method: str, settings: Mapping[str, Any]) -> GenerationConfig:
    decoding = GenerationConfig.choose(reference, method, settings, inherit=False)
    if decoding.bundle.fingerprint != expected:
        raise UsageError(f"{reference}: is another model on a worker than on the driver")
    return decoding
