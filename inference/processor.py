"""A logits processor that puts keywords into the output of Transformers' own `generate`.

Each sequence has a plan: tokens that would place all its missing keywords. A token is allowed only if a plan still
fits after it. States are looked up by their tokens, so beams may be reordered at will.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import LogitsProcessor

from keystitch.constraints import ROW_FIELDS
from keystitch.constraints.fields import is_blank
from keystitch.errors import RowError, UsageError
from keystitch.inference.matching.matcher import Matcher
from keystitch.requests.request import FIELDS, Request, check_spelling, parse_request
from keystitch.text import mentions

Tokens = tuple[int, ...]

_UNSUPPORTED = (*(name for name in ROW_FIELDS if name not in ("keywords", "order")), "relations")
_STOPS = (".", "!", "?", '."', "\n", "\n\n", ".\n", "。")
#: In nats, for ending a sentence with a keyword missing.
_STOP_PENALTY = 6.0
#: With no room to spare, this many of the model's best tokens are tried beside the plan's.
_TOP_TOKENS = 8


@dataclass(frozen=True)
class _State:
    parent: "_State | None"
    tokens: Tokens
    missing: tuple[int, ...]
    plan: Tokens
    safe_plan: Tokens
    """Holds after any next token, even one that runs on from a keyword."""
    wanted: Tokens
    """The tokens that start a keyword that is due, or go on with one."""


class _Keywords:
    """One request's keywords, as tokens."""

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self.request, self.matcher, self.tokenizer = request, Matcher(request), tokenizer
        self._anchor = tuple(tokenizer.encode("a", add_special_tokens=False))
        self.paths = [self._paths(choices) for choices in request.keywords]
        self.openings = [
            [path for word in choices if not word[0].islower() and (path := self._spell(word, ()))]
            for choices in request.keywords
        ]

    def text(self, tokens: Tokens) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _spell(self, word: str, before: Tokens) -> Tokens | None:
        """Tokens that read as `word` after `before`. A tokenizer may lose a character, or change its case."""
        lead = self.text(before) + " " * bool(before)
        for text in (lead.strip() + word, lead + word)[not mentions.UNSPACED.match(word) :]:
            tokens = tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))
            if tokens[: len(before)] == before and any(mentions.occurrences(self.text(tokens), word)):
                return tokens[len(before) :]
        return None

    def _paths(self, choices: Sequence[str]) -> list[Tokens]:
        usable = (word for word in choices if word not in self.request.capitalised)
        if paths := sorted(filter(None, (self._spell(word, self._anchor) for word in usable)), key=len):
            return paths
        raise UsageError(f"this tokenizer cannot write the keyword {choices[0]!r}")

    def _missing(self, text: str, end: int) -> tuple[int, ...]:
        """The keywords that have no span up to `end`. In a fixed order, all after the first of them too."""
        spans = self.matcher.locate(text)
        return tuple(index for index, span in enumerate(spans) if not span or span[1] > end)

    def _placing(self, keywords: Iterable[int]) -> Tokens:
        return tuple(token for index in keywords for token in self.paths[index][0])

    def _due(self, missing: tuple[int, ...], *, is_start: bool) -> Iterator[tuple[int, Tokens]]:
        for index in missing[:1] if self.request.ordered else missing:
            for path in (*self.paths[index], *(self.openings[index] if is_start else ())):
                yield index, path

    def state(self, parent: _State | None, tokens: Tokens) -> _State:
        if parent and not parent.safe_plan:
            return _State(None, tokens, (), (), (), ())
        text = self.text(tokens)
        missing = self._missing(text, len(text))
        settled = max(len(text) - mentions.EDGE_REACH, text.rfind(" "))
        safe_plans = [self._placing(self._missing(text, settled)), *([parent.safe_plan] if parent else [])]
        plans = [self._placing(missing), *safe_plans]
        if parent and parent.plan[:1] == tokens[-1:]:
            plans.append(parent.plan[1:])
        is_start = not text.strip()
        wanted = [
            path[0]
            for index, path in self._due(missing, is_start=is_start)
            if not is_start or path in self.openings[index]
        ]
        before, longest = parent, max(len(path) for paths in (*self.paths, *self.openings) for path in paths)
        while before and (written := len(tokens) - len(before.tokens)) < longest:  # a keyword may be under way
            for index, path in self._due(before.missing, is_start=not before.tokens):
                if index in missing and written < len(path) and path[:written] == tokens[-written:]:
                    plans.append(path[written:] + self._placing(other for other in before.missing if other != index))
                    wanted.append(path[written])
            before = before.parent
        return _State(parent, tokens, missing, min(plans, key=len), min(safe_plans, key=len), tuple(wanted))


def _read(request: Mapping[str, Any] | Sequence[Any], position: int, settings: Mapping[str, bool]) -> Request:
    fields = request if isinstance(request, Mapping) else {"keywords": request}
    if named := [name for name in _UNSUPPORTED if not is_blank(fields.get(name)) and fields[name] != []]:
        raise UsageError(f"request {position}: the processor cannot honour {named[0]}. keystitch.Generator can.")
    check_spelling(fields)
    try:
        return parse_request({name: fields.get(name) for name in FIELDS}, position).for_job(settings)
    except RowError as error:
        raise UsageError(f"request {position}: {error}") from None


