"""The throughput of the pipeline's stages, and how their time and memory grow with their input."""

import contextlib
import gzip
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import psutil
import typer

from benchmarks import data, output
from benchmarks.options import Cache, Corpus, Settings, Turns
from benchmarks.timing import race, wall_time
from keystitch import storage
from keystitch.commands.options import logged
from keystitch.files.lines import read_lines
from keystitch.files.recipes import load_recipe
from keystitch.pipelines import job
from keystitch.pipelines.corpus import find_files
from keystitch.runtime import console, machine

_YAKE_SENTENCES = 3000
_FILE_SENTENCES = 250_000
_TINY = (
    "model={pretrained: null, scratch: {vocabulary_size: 500, layers: 1, width: 32, heads: 2, feed_forward_width: 64}}"
)


def prepare(turns: Turns = 3, corpus: Corpus = data.ONE_BILLION_WORD, settings: Settings = None) -> None:
    """Compare the whole Beam job on every core, writing staged pairs, with a plain loop that only calls yake."""
    import yake

    recipe = load_recipe(None, settings or (), {"corpus": corpus, "method": "staged"})

    def beam_job() -> int:
        with tempfile.TemporaryDirectory() as out:
            return int(job.prepare(recipe, out).manifest["read"])

    with logged():
        lines = (line.text for path in find_files(recipe.corpus) for line in read_lines(path))
        sample, extractor = list(itertools.islice(lines, _YAKE_SENTENCES)), yake.KeywordExtractor(n=1, top=4)
        contestants = {
            "Beam job": lambda: wall_time(beam_job),
            "yake loop": lambda: wall_time(lambda: len([extractor.extract_keywords(text) for text in sample])),
        }
        outcomes = race(contestants, turns)
    table = {
        name: {"sentences": count, "seconds": seconds, "cores": cores, "per_core_second": count / seconds / cores}
        for (name, (seconds, count)), cores in zip(outcomes.items(), (machine.cores(), 1), strict=True)
    }
    ours, theirs = (row["per_core_second"] for row in table.values())
    output.table("Preparing", table)
    output.figures({"prepare_vs_yake_loop": ours / theirs})


def _spliced(corpus: str) -> Iterator[str]:
    """Yield distinct sentences: the first five to nine words of a real one, and the last five to nine of another."""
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
    sentences = map(_with_keywords if with_keywords else str, itertools.islice(_spliced(corpus), count))
    suffix = "jsonl" if with_keywords else "txt"
    for number in itertools.count():
        if not (lines := list(itertools.islice(sentences, _FILE_SENTENCES))):
            return
        storage.write_bytes(str(folder / f"{number:03}.{suffix}.gz"), gzip.compress("\n".join(lines).encode(), 1))


def estimate(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe's name, or a YAML file.")] = "demo",
    settings: Settings = None,
) -> None:
    """Print a recipe's dry run and how long it took, and then the time and the memory of the run itself."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["run", recipe, "--out", f"{folder}/run", *(f"--set={setting}" for setting in settings or ())]
        dry = wall_time(
            lambda: subprocess.run([sys.executable, "-m", "keystitch", *arguments, "--dry-run"], check=True)
        )
        output.table(recipe, {"dry run": {"seconds": dry.seconds}, "run": _measure(*arguments, is_tracked=True)})


def _measure(*arguments: object, is_tracked: bool = False) -> dict[str, float]:
    """Run the `keystitch` program. Memory is the peak sum over all its processes, with shared pages counted once."""
    command = [sys.executable, "-m", "keystitch", *map(str, arguments), f"--set=tracking.enabled={is_tracked}"]

    def watch() -> dict[str, float]:
        program, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
        cpu_seconds: dict[int, float] = {}
        while program.poll() is None:
            memory = 0
            with contextlib.suppress(psutil.Error):
                for process in [program, *program.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        memory += process.memory_full_info().pss
                        cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
            peak = max(peak, memory)
            time.sleep(1)
        if program.returncode:
            sys.exit(f"keystitch {arguments[0]} ended with status {program.returncode}")
        return {"cpu_seconds": sum(cpu_seconds.values()), "peak_gb": peak / 1e9}

    seconds, used = wall_time(watch)
    return {"seconds": seconds, **used}


@dataclass(frozen=True)
class _Stages:
    """Writes each stage's input into `folder`, and measures the stage on it."""

    corpus: str
    folder: Path

    def prepare(self, count: int, *, with_keywords: bool = False) -> dict[str, float]:
        corpus, out = self.folder / f"corpus-{count}", self.folder / f"data-{count}"
        write_corpus(self.corpus, corpus, count, with_keywords=with_keywords)
        shutil.rmtree(out, ignore_errors=True)
        row = _measure(
            "prepare", corpus, "--out", out, "--set=prepare={deduplicate: true, test: 1000, validation: 1000}"
        )
        manifest = storage.read_json(str(out / "manifest.json"))
        console.say(f"{row}, dropped {manifest['dropped']}")
        return row | {"rows": manifest["kept"]}

    def train(self, count: int, name: str, *settings: str) -> dict[str, float]:
        dataset, model = self.folder / f"data-{count}", self.folder / name
        if not (dataset / "manifest.json").exists():
            self.prepare(count, with_keywords=True)  # keywords that are given spare most of the time
        shutil.rmtree(model, ignore_errors=True)
        return _measure("train", "--data", dataset, "--out", model, *(f"--set={setting}" for setting in settings))

    def generate(self, count: int) -> dict[str, float]:
        requests, out = self.folder / f"requests-{count}.jsonl", self.folder / f"output-{count}.jsonl"
        texts = itertools.islice(_spliced(self.corpus), count)
        data.write_jsonl(requests, ({"keywords": text.split()[1:3]} for text in texts))
        out.unlink(missing_ok=True)
        settings = ["--model", self.folder / "tiny", "--engine=ray", "--set=decode={beam: 1, max_tokens: 4}"]
        return _measure("generate", requests, "--out", out, *settings, "--max-error-rate=1") | {"rows": count}


def scale(
    stage: Annotated[Literal["prepare", "train", "generate"], typer.Argument()],
    sentences: Annotated[int, typer.Option(help="The size of the larger corpus.")] = 10_000_000,
    requests: Annotated[int, typer.Option(help="The size of the larger bulk job.")] = 200_000,
    corpus: Corpus = data.ONE_BILLION_WORD,
    cache: Cache = data.CACHE,
) -> None:
    """Measure the time and memory of the `keystitch` program on an input, and on one a tenth as large.

    `train` takes one step of t5-small on the larger corpus, which bounds its time to start.
    """
    stages = _Stages(corpus, Path(cache, "scale"))
    if stage == "train":
        row = stages.train(sentences, "t5-small", "train={max_steps: 1, validation_pairs: 100}")
        output.table(stage, {"t5-small": row})
        return
    if stage == "generate":
        stages.train(sentences, "tiny", _TINY, "train={max_steps: 50, engine: local}")
    measure, size = (stages.prepare, sentences) if stage == "prepare" else (stages.generate, requests)
    table = {f"{count:,}": measure(count) for count in (size // 10, size)}
    small, large = table.values()
    output.table(stage, table | {"growth": {name: large[name] / small[name] for name in small}})
