"""Our speed, with the guarantee, against that of other engines without it, on the same weights."""

import functools
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast, get_args

import sacrebleu
import torch
import typer

from benchmarks import data, output, quality, t5_peers
from benchmarks.chat_peers import MAX_TOKENS, CTranslate2Peer, TransformersPeer, prompter_of, split_prompts
from benchmarks.options import SMALL_CHAT_MODEL, ChatModel, Rows, Turns
from benchmarks.quality import Texts
from benchmarks.timing import Contestant, Timed, cpu_time, race, wall_time
from keystitch import Generator
from keystitch.inference.engines.local import LocalEngine
from keystitch.models import loading
from keystitch.models.loading import DEFAULT_MODEL
from keystitch.requests.request import Request

SetName = Literal["commongen-dev", "e2e-dev"]

_PRODUCT_ROWS = 256
_TRANSLATOR, _BEAM, _TRANSLATION_TOKENS, _MARGIN = "google-t5/t5-small", 5, 96, 2
_KEYWORDS = ("doctor", "Sunday", "hospital")
_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
written = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(written, skip_special_tokens=True))
"""


def _ours(generator: Generator, rows: Sequence[data.Row]) -> Contestant[Texts]:
    return lambda: cpu_time(lambda: [row["text"] for row in generator.generate(rows)])


def _print_ratios(speeds: Mapping[str, float], default: str) -> None:
    """Print our speed over each peer's. Every name in `speeds` ends in a comma and the system's precision."""
    rows = {
        peer: {
            "at equal precision": speeds[f"keystitch, {peer.rpartition(', ')[2]}"] / speed,
            f"at our default, {default}": speeds[f"keystitch, {default}"] / speed,
        }
        for peer, speed in speeds.items()
        if not peer.startswith("keystitch")
    }
    output.table("Our speed over the peer's", rows)


def _bare_products(generator: Generator, requests: Sequence[Request], texts: Texts) -> float:
    """Return the seconds that our linear layers alone would take, in full batches, for these prompts and texts."""
    scheduler, prompter = cast(LocalEngine, generator._engine).scheduler, prompter_of(generator)
    shared, rests = split_prompts(prompter, requests)
    written = sum(len(prompter.vocabulary.encode(text or "")) + 1 for text in texts)
    network = cast(Any, scheduler.decoder).network
    stack = network.decoder
    hidden = torch.randn(_PRODUCT_ROWS, network.output_weight.shape[1])
    mixed = torch.randn(_PRODUCT_ROWS, stack.heads * stack.head_size)
    wide = stack.activation(stack.layers[0].feed_forward.into(hidden))

    def multiply() -> None:
        for layer in stack.layers:
            for block, rows in ((layer.attention, mixed), (layer.feed_forward, wide)):
                block.into(hidden), block.out(rows)

    body, head = cpu_time(multiply).seconds, cpu_time(lambda: scheduler.head.project(hidden)).seconds
    return (body * (len(shared) + sum(map(len, rests)) + written) + head * written) / _PRODUCT_ROWS


class _CostRace:
    """`guided` at its default precision and at each peer's, and the peers."""

    def __init__(self, model: str, *, with_ctranslate2: bool) -> None:
        load = functools.partial(Generator.load, model, method="guided", device="cpu", verify=False)
        generator, folder = load(), str(loading.resolve(model).folder)
        self.default, prompter = str(generator._engine.precision), prompter_of(generator)
        self.ctranslate2 = CTranslate2Peer(prompter, folder) if with_ctranslate2 else None
        self.transformers = TransformersPeer(prompter, folder)
        others = {self.transformers.precision, "int8" if with_ctranslate2 else self.default} - {self.default}
        self.ours = {self.default: generator} | {precision: load(precision=precision) for precision in sorted(others)}

    def contestants(self, rows: Sequence[data.Row], limit: int, *, with_retries: bool) -> dict[str, Contestant[Texts]]:
        requests, passes = data.parse(rows), list[Timed[Texts]]()

        def greedy() -> Timed[Texts]:
            passes.append(cpu_time(lambda: self.transformers.write(requests, limit)))
            return passes[-1]

        def retries() -> Timed[Texts]:
            """The retries follow this turn's greedy pass, and their time includes it."""
            seconds, texts = cpu_time(lambda: self.transformers.write(requests, limit, passes[-1].result))
            return Timed(passes[-1].seconds + seconds, texts)

        def products() -> Timed[Texts]:
            return Timed(_bare_products(self.ours[self.default], requests, passes[-1].result), [])

        contestants: dict[str, Contestant[Texts]] = {
            f"Transformers, one pass, {self.transformers.precision}": greedy,
            **{f"keystitch, {precision}": _ours(generator, rows) for precision, generator in self.ours.items()},
        }
        if with_retries:
            contestants[f"Transformers, with retries, {self.transformers.precision}"] = retries
        if peer := self.ctranslate2:
            contestants["CTranslate2, one pass, int8"] = lambda: cpu_time(lambda: peer.write(requests, limit))
        return contestants | {f"bare products of one pass, {self.default}": products}


