"""`guided` against prompting, retrying and llguidance's mask, with the same model, prompt and examples."""

import argparse
import functools
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from keystitch import Generator, storage
from keystitch.evaluation import metrics, scoring
from keystitch.evaluation.metrics import Measure
from keystitch.evaluation.systems import Answer
from keystitch.files.recipes import load_recipe
from keystitch.models.decoding import DEFAULT_MODEL, Decoding
from keystitch.requests.request import Request, parse_request
from keystitch.text import sentences

import trained
from chat_peers import ChatPeers, is_satisfied
from facts import dropped_and_added
from judging import read_requests


class Benchmark(NamedTuple):
    rows: int
    peer_tokens: int
    grammar_chars: int | None = None
    left_out: tuple[str, ...] = ()


SETS = {
    "commongen-dev": Benchmark(200, 96, 120),
    "e2e-dev": Benchmark(200, 128, 300),
    "commongen-hard": Benchmark(20, 400, left_out=("llguidance",)),  # its grammars filled 21 GB of memory
    "ifeval-lexical": Benchmark(28, 768),
}
SYSTEMS = ("prompt", "retry", "llguidance", "guided")
_SAMPLES = 1000
#: The settings that the peers have too.
_SHARED = ("precision", "system", "examples")

#: A text, any further candidates, and the CPU seconds that it took.
Result = dict[str, Any]


def decode_changes(settings: Sequence[str]) -> dict[str, Any]:
    """What `--set` arguments state of `decode`."""
    return load_recipe(None, settings).decode.model_dump(mode="json", exclude_unset=True)


class Runner:
    """Each row's result is kept, so that a run can be resumed, or shared among processes."""

    def __init__(self, options: argparse.Namespace) -> None:
        changes = decode_changes(options.set)
        self.decoding, self.folder = Decoding.choose(options.model, "guided", changes), Path(options.cache)
        self.changes = changes

    @functools.cached_property
    def generator(self) -> Generator:
        return Generator(self.decoding, "cpu")

    def _generate(self, name: str, system: str, rows: Sequence[dict[str, Any]]) -> list[Result]:
        requests = [parse_request(row, 0) for row in rows]
        first = self.results(name, "prompt", rows) if system == "retry" else []
        peers = ChatPeers(
            self.generator, str(self.decoding.bundle.folder), SETS[name].peer_tokens, SETS[name].grammar_chars
        )
        started = time.process_time()
        if system == "guided":
            results = [{key: row.get(key) for key in ("text", "candidates")} for row in self.generator.generate(rows)]
        elif system == "retry":
            results = [{"text": text} for text in peers.retry(requests, [one["text"] for one in first])]
        else:
            results = [{"text": text} for text in getattr(peers, system)(requests)]
        seconds = (time.process_time() - started + sum(one["seconds"] for one in first)) / len(rows)
        return [result | {"seconds": seconds} for result in results]

    def results(self, name: str, system: str, rows: Sequence[dict[str, Any]]) -> list[Result]:
        relevant = {key: value for key, value in self.changes.items() if system == "guided" or key in _SHARED}
        path = self.folder / f"{name}-{system}-{storage.fingerprint([self.decoding.bundle.reference, relevant])}.json"
        known = storage.read_json(str(path)) if path.exists() else {}
        if missing := [row for row in rows if row["id"] not in known]:
            known.update(zip((row["id"] for row in missing), self._generate(name, system, missing), strict=True))
            storage.write_json(str(path), known)
        return [known[row["id"]] for row in rows]


def timed(model: str, rows: Sequence[dict[str, Any]], settings: Sequence[str] = (), **changes: Any) -> list[Result]:
    """A model's texts by its own default method, under `--set` arguments. Loading it is not timed."""
    changes |= decode_changes(settings)
    generator = Generator.load(model, device="cpu", **changes)
    started = time.process_time()
    answers = generator.generate(rows)
    seconds = (time.process_time() - started) / len(rows)
    return [{"text": answer["text"], "seconds": seconds} for answer in answers]


