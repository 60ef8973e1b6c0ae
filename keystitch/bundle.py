"""Model folders, and the references that lead to one."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError, first_line

FORMAT_VERSION = 1
FILE = "keystitch.json"
HISTORY = "history.json"
STARTER = "starter"
#: The fingerprints of the starter models in earlier releases. Users' training jobs record them.
FORMER_STARTERS = ("f84d27198c8c5088",)

_STARTER_FOLDER = Path(__file__).parent / STARTER
_HUB_FILES = ["*.json", "*.safetensors", "*.model", "merges.txt"]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "keystitch"
    return Path(os.environ.get("KEYSTITCH_CACHE") or default)


@dataclass(frozen=True)
class Bundle:
    """A model on this machine's disk. A plain Transformers folder is one too, with no method of its own."""

    reference: str
    """How another machine finds the same model: an alias is resolved to its version."""
    folder: Path
    description: dict[str, Any]
    """The content of `keystitch.json`; empty for a plain Transformers model."""

    @property
    def method(self) -> str | None:
        return self.description.get("method")

    @property
    def task(self) -> str:
        return str(self.description.get("task", "keywords"))

    def part(self, name: str) -> Path | None:
        if not self.description:
            return self.folder if name == "generator" else None
        relative = self.description["parts"].get(name)
        if relative is not None and not (self.folder / relative).exists():
            raise UsageError(f"{self.reference}: its {name} ({relative}) is missing")
        return self.folder / relative if relative else None

    def names(self) -> list[str]:
        """The files and folders that make up the model, `keystitch.json` last."""
        return [*self.description["parts"].values(), FILE]

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.description.get("fingerprint") or content_fingerprint([self.folder])


def read_history(folder: str) -> list[dict[str, float]]:
    """The loss curve that training left beside a model, if it is still there."""
    path = storage.join(str(_STARTER_FOLDER) if folder == STARTER else folder, HISTORY)
    return storage.read_versioned(path, FORMAT_VERSION)["points"] if storage.exists(path) else []


def content_fingerprint(paths: list[Path]) -> str:
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    return storage.fingerprint(
        [storage.file_digest(str(file)) for file in files if file.suffix in (".json", ".safetensors")]
    )


def download_from_hub(name: str, revision: str | None = None) -> Path:
    """Weights only ever come as safetensors, and code never."""
    from huggingface_hub import snapshot_download

    fetch = functools.partial(
        snapshot_download, name, revision=revision, allow_patterns=_HUB_FILES, ignore_patterns=["onnx/*", "coreml/*"]
    )
    try:
        folder = Path(fetch(local_files_only=True))
        if (folder / FILE).exists() or {"config.json", "tokenizer.json", "model.safetensors"} <= set(
            os.listdir(folder)
        ):
            return folder
    except (OSError, ValueError):
        pass
    try:
        return Path(fetch())
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UsageError(f"{name}: no such folder, and the model hub did not give it ({first_line(error)})") from error


@contextlib.contextmanager
def caching(folder: Path) -> Iterator[Path | None]:
    """A folder to fill, which then becomes `folder` in one step; None if `folder` is there already."""
    if folder.exists():
        yield None
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        yield partial
        with contextlib.suppress(OSError):  # another worker was first
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _download_from_storage(uri: str) -> Path:
    marker = next((name for name in (FILE, "config.json") if storage.exists(storage.join(uri, name))), None)
    if marker is None and storage.exists(storage.join(uri, "model", FILE)):  # the output of `keystitch run`
        return _download_from_storage(storage.join(uri, "model"))
    if marker is None:
        raise UsageError(f"{uri}: no {FILE} or config.json, so it is not a model")
    if marker == FILE:
        names = [*storage.read_versioned(storage.join(uri, FILE), FORMAT_VERSION)["parts"].values(), FILE]
    else:
        names = [name for name in storage.children(uri) if name.endswith((".json", ".safetensors", ".model", ".txt"))]
    stamps = [storage.file_digest(storage.join(uri, name)) for name in ([FILE] if marker == FILE else names)]
    folder = cache_folder() / "models" / storage.fingerprint([uri, stamps])
    with caching(folder) as partial:
        for name in names if partial else []:
            storage.copy(storage.join(uri, name), f"{partial}/{storage.name(name)}")
    return folder


def resolve(reference: storage.Location | None) -> Bundle:
    """The model at a folder, hub name, URI or `models:/name@alias`. Without one, the starter model."""
    name = os.fspath(reference or STARTER)
    if name.startswith("models:/"):
        from keystitch.registry import download_version

        name, folder = download_version(name)
    elif name == STARTER:
        folder = _STARTER_FOLDER
    elif not storage.is_local(storage.absolute(name)):
        folder = _download_from_storage(name)
    elif os.path.exists(storage.absolute(name)):
        name = storage.absolute(name)
        folder = Path(name)
    elif name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise UsageError(f"{name}: no such folder")
    else:
        folder = download_from_hub(name)
    if (folder / FILE).exists():
        description = storage.read_versioned(str(folder / FILE), FORMAT_VERSION)
        if missing := {"method", "parts", "tags"} - description.keys():
            raise UsageError(f"{folder / FILE}: {min(missing)!r} is missing")
        return Bundle(name, folder, description)
    if (folder / "config.json").exists():
        return Bundle(name, folder, {})
    if (folder / "model" / FILE).exists():  # the output of `keystitch run`
        return resolve(folder / "model")
    raise UsageError(f"{name}: no {FILE} or config.json, so it is not a model, or its training has not finished")
