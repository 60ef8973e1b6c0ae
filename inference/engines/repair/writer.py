"""What the repair of a text needs of a model."""

from typing import NamedTuple, Protocol

from keystitch.config.server import Repair
from keystitch.inference.engines.repair.replies import Reply

#: So many of the likeliest tokens are asked for at each step. It is the most that OpenAI and vLLM give by default.
TOP_LOGPROBS = 20


class SamplingParams(NamedTuple):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


class Writer(Protocol):
    """A model with one request's prompt. Each method that writes raises a `RowError` if the prompt is rejected."""

    most_attempts: int
    """How often it may be asked to write, before the row fails."""
    token_cost: float
    """In nats, what a repair is charged for each token that it throws away."""
    has_logprobs: bool
    has_chat: bool

    async def can(self, way: Repair) -> bool:
        """Return whether a text may be repaired in this way."""

    async def go_on(self, prefix: str, params: SamplingParams) -> Reply:
        """Write a text that starts with `prefix`, which may be empty."""

    async def correct(self, text: str, params: SamplingParams) -> Reply:
        """Show the model its `text` and what is wrong with it, and ask for another. This needs `has_chat`."""

    async def follow(self, grammar: str, params: SamplingParams) -> Reply:
        """Write a text that a GBNF grammar allows."""
