"""The quality of a chat model's texts: under `guided`, under the logits processor, and through a server."""

import copy
import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

import torch
import transformers
import typer

from benchmarks import data, output, quality
from benchmarks.chat_peers import MAX_TOKENS, ForwardPassPeers, ServerPeer
from benchmarks.data import Row
from benchmarks.options import SMALL_CHAT_MODEL, ChatModel, OptionalRows, Rows, Settings, Show, Split
from benchmarks.quality import Run
from benchmarks.timing import cpu_time
from keystitch import Generator, KeywordLogitsProcessor
from keystitch.inference.runner.prefixes import common_length
from keystitch.models.decoding import GenerationConfig
from keystitch.requests import prompts

SetName = Literal["commongen-dev", "e2e-dev", "commongen-hard", "ifeval-lexical"]
System = Literal["prompt", "retry", "llguidance", "guided"]

_ROWS = {"commongen-dev": 200, "e2e-dev": 200, "commongen-hard": 20, "ifeval-lexical": 28}
#: Without a bound on its grammar, a masked model may never comply.
_GRAMMAR_CHARS = {"commongen-dev": 120, "e2e-dev": 300}
_PROCESSOR_BATCH, _PROCESSOR_TOKENS, _PROCESSOR_BONUS = 25, 48, 2.0


def guided(
    model: ChatModel = SMALL_CHAT_MODEL,
    sets: Annotated[list[SetName] | None, typer.Option(help="Run only this set; may be repeated.")] = None,
    systems: Annotated[list[System] | None, typer.Option(help="Run only this system; may be repeated.")] = None,
    split: Split = "even",
    rows: OptionalRows = None,
    settings: Settings = None,
    show: Show = False,
) -> None:
    """Compare `guided` with prompting, retrying and llguidance's mask, on the same model, prompt and forward pass."""
    torch.set_num_threads(1)
    decoding = GenerationConfig.choose(model, "guided", data.decode_changes(settings))
    generator, chosen = Generator(decoding, "cpu"), systems or get_args(System)
    for name in sets or get_args(SetName):
        sample = data.sample(name, split, rows or _ROWS[name])
        requests = data.parse(sample, decoding.settings.model_dump())
        peers, runs = ForwardPassPeers(generator, MAX_TOKENS[name]), {}
        if "prompt" in chosen or "retry" in chosen:
            runs["prompt"] = Run(*cpu_time(functools.partial(peers.prompt, requests)))
        if "retry" in chosen:
            seconds, texts = cpu_time(functools.partial(peers.retry, requests, runs["prompt"].texts))
            runs["retry"] = Run(runs["prompt"].seconds + seconds, texts)
        if "llguidance" in chosen and name != "commongen-hard":  # there, its grammars filled 21 GB of memory
            mask = functools.partial(peers.llguidance, requests, str(decoding.bundle.folder), _GRAMMAR_CHARS.get(name))
            runs["llguidance"] = Run(*cpu_time(mask))
        if "guided" in chosen:
            runs["guided"] = quality.generate(generator, sample)
        quality.compare(name, requests, runs, show=show)


@torch.no_grad()
def _greedy(name: str, rows: Sequence[Row], *, with_processor: bool) -> list[str]:
    """Load the model and write greedily. The prompts' shared start is computed once, so the padding comes after it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[one._asdict() for one in prompts.conversation(request, None, None)] for request in data.parse(rows)]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    shared = encoded[0][: min(common_length(encoded[0], tokens) for tokens in encoded)][:-1]
    prefix, texts = model(torch.tensor([shared]), logits_to_keep=1).cache, []
    for start in range(0, len(rows), _PROCESSOR_BATCH):
        batch = slice(start, start + _PROCESSOR_BATCH)
        rests = [tokens[len(shared) :] for tokens in encoded[batch]]
        own = tokenizer.pad({"input_ids": rests}, padding_side="left", return_tensors="pt")
        common = torch.tensor([shared] * len(rests))
        (cache := copy.deepcopy(prefix)).batch_repeat_interleave(len(rests))
        processors = []
        if with_processor:
            processors.append(
                KeywordLogitsProcessor(tokenizer, rows[batch], max_new_tokens=_PROCESSOR_TOKENS, bonus=_PROCESSOR_BONUS)
            )
        tokens = model.generate(
            inputs := torch.cat([common, own["input_ids"]], 1),
            attention_mask=torch.cat([torch.ones_like(common), own["attention_mask"]], 1),
            cache=cache,
            max_new_tokens=_PROCESSOR_TOKENS,
            do_sample=False,
            logits_processor=processors,
        )
        texts += tokenizer.batch_decode(tokens[:, inputs.shape[1] :], skip_special_tokens=True)
    return texts


def processor(model: ChatModel = SMALL_CHAT_MODEL, split: Split = "even", rows: Rows = 50, show: Show = False) -> None:
    """Compare Transformers' greedy search with and without the logits processor, on CommonGen. Loading is timed too."""
    torch.set_num_threads(1)
    sample = data.sample("commongen-dev", split, rows)
    runs = {
        "prompt": Run(*cpu_time(lambda: _greedy(model, sample, with_processor=False))),
        "processor": Run(*cpu_time(lambda: _greedy(model, sample, with_processor=True))),
    }
    quality.compare("commongen-dev", data.parse(sample), runs, show=show)


def server(
    url: str,
    model: str,
    split: Split = "even",
    rows: Rows = 100,
    concurrency: Annotated[int, typer.Option(help="How many calls are made at once.")] = 8,
    show: Show = False,
) -> None:
    """Compare generating through the server at URL with prompting and retrying there. Our calls include the probes."""
    section = {"url": url, "concurrency": concurrency, "timeout_seconds": 1800}
    for name in ("commongen-dev", "e2e-dev"):
        sample = data.sample(name, split, rows)
        requests = data.parse(sample)
        load = functools.partial(Generator.load, model, server=section, verify=False, max_tokens=MAX_TOKENS[name])
        peer = ServerPeer(load(), MAX_TOKENS[name], concurrency)
        texts, usage = {"prompt": peer.prompt(requests)}, {"prompt": dict(peer.usage)}
        texts["retry"], usage["retry"] = peer.retry(requests, texts["prompt"]), dict(peer.usage)
        generator = load()
        texts["keystitch"], usage["keystitch"] = quality.generate(generator, sample).texts, generator.usage
        if show:
            output.texts(requests, texts)
        measured = {system: quality.measures(requests, own) for system, own in texts.items()}
        table: dict[str, dict[str, output.Cell]] = {
            system: {
                **{key: measure.value() for key, measure in own.items()},
                "calls a row": usage[system]["calls"] / len(sample),
                "tokens written a row": usage[system].get("completion_tokens", 0) / len(sample),
                "BLEU less the prompt's": quality.estimate(own["BLEU"], measured["prompt"]["BLEU"]),
            }
            for system, own in measured.items()
        }
        output.table(f"{name}, {len(sample)} rows", table)