def cost(
    model: ChatModel = SMALL_CHAT_MODEL,
    sets: Annotated[list[SetName] | None, typer.Option(help="Run only this set; may be repeated.")] = None,
    rows: Rows = 32,
    turns: Turns = 1,
    ctranslate2: Annotated[bool, typer.Option(help="Leaving it out also spares converting the model.")] = True,
    retries: Annotated[bool, typer.Option(help="Also let Transformers retry the rows that fall short.")] = True,
) -> None:
    """Compare the rows per CPU second of `guided` with those of prompting the same model, on one thread.

    Transformers runs in the faster of float32 and bfloat16, in batches of 32, and CTranslate2 in int8. `guided` runs in
    each peer's precision and in its own default. The bare matrix products of one greedy pass are the limit.
    """
    torch.set_num_threads(1)
    field = _CostRace(model, with_ctranslate2=ctranslate2)
    for name in sets or get_args(SetName):
        sample = data.sample(name, "even", rows)
        outcomes, table = race(field.contestants(sample, MAX_TOKENS[name], with_retries=retries), turns), {}
        for system, (seconds, texts) in outcomes.items():
            table[system] = {"CPU seconds a row": seconds / len(sample)}
            if texts:
                measures = quality.measures(data.parse(sample), texts)
                table[system] |= {key: measures[key].value() for key in ("satisfied %", "BLEU", "words")}
        output.table(f"{name}, {len(sample)} rows", table)
        _print_ratios({system: len(sample) / seconds for system, (seconds, _) in outcomes.items()}, field.default)


def translation(
    rows: Rows = 48,
    turns: Turns = 3,
    float32: Annotated[bool, typer.Option(help="Also race Transformers, and keystitch in float32.")] = True,
) -> None:
    """Compare words per CPU second as t5-small translates news into German, at beam 5 and on one thread.

    The peers translate freely. Our keyword is the longest word of Transformers' translation.
    """
    torch.set_num_threads(1)
    folder = str(loading.resolve(_TRANSLATOR).folder)
    sentences = sorted((row["reference"] for row in data.read_set("obw-test")[:rows]), key=len)
    sources = [f"translate English to German: {sentence}" for sentence in sentences]
    on_transformers = t5_peers.transformers_translator(folder, sources, _BEAM, _TRANSLATION_TOKENS)
    on_ctranslate2 = t5_peers.ctranslate2_translator(folder, sources, _BEAM, _TRANSLATION_TOKENS)
    free = on_transformers()
    terms = [max(filter(str.isalpha, text.split()), key=len) for text in free]
    requests = [{"source": source, "keywords": [term]} for source, term in zip(sources, terms, strict=True)]
    load = functools.partial(
        Generator.load,
        _TRANSLATOR,
        method="dba",
        device="cpu",
        verify=False,
        beam=_BEAM,
        max_tokens=_TRANSLATION_TOKENS,
    )
    contestants: dict[str, Contestant[Texts]] = {}
    if float32:
        contestants["Transformers, float32"] = lambda: cpu_time(on_transformers)
        contestants["keystitch, float32"] = _ours(load(precision="float32"), requests)
    contestants |= {
        "CTranslate2, int8": lambda: cpu_time(on_ctranslate2),
        "keystitch, int8": _ours(load(precision="int8"), requests),
        f"keystitch, beam_margin={_MARGIN}, int8": _ours(load(precision="int8", beam_margin=_MARGIN), requests),
    }
    table = {}
    for system, (seconds, written) in race(contestants, turns).items():
        texts = [text or "" for text in written]
        table[system] = {
            "words per CPU second": sum(len(text.split()) for text in texts) / seconds,
            "has the keyword %": 100 * sum(map(str.__contains__, texts, terms)) / len(terms),
            "BLEU against Transformers": sacrebleu.corpus_bleu(texts, [free], force=True).score,
        }
    output.table(f"{len(sources)} sentences", table)
    _print_ratios(
        {system: row["words per CPU second"] for system, row in table.items()}, "float32" if float32 else "int8"
    )


def first_sentence(model: ChatModel = DEFAULT_MODEL, turns: Turns = 3) -> None:
    """Compare the seconds to a first sentence from the command line with those of a minimal Transformers script."""

    def program(*arguments: str) -> Contestant[str]:
        return lambda: wall_time(lambda: subprocess.check_output([sys.executable, *arguments], text=True).strip())

    folder = str(loading.resolve(model).folder)
    flags = [f"--model={folder}", "--precision=auto", *(f"--keyword={word}" for word in _KEYWORDS)]
    contestants = {
        "keystitch": program("-m", "keystitch", "generate", *flags),
        "Transformers": program("-c", _SCRIPT, folder, f"Write one sentence with the words {', '.join(_KEYWORDS)}."),
    }
    outcomes = race(contestants, turns)
    output.table(
        "A first sentence", {name: {"seconds": one.seconds, "text": one.result} for name, one in outcomes.items()}
    )
    output.figures({"seconds_vs_transformers": outcomes["keystitch"].seconds / outcomes["Transformers"].seconds})
