"""The interface between whatever writes texts and the rest of keystitch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from keystitch.errors import RowError
from keystitch.requests.request import Request

#: For a further attempt at a request, where the first would only be repeated.
RETRY_TEMPERATURE = 0.7
#: A text may be ended where the model gives its end at least this log-probability.
LIKELY_END = -2.5


class Candidate(NamedTuple):
    text: str
    score: float | None
    """The log-probability per token, where the engine knows it."""
    relations: dict[str, Any] | None = None
    """Further fields of its row, from a model that has a relation identifier."""
    is_cut_off: bool = False
    """Whether a bound or the token budget ended the text, where the model would have gone on."""
    stops: tuple[int, ...] = ()
    """Places inside sentences at which the model could well have ended the text."""


#: A request's distinct texts, best first, or why it has none. An engine may give more than were asked for.
Result: TypeAlias = list[Candidate] | RowError


class Engine(Protocol):
    precision: str | None
    """The precision that the weights run in, if they are in this process."""
    has_relations: bool
    """Whether its candidates say which relations they meet."""

    @property
    def usage(self) -> Counter[str]:
        """The `calls`, `prompt_tokens` and `completion_tokens` so far. It is empty where texts cost no money."""

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Result]]:
        """Yield each request's index and result, in the order in which they finish.

        The revision loop calls this with requests that it has found feasible. Every text must keep the built-in and
        the incremental constraints; the loop checks the others. A fault that would fail every request is raised as a
        `KeystitchError`, after the results that are already finished.
        """
