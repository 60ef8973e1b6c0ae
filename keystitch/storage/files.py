"""Files behind a local path or an object-store URI. Every write is atomic."""

import contextlib
import errno
import glob
import hashlib
import importlib
import io
import json
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import IO, Any, cast

import fsspec
from fsspec import AbstractFileSystem

from keystitch.errors import UsageError, first_line
from keystitch.storage import fences, threads

Location = str | os.PathLike[str]

_ANSWER_SECONDS = 20
#: Read ahead from an object store. The default is 50 MB, which is some 40 row groups.
_BLOCK_BYTES = 1 << 20
_S3 = ("s3", "s3a")
_reached: set[tuple[str, ...]] = set()
_is_worker = threading.Event()


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: Location) -> str:
    """A form of `path` that means the same to a worker with another working directory."""
    text = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def work_for_a_driver() -> None:
    """The driver has tried the store's address. If a worker finds nothing there, that is an outage to wait out."""
    _is_worker.set()


def _first_contact(kind: type[AbstractFileSystem], path: str) -> None:
    """So that a wrong address or key fails in seconds, and with its cause."""
    if (bucket := tuple(path.split("/")[:3])) in _reached or _is_worker.is_set():
        return
    try:
        threads.within(_ANSWER_SECONDS, lambda: kind(use_listings_cache=False).info(path))
    except FileNotFoundError:
        pass
    except Exception as error:  # each store's client raises its own
        if not (path.partition("://")[0] in _S3 and _s3().is_busy(error)):
            raise UsageError(f"{path}: the store cannot be used ({first_line(error)})") from error
    _reached.add(bucket)


def _s3() -> ModuleType:
    """It needs the `s3` extra."""
    return importlib.import_module("keystitch.storage.s3")


def filesystem(path: str) -> AbstractFileSystem:
    protocol = "file" if is_local(path) else path.partition("://")[0]
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(f"{path}: {first_line(error)}") from error
    if protocol != "file":
        _first_contact(kind, path)
    # Other processes write beside us, so a remembered listing would be stale.
    return (_s3().PatientFileSystem if protocol in _S3 else kind)(use_listings_cache=False)


