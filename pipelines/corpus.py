"""A corpus: its files, their splits, and the clean sentences in them."""

import fnmatch
import glob
import importlib.util
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError
from keystitch.files.lakes import table_folder
from keystitch.files.records import data_files

MAX_NAMED_PROBLEMS = 20
#: A terminal's colour codes, and characters that are never seen.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\ufeff]")
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|dev|val|valid|validation|test)(?:ing|data|set)?(?![a-z])")


class Sentence(NamedTuple):
    text: str
    keywords: tuple[str, ...] = ()
    """The corpus's own; none means that YAKE picks them."""
    source: str = ""
    notes: str = ""
    """What else its task has read, as a JSON object."""

    def noted(self) -> dict[str, Any]:
        return json.loads(self.notes) if self.notes else {}


@dataclass
class Tally:
    """What was read and not kept, by reason, and where the first broken records are."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def file_name(path: str) -> str:
    """Return the name by which the user knows a corpus file. A Delta table has that of its folder."""
    return storage.name(table_folder(path) or path)


def find_files(inputs: Sequence[str]) -> list[str]:
    def resolve(reference: str) -> str:
        if not reference.startswith("package:"):
            return reference
        package, _, inside = reference.removeprefix("package:").partition("/")
        spec = importlib.util.find_spec(package)
        if spec is None or not spec.submodule_search_locations:
            raise UsageError(f"{reference}: the package {package!r} is not installed. Run `pip install {package}`.")
        return storage.join(spec.submodule_search_locations[0], inside)

    if not inputs:
        raise UsageError("no corpus is named. Give one with --set corpus=PATH.")
    return data_files(map(resolve, inputs))


def named_splits(recipe: Recipe) -> dict[str, str]:
    """The files that are a held-out split as a whole. Folders above the one that the user gave have no say."""
    splits, by_name = {}, TASKS[recipe.task].has_relations
    for pattern in recipe.corpus if by_name or recipe.prepare.test_files else ():
        fixed = itertools.takewhile(lambda part: not glob.has_magic(part), storage.absolute(pattern).split("/"))
        above = "/".join(list(fixed)[:-1])
        for path in find_files([pattern]):
            inside = path.removeprefix(above) if path.startswith(above) else file_name(path)
            names = _SPLIT_IN_NAME.findall(inside.lower()) if by_name else []
            if any(fnmatch.fnmatch(file_name(path), name) for name in recipe.prepare.test_files):
                splits[path] = "test"
            elif names and names[-1] != "train":
                splits[path] = "test" if names[-1] == "test" else "validation"
    if recipe.prepare.test_files and "test" not in splits.values():
        raise UsageError(f"prepare.test_files: no file of the corpus is named {' or '.join(recipe.prepare.test_files)}")
    return splits


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


def clean_lines(text: str) -> str:
    """Clean each line. The line breaks stay, with at most one empty line between two paragraphs."""
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(clean, text.splitlines()))).strip()
