"""Finding the rows whose texts are nearly the same, and writing them again.

MinHash signatures are cut into bands, and a text is compared only with the first text that shares a band with it. So
the time is linear, even where most texts follow one pattern.
"""

import functools
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from keystitch.files.ledger import Ledger, Text
from keystitch.inference.bulk import planning
from keystitch.inference.bulk.batches import Batches
from keystitch.inference.bulk.catalogue import Catalogue, Column
from keystitch.runtime import console
from keystitch.text import likeness

Mask = NDArray[np.bool_]
Policy = Literal["rewrite", "report", "ignore"]

#: Shorter texts, such as `Free shipping on all orders`, may well be the same.
LEAST_WORDS = 6
#: Two texts that are just alike share two thirds of their words, and then a band with a probability of 0.97.
_BANDS, _BAND_SIZE = 16, 4
_MIXERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)
_ROUNDS, _CHUNK = 2, 256


def _words(text: Text | None) -> list[str]:
    """The first keyword counts as one word that all texts share, since it is usually the product's name."""
    if not text:
        return []
    span = next(iter(text.result.get("spans") or ()), None)
    words = likeness.words(f"{text.text[: span[0]]} _ {text.text[span[1] :]}" if span else text.text)
    return words if len(words) >= LEAST_WORDS else []


class _Signatures:
    def __init__(self, ledger: Ledger, column: str) -> None:
        self._ledger, self._column = ledger, column
        self._bands = np.zeros((_BANDS, len(ledger)), np.uint32)
        self._is_long = np.zeros(len(ledger), bool)
        self.add(np.arange(len(ledger)))

    def _read(self, index: int) -> list[str]:
        return _words(self._ledger[index].texts.get(self._column))

    def add(self, indices: NDArray[np.intp]) -> None:
        for start in range(0, len(indices), _CHUNK):
            chunk = indices[start : start + _CHUNK]
            texts = list(map(self._read, chunk.tolist()))
            hashes = np.array(RMinHash.digests_from_token_sets(texts, _BANDS * _BAND_SIZE, 0), np.uint32)
            self._bands[:, chunk] = (hashes.reshape(-1, _BANDS, _BAND_SIZE) @ _MIXERS).T
            self._is_long[chunk] = list(map(bool, texts))

    def twins(self, suspects: Mask, *last: Mask) -> dict[int, int]:
        """Return a like text from before it, for each suspect that has one. Suspects come late, and `last` later."""
        order = np.argsort(np.sum([suspects, *last], axis=0), kind="stable")
        order = order[self._is_long[order]]
        asked = np.flatnonzero(suspects[order])
        firsts = np.empty((len(asked), _BANDS), np.intp)
        for band, keys in enumerate(self._bands):
            _, first, bucket = np.unique(keys[order], return_index=True, return_inverse=True)
            firsts[:, band] = first[bucket[asked]]
        read, found = functools.lru_cache(4096)(self._read), {}
        for at in np.flatnonzero((firsts < asked[:, None]).any(axis=1)):
            index, others = int(order[asked[at]]), order[np.unique(firsts[at])].tolist()
            alike = (other for other in others if other != index and likeness.are_alike(read(index), read(other)))
            if (twin := next(alike, None)) is not None:
                found[index] = twin
        return found


def _mask(indices: Iterable[int], size: int) -> Mask:
    mask = np.zeros(size, bool)
    mask[list(indices)] = True
    return mask


def _rewrite(catalogue: Catalogue, column: Column, ledger: Ledger, batches: Batches, wanted: Mask) -> list[int]:
    """Return the rows that have got another text. The others keep theirs."""
    for item in catalogue.items(wanted):
        entry = ledger[item.number]
        if (row := catalogue.request(item, entry, column)) and "revise" not in row.fields:
            planning.ask(batches, item, row, entry, column, entry.texts[column.name].text)
    rewritten = []
    for index, result in batches.answers(column.decoding):
        if "text" in result:
            (entry := ledger[index]).texts[column.name].replace(result)
            ledger[index] = entry
            rewritten.append(index)
    return rewritten


def resolve(
    policy: Policy,
    catalogue: Catalogue,
    column: Column,
    ledger: Ledger,
    batches: Batches,
    fresh: Mask,
    to_compare: Mask,
) -> list[int]:
    """Write again those `fresh` texts that are like another row's, and mark what is left among them and `to_compare`.

    Returns the rows that have changed in either way.
    """
    applies = catalogue.has_subjects and column.decoding.is_prompted_in_words and column.decoding.settings.verify
    if policy == "ignore" or not applies or not (suspects := fresh | to_compare).any():
        return []
    signatures, changed = _Signatures(ledger, column.name), set[int]()
    twins, open_rows = signatures.twins(suspects, fresh), fresh
    for _ in range(_ROUNDS if policy == "rewrite" else 0):
        if not (wanted := _mask(twins, len(ledger)) & open_rows).any():
            break
        console.say(f"{column.name}: {wanted.sum():,} near-duplicates to write again")
        changed.update(rewritten := _rewrite(catalogue, column, ledger, batches, wanted))
        signatures.add(np.array(rewritten, np.intp))
        open_rows = _mask(rewritten, len(ledger))
        twins = signatures.twins(suspects, fresh, open_rows)
    for index in np.flatnonzero(to_compare | _mask(twins, len(ledger))).tolist():
        text, twin = (entry := ledger[index]).texts[column.name], ledger[twins[index]].id if index in twins else ""
        if text.twin != twin:
            text.twin = twin
            ledger[index] = entry
            changed.add(index)
    return sorted(changed)
