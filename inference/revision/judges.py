"""The models that say whether facts support a statement: a small local one, or the chat model that wrote the text."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from keystitch.constraints.grounded import CLAIM_CHECKER
from keystitch.errors import UsageError
from keystitch.inference.engines.base import Engine
from keystitch.inference.engines.repair.engine import RepairEngine
from keystitch.requests.prompts import Message

if TYPE_CHECKING:
    from keystitch.inference.methods.entailment import Entailment

#: As `decode.claim_checker`, this names the model that writes.
OWN_MODEL = "server"
#: It is low, since the model is often unsure of a true clause and seldom of a false one.
_MIN_ENTAILMENT = 0.1
_BATCH, _MAX_TOKENS = 16, 320
_SYSTEM = (
    "You check whether facts support a statement. Rewording and harmless praise are supported. A colour, material, "
    "size, feature or promise that the facts lack is not. Reply with yes or no."
)
_YES = re.compile(r"(?i)\W*yes\b")


class Question(NamedTuple):
    premise: str
    hypothesis: str


class Judge(Protocol):
    @property
    def is_general(self) -> bool:
        """Whether it reads any language and long facts. Otherwise it is asked in English, about a few facts first."""

    def __call__(self, questions: Sequence[Question]) -> list[bool]:
        """Return whether each premise supports its hypothesis."""


@dataclass(frozen=True)
class NliJudge:
    """A natural language inference (NLI) model. It is loaded only when it is first asked."""

    reference: str
    device: str = "auto"
    is_general: bool = False

    @functools.cached_property
    def _nli(self) -> "Entailment":
        from keystitch.inference.methods.entailment import Entailment  # imports torch, which takes seconds
        from keystitch.models import networks

        try:
            return Entailment(self.reference, networks.choose_device(self.device))
        except UsageError as error:
            advice = "Name another in decode.claim_checker, or give --no-grounded."
            raise UsageError(f"the model that checks claims cannot be used: {error}. {advice}") from None

    def __call__(self, questions: Sequence[Question]) -> list[bool]:
        by_length = sorted(questions, key=lambda one: len(one.premise) + len(one.hypothesis))
        answers: dict[Question, bool] = {}
        for start in range(0, len(questions), _BATCH):
            batch = by_length[start : start + _BATCH]
            entailments = self._nli.logits(batch, _MAX_TOKENS).softmax(1)[:, self._nli.label]
            answers.update(zip(batch, (entailments >= _MIN_ENTAILMENT).tolist(), strict=True))
        return [answers[question] for question in questions]


@dataclass(frozen=True)
class ChatJudge:
    """Any reply but yes counts as no, since a row had better fail than say what is false."""

    ask: Callable[[Sequence[Sequence[Message]]], list[str]]
    is_general: bool = True

    def __call__(self, questions: Sequence[Question]) -> list[bool]:
        asked = (f"Facts: {facts}\n\nStatement: {claim}\n\nDo the facts support it?" for facts, claim in questions)
        replies = self.ask([[Message("system", _SYSTEM), Message("user", question)] for question in asked])
        return [bool(_YES.match(reply)) for reply in replies]


def judge_of(claim_checker: str, device: str, engine: Engine | None) -> Judge:
    """Return the judge that `decode.claim_checker` names. Where no engine writes, as in `check`, none can judge."""
    if claim_checker != OWN_MODEL or engine is None:
        return NliJudge(CLAIM_CHECKER if claim_checker == OWN_MODEL else claim_checker, device)
    if not (isinstance(engine, RepairEngine) and engine.has_chat):
        raise UsageError(
            f"decode.claim_checker: {OWN_MODEL} needs a chat model that writes through a server or vLLM. "
            "Leave it out, or name an NLI model."
        )
    return ChatJudge(engine.ask)
