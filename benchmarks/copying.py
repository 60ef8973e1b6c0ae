"""How many texts of each output, and of its references, share a long run of words with One Billion Word."""

import argparse
import gzip
from collections.abc import Iterator
from pathlib import Path

from keystitch.evaluation.systems import read_system

import trained


def runs(text: str, length: int) -> Iterator[tuple[str, ...]]:
    words = text.split()
    return zip(*(words[start:] for start in range(length)), strict=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outputs", nargs="+")
    parser.add_argument("--corpus", type=Path, default=trained.DATA / "news/one-billion-word")
    parser.add_argument("--rows", type=int, help="count only the first so many")
    parser.add_argument("--words", type=int, default=10, help="in a run")
    options = parser.parse_args()
    systems = list(map(read_system, options.outputs))
    texts = {
        system.name: [set(runs(answer.text or "", options.words)) for answer in system.answers[: options.rows]]
        for system in (*systems, systems[0].references())
    }
    wanted, found = {run for own in texts.values() for text in own for run in text}, set()
    for path in options.corpus.iterdir():
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            found |= wanted.intersection(run for line in lines for run in runs(line, options.words))
    for name, own in texts.items():
        print(f"{name}: {100 * sum(not found.isdisjoint(text) for text in own) / len(own):.1f}%")


if __name__ == "__main__":
    main()
