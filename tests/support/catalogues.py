"""A scripted writer of product texts, and the files that the tests of updates read and change."""

import csv
import json
import random

from support.stand_in import asked_words

WORDS = [
    "light",
    "warm",
    "plain",
    "sturdy",
    "soft",
    "neat",
    "roomy",
    "bright",
    "handy",
    "calm",
    "trim",
    "bold",
    "fine",
    "smart",
    "snug",
    "airy",
]
NOUNS = [
    "walks",
    "trips",
    "mornings",
    "gardens",
    "camps",
    "trains",
    "parks",
    "evenings",
    "markets",
    "beaches",
    "hills",
    "towns",
]


def varied(words, prefix, body):
    """A sentence that depends on the whole call, so that asking differently gives another."""
    draw = random.Random(json.dumps([body.get("messages"), body.get("seed")]))
    first, second, third = draw.sample(WORDS, 3)
    return f"The {' and '.join(words)} is {first}, {second} and {third} for {' and '.join(draw.sample(NOUNS, 2))}."


def asked(server):
    """Return the first keyword of each call since the previous look, sorted."""
    calls, server.calls[:] = list(server.calls), []
    return sorted(words[0] for words in map(asked_words, calls) if words)


def read_csv(path, **dialect):
    with open(path, newline="", encoding=dialect.pop("encoding", "utf-8-sig")) as file:
        return list(csv.DictReader(file, **dialect))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding, errors="replace") as file:
        table = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
        table.writeheader()
        table.writerows(rows)


def change_csv(path, changes, key="id"):
    """`changes` has new cells by the row's `key`, which is one column or several."""
    rows = read_csv(path)
    for row in rows:
        row.update(changes.get(row[key] if isinstance(key, str) else tuple(map(row.get, key)), {}))
    write_csv(path, rows)
