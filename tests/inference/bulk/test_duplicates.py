import random

import numpy as np

from keystitch.files.ledger import Entry, Ledger, Text
from keystitch.inference.bulk.duplicates import _Signatures
from keystitch.text.likeness import are_alike, words


def test_minhash_finds_what_comparing_every_pair_finds():
    draw, texts, ledger = random.Random(0), [], Ledger()
    for number in range(300):
        text = [f"w{draw.randrange(200)}" for _ in range(draw.randint(6, 30))]
        if number % 3 == 2:
            text = draw.choice(texts).split()
            text[draw.randrange(len(text))] = "other"
        texts.append(" ".join(text))
        ledger.append(Entry(texts={"text": Text({"text": texts[-1]})}))
    found = _Signatures(ledger, "text").twins(np.ones(len(texts), bool))
    split = list(map(words, texts))
    expected = {at for at, text in enumerate(split) if any(are_alike(text, other) for other in split[:at])}
    assert found.keys() <= expected and len(found) >= 0.98 * len(expected) >= 95


def test_words_are_the_same_with_and_without_the_shortcut_for_ascii():
    text = "".join(random.Random(0).choices([*map(chr, range(128))], k=2000))
    assert [*words(text), "é"] == words(f"{text} É") and words("防水の帽子 Hat") == [*"防水の帽子", "hat"]
