"""A model folder, and what its `keystitch.json` says."""

import contextlib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, cast

from typing_extensions import TypedDict

from keystitch import storage
from keystitch.config.tasks import DEFAULT_TASK
from keystitch.errors import UsageError
from keystitch.storage.cache import cache_folder

FORMAT_VERSION = 1
#: Of a model that has a `chat` frame, which an earlier release would prompt with tags.
CHAT_FORMAT_VERSION = 2
FILE = "keystitch.json"
HISTORY = "history.json"
STARTER, CHAT_STARTER = "starter", "starter-chat"
#: The fingerprints of the starter models in earlier releases. Users' training jobs record them.
FORMER_STARTERS = ("f84d27198c8c5088",)

#: The checksum of a file of this size is kept in the cache for as long as the file is not written to.
_LARGE_BYTES = 1 << 24

STARTER_FOLDER = Path(__file__).parents[1] / STARTER


class TrainedWith(TypedDict, total=False):
    """What a model was shown in training, and so can be asked for."""

    length_hints: bool
    free_order: bool
    source: bool
    instruction: bool


class ChatFrame(TypedDict):
    """A chat template as it was filled in for training: the control tokens and the text around the user's message.

    It is stored because a template may write the day's date.
    """

    opening: list[int | str]
    closing: list[int | str]


class BaseModelName(TypedDict):
    name: str
    revision: str


class DatastoreEntry(TypedDict):
    sentences: int
    bytes: int
    network_fingerprint: str
    """The model's fingerprint without the datastore."""


class ModelDescription(TypedDict):
    """`keystitch.json`."""

    format_version: int
    keystitch_version: NotRequired[str]
    method: str
    task: NotRequired[str]
    data_fingerprint: NotRequired[str]
    parts: dict[str, str]
    """Each part's file or folder."""
    base: NotRequired[BaseModelName]
    """The hub model under an adapter."""
    tags: dict[str, int]
    """Each tag's token."""
    chat: NotRequired[ChatFrame]
    trained_with: NotRequired[TrainedWith]
    decode: NotRequired[dict[str, Any]]
    """The decode settings that its recipe stated."""
    training: NotRequired[dict[str, Any]]
    companions: NotRequired[dict[str, dict[str, Any]]]
    """The training results of the auxiliary networks."""
    datastore: NotRequired[DatastoreEntry]
    fingerprint: NotRequired[str]
    checksums: NotRequired[dict[str, str]]
    """The SHA-256 of each file of the parts, by its path in the folder."""


def read_description(folder: str) -> ModelDescription:
    return storage.read_record(storage.join(folder, FILE), ModelDescription, CHAT_FORMAT_VERSION)


@dataclass(frozen=True)
class Bundle:
    """A model on this machine's disk. A plain Transformers folder is one too, with no method of its own."""

    reference: str
    """How another machine finds the same model: an alias is resolved to its version."""
    folder: Path
    description: ModelDescription = field(default_factory=lambda: cast(ModelDescription, {}))
    """Empty for a plain Transformers model."""

    @property
    def method(self) -> str | None:
        return self.description.get("method")

    @property
    def task(self) -> str:
        return str(self.description.get("task", DEFAULT_TASK))

    def part(self, name: str) -> Path | None:
        if not self.description:
            return self.folder if name == "generator" else None
        relative = self.description["parts"].get(name)
        if relative is not None and not (self.folder / relative).exists():
            raise UsageError(f"{self.reference}: its {name} ({relative}) is missing")
        return self.folder / relative if relative else None

    def checked(self) -> "Bundle":
        """Return this model, unless a file differs from its recorded checksum or from the one that the hub gave."""
        for name, expected in self.description.get("checksums", {}).items():
            if not (file := self.folder / name).exists():
                raise UsageError(f"{self.reference}: is damaged: {file} is missing")
            if _checksum(file) != expected:
                raise UsageError(
                    f"{self.reference}: is damaged: {file} does not match its checksum. Restore the file. "
                    f"If it was changed on purpose, delete its line under `checksums` in {FILE}."
                )
        for blob in map(Path.resolve, self.folder.glob("*.safetensors")):
            # The hub's cache names a large file by its SHA-256.
            if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name) and _checksum(blob) != blob.name:
                raise UsageError(
                    f"{self.reference}: is damaged: {blob} does not match its checksum. "
                    "Delete that file, and it is downloaded again."
                )
        return self

    def names(self) -> list[str]:
        """The files and folders that make up the model, `keystitch.json` last."""
        return [*self.description["parts"].values(), FILE]

    @property
    def fingerprint(self) -> str:
        """As recorded when the model was trained."""
        return self.description.get("fingerprint") or self.weights_fingerprint

    @functools.cached_property
    def weights_fingerprint(self) -> str:
        """Of the files as they are now, which tells when they have been replaced."""
        if not self.description:
            return content_fingerprint([self.folder])
        return content_fingerprint(list(filter(None, map(self.part, sorted(self.description["parts"])))))


def shipped_folder(name: str) -> Path | None:
    """A folder of the user's that is called `starter-chat` is older than the model of that name, and comes first."""
    if name == CHAT_STARTER and not Path(name).exists():
        return STARTER_FOLDER.with_name(CHAT_STARTER)
    return STARTER_FOLDER if name == STARTER else None


def read_history(folder: str) -> list[dict[str, float]]:
    """The loss curve that training left beside a model, if it is still there."""
    path = storage.join(str(shipped_folder(folder) or folder), HISTORY)
    return storage.read_versioned(path, FORMAT_VERSION)["points"] if storage.exists(path) else []


def _checksum(file: Path) -> str:
    if (found := file.stat()).st_size < _LARGE_BYTES:
        return storage.checksum(str(file))
    version = [str(file.resolve()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    kept = cache_folder() / "checksums" / storage.fingerprint(version)
    with contextlib.suppress(OSError):
        return kept.read_text()
    checksum = storage.checksum(str(file))
    with contextlib.suppress(OSError):  # the cache may be read-only
        storage.write_bytes(str(kept), checksum.encode())
    return checksum


def checksums(folder: str, parts: Iterable[str]) -> dict[str, str]:
    """Return the `checksums` of a description, for the named files and folders in `folder`."""
    files = storage.expand(storage.join(folder, part) for part in parts)
    return {file.removeprefix(storage.absolute(folder) + "/"): storage.checksum(file) for file in files}


def content_fingerprint(paths: list[Path]) -> str:
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    decisive = (file for file in files if file.suffix in (".json", ".safetensors"))
    return storage.fingerprint([_checksum(file)[: storage.DIGEST_CHARS] for file in decisive])
