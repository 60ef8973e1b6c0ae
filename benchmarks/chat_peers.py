"""What users do without `guided`: prompt, prompt and retry, or mask with llguidance.

They get the prompt of `guided` and run on the same forward pass, so only the choice of tokens differs.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from keystitch import Generator
from keystitch.inference.engines.local import LocalEngine
from keystitch.inference.runner.scores import Scores
from keystitch.inference.search.scheduler import Job, Search
from keystitch.inference.search.selection import Hypothesis, Options
from keystitch.requests.request import Request

RETRIES, TEMPERATURE = 7, 0.7
_OTHER, _ANY = "[^A-Za-z0-9]", "(?s:.*)"


class _NoRules:
    def free_token_penalty(self, state: Any) -> float:
        return 0.0

    def free_token_bonus(self, state: Any, extra_logprobs: Any) -> float:
        return 0.0

    def extra_token_ids(self, state: Any) -> Sequence[int]:
        return ()

    def moves(self, state: Any, extra_logprobs: Any) -> Sequence[Any]:
        return ()


@dataclass
class _OneToken:
    """`choose` gives the next token, or None to stop."""

    choose: Callable[[Scores, int, tuple[int, ...]], int | None]
    end_tokens: Sequence[int]
    limit: int
    width: int = 1

    def select(self, rules: Any, options: Sequence[Options], scores: Scores) -> list[Hypothesis]:
        written = options[0].hypothesis.state
        token = self.choose(scores, options[0].row, written) if len(written) < self.limit else None
        if token is None or token in self.end_tokens:
            return [Hypothesis(0.0, len(written) + 1, written, 0, 0, True)]
        return [Hypothesis(0.0, len(written) + 1, (*written, token), token)]


def is_satisfied(request: Request, text: str | None) -> bool:
    return bool(text) and not any(request.violations(text or ""))


def grammar(request: Request, most_chars: int | None) -> str:
    """One terminal: the intersection of a regular expression for each constraint."""

    def literal(text: str) -> str:
        return re.sub(r"([\\/.^$|?*+()\[\]{}])", r"\\\1", text)

    def having(words: Sequence[str]) -> str:
        return f"({_ANY}{_OTHER})?({'|'.join(map(literal, words))})({_OTHER}{_ANY})?"

    parts = [f"/{having(choices)}/" for choices in request.keywords]
    avoid, least, most = (request.values.get(name) for name in ("avoid", "min_words", "max_words"))
    parts += [f"~/{having(avoid)}/i"] if avoid else []
    parts += [f"/{_ANY}{literal(request.ends_with)}/"] if request.ends_with else []
    if least or most:
        most = most - 1 if most else ""
        parts.append(rf"/[^ \n]+([ \n]+[^ \n]+){{{(least or 1) - 1},{most}}}/")
    parts.append(f"/.{{1,{most_chars}}}/" if most_chars else f"/{_ANY}/")
    return f"start: TEXT\nTEXT: {' & '.join(parts)}"


class ChatPeers:
    def __init__(self, generator: Generator, folder: str, limit: int, most_chars: int | None) -> None:
        """`limit` is in tokens. `most_chars` bounds the grammar, without which a masked model may never comply."""
        engine = cast(LocalEngine, generator._engine)
        assert engine.model.prompter
        self.scheduler, self.prompter = engine.scheduler, engine.model.prompter
        self.folder, self.limit, self.most_chars = folder, limit, most_chars

    def _text(self, tokens: Sequence[int]) -> str:
        spellings = self.prompter.vocabulary.spellings
        return b"".join(spellings.get(token, b"") for token in tokens).decode(errors="replace").strip()

    def _write(self, request: Request, choose: Callable[[Scores, int, tuple[int, ...]], int | None]) -> Job[str]:
        *prompt, last = self.prompter.encode(request)
        rules: Any = _NoRules()
        [[finished]] = yield [
            Search(prompt, last, (), rules, _OneToken(choose, self.prompter.end_tokens, self.limit), 0)
        ]
        return self._text(finished.state)

    def _all(self, jobs: Sequence[Job[str]]) -> list[str | None]:
        texts = dict(self.scheduler.run(jobs))
        return [str(texts[index]) or None for index in range(len(jobs))]

    def prompt(self, requests: Sequence[Request]) -> list[str | None]:
        return self._all([self._write(one, lambda scores, row, _: scores.top_tokens[row][0]) for one in requests])

    def retry(self, requests: Sequence[Request], first: Sequence[str | None]) -> list[str | None]:
        """Samples for the rows whose `first` text falls short. If none does better, that text stays."""

        def job(request: Request, text: str) -> Job[str]:
            draws = np.random.default_rng(list(hashlib.sha256(request.id.encode()).digest()))

            def draw(scores: Scores, row: int, written: tuple[int, ...]) -> int | None:
                if len(self._text(written).split()) > request.most.words:
                    return None
                values, tokens = scores.whole(row)
                cumulative = np.exp((values - values.max()) / TEMPERATURE).cumsum(dtype=float)
                return int(tokens[np.searchsorted(cumulative, draws.random() * cumulative[-1])])

            for _ in range(0 if is_satisfied(request, text) else RETRIES):
                if is_satisfied(request, sample := (yield from self._write(request, draw))):
                    return sample
            return text

        return self._all([job(request, text or "") for request, text in zip(requests, first, strict=True)])

    def llguidance(self, requests: Sequence[Request]) -> list[str | None]:
        import llguidance.hf
        import transformers

        tokenizer = llguidance.hf.from_tokenizer(transformers.AutoTokenizer.from_pretrained(self.folder))
        # A hundred times its defaults, under which nearly every row fails.
        limits = llguidance.LLParserLimits(
            initial_lexer_fuel=10**8, step_lexer_fuel=2 * 10**7, max_lexer_states=25 * 10**6
        )

        def job(request: Request) -> Job[str]:
            rules = llguidance.LLMatcher.grammar_from_lark(grammar(request, self.most_chars))
            matcher = llguidance.LLMatcher(tokenizer, rules, log_level=0, limits=limits)

            def choose(scores: Scores, row: int, written: tuple[int, ...]) -> int | None:
                allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                if matcher.is_error():
                    return None
                values = scores.whole(row)[0][: tokenizer.vocab_size]
                token = int(np.where(allowed[: len(values)], values, -np.inf).argmax())
                return token if matcher.consume_token(token) else None

            return (yield from self._write(request, choose))

        return self._all(list(map(job, requests)))
