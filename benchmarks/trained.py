"""The t5-small models that the benchmarks use: trained once by the `compare` recipe, and kept."""

import argparse
from pathlib import Path
from typing import Any

from keystitch.config.methods import Method
from keystitch.config.recipe import Recipe
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.models.decoding import Decoding
from keystitch.pipelines.job import prepare
from keystitch.training.job import train

_ROOT = Path(__file__).resolve().parents[1]
DATA = _ROOT.parent / "shared/data"
REQUESTS = str(DATA / "benchmarks/obw-test.jsonl")
FASTEST: dict[str, Any] = {"precision": "int8", "shortlist": 8192, "beam_margin": 1.5}


def parser(description: str | None, *, caches: bool = True, races: bool = True) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--json", action="store_true", help="end with one line of JSON")
    if races:
        options.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    options.add_argument(
        "--corpus",
        default=str(DATA / "news/one-billion-word"),
        help="One Billion Word's held-out shards 0 to 43",
    )
    if caches:
        options.add_argument("--cache", default=str(_ROOT / ".cache/benchmarks"), help="where data and models are kept")
    options.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the recipe")
    return options


def recipe(options: argparse.Namespace, method: Method) -> Recipe:
    changes = {"corpus": options.corpus, "method": method, "train": {"engine": "local"}}
    return load_recipe("compare", options.set, changes)


def data(options: argparse.Namespace, method: Method) -> Dataset:
    return prepare(recipe(options, method), f"{options.cache}/{method}/data", overwrite=True)


def model(options: argparse.Namespace, method: Method) -> str:
    folder = f"{options.cache}/{method}/model"
    train(recipe(options, method), data(options, method), folder, overwrite=True)
    return folder


def decoding(options: argparse.Namespace, method: Method, changes: dict[str, Any]) -> Decoding:
    settings = recipe(options, method).decode_changes(method) | changes
    return Decoding.choose(model(options, method), method, settings, inherit=False)