class KeywordLogitsProcessor(LogitsProcessor):
    """Makes every sequence of one call to `generate` contain its keywords, as whole words."""

    def __init__(
        self,
        tokenizer: Any,
        requests: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        max_new_tokens: int,
        eos_token_id: int | Sequence[int] | None = None,
        bonus: float = 2.0,
        inflect: bool = False,
        capitalise: bool = False,
    ) -> None:
        """`requests` has one for each prompt, or one for all: a list of keywords, or `keywords` and `order`.

        `max_new_tokens` is the same as for `generate`. No special token, nor any of `eos_token_id`, is written while a
        keyword is missing. `bonus` is in nats, for a token of a keyword, and grows as the room runs out.
        """
        requests = list(requests)
        if any(isinstance(one, str) for one in requests):
            raise UsageError('give a list of requests, such as [["storm", "ferry"]]')
        settings = {"inflect": inflect, "capitalise": capitalise}
        self._keywords = [_Keywords(_read(one, at, settings), tokenizer) for at, one in enumerate(requests)]
        if not self._keywords or not all(one.paths for one in self._keywords):
            raise UsageError("the processor needs keywords, for every request")
        for position, keywords in enumerate(self._keywords):
            if (needed := len(keywords.state(None, ()).plan)) > max_new_tokens:
                raise UsageError(f"request {position}: its keywords take {needed} tokens, more than max_new_tokens")
        ends = [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())
        self._ends = {*ends, tokenizer.eos_token_id} - {None}
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._barred = sorted({*self._ends, *special, *tokenizer.all_special_ids})
        spelt = (tokenizer.encode(f"a{stop}", add_special_tokens=False) for stop in _STOPS)
        self._stops = sorted({tokens[-1] for tokens in spelt if tokenizer.decode(tokens[-1:]) in _STOPS})
        self._limit, self._bonus = max_new_tokens, bonus
        self._prompts: torch.Tensor | None = None
        self._states: dict[tuple[int, Tokens], _State] = {}
        self._length = 0

    def _written(self, input_ids: torch.Tensor) -> list[Tokens]:
        """What follows the prompts, which are the input of a `generate`'s first step."""
        known, length = self._prompts, input_ids.shape[1]
        if known is None or length > self._length + 1 or not torch.equal(input_ids[:, : known.shape[1]], known):
            if len(input_ids) % len(self._keywords):
                raise UsageError(f"{len(self._keywords)} requests do not fit a batch of {len(input_ids)} sequences")
            known = self._prompts = input_ids.clone()
        self._length = length
        return list(map(tuple, input_ids[:, known.shape[1] :].tolist()))

    def _state(self, request: int, tokens: Tokens) -> _State:
        known = len(tokens)
        while known and (request, tokens[:known]) not in self._states:
            known -= 1
        state = self._states.get((request, tokens[:known])) or self._keywords[request].state(None, ())
        for length in range(known + 1, len(tokens) + 1):
            state = self._keywords[request].state(state, tokens[:length])
        return state

    def _steer(self, scores: torch.Tensor, keywords: _Keywords, state: _State) -> None:
        """Changes one sequence's `scores` in place."""
        room = self._limit - len(state.tokens) - 1  # after this token
        best = scores.argmax()
        if state.plan:
            total = scores.logsumexp(0)
            scores[list(state.wanted)] += self._bonus * (1 + 2 * len(state.tokens) / self._limit)
            scores[self._stops] -= _STOP_PENALTY
            scores -= (scores.logsumexp(0) - total).nan_to_num(0)  # or a beam would collect bonuses for their own sake
            barred = [token for token in self._barred if token < len(scores)]
            # A token that `generate` forces, as BART's first, is the only one with a score.
            if not (int(best) in barred and int(best) not in self._ends and scores.isfinite().sum() == 1):
                scores[barred] = -math.inf
        if len(state.safe_plan) > room:
            tried = {*scores.topk(min(_TOP_TOKENS, len(scores))).indices.tolist(), *state.wanted}
            allowed = [one for one in tried if len(keywords.state(state, (*state.tokens, one)).plan) <= room]
            allowed += state.plan[:1] or self._ends
            kept = scores[allowed]
            scores.fill_(-math.inf)[allowed] = kept
        if not scores.isfinite().any():  # another processor has barred all that is left
            scores[list(state.plan[:1] or self._ends)] = 0.0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        written, scores = self._written(input_ids), scores.clone()
        states: dict[tuple[int, Tokens], _State] = {}
        for row, tokens in enumerate(written):
            request = row // (len(written) // len(self._keywords))
            state = states[request, tokens] = states.get((request, tokens)) or self._state(request, tokens)
            if state.safe_plan and self._ends.isdisjoint(tokens):
                self._steer(scores[row], self._keywords[request], state)
        self._states = states
        return scores
