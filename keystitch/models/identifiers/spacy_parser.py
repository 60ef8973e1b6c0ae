"""A user's spaCy pipeline as the relation identifier."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.models.bundle import Bundle
from keystitch.text.mentions import Span
from keystitch.text.relations import RelationQuery

PREFIX = "spacy:"
MISSING = "spaCy is not installed; in a clone, `pip install '.[judge]'` gets it"
_CONFIG = "config.cfg"


def _spacy() -> Any:
    try:
        import spacy
    except ImportError:
        raise UsageError(MISSING) from None
    return spacy


class SpacyBundle(Bundle):
    def part(self, name: str) -> Path | None:
        return self.folder if name == "identifier" else None

    @functools.cached_property
    def weights_fingerprint(self) -> str:
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return storage.fingerprint([storage.file_digest(str(file)) for file in files])


def resolve(reference: str) -> SpacyBundle:
    """`spacy:NAME` is a pipeline's folder, or an installed package."""
    name = reference.removeprefix(PREFIX)
    if name and Path(name).expanduser().is_dir():
        folder = Path(name := storage.absolute(name))
    elif name.isidentifier() and _spacy().util.is_package(name):
        folder = _spacy().util.get_package_path(name)
    else:
        raise UsageError(
            f"{reference}: no such folder or installed package. `python -m spacy download` gets a package."
        )
    # A package has its pipeline one level down, and so has a judge.
    if not (configs := [*folder.glob(_CONFIG), *sorted(folder.glob(f"*/{_CONFIG}"))]):
        raise UsageError(f"{reference}: has no {_CONFIG}, so it is not a spaCy pipeline")
    return SpacyBundle(PREFIX + name, configs[0].parent)


class SpacyParser:
    """Its parser commits to one tree, so each probability is 0 or 1."""

    def __init__(self, nlp: Any) -> None:
        self.nlp = nlp
        parsers = [name for name in nlp.pipe_names if "token.dep" in nlp.get_pipe_meta(name).assigns]
        self.labels = frozenset(label for name in parsers for label in nlp.pipe_labels.get(name, ())) - {"ROOT"}
        if not self.labels:
            raise UsageError(
                f"the spaCy pipeline has no trained parser among: {', '.join(nlp.pipe_names) or 'nothing'}"
            )
        self._later = nlp.pipe_names[nlp.pipe_names.index(parsers[-1]) + 1 :]

    @classmethod
    def load(cls, bundle: SpacyBundle) -> "SpacyParser":
        name = bundle.reference.removeprefix(PREFIX)  # a package is loaded by name, since it may bring components
        try:
            return cls(_spacy().load(name if name.isidentifier() else bundle.folder))
        except (OSError, ValueError) as error:
            raise UsageError(f"{bundle.reference}: cannot be loaded ({first_line(error)})") from error

    def score(self, queries: Sequence[RelationQuery]) -> list[tuple[float, float]]:
        """Of a span of several words, any one counts."""
        texts = list(dict.fromkeys(query.text for query in queries))
        docs = dict(zip(texts, self.nlp.pipe(texts, disable=self._later), strict=True))

        def answer(text: str, head: Span, label: str, dependent: Span) -> tuple[float, float]:
            heads, dependents = (docs[text].char_span(*span, alignment_mode="expand") for span in (head, dependent))
            found = [word.dep_ for word in dependents if word.head != word and heads.start <= word.head.i < heads.end]
            return float(bool(found)), float(label in found)

        return [answer(*query) for query in queries]
