"""Made-up sentences, and small data sets of them."""

import itertools
import json
import random
from pathlib import Path

import pytest

from keystitch.config.validation import merge
from keystitch.files.recipes import load_recipe
from keystitch.pipelines.job import prepare

SHARED = Path(__file__).parents[3] / "shared"

_WHO = ["The mayor", "A young farmer", "Our neighbour", "The orchestra", "A tired nurse", "The ferry captain"]
_DID = ["opened", "painted", "inspected", "praised", "closed", "repaired", "visited"]
_WHAT = ["the old bridge", "a village school", "the harbour wall", "two wooden boats", "the public library"]
_WHEN = ["on Monday", "after the storm", "before sunrise", "during the festival", "in late March", "last winter"]

TINY = {
    "prepare": {"test": 8, "validation": 8},
    "model": {
        "pretrained": None,
        "dropout": 0,
        "scratch": {"vocabulary_size": 420, "layers": 1, "width": 32, "heads": 2, "feed_forward_width": 64},
    },
    "train": {"engine": "local", "batch_tokens": 256, "max_steps": 6, "epochs": 1000, "warmup_steps": 2},
    "decode": {"beam": 2, "max_tokens": 12, "verify": False},
    "evaluate": {"language_model": None, "bootstrap_samples": 50},
}


def sentences(count):
    everything = [" ".join(parts) + "." for parts in itertools.product(_WHO, _DID, _WHAT, _WHEN)]
    return random.Random(0).sample(everything, count)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def write_jsonl(path, rows):
    return write_lines(path, [json.dumps(row, ensure_ascii=False) for row in rows])


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def tiny_recipe(**changes):
    return load_recipe(None, changes=merge(TINY, changes))


def tiny_data(folder, lines=None, **changes):
    corpus = write_lines(folder / "corpus.txt", lines or sentences(120))
    return prepare(tiny_recipe(corpus=corpus, **changes), str(folder / "data"))


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name
