"""What people do with a chat model without keystitch: prompt it, prompt and retry, or mask it with llguidance.

Every peer gets the prompt of `guided`.
"""

import copy
import hashlib
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import transformers

from benchmarks.quality import Texts, is_satisfied
from benchmarks.timing import cpu_time
from keystitch import Generator
from keystitch.inference.engines.local import LocalEngine
from keystitch.inference.engines.repair.writer import SamplingParams
from keystitch.inference.matching.columns import Ints, Objects, stack, take
from keystitch.inference.methods.prompting import Prompter
from keystitch.inference.runner.prefixes import common_length
from keystitch.inference.runner.scores import Scores
from keystitch.inference.search.cohorts import Ending, Hypotheses, Needs, Search
from keystitch.inference.search.scheduler import Job
from keystitch.requests import prompts
from keystitch.requests.request import Request

RETRIES, TEMPERATURE = 7, 0.7
#: The most tokens that a peer writes for a row of each set.
MAX_TOKENS = {"commongen-dev": 96, "e2e-dev": 128, "commongen-hard": 400, "ifeval-lexical": 768}
_TRANSFORMERS_BATCH, _CTRANSLATE2_BATCH = 32, 64
_OTHER, _ANY = "[^A-Za-z0-9]", "(?s:.*)"


def prompter_of(generator: Generator) -> Prompter:
    prompter = cast(LocalEngine, generator._engine).model.prompter
    assert prompter, "the benchmark needs a decoder-only model that keystitch has not trained"
    return prompter


class _Written(NamedTuple):
    tokens: Objects = ()


class _NoRules:
    def admit(self, searches: Ints, tasks: Sequence[Any]) -> _Written:
        return stack([_Written()] * len(tasks))

    def needs(self, states: _Written) -> Needs:
        return Needs(np.full((len(states.tokens), 1), -1), np.ones(len(states.tokens), bool))


@dataclass
class _OneToken:
    """A selector that takes the token that `choose` returns, and stops at None."""

    choose: Callable[[Scores, int, tuple[int, ...]], int | None]
    end_tokens: Sequence[int]
    limit: int
    width: int = 1

    def selection(self, rules: Any) -> "_OneTokenEach":
        return _OneTokenEach()


class _OneTokenEach(dict[int, _OneToken]):
    def admit(self, searches: Ints, selectors: Sequence[_OneToken]) -> None:
        self.update(zip(searches.tolist(), selectors, strict=True))

    def select(self, beam: Hypotheses, scores: Scores) -> tuple[Hypotheses, list[Ending]]:
        children, endings = [], []
        for row, (search, written) in enumerate(zip(beam.search.tolist(), beam.state.tokens, strict=True)):
            token = self[search].choose(scores, row, written) if len(written) < self[search].limit else None
            if token is None or token in self[search].end_tokens:
                endings.append(Ending(search, 0.0, len(written) + 1, written, written))
            else:
                children.append(Hypotheses(search, 0.0, len(written) + 1, token, row, _Written((*written, token))))
        return stack(children) if children else take(beam, beam.search[:0]), endings


def _grammar(request: Request, most_chars: int | None) -> str:
    """Return a grammar of one terminal, which is the intersection of a regular expression for each constraint."""

    def literal(text: str) -> str:
        return re.sub(r"([\\/.^$|?*+()\[\]{}])", r"\\\1", text)

    def having(words: Sequence[str]) -> str:
        return f"({_ANY}{_OTHER})?({'|'.join(map(literal, words))})({_OTHER}{_ANY})?"

    parts = [f"/{having(choices)}/" for choices in request.keywords]
    avoid = [*request.values.get("avoid", ()), *request.settings.get("avoid", ())]
    least, most = request.values.get("min_words"), request.values.get("max_words")
    parts += [f"~/{having(avoid)}/i"] if avoid else []
    parts += [f"/{_ANY}{literal(request.ends_with)}/"] if request.ends_with else []
    if least or most:
        most = most - 1 if most else ""
        parts.append(rf"/[^ \n]+([ \n]+[^ \n]+){{{(least or 1) - 1},{most}}}/")
    parts.append(f"/.{{1,{most_chars}}}/" if most_chars else f"/{_ANY}/")
    return f"start: TEXT\nTEXT: {' & '.join(parts)}"


