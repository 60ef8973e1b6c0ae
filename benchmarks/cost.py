"""Rows per CPU second of `guided`, against prompting the same model on other engines, and against bare products."""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from keystitch import Generator
from keystitch.inference.engines.local import LocalEngine
from keystitch.models.decoding import DEFAULT_MODEL, Decoding
from keystitch.requests.request import Request, parse_request

from engines import Engines, split_prompts
from guided import SETS, measure, read_rows
from timing import report, timed

_PRODUCT_ROWS = 256


def _bare_products(generator: Generator, requests: Sequence[Request], texts: Sequence[str]) -> float:
    """Seconds that our linear layers alone would take, in full batches, to read these prompts and write these texts."""
    engine = cast(LocalEngine, generator._engine)
    scheduler, prompter = engine.scheduler, engine.model.prompter
    assert prompter
    shared, rests = split_prompts(prompter, requests)
    written = sum(len(prompter.vocabulary.encode(text)) + 1 for text in texts)
    decoder: Any = scheduler.decoder
    stack = decoder.network.decoder
    hidden = torch.randn(_PRODUCT_ROWS, decoder.network.output_weight.shape[1])
    mixed = torch.randn(_PRODUCT_ROWS, stack.heads * stack.head_size)
    wide = stack.activation(stack.layers[0].feed_forward.into(hidden))
    started = time.process_time()
    for layer in stack.layers:
        for block, rows in ((layer.attention, mixed), (layer.feed_forward, wide)):
            block.into(hidden), block.out(rows)
    body = time.process_time() - started
    head = timed(lambda: scheduler.head.project(hidden), time.process_time)()[0]
    return (body * (len(shared) + sum(map(len, rests)) + written) + head * written) / _PRODUCT_ROWS


def _race(generator: Generator, engines: Engines, name: str, count: int, *, as_json: bool) -> None:
    rows = read_rows(name, "even", count)
    requests, limit = [parse_request(row, 0) for row in rows], SETS[name].peer_tokens

    def run(work: Callable[[], list[Any]]) -> tuple[float, list[Any]]:
        return timed(work, time.process_time)()

    outcomes = {"Transformers, greedy": (greedy := run(lambda: engines.transformers(requests, limit)))}
    outcomes["guided"] = run(lambda: [row["text"] for row in generator.generate(rows)])
    seconds, texts = run(lambda: engines.transformers(requests, limit, greedy[1]))
    outcomes["Transformers, retries"] = greedy[0] + seconds, texts
    outcomes["CTranslate2 int8, greedy"] = run(lambda: engines.ctranslate2(requests, limit))
    outcomes["bare products"] = _bare_products(generator, requests, greedy[1]), greedy[1]
    table = {}
    for system, (seconds, texts) in outcomes.items():
        measures = measure(requests, [{"text": text} for text in texts])
        table[f"{name}: {system}"] = {"cpu_seconds_a_row": seconds / len(rows)} | {
            key: measures[key].value() for key in ("satisfied %", "BLEU", "words") if system != "bare products"
        }
    ours = outcomes.pop("guided")[0]
    report(table, {f"guided / {system}": seconds / ours for system, (seconds, _) in outcomes.items()}, as_json=as_json)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=64, help="of each set")
    parser.add_argument("--json", action="store_true", help="end each set with one line of JSON")
    options = parser.parse_args()
    torch.set_num_threads(1)
    decoding = Decoding.choose(options.model, "guided", {})
    generator = Generator(decoding, "cpu")
    prompter = cast(LocalEngine, generator._engine).model.prompter
    assert prompter
    engines = Engines(prompter, str(decoding.bundle.folder))
    for name in ("commongen-dev", "e2e-dev"):
        _race(generator, engines, name, options.rows, as_json=options.json)


if __name__ == "__main__":
    main()
