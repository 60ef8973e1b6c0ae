"""A stand-in for the part of vLLM that keystitch uses, whose model is a function."""

import asyncio
import dataclasses
import functools
import importlib.machinery
import sys
import types
from types import SimpleNamespace

import numpy as np

from keystitch.models import backends

_ARGUMENTS = """model dtype gpu_memory_utilization enable_prefix_caching scheduling_policy max_model_len load_format
generation_config disable_log_stats tensor_parallel_size max_num_seqs quantization"""


class FakeVllm:
    """`logits` maps the tokens so far to the next one's logits. A call for which `kills` is true ends the engine."""

    def __init__(self, logits):
        self.logits, self.kills = logits, lambda call: False
        self.started, self.calls, self.running, self.most_running = [], [], 0, 0

    def _write(self, prompt, params):
        written, tokens, values = [], [], []
        while len(written) < params.max_tokens and not set(written[-1:]) & set(params.stop_token_ids):
            logprobs = (logits := self.logits([*prompt, *written])) - np.logaddexp.reduce(logits)
            keys = logprobs.copy()
            for token, bias in (params.logit_bias or {}).items():
                keys[token] += bias
            keys += params.temperature * np.random.default_rng([params.seed, len(written)]).gumbel(size=len(keys))
            written.append(int(keys.argmax()))
            tokens += (listed := [written[-1], *np.argsort(-logprobs)[: params.logprobs].tolist()])
            values += logprobs[listed].tolist()
        starts = range(0, len(tokens) + 1, params.logprobs + 1)
        flat = SimpleNamespace(token_ids=tokens, logprobs=values, start_indices=starts[:-1], end_indices=starts[1:])
        reason = "stop" if written[-1] in params.stop_token_ids else "length"
        return SimpleNamespace(token_ids=written, logprobs=flat, finish_reason=reason)

    def start(self, arguments):
        async def generate(prompt, params, request_id, priority=0):
            self.calls.append(call := SimpleNamespace(prompt=prompt, **vars(params)))
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            await asyncio.sleep(0)
            self.running -= 1
            engine.errored = engine.errored or self.kills(call)
            if engine.errored:
                raise RuntimeError("EngineCore encountered an issue")
            yield SimpleNamespace(
                outputs=[self._write(call.prompt, params)], prompt_token_ids=prompt, num_cached_tokens=0
            )

        self.started.append(arguments)
        context = 2048 if arguments.max_model_len == -1 else arguments.max_model_len
        engine = SimpleNamespace(generate=generate, errored=False, shutdown=lambda: None)
        engine.reset_prefix_cache = functools.partial(asyncio.sleep, 0)
        engine.model_config = SimpleNamespace(max_model_len=context, dtype="torch.float32")
        engine.vllm_config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=arguments.max_num_seqs or 8))
        return engine


def install(monkeypatch, logits):
    fake = FakeVllm(logits)
    vllm, sampling = types.ModuleType("vllm"), types.ModuleType("vllm.sampling_params")
    vllm.__spec__ = importlib.machinery.ModuleSpec("vllm", None)
    vllm.AsyncEngineArgs = dataclasses.make_dataclass("Args", [(name, object, None) for name in _ARGUMENTS.split()])
    vllm.AsyncLLMEngine = SimpleNamespace(from_engine_args=fake.start)
    vllm.SamplingParams = functools.partial(SimpleNamespace, logit_bias=None, logprobs=0, seed=0)
    sampling.RepetitionDetectionParams = sampling.StructuredOutputsParams = SimpleNamespace
    sampling.RequestOutputKind = SimpleNamespace(FINAL_ONLY=2)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.inputs", SimpleNamespace(tokens_input=list))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", sampling)
    from keystitch.inference.engines.vllm import core

    monkeypatch.setattr(core, "vllm", vllm)
    monkeypatch.setattr(backends, "installed_vllm", lambda: "0.36.0")
    return fake
