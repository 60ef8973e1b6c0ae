"""Prompting a chat model on Transformers and on CTranslate2. Both get our prompts, and read their shared start once."""

import copy
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from keystitch.inference.methods.prompting import Prompter
from keystitch.inference.runner.prefixes import common_length
from keystitch.requests.request import Request

from chat_peers import RETRIES, TEMPERATURE, is_satisfied

_TRANSFORMERS_BATCH, _CTRANSLATE2_BATCH = 32, 64


def best_dtype() -> torch.dtype:
    """bfloat16 only wins on a processor that has instructions for it."""

    def seconds(dtype: torch.dtype) -> float:
        rows, weight = torch.ones(_TRANSFORMERS_BATCH, 1024, dtype=dtype), torch.ones(4096, 1024, dtype=dtype)
        started = time.process_time()
        for _ in range(10):
            torch.nn.functional.linear(rows, weight)
        return time.process_time() - started

    return min((torch.float32, torch.bfloat16), key=seconds)


def split_prompts(prompter: Prompter, requests: Sequence[Request]) -> tuple[list[int], list[list[int]]]:
    """What all prompts start with, and the rest of each."""
    prompts = list(map(prompter.encode, requests))
    shared = min(common_length(prompts[0], prompt[:-1]) for prompt in prompts)
    return prompts[0][:shared], [prompt[shared:] for prompt in prompts]


class Engines:
    def __init__(self, prompter: Prompter, folder: str) -> None:
        import ctranslate2

        self.prompter, self.tokenizer = prompter, transformers.AutoTokenizer.from_pretrained(folder)
        with tempfile.TemporaryDirectory() as scratch:
            ctranslate2.converters.TransformersConverter(folder).convert(scratch, quantization="int8", force=True)
            self.converted = ctranslate2.Generator(scratch, compute_type="int8", intra_threads=1)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=best_dtype())

    def _decode(self, tokens: Any) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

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
            texts |= dict(zip(batch, map(self._decode, written[:, ids.shape[1] :]), strict=True))
        return texts

    def transformers(self, requests: Sequence[Request], limit: int, first: Sequence[str] = ()) -> list[str]:
        """One greedy pass. Given its texts as `first`, the retries for those that fall short."""
        shared, rests = split_prompts(self.prompter, requests)
        with torch.inference_mode():
            cache = self.model(torch.tensor([shared]), use_cache=True, logits_to_keep=1).cache
        torch.manual_seed(0)
        texts = dict(enumerate(first)) or self._sample(shared, cache, dict(enumerate(rests)), max_new_tokens=limit)
        for _ in range(RETRIES if first else 0):
            failing = {row: rests[row] for row in texts if not is_satisfied(requests[row], texts[row])}
            drawn = self._sample(shared, cache, failing, max_new_tokens=limit, do_sample=True, temperature=TEMPERATURE)
            texts |= {row: text for row, text in drawn.items() if is_satisfied(requests[row], text)}
        return [texts[row] for row in range(len(requests))]

    def ctranslate2(self, requests: Sequence[Request], limit: int) -> list[str]:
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
        return [self._decode(result.sequences_ids[0]) for result in results]
