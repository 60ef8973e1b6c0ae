"""One request's writer on vLLM, which steers the model towards the keywords that its text still lacks.

Their tokens get a logit bias, and each one's last token is a stop token. At such a stop the text is read, and goes on
from the cached prefix under the bias of the keywords that are left. So none of our code runs between two stops, and no
token is thrown away. What still falls short at the end is left to the repair.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from keystitch.config.server import Repair
from keystitch.inference.engines.repair.replies import Reply, Token, read_reply
from keystitch.inference.engines.repair.writer import SamplingParams
from keystitch.inference.engines.vllm.core import Call, Core, Output
from keystitch.inference.engines.vllm.prompting import TokenFormat
from keystitch.requests import prompts
from keystitch.requests.request import Request
from keystitch.text import mentions


class _Tuning(NamedTuple):
    bias: float
    """In nats, for a keyword's tokens in a row's first text."""
    linking_share: float
    """The words that lead up to a keyword get this share of it. Otherwise the model would leave them out."""
    token_cost: float


#: Among facts, keywords are names that a small model resists, and one that is missing can get a clause of its own.
_WITH_FACTS, _WITHOUT_FACTS = _Tuning(5.0, 0.5, 0.6), _Tuning(3.5, 0.6, 0.0)
#: What each further text adds to the bias, and its limit.
_MORE_BIAS, _MOST_BIAS = 1.0, 6.0
_ARTICLE = re.compile(r"^ (?:an?|the)(?= )")
_LINKING_WORDS = frozenset("a an the his her their its of in on at to with from for by and is are".split())  # noqa: SIM905
#: A text's first tokens have no bias, or a keyword would always be its subject.
_FREE_TOKENS = 3
#: A keyword loses its bias when its end has come so often without its start, since the model would go on repeating it.
_MAX_STRAYS = 2
#: A row may take this many texts, and one more for each keyword.
_ATTEMPTS = 14
#: A text that has an upper bound is checked against it after this many tokens for each word that the bound allows.
_TOKENS_PER_WORD = 1.5


class SteeredWriter:
    has_logprobs = True

    def __init__(self, core: Core, token_format: TokenFormat, request: Request, priority: int) -> None:
        self.core, self.format, self.request, self.priority = core, token_format, request, priority
        self.prompt, self.has_chat = token_format.prompt(request), token_format.has_chat
        self.most_attempts, self._attempts = _ATTEMPTS + len(request.keywords), 0
        self._tuning = _WITH_FACTS if request.facts else _WITHOUT_FACTS
        self.token_cost = self._tuning.token_cost
        spellings = [token_format.encode(f" {word}") for word in _LINKING_WORDS]
        is_english = request.language.lower().startswith("en")
        self._linking = {spelling[0] for spelling in spellings if is_english and len(spelling) == 1}

    async def can(self, way: Repair) -> bool:
        return way in ("prefix", "grammar")

    def _next_strength(self) -> float:
        """A long text has room for its keywords, and a user's own is to be copied, so these are first left alone."""
        earlier, self._attempts = self._attempts, self._attempts + 1
        if not earlier and (self.request.draft or not prompts.is_short(self.request)):
            return 0.0
        return min(self._tuning.bias + _MORE_BIAS * earlier, _MOST_BIAS)

    def _due(self, text: str) -> list[list[int]]:
        """Return the tokens of each form of each keyword that may come next."""
        request = self.request
        missing = [at for at, span in enumerate(request.locate(text, unfinished=True)) if not span]
        forms = (form for at in (missing[:1] if request.ordered else missing) for form in request.keywords[at])
        spaced = (
            form if mentions.UNSPACED.match(form) else f" {form}" for form in forms if form not in request.capitalised
        )
        return list(filter(None, map(self.format.encode, spaced)))

    def _bias(self, due: Sequence[Sequence[int]], strength: float) -> dict[int, float]:
        """A keyword's punctuation gets none, and its `The` or `of` no more than any other."""
        strings = self.format.strings
        own = {token for spelling in due for token in spelling if any(map(str.isalnum, strings[token]))}
        common = {token for token in own if strings[token].strip().lower() in _LINKING_WORDS}
        return (
            dict.fromkeys(own, strength) | dict.fromkeys(self._linking | common, self._tuning.linking_share * strength)
            if own
            else {}
        )

    def _tokens(self, output: Output) -> list[Token]:
        string = self.format.strings.__getitem__
        return [
            (string(tokens[0]), values[0], dict(zip(map(string, tokens), values, strict=True)))
            for tokens, values in zip(output.top_tokens, output.top_logprobs, strict=True)
        ]

    def _keeping_keyword(self, prefix: str, output: Output) -> Output:
        """Where the model makes a longer word of a keyword that a repair has placed, take its next choice instead."""

        def runs_on(token: int) -> bool:
            return mentions.runs_on_after(prefix + self.format.strings[token], len(prefix))

        if not (output.tokens and prefix.endswith(self.request.dictated) and runs_on(output.tokens[0])):
            return output
        tokens, values = output.top_tokens[0], output.top_logprobs[0]
        at = next((at for at, token in enumerate(tokens) if not runs_on(token)), None)
        return output if at is None else Output([tokens[at]], [[tokens[at], *tokens]], [[values[at], *values]], "stop")

    def _complete_keyword(self, written: list[int], tokens: list[Token], spelling: list[int]) -> bool:
        """Return whether the text ends in this keyword. If only its capitals or its article differ, they are put in."""
        if written[-len(spelling) :] == spelling:
            return True
        wanted = self.format.decode(spelling).lower()
        for at in range(max(len(written) - 2 * len(spelling), 0), len(written)):
            found = self.format.decode(written[at:]).lower()
            if found == wanted or (_ARTICLE.match(wanted) and _ARTICLE.sub("", found) == _ARTICLE.sub("", wanted)):
                scores = [*(token[1:] for token in tokens[at:]), *[(None, {})] * len(spelling)]
                written[at:] = spelling
                tokens[at:] = [(self.format.strings[one], *score) for one, score in zip(spelling, scores, strict=False)]
                return True
        return False

    async def _write(self, prompt: list[int], prefix: str, params: SamplingParams) -> Reply:
        request, ends, strength = self.request, self.format.end_tokens, self._next_strength()
        prompt = prompt + (self.format.vocabulary.encode(self.format.gap + prefix) if prefix else [])
        stretch = math.ceil(min(_TOKENS_PER_WORD * request.most.in_words + 2, params.max_tokens))
        written: list[int] = []
        tokens: list[Token] = []
        strays: list[list[int]] = []
        text = ""
        while True:
            limit = min(params.max_tokens - len(written), stretch - len(written) % stretch)
            due = [one for one in self._due(prefix + text) if strays.count(one) < _MAX_STRAYS] if strength else []
            if due and not prefix and not written:
                due, limit = [], min(limit, _FREE_TOKENS)
            own = params._replace(max_tokens=limit, seed=params.seed + len(written))
            stops = [*ends, *(spelling[-1] for spelling in due)]
            output = await self.core.complete(
                Call(prompt + written, own, stops, self.priority, self._bias(due, strength))
            )
            output = output if written else self._keeping_keyword(prefix, output)
            written += output.tokens
            tokens += self._tokens(output)
            if not output.tokens or written[-1] in ends:
                return read_reply(
                    prefix, self.format.decode(written[:-1]), tokens, output.finish_reason, request.dictated
                )
            ending_here = [spelling for spelling in due if spelling[-1] == written[-1]]
            if not any(self._complete_keyword(written, tokens, spelling) for spelling in ending_here):
                strays += ending_here
            text, ending = self.format.decode(written), output.finish_reason
            if len(written) >= params.max_tokens or len(prompt) + len(written) >= self.core.context:
                return read_reply(prefix, text, tokens, "length", request.dictated)
            if ending not in ("stop", "length"):
                return read_reply(prefix, text, tokens, ending, request.dictated)
            if len(written) % stretch == 0:
                reply = read_reply(prefix, text, tokens, "stop", request.dictated)
                if any(one.rule.startswith("max_") for one in request.violations(reply.text)):
                    return reply  # which is repaired like any text that is too long

    async def go_on(self, prefix: str, params: SamplingParams) -> Reply:
        return await self._write(self.prompt, prefix, params)

    async def correct(self, text: str, params: SamplingParams) -> Reply:
        return await self._write(self.format.correction(self.request, text), "", params)

    async def follow(self, grammar: str, params: SamplingParams) -> Reply:
        call = Call(self.prompt, params, self.format.end_tokens, self.priority, grammar=grammar)
        output = await self.core.complete(call)
        text = self.format.decode([token for token in output.tokens if token not in self.format.end_tokens])
        return read_reply("", text, self._tokens(output), output.finish_reason, self.request.dictated)