class ForwardPassPeers:
    """Peers that run on our own forward pass, so that only the choice of tokens differs. `limit` is in tokens."""

    def __init__(self, generator: Generator, limit: int) -> None:
        self.scheduler = cast(LocalEngine, generator._engine).scheduler
        self.prompter, self.limit = prompter_of(generator), limit

    def _text(self, tokens: Sequence[int]) -> str:
        spellings = self.prompter.vocabulary.spellings
        return b"".join(spellings.get(token, b"") for token in tokens).decode(errors="replace").strip()

    def _write(self, request: Request, choose: Callable[[Scores, int, tuple[int, ...]], int | None]) -> Job[str]:
        *prompt, last = self.prompter.encode(request)
        [[finished]] = yield [
            Search(prompt, last, _NoRules, None, _OneToken(choose, self.prompter.end_tokens, self.limit), 0)
        ]
        return self._text(finished.state)

    def _all(self, jobs: Sequence[Job[str]]) -> Texts:
        texts = dict(self.scheduler.run(jobs))
        return [str(texts[index]) or None for index in range(len(jobs))]

    def prompt(self, requests: Sequence[Request]) -> Texts:
        return self._all([self._write(one, lambda scores, row, _: scores.top_tokens[row][0]) for one in requests])

    def retry(self, requests: Sequence[Request], first: Texts) -> Texts:
        """Sample again for the rows whose `first` text falls short. If no sample does better, that text stays."""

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

    def llguidance(self, requests: Sequence[Request], folder: str, most_chars: int | None) -> Texts:
        import llguidance.hf

        tokenizer = llguidance.hf.from_tokenizer(transformers.AutoTokenizer.from_pretrained(folder))
        # These are a hundred times its defaults, under which nearly every row fails.
        limits = llguidance.LLParserLimits(
            initial_lexer_fuel=10**8, step_lexer_fuel=2 * 10**7, max_lexer_states=25 * 10**6
        )

        def job(request: Request) -> Job[str]:
            rules = llguidance.LLMatcher.grammar_from_lark(_grammar(request, most_chars))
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


def _best_dtype() -> torch.dtype:
    """Return the faster of float32 and bfloat16. The latter only wins on a processor that has instructions for it."""

    def seconds(dtype: torch.dtype) -> float:
        rows, weight = torch.ones(_TRANSFORMERS_BATCH, 1024, dtype=dtype), torch.ones(4096, 1024, dtype=dtype)
        return cpu_time(lambda: [torch.nn.functional.linear(rows, weight) for _ in range(10)]).seconds

    return min((torch.float32, torch.bfloat16), key=seconds)


def split_prompts(prompter: Prompter, requests: Sequence[Request]) -> tuple[list[int], list[list[int]]]:
    """Return the tokens that all the prompts start with, and the rest of each."""
    encoded = list(map(prompter.encode, requests))
    shared = min(common_length(encoded[0], prompt[:-1]) for prompt in encoded)
    return encoded[0][:shared], [prompt[shared:] for prompt in encoded]


def _decode(tokenizer: Any, tokens: Any) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()


