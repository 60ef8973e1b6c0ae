"""Rows a second of plain vLLM, vLLM with a grammar, our vLLM backend and our own engine, with nothing to download.

Random weights would never end a text or place a keyword. So the model's embeddings are set by hand: it writes one word
from each of a row of lists, and then a full stop. Its layers do their whole work, and add zero to the result.
"""

import functools
import itertools
import json
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks import data, output
from benchmarks.data import Row
from benchmarks.vllm_backend import Run, figures, vllm_alone, with_keystitch
from keystitch import Generator
from keystitch.models import backends
from keystitch.requests import prompts
from keystitch.runtime import console

_WORDS_A_TEXT, _WORDS_A_LIST, _KEYWORDS, _MAX_TOKENS = 16, 8, 3, 48
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
#: The logit of a list's first word, and by how much each further one is lower. Every other token has 0.
_LOGIT, _STEP = 18.0, 0.25
_END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
#: A contestant gets four times as many rows each time, until they take this long. That bounds the whole run.
_ENOUGH_SECONDS = 8


@functools.cache
def _word_lists() -> list[list[str]]:
    pairs = random.Random(0).sample(list(itertools.product(_SYLLABLES, repeat=2)), _WORDS_A_TEXT * _WORDS_A_LIST)
    words = [f"{first}{second}x" for first, second in pairs]
    first, *others = (words[start::_WORDS_A_TEXT] for start in range(_WORDS_A_TEXT))
    return [[word.title() for word in first], *([f" {word}" for word in one] for one in others), ["."], [_END]]


def requests(count: int) -> list[Row]:
    """Each row has its keywords from three of the lists, and a prompt of its own."""
    draw, lists = random.Random(count), _word_lists()[3:_WORDS_A_TEXT]
    chosen = (sorted(draw.sample(range(len(lists)), _KEYWORDS)) for _ in range(count))
    return [{"keywords": [draw.choice(lists[at]).strip() for at in places]} for places in chosen]


def _tokenizer() -> Tokenizer:
    """Each word is one token, as are the words of the prompt."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|start|>", _END], initial_alphabet=alphabet, show_progress=False)
    prompt = [message.content for message in prompts.conversation(data.parse(requests(1))[0], None, None)]
    tokenizer.train_from_iterator([*prompt, *itertools.chain(*_word_lists()[:-1])], trainer)
    return tokenizer


@torch.no_grad()
def save_model(folder: Path, sizes: Mapping[str, Any]) -> str:
    """A token's embedding says which list comes next, and the output layer gives that list's words their logits."""
    tokenizer = _tokenizer()
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.token_to_id(_END)}
    config = transformers.LlamaConfig(**sizes, **ids, max_position_embeddings=1024, tie_word_embeddings=False)
    model = transformers.LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embeddings, head = model.get_input_embeddings().weight.zero_(), model.get_output_embeddings().weight.zero_()
    embeddings[:, 0] = 1
    for place, words in enumerate(_word_lists()):
        for rank, word in enumerate(words):
            [token] = tokenizer.encode(word).ids
            embeddings[token, 0], embeddings[token, place + 1] = 0, 1
            head[token, place] = (_LOGIT - _STEP * rank) / config.hidden_size**0.5  # which the last norm undoes
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return str(folder)


def _timed(contestant: Callable[[Sequence[Row]], Run], most_rows: int) -> dict[str, output.Cell]:
    """The smaller runs are the warm-up."""
    count = min(most_rows, 32)
    while (run := contestant(rows := requests(count))).seconds < _ENOUGH_SECONDS and count < most_rows:
        count = min(4 * count, most_rows)
    return {"rows": count, "rows a second": count / run.seconds, **figures(data.parse(rows), run)}


def race(model: str, device: str, most_rows: int, arguments: Mapping[str, Any]) -> dict[str, dict[str, output.Cell]]:
    """Return each contestant's figures. All have the same prompt and precision, and verification is off."""
    precision = "bfloat16" if device == "cuda" else "float32"
    load = functools.partial(
        Generator.load, model, device=device, precision=precision, max_tokens=_MAX_TOKENS, verify=False
    )
    table = {}
    if backends.installed_vllm():
        ours = load(backend="vllm", vllm={"gpu_memory_utilization": 0.6, **arguments})

        def alone(rows: Sequence[Row], *, with_grammar: bool) -> Run:
            return vllm_alone(ours, data.parse(rows), _MAX_TOKENS, with_grammar=with_grammar)

        table["plain vLLM"] = _timed(functools.partial(alone, with_grammar=False), most_rows)
        table["vLLM with a grammar"] = _timed(functools.partial(alone, with_grammar=True), most_rows)
        table["keystitch on vLLM"] = _timed(functools.partial(with_keystitch, ours), most_rows)
    else:
        console.warn("vLLM is not installed, so only our own engine is timed. Install keystitch[vllm].")
    table["keystitch's own engine"] = _timed(functools.partial(with_keystitch, load(backend="torch")), most_rows)
    return table
