"""vLLM's engine: starting it, calling it through its public API, and starting it again when it has died."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import vllm
from vllm.inputs import tokens_input
from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind, StructuredOutputsParams

from keystitch.errors import KeystitchError, RowError, UsageError, first_line, suggestion
from keystitch.inference.engines.repair.writer import TOP_LOGPROBS, SamplingParams
from keystitch.runtime import machine

#: What is not taken of a GPU's memory is left to the claim checker.
GPU_MEMORY_SHARE = 0.85
#: A recipe's `vllm` section overrules these.
_DEFAULTS = {
    "enable_prefix_caching": True,
    # The earliest row goes first, so that a continuation finds its prefix still in the cache.
    "scheduling_policy": "priority",
    "max_model_len": -1,  # the longest that fits
    "load_format": "safetensors",
    "generation_config": "vllm",
    "disable_log_stats": True,
}
#: Otherwise vLLM reports its use, and listens on the machine's address, which it finds through a public one.
_NO_REPORTS = {"VLLM_NO_USAGE_STATS": "1"}
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
#: A job stops when one call has been under way at so many of the engine's deaths, since it may be their cause.
_MAX_DEATHS = 3
#: The most tokens for which vLLM takes a logit bias.
_MAX_BIASED = 1024


class Call(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    stop_tokens: Sequence[int]
    priority: int = 0
    logit_bias: Mapping[int, float] | None = None
    grammar: str | None = None


class Output(NamedTuple):
    tokens: Sequence[int]
    """With the stop token, if one has ended it."""
    top_tokens: list[list[int]]
    """For each token, that one and then the likeliest at its place."""
    top_logprobs: list[list[float]]
    """Theirs, before any bias, grammar or temperature."""
    finish_reason: str


def engine_arguments(folder: Path, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return our defaults under the `stated` arguments, or raise a `UsageError` for a name that vLLM lacks."""
    known = vllm.AsyncEngineArgs.__dataclass_fields__
    if unknown := [name for name in stated if name not in known]:
        raise UsageError(f"unknown key 'vllm.{unknown[0]}'. {suggestion(unknown[0], known)[:200]}")
    return {**_DEFAULTS, "model": str(folder), **stated}


class Core:
    """For the coroutines of one event loop."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments, self._ids = arguments, itertools.count()
        self.engine: Any = None
        self._failure: str | None = None
        self.usage = Counter(calls=0, prompt_tokens=0, completion_tokens=0)
        """Of the prompts' tokens, only those that were not in the cache are counted."""

    async def start(self) -> None:
        """This blocks the loop, whose calls all wait for the engine anyway."""
        is_spread = self._arguments.get("distributed_executor_backend") == "ray" or "nnodes" in self._arguments
        quiet = _NO_REPORTS | ({} if is_spread else _ON_LOOPBACK)
        with machine.environment(**{name: os.environ.get(name, value) for name, value in quiet.items()}):
            self.engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(**self._arguments))

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its text may have."""
        return int(self.engine.model_config.max_model_len)

    async def _restart(self, dead: Any) -> None:
        """Every call that was under way asks for this, and the first one does it."""
        if self.engine is dead and not self._failure:
            logging.getLogger(__name__).warning("vLLM's engine has died, and is started again")
            dead.shutdown()
            try:
                await self.start()
            except Exception as error:  # vLLM raises whatever its loader or the GPU does
                self._failure = f"vLLM's engine has died, and did not start again ({first_line(error)})"
        if self._failure:
            raise KeystitchError(self._failure)

    async def close(self) -> None:
        if self.engine:
            self.engine.shutdown()

    def _sampling(self, call: Call) -> Any:
        return vllm.SamplingParams(
            **call.params._asdict(),
            stop_token_ids=list(call.stop_tokens),
            logit_bias=dict(itertools.islice(call.logit_bias.items(), _MAX_BIASED)) if call.logit_bias else None,
            structured_outputs=StructuredOutputsParams(grammar=call.grammar) if call.grammar else None,
            repetition_detection=RepetitionDetectionParams(min_pattern_size=4, max_pattern_size=32, min_count=3),
            logprobs=TOP_LOGPROBS,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    async def _generate(self, engine: Any, call: Call) -> Output:
        prompt, name = tokens_input(call.prompt), str(next(self._ids))
        outputs = engine.generate(prompt, self._sampling(call), name, priority=call.priority)
        *_, final = [output async for output in outputs]
        written, logprobs = final.outputs[0], final.outputs[0].logprobs
        self.usage["calls"] += 1
        self.usage["prompt_tokens"] += len(call.prompt) - (final.num_cached_tokens or 0)
        self.usage["completion_tokens"] += len(written.token_ids)
        tokens, values = logprobs.token_ids[:], logprobs.logprobs[:]
        steps = list(map(slice, logprobs.start_indices, logprobs.end_indices))
        return Output(
            written.token_ids, [tokens[step] for step in steps], [values[step] for step in steps], written.finish_reason
        )

    async def complete(self, call: Call) -> Output:
        """Return what the model writes. A call that the engine has died under is made again."""
        if (room := self.context - len(call.prompt)) < 1:
            raise RowError("unsupported", f"the request is too long for the model's context of {self.context} tokens")
        call = call._replace(params=call.params._replace(max_tokens=min(call.params.max_tokens, room)))
        for _ in range(_MAX_DEATHS):
            if (engine := self.engine).errored:
                await self._restart(engine)
            try:
                return await self._generate(engine := self.engine, call)
            except Exception as error:  # which of vLLM's errors tells of a death depends on when it is noticed
                if not engine.errored:
                    raise KeystitchError(f"vLLM rejects a call ({first_line(error.__cause__ or error)})") from error
        raise KeystitchError(f"vLLM's engine has died {_MAX_DEATHS} times under the same row")