def _details(path: str) -> dict[str, Any] | None:
    """Only "not found" means absent. fsspec's own `exists` and `isdir` say no to any error, a passing one too."""
    try:
        return dict(filesystem(path).info(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return None
        error.filename = error.filename or path
        raise


def exists(path: str) -> bool:
    return _details(path) is not None


def is_folder(path: str) -> bool:
    return (_details(path) or {}).get("type") == "directory"


def checksum(path: str) -> str:
    """Return the SHA-256 of a file's content, which is the same on every store."""
    with reading(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def damage(path: str, expected_bytes: int | None, expected_checksum: str | None = None) -> str | None:
    """Say how a file differs from what was recorded of it. Earlier releases recorded no checksum, or no size either."""
    if (details := _details(path)) is None:
        return f"{path} is missing"
    if expected_bytes not in (None, details["size"]):
        return f"{path} has {details['size']:,} bytes, not {expected_bytes:,}"
    return f"{path} does not match its checksum" if expected_checksum and checksum(path) != expected_checksum else None


def size(path: str) -> int:
    return int(filesystem(path).size(path))


def children(folder: str) -> list[str]:
    """The names directly inside `folder`, sorted; none if it is missing."""
    if not is_folder(folder):
        return []
    store = filesystem(folder)
    own = store._strip_protocol(folder).rstrip("/")  # consoles mark a folder with an empty object of its own name
    try:
        return sorted({name(path) for path in store.ls(folder, detail=False) if path.rstrip("/") != own})
    except FileNotFoundError:  # just removed
        return []


def remove(path: str) -> None:
    if exists(path):
        fences.check()
        with contextlib.suppress(FileNotFoundError):  # another process was first
            filesystem(path).rm(path, recursive=True)


def _files_below(folder: str) -> Iterator[str]:
    for child in children(folder):
        path = join(folder, child)
        if not child.startswith((".", "_")):
            yield from _files_below(path) if is_folder(path) else [path]


def expand(patterns: Iterable[str]) -> list[str]:
    """The files that paths, folders and globs name, each once. Folders skip names that start with `.` or `_`."""
    found: list[str] = []
    for pattern in patterns:
        path = absolute(pattern)
        matches = [path] if exists(path) else []
        if not matches and glob.has_magic(path):
            store = filesystem(path)
            matches = sorted(absolute(store.unstrip_protocol(match)) for match in store.glob(path))
        files = [file for match in matches for file in (_files_below(match) if is_folder(match) else [match])]
        if not files:
            raise UsageError(f"{pattern}: {'the folder holds no files' if matches else 'no such file or folder'}")
        found += files
    return list(dict.fromkeys(found))


def reading(path: str) -> IO[bytes]:
    try:
        return open(path, "rb") if is_local(path) else filesystem(path).open(path, "rb", block_size=_BLOCK_BYTES)
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise UsageError(f"{path}: cannot be read ({error.strerror or type(error).__name__})") from error


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    """Yield a file that appears at `path` whole or not at all, and only while this process holds its leases."""
    if not is_local(path):
        with tempfile.NamedTemporaryFile() as upload:
            yield upload
            upload.flush()
            fences.check()
            try:
                filesystem(path).put_file(upload.name, path)
            except OSError as error:
                error.filename, error.strerror = path, error.strerror or first_line(Exception(*error.args))
                raise
        return
    target = Path(path)
    partial = target.with_name(f".{fingerprint(target.name)}-{uuid.uuid4().hex}.partial")
    fences.check()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        fences.check()
        os.replace(partial, target)
    except OSError as error:
        if error.filename in (None, str(partial)):  # a full disk names no file, and ours is a temporary one
            error.filename = path
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: str, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def read_bytes(path: str) -> bytes:
    with reading(path) as file:
        return file.read()


def write_json(path: str, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2) + "\n").encode())


def create_json(path: str, content: Any) -> bool:
    """Create a file unless it exists, so that of several processes one succeeds. A reader may find it still empty."""
    if is_local(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        if is_local(path):  # fsspec would look first and then write, which is no atomic step
            with open(path, "x") as file:
                file.write(json.dumps(content))
        else:
            filesystem(path).pipe_file(path, json.dumps(content).encode(), mode="create")
    except OSError as error:
        if isinstance(error, FileExistsError) or exists(path):
            return False
        raise OSError(error.errno, error.strerror or str(error), path) from error
    return True


def sweep(path: str) -> None:
    """Remove the unfinished files that killed writers have left in a folder, or beside a file that they were for."""
    folder, start = (path, ".") if is_folder(path) else (path.rpartition("/")[0], f".{fingerprint(name(path))}-")
    for child in children(folder) if is_local(folder) else ():
        if child.startswith(start) and child.endswith(".partial"):
            fences.check()
            Path(folder, child).unlink(missing_ok=True)


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path))
    except ValueError as error:
        raise UsageError(f"{path}: not valid JSON ({error})") from error


def read_versioned(path: str, newest: int) -> dict[str, Any]:
    """One of our own JSON files, refused if a later release wrote it."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path}: no format_version, so keystitch did not write it")
    if content["format_version"] > newest:
        raise UsageError(
            f"{path}: format version {content['format_version']} is newer than this release reads ({newest}). "
            "Upgrade keystitch."
        )
    return content


def copy(source: str, target: str) -> None:
    """Copy a file, or a folder's visible files."""
    if is_folder(source):
        for file in _files_below(source):
            copy(file, target + file.removeprefix(source))
        return
    with reading(source) as original, writing(target) as duplicate:
        shutil.copyfileobj(original, duplicate)


def move(source: str, target: str) -> None:
    """Put a file in the place of another on the same store."""
    fences.check()
    filesystem(source).mv(source, target)


DIGEST_CHARS = 16


def file_digest(path: str) -> str:
    """Changes when the content does. An object store's own checksum saves downloading the file."""
    if not is_local(path):
        details = filesystem(path).info(path)
        if tag := details.get("ETag") or details.get("crc32c"):
            return fingerprint([tag, details["size"]])
    return checksum(path)[:DIGEST_CHARS]


def fingerprint(content: Any) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