class TransformersPeer:
    """Prompts the model on Transformers, and reads the prompts' shared start once."""

    def __init__(self, prompter: Prompter, folder: str) -> None:
        self.prompter, self.tokenizer = prompter, transformers.AutoTokenizer.from_pretrained(folder)
        dtype = _best_dtype()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.precision = str(dtype).removeprefix("torch.")

    @torch.inference_mode()
    def _sample(self, shared: list[int], cache: Any, rests: dict[int, list[int]], **options: Any) -> dict[int, str]:
        order = sorted(rests, key=lambda row: len(rests[row]))
        texts: dict[int, str] = {}
        for start in range(0, len(order), _TRANSFORMERS_BATCH):
            batch = order[start : start + _TRANSFORMERS_BATCH]
            own = torch.nn.utils.rnn.pad_sequence([torch.tensor(rests[row]) for row in batch], True, -1, "left")
            ids, repeated = torch.cat((torch.tensor([shared] * len(batch)), own), 1), copy.deepcopy(cache)
            repeated.batch_repeat_interleave(len(batch))
            ends = list(self.prompter.end_tokens)
            written = self.model.generate(
                ids.clamp(0), attention_mask=(ids >= 0).long(), cache=repeated, eos_token_id=ends, **options
            )
            texts |= {
                row: _decode(self.tokenizer, new) for row, new in zip(batch, written[:, ids.shape[1] :], strict=True)
            }
        return texts

    def write(self, requests: Sequence[Request], limit: int, first: Texts = ()) -> Texts:
        """Make one greedy pass. Given its texts as `first`, retry those that fall short instead."""
        shared, rests = split_prompts(self.prompter, requests)
        with torch.inference_mode():
            cache = self.model(torch.tensor([shared]), use_cache=True, logits_to_keep=1).cache
        torch.manual_seed(0)
        texts = dict(enumerate(first))
        if not first:
            texts |= self._sample(shared, cache, dict(enumerate(rests)), max_new_tokens=limit)
        for _ in range(RETRIES if first else 0):
            failing = {row: rests[row] for row in texts if not is_satisfied(requests[row], texts[row])}
            drawn = self._sample(shared, cache, failing, max_new_tokens=limit, do_sample=True, temperature=TEMPERATURE)
            texts |= {row: text for row, text in drawn.items() if is_satisfied(requests[row], text)}
        return [texts[row] for row in range(len(requests))]


class CTranslate2Peer:
    """Prompts the model on CTranslate2 in int8, and reads the prompts' shared start once."""

    def __init__(self, prompter: Prompter, folder: str) -> None:
        import ctranslate2

        self.prompter, self.tokenizer = prompter, transformers.AutoTokenizer.from_pretrained(folder)
        with tempfile.TemporaryDirectory() as scratch:
            ctranslate2.converters.TransformersConverter(folder).convert(scratch, quantization="int8", force=True)
            self.converted = ctranslate2.Generator(scratch, compute_type="int8", intra_threads=1)

    def write(self, requests: Sequence[Request], limit: int) -> Texts:
        (shared, rests), names = split_prompts(self.prompter, requests), self.tokenizer.convert_ids_to_tokens
        results: Any = self.converted.generate_batch(
            list(map(names, rests)),
            static_prompt=names(shared),
            cache_static_prompt=True,
            include_prompt_in_result=False,
            max_batch_size=_CTRANSLATE2_BATCH,
            max_length=limit,
            end_token=list(self.prompter.end_tokens),
        )
        return [_decode(self.tokenizer, result.sequences_ids[0]) for result in results]


class ServerPeer:
    """Prompts a server through the generator's own client, and counts only its own calls."""

    def __init__(self, generator: Generator, limit: int, concurrency: int) -> None:
        self.engine: Any = generator._engine
        self.limit, self.concurrency, self.probes = limit, concurrency, Counter(generator.usage)

    @property
    def usage(self) -> Counter[str]:
        return self.engine.usage - self.probes

    def _write(self, request: Request, temperature: float = 0.0, seed: int = 0) -> str:
        params = SamplingParams(self.limit, temperature, seed=seed)
        call = self.engine.endpoint.write(prompts.conversation(request, None, None), params)
        return str(self.engine.loop.wait_for(call).text)

    def prompt(self, requests: Sequence[Request]) -> Texts:
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(self._write, requests))

    def retry(self, requests: Sequence[Request], first: Texts) -> Texts:
        def write(request: Request, text: str | None) -> str | None:
            samples = (self._write(request, TEMPERATURE, seed) for seed in range(RETRIES))
            return next((one for one in itertools.chain([text], samples) if is_satisfied(request, one)), text)

        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(write, requests, first))
