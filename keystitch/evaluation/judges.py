"""The parsers behind UC and LC. Each is another library's, so that none has guided the text that it judges."""

import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.evaluation.metrics import Skipped
from keystitch.files import dataset
from keystitch.files.dataset import Dataset
from keystitch.models.identifiers.spacy_parser import MISSING
from keystitch.runtime import console
from keystitch.storage import claims
from keystitch.text.relations import ROOT, Graph, Triple

FORMAT_VERSION = 1
#: Each text's arcs, by their words.
Parse = Callable[[Sequence[str]], list[set[Triple]]]

_SCORES, _PIPELINE = "scores.json", "pipeline"
_BATCH_SENTENCES = 24


def _spacy() -> Any:
    try:
        import spacy
    except ImportError:
        raise Skipped(MISSING) from None
    return spacy


def _examples(nlp: Any, graphs: Sequence[Graph]) -> Iterator[Any]:
    from spacy.tokens import Doc
    from spacy.training import Example

    for text, arcs, _ in graphs:
        places = {arc.dependent: place for place, arc in enumerate(arcs)}
        plain = {
            "words": [text[slice(*arc.dependent)] for arc in arcs],
            "spaces": [text[arc.dependent[1] :].startswith(" ") for arc in arcs],
        }
        heads = [places.get(arc.head, place) for place, arc in enumerate(arcs)]
        labels = ["ROOT" if arc.head == ROOT else arc.label for arc in arcs]
        yield Example(Doc(nlp.vocab, **plain), Doc(nlp.vocab, **plain, heads=heads, deps=labels))


def _attachment(nlp: Any, examples: Sequence[Any]) -> dict[str, float]:
    parsed = nlp.pipe(example.predicted for example in examples)
    pairs = [
        pair for doc, example in zip(parsed, examples, strict=True) for pair in zip(doc, example.reference, strict=True)
    ]
    attached = [found.dep_ == wanted.dep_ for found, wanted in pairs if found.head.i == wanted.head.i]
    return {"uas": 100 * len(attached) / len(pairs), "las": 100 * sum(attached) / len(pairs)} if pairs else {}


def train(data: Dataset, out: str, epochs: int) -> dict[str, float]:
    """Train spaCy's parser on a data set's treebank, unless that is done. Returns its scores on the test split."""
    spacy = _spacy()
    job = {"stage": "judge", "data": data.manifest["fingerprint"], "epochs": epochs}
    claims.claim(out, job, overwrite=True, owned=(_SCORES, _PIPELINE))
    if storage.exists(storage.join(out, _SCORES)):
        console.skipped("judge")
        return dict(storage.read_versioned(storage.join(out, _SCORES), FORMAT_VERSION)["test"])
    spacy.util.fix_random_seed(0)
    try:
        nlp = spacy.blank(data.manifest["settings"]["prepare"]["language"])
    except ImportError:
        nlp = spacy.blank("xx")
    nlp.add_pipe("parser", config={"min_action_freq": 1})

    def read(split: str) -> list[Any]:
        graphs = (graph for group in data.row_groups(split, "graph_shards") for graph in dataset.read_graphs(group))
        return list(_examples(nlp, [graph for graph in graphs if not graph.is_prefix]))

    with console.progress("judge") as advance:
        examples, draws = read("train"), random.Random(0)
        optimizer = nlp.initialize(lambda: examples)
        for epoch in range(epochs):
            draws.shuffle(examples)
            for start in range(0, len(examples), _BATCH_SENTENCES):
                done = (epoch + start / len(examples)) / epochs
                optimizer.learn_rate = 3e-3 * (1 - done)
                nlp.update(examples[start : start + _BATCH_SENTENCES], sgd=optimizer, drop=0.1)
                advance(done, f"epoch {epoch + 1}")
    scores = _attachment(nlp, read("test"))
    with tempfile.TemporaryDirectory() as scratch:
        nlp.to_disk(scratch)
        storage.copy(scratch, storage.join(out, _PIPELINE))
    storage.write_json(storage.join(out, _SCORES), {"format_version": FORMAT_VERSION, "test": scores})
    return scores


def _stanza(language: str) -> Parse:
    try:
        import stanza

        nlp = stanza.Pipeline(language, processors="tokenize,mwt,pos,lemma,depparse", verbose=False)
    except Exception as error:  # it is missing, or its models cannot be fetched
        raise Skipped(f"Stanza cannot be loaded ({first_line(error)})") from error
    return lambda texts: [
        {
            (head.text, label, word.text)
            for sentence in nlp(text).sentences
            for head, label, word in sentence.dependencies
        }
        for text in texts
    ]


def load(name: str | None) -> Parse:
    if name is None:
        raise Skipped("no judge is chosen; --judge names one")
    if name.startswith("stanza:"):
        return _stanza(name.removeprefix("stanza:"))
    spacy, folder = _spacy(), storage.absolute(name)
    folder = storage.join(folder, _PIPELINE) if storage.exists(storage.join(folder, _SCORES)) else folder
    if not storage.exists(storage.join(folder, "config.cfg")):
        raise UsageError(f"{name}: not a spaCy folder. `keystitch run` leaves one in its output, as `judge`.")
    with tempfile.TemporaryDirectory() as scratch:
        storage.copy(folder, scratch)
        nlp = spacy.load(scratch)
    return lambda texts: [{(word.head.text, word.dep_, word.text) for word in doc} for doc in nlp.pipe(texts)]
