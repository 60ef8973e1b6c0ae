"""Time and memory of each stage as its input grows tenfold. Every figure is of the `keystitch` program itself."""

import argparse
import contextlib
import gzip
import itertools
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from keystitch import storage
from keystitch.files.lines import read_lines
from keystitch.pipelines.corpus import find_files
from keystitch.runtime import console

import trained
from timing import report

_FILE_SENTENCES = 250_000
_TINY = (
    "model={pretrained: null, scratch: {vocabulary_size: 500, layers: 1, width: 32, heads: 2, feed_forward_width: 64}}"
)


def spliced(corpus: str) -> Iterator[str]:
    """Distinct sentences: the first five to nine words of one real sentence, and the last five to nine of another."""
    draws = random.Random(0)
    sentences = [
        words for path in find_files([corpus]) for line in read_lines(path) if len(words := line.text.split()) > 9
    ]
    heads = list(dict.fromkeys(" ".join(words[: draws.randint(5, 9)]) for words in sentences))
    tails = list(dict.fromkeys(" ".join(words[-draws.randint(5, 9) :]) for words in sentences))
    for shift in itertools.count(1):
        for index, head in enumerate(heads):
            yield f"{head} {tails[(index + shift) % len(tails)]}"


def _with_keywords(text: str) -> str:
    words = text.split()
    return json.dumps({"text": text, "keywords": [max(half, key=len) for half in (words[:5], words[5:])]})


def write_corpus(corpus: str, folder: Path, count: int, *, with_keywords: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    sentences = map(_with_keywords if with_keywords else str, itertools.islice(spliced(corpus), count))
    suffix = "jsonl" if with_keywords else "txt"
    for number in itertools.count():
        if not (lines := list(itertools.islice(sentences, _FILE_SENTENCES))):
            return
        storage.write_bytes(str(folder / f"{number:03}.{suffix}.gz"), gzip.compress("\n".join(lines).encode(), 1))


def measure(*arguments: object) -> dict[str, float]:
    """Memory is the sum over all the program's processes, with each shared page counted once."""
    started, peak = time.perf_counter(), 0
    processor: dict[int, float] = {}
    command = [sys.executable, "-m", "keystitch", *map(str, arguments), "--set=tracking.enabled=false"]
    program = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while program.poll() is None:
        memory = 0
        with contextlib.suppress(psutil.Error):
            for process in [program, *program.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    memory += process.memory_full_info().pss
                    processor[process.pid] = sum(process.cpu_times()[:2])
        peak = max(peak, memory)
        time.sleep(1)
    if program.returncode:
        sys.exit(f"keystitch {arguments[0]} ended with status {program.returncode}")
    return {"seconds": time.perf_counter() - started, "cpu_seconds": sum(processor.values()), "peak_gb": peak / 1e9}


def prepare(options: argparse.Namespace, count: int, *, with_keywords: bool = False) -> dict[str, float]:
    corpus, data = options.cache / f"corpus-{count}", options.cache / f"data-{count}"
    write_corpus(options.corpus, corpus, count, with_keywords=with_keywords)
    shutil.rmtree(data, ignore_errors=True)
    row = measure("prepare", corpus, "--out", data, "--set=prepare={deduplicate: true, test: 1000, validation: 1000}")
    manifest = storage.read_json(str(data / "manifest.json"))
    console.say(f"{row}, dropped {manifest['dropped']}")
    return row | {"rows": manifest["kept"]}


def train(options: argparse.Namespace, name: str, *settings: str) -> dict[str, float]:
    data, model = options.cache / f"data-{options.sentences}", options.cache / name
    if not (data / "manifest.json").exists():  # keywords that are given spare most of the time
        prepare(options, options.sentences, with_keywords=True)
    shutil.rmtree(model, ignore_errors=True)
    return measure("train", "--data", data, "--out", model, *(f"--set={setting}" for setting in settings))


def generate(options: argparse.Namespace, count: int) -> dict[str, float]:
    requests, out = options.cache / f"requests-{count}.jsonl", options.cache / f"output-{count}.jsonl"
    lines = (json.dumps({"keywords": text.split()[1:3]}) for text in itertools.islice(spliced(options.corpus), count))
    storage.write_bytes(str(requests), "\n".join(lines).encode())
    out.unlink(missing_ok=True)
    settings = ["--model", options.cache / "tiny", "--engine=ray", "--set=decode={beam: 1, max_tokens: 4}"]
    return measure("generate", requests, "--out", out, *settings, "--max-error-rate=1") | {"rows": count}


def main() -> None:
    parser = trained.parser(__doc__, races=False)
    parser.add_argument("stage", choices=["prepare", "train", "generate"])
    parser.add_argument("--sentences", type=int, default=10_000_000, help="in the larger corpus")
    parser.add_argument("--requests", type=int, default=200_000, help="in the larger bulk job")
    options = parser.parse_args()
    options.cache = Path(options.cache, "scale")
    if options.stage == "train":  # one step, so that the whole run is a bound on the time to start
        rows = {"t5-small": train(options, "t5-small", "train={max_steps: 1, validation_pairs: 100}", *options.set)}
        report(rows, {"train_start_seconds": rows["t5-small"]["seconds"]}, as_json=options.json)
        return
    if options.stage == "generate":
        train(options, "tiny", _TINY, "train={max_steps: 50, engine: local}")
    stage, size = (prepare, options.sentences) if options.stage == "prepare" else (generate, options.requests)
    rows = {f"{count:,}": stage(options, count) for count in (size // 10, size)}
    small, large = rows.values()
    ratios = {f"{options.stage}_{name}_growth": large[name] / small[name] for name in small if name != "rows"}
    report(rows, ratios, as_json=options.json)


if __name__ == "__main__":
    main()
