"""Which texts must share a split, so that a held-out text is never trained on.

Texts that are the same to a reader always share one. Texts that have the same input, such as a source, form a group
that shares one too, unless the group is a large part of the corpus.
"""

import hashlib
import html
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import regex
from numpy.typing import NDArray

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.files.dataset import SPLITS

#: Hashes and positions are below this.
HASHES = 1 << 62
#: The least and the most of a series' corpus that is held out for the gates by default.
LEAST_SHARE, MOST_SHARE = 0.02, 0.2
#: More texts are held out than the gates need, since some will be dropped for lack of keywords.
_SPARE = 1.3
_LEDGER_VERSION = b"1"
_ODD = np.uint64(0x9E3779B97F4A7C15)
#: HTML, a Markdown link's address, BBCode, and the marks that would otherwise count as letters.
_MARKUP = regex.compile(
    r"<!--.*?-->|<(style|script)\b.*?</\1>|</?[a-z][\w:-]*(\s[^<>]*)?/?>|\]\([^()]*\)"
    r"|\[/?(b|i|u|url|color|size|list)(=[^\[\]]*)?\]|[™℠ʹ-ʿ]",
    regex.IGNORECASE | regex.DOTALL,
)
_NOT_LETTERS = regex.compile(r"[^\p{L}\p{N}\p{Mc}]+")

Hashes = NDArray[np.int64]


def canonical(text: str) -> str:
    """Return the letters and digits of a text, without case, accents, width, punctuation, spacing or markup."""
    shown = _MARKUP.sub("", html.unescape(text))
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKD", shown).casefold().replace("ı", "i"))


def text_hash(text: str, seed: int) -> int:
    digest = hashlib.blake2b(canonical(text).encode(), digest_size=8, salt=seed.to_bytes(16)).digest()
    return int.from_bytes(digest) % HASHES


def _least(keys: Hashes, values: Hashes) -> Hashes:
    """Return, for each row, the least value among the rows that have its key."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    least = np.full(len(distinct), HASHES)
    np.minimum.at(least, inverse, values)
    return least[inverse]


def positions(texts: Hashes, groups: Hashes) -> Hashes:
    """Give each row a position in a seeded random order. Rows that are linked by a text or a group get the same one.

    A group with too many texts is a category or a constant, and links nothing. Where shared texts chain too many
    groups together, each text stays with just one of its groups.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    distinct, text = np.unique(texts, return_inverse=True)
    group, count = np.unique(groups, return_inverse=True)[1], len(distinct)
    most_texts = max(count // 10, min(count // 3, 50), 1)
    links = np.unique(group * count + text)
    is_small = np.bincount(links // count)[group] <= most_texts
    edges = (text[is_small], count + group[is_small])
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(count + len(texts),) * 2)
    components = connected_components(graph, directed=False)[1][:count]
    first_group = _least(text, np.where(is_small, groups, HASHES))
    own = np.where(first_group < HASHES, first_group, texts)
    linked = np.where(np.bincount(components)[components[text]] <= most_texts, _least(components[text], own), own)
    # The least of several hashes tends to be small. Multiplying by an odd number makes it uniform again.
    return (linked.astype(np.uint64) * _ODD % np.uint64(HASHES)).astype(np.int64)


@dataclass(frozen=True)
class Ledger:
    """The split of every text that a retraining series has ever read. A text never changes its split."""

    path: str
    test_share: float | None
    """The share of new texts to hold out. Unset, enough for `test_rows`."""
    test_rows: int

    def write(self, texts: Hashes, groups: Hashes, splits: Hashes) -> None:
        """Replace the ledger. Each of `splits` is an index into `SPLITS`."""
        columns = ["text", "group", "split"]
        table = pa.table([texts, groups, splits], names=columns).group_by(columns).aggregate([])
        with storage.writing(self.path) as file:
            versioned = table.replace_schema_metadata({"format_version": _LEDGER_VERSION})
            pq.write_table(versioned, file, write_page_checksum=True)

    def _read(self) -> list[Hashes]:
        try:
            with storage.reading(self.path) as file:
                table = pq.ParquetFile(file, page_checksum_verification=True).read()
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{self.path}: cannot be read ({first_line(error)})") from error
        if (table.schema.metadata or {}).get(b"format_version") != _LEDGER_VERSION:
            raise UsageError(f"{self.path}: was written by a later release of keystitch")
        return [table[name].to_numpy() for name in ("text", "group", "split")]

    def place(self, texts: Hashes, groups: Hashes, validation_share: float) -> tuple[Hashes, float]:
        """Record these rows, and return their positions and the share of all positions that is the test split.

        A known text keeps its split, and a new one joins the known texts that it is linked to.
        """
        old_texts, old_groups, old_splits = self._read()
        unknown = np.full(len(texts), len(SPLITS))
        texts, groups = np.concatenate([old_texts, texts]), np.concatenate([old_groups, groups])
        places = positions(texts, groups)
        needed = _SPARE * self.test_rows / max(len(np.unique(places)), 1)
        share = self.test_share or min(max(needed, LEAST_SHARE), MOST_SHARE)
        edges = np.array([0, int(share * HASHES), int(share * HASHES) + int(validation_share * HASHES), HASHES])
        drawn = np.searchsorted(edges, places, side="right") - 1
        splits = _least(texts, np.concatenate([old_splits, unknown]))
        for fallback in (_least(places, splits), drawn):
            splits = np.where(splits < len(SPLITS), splits, fallback)
        self.write(texts, groups, splits)
        places = np.where(splits == drawn, places, edges[splits] + places % np.diff(edges)[splits])
        return places[len(old_texts) :], share
