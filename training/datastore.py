"""Giving a trained model the datastore that its recipe asks for. A change to that trains nothing."""

import itertools
from collections.abc import Iterator

from keystitch import storage
from keystitch.config.methods import METHODS
from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError
from keystitch.files import dataset
from keystitch.files.dataset import Dataset
from keystitch.models import bundle, datastore, loading
from keystitch.models.vocabulary import Vocabulary
from keystitch.text.pairs import EOS


def wanted_sentences(recipe: Recipe, data: Dataset) -> int:
    """In a comparison, the methods that have no use for a datastore go without."""
    most = recipe.model.datastore_sentences
    if most and not METHODS[recipe.method].retrieves and not recipe.compare:
        raise UsageError(f"model.datastore_sentences: {recipe.method} has no use for a datastore. single-pass has.")
    if most and data.manifest["with_source"]:
        raise UsageError("model.datastore_sentences: this corpus has sources, and a text would get other rows' facts")
    return min(most, data.manifest["splits"]["train"]["pairs"]) if METHODS[recipe.method].retrieves else 0


def _encoded(data: Dataset, vocabulary: Vocabulary, count: int) -> Iterator[list[list[int]]]:
    """Shards are in random order, so the first sentences are a fair sample."""
    targets = (pair.target for group in data.row_groups("train") for pair in dataset.read_pairs(group))
    texts = ("".join(piece.text for piece in target) for target in itertools.islice(targets, count))
    while batch := list(itertools.islice(texts, dataset.GROUP_PAIRS)):
        yield vocabulary.encode_all(batch)


def _remove(out: str, description: bundle.ModelDescription) -> None:
    if former := description.pop("datastore", None):
        description["fingerprint"] = former["network_fingerprint"]
        del description["parts"][datastore.PART]
        description.get("checksums", {}).pop(datastore.FILE, None)
        storage.write_json(storage.join(out, bundle.FILE), description)
        storage.remove(storage.join(out, datastore.FILE))


def update(out: str, data: Dataset, sentences: int) -> None:
    """`keystitch.json` never names a file that is missing or stale, wherever this is cut off."""
    description, path = bundle.read_description(out), storage.join(out, datastore.FILE)
    kept, checksum = description.get("datastore"), description.get("checksums", {}).get(datastore.FILE)
    if kept and kept["sentences"] == sentences and not storage.damage(path, kept["bytes"], checksum):
        return
    _remove(out, description)
    if not sentences:
        return
    from keystitch.models import networks  # imports torch

    tags, network = description["tags"], description["fingerprint"]
    vocabulary = Vocabulary(networks.tokenizer_json(networks.weights_folder(loading.resolve(out))), tags)
    content = datastore.serialise(_encoded(data, vocabulary, sentences), tags[EOS.kind])
    storage.write_bytes(path, content)
    description["parts"][datastore.PART] = datastore.FILE
    description["checksums"] = description.get("checksums", {}) | bundle.checksums(out, [datastore.FILE])
    description["datastore"] = {"sentences": sentences, "bytes": len(content), "network_fingerprint": network}
    description["fingerprint"] = storage.fingerprint([network, storage.file_digest(path)])
    storage.write_json(storage.join(out, bundle.FILE), description)