def show(requests: Sequence[Request], by_system: dict[str, list[Result]]) -> None:
    for index, request in enumerate(requests):
        print(request.describe()[:200])
        for system, results in by_system.items():
            print(f"  {system:<11}{json.dumps(results[index]['text'], ensure_ascii=False)}")


def measure(requests: Sequence[Request], results: Sequence[Result]) -> dict[str, Measure]:
    rows = [(request, result["text"] or "") for request, result in zip(requests, results, strict=True)]
    lowered = [
        Answer(
            "", Request("", (), references=tuple(map(str.lower, request.references))), text.lower(), [], None, result
        )
        for (request, text), result in zip(rows, results, strict=True)
    ]
    measures = {
        "satisfied %": metrics.ratio([(is_satisfied(*row), 1) for row in rows]),
        # An ending that the request dictates is not the system's choice.
        "sentence end %": metrics.ratio(
            [
                (sentences.ends_sentence(text) or bool(one.ends_with and text.endswith(one.ends_with)), 1)
                for one, text in rows
            ]
        ),
        "words": metrics.ratio([(len(text.split()), 1) for _, text in rows], 1),
    }
    if requests[0].references:
        measures["BLEU"] = metrics.bleu(lowered, 4)
    if requests[0].source:
        counts = [dropped_and_added(request.source or "", text) for request, text in rows]
        measures["facts dropped %"] = metrics.ratio([(dropped, whole) for dropped, _, whole in counts])
        measures["facts added %"] = metrics.ratio([(added, whole) for _, added, whole in counts])
    if results[0].get("candidates"):
        measures["self-BLEU"] = metrics.self_bleu(lowered)
    return measures


def interval(samples: Any) -> str:
    return "[{:.1f}, {:.1f}]".format(*scoring.interval(samples))


def report(name: str, requests: Sequence[Request], by_system: dict[str, list[Result]]) -> None:
    print(f"\n{name}, {len(requests)} rows; 95% bootstrap intervals")
    if requests[0].source:
        by_system = by_system | {"references": [{"text": one.references[0], "seconds": 0} for one in requests]}
    bleus: dict[str, Any] = {}
    for system, results in by_system.items():
        measures = measure(requests, results)
        if system == "references":
            del measures["BLEU"]
        samples = {key: scoring.resample(one, _SAMPLES) for key, one in measures.items()}
        cells = [f"{key} {one.value():.1f} {interval(samples[key])}" for key, one in measures.items()]
        print(f"  {system:<11}{'; '.join(cells)}; CPU s a row {np.mean([one['seconds'] for one in results]):.2f}")
        bleus |= {system: samples["BLEU"]} if "BLEU" in samples else {}
    for system in bleus.keys() - {"guided"} if "guided" in bleus else ():
        print(f"  BLEU, guided less {system}: {interval(bleus['guided'] - bleus[system])}")


def read_rows(name: str, split: str, most: int) -> list[dict[str, Any]]:
    """Spread evenly over the even rows, or the odd ones."""
    rows = read_requests(str(trained.DATA / f"benchmarks/{name}.jsonl"))[split == "odd" :: 2]
    count = min(most, len(rows))
    return [rows[index * len(rows) // count] for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, help="of each set, spread evenly over the split")
    parser.add_argument("--set", action="append", default=[], metavar="decode.KEY=VALUE")
    parser.add_argument("--cache", default=".cache/benchmarks/guided", help="delete it after a change to the code")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    runner = Runner(options)
    for name in options.sets:
        rows = read_rows(name, options.split, options.rows or SETS[name].rows)
        systems = [system for system in options.systems if system not in SETS[name].left_out]
        by_system = {system: runner.results(name, system, rows) for system in systems}
        requests = [parse_request(row, 0) for row in rows]
        if options.show:
            show(requests, by_system)
        report(name, requests, by_system)


if __name__ == "__main__":
    main()
