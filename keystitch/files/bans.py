"""The phrases that a whole job avoids, from `--avoid` and `--avoid-file`."""

import itertools
import re
from collections.abc import Iterable, Iterator

from keystitch import storage
from keystitch.constraints.avoid import MAX_BANS
from keystitch.constraints.fields import as_phrases
from keystitch.errors import RowError, UsageError
from keystitch.files.cells import split_bans
from keystitch.files.lines import read_lines

_FILE_NAME = re.compile(r"(?i)[^\"\[].*\.(txt|[ct]sv|jsonl?|xlsx?|li?st)(\.gz)?")


def _checked(text: str, place: str, *, is_phrase: bool = False) -> tuple[str, ...]:
    try:
        return as_phrases(split_bans(text, is_phrase=is_phrase), "avoid", MAX_BANS)
    except RowError as error:
        raise UsageError(f"{place}: {error}") from None


def _in_value(value: str) -> tuple[str, ...]:
    if _FILE_NAME.fullmatch(value):
        advice = f"Read it with --avoid-file, or ban the name itself with --avoid '[\"{value}\"]'."
        raise UsageError(f"--avoid {value}: this looks like a file. {advice}")
    if not (bans := _checked(value, "--avoid")):
        raise UsageError("--avoid: the value is blank")
    return bans


def _in_file(path: str, encoding: str | None) -> Iterator[str]:
    """A file of one line holds a list. Among several lines, a comma before a space belongs to its phrase."""
    filled = (line for line in read_lines(storage.absolute(path), encoding) if line.text.strip() or line.problem)
    lines = list(itertools.islice(filled, MAX_BANS + 1))
    if not 0 < len(lines) <= MAX_BANS:
        raise UsageError(f"{path}: a file of phrases to avoid has from 1 to {MAX_BANS:,} lines")
    for number, text, problem in lines:
        if problem:
            raise UsageError(f"{path}, line {number}: {problem}")
        if text.strip() not in ("[", "]"):  # around a JSON list with an entry on each line
            yield from _checked(text, f"{path}, line {number}", is_phrase=len(lines) > 1)


def read_bans(values: Iterable[str], files: Iterable[str] = (), encoding: str | None = None) -> list[str]:
    """Return each phrase once. A value may be a list, as a cell may, and a file has a phrase on each line."""
    lists = [*map(_in_value, values), *(_in_file(path, encoding) for path in files)]
    bans = list(dict.fromkeys(itertools.chain.from_iterable(lists)))
    if len(bans) > MAX_BANS:
        raise UsageError(f"there are {len(bans):,} phrases to avoid, and the limit is {MAX_BANS:,}")
    return bans
