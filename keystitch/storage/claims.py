"""Resuming safely: an output folder records the job that owns it, so that two jobs never mix."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from typing_extensions import TypedDict

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.storage.lease import Busy, holding

FORMAT_VERSION = 1
FILE, LEASE = "_job.json", "_lease"
#: How long a crashed holder keeps the next command waiting.
LEASE_SECONDS = 10.0

#: All that decides what a job writes: its `stage`, the fingerprints of its inputs, and its settings.
JobIdentity = dict[str, Any]


class Owner(TypedDict):
    """`_job.json`."""

    format_version: int
    job: JobIdentity


@contextlib.contextmanager
def exclusively(folder: str, say: Callable[[str], None], shown: str = "") -> Iterator[None]:
    """One command at a time writes to a folder. Any other gets `Busy`, and changes nothing."""
    if storage.exists(folder) and not storage.is_folder(folder):
        raise UsageError(f"{folder}: is a file, and this command writes a folder")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(holding(storage.join(folder, LEASE), LEASE_SECONDS, say))
        except Busy as busy:
            raise Busy(f"{shown or folder}: {busy}, so this command has changed nothing") from None
        yield


def recorded(folder: str) -> JobIdentity | None:
    """The identity of the job that owns `folder`, if one does."""
    path = storage.join(folder, FILE)
    return storage.read_record(path, Owner, FORMAT_VERSION)["job"] if storage.exists(path) else None


def names(folder: str) -> tuple[str, ...]:
    """Return the names that the owning job's saved work may bear: its own first, then those from before each retry."""
    job = recorded(folder) or {}
    earlier = job.pop("earlier", [])
    return tuple(map(storage.fingerprint, [job, *earlier]))


def _differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        # A key on one side only is a setting that another release has, at its default.
        for name in sorted(old.keys() & new.keys()):
            yield from _differences(old[name], new[name], f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key} was {old}, is now {new}"


def differences(folder: str, job: JobIdentity) -> list[str]:
    return list(_differences(recorded(folder), job))


def record(folder: str, job: JobIdentity) -> None:
    storage.write_json(storage.join(folder, FILE), Owner(format_version=FORMAT_VERSION, job=job))


def _owned(folder: str, patterns: Iterable[str]) -> list[str]:
    names = storage.children(folder)
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def owned_paths(folder: str, owned: Iterable[str]) -> list[str]:
    return [storage.join(folder, name) for name in _owned(folder, owned)]


def clear(folder: str, owned: Iterable[str]) -> None:
    for path in owned_paths(folder, owned):
        storage.remove(path)


def claim(
    folder: str,
    job: JobIdentity,
    *,
    overwrite: bool,
    owned: Sequence[str],
    inputs: Iterable[str] = (),
    shown: str = "",
    advice: str = "Add --overwrite to replace it.",
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """Make `folder` this job's. Work of the same job stays; another's goes only with `overwrite`.

    `owned` are glob patterns for the names that the job writes, completion marker first. Nothing else is removed.
    `inputs` are the files and folders that the job reads. It is refused if one of them is among those names.
    `defaults`, by section, stand for the settings that an earlier release did not have and so did not record.
    """
    storage.protect_inputs(inputs, owned_paths(folder, owned))
    previous = recorded(folder)
    if previous is not None and defaults:
        previous |= {section: {**values, **previous.get(section, {})} for section, values in defaults.items()}
    if previous is not None and previous["stage"] != job["stage"]:
        raise UsageError(f"{folder}: holds the output of `keystitch {previous['stage']}`. Choose another folder.")
    changes = list(_differences(previous, job))
    if previous is not None and not changes:
        return
    if storage.exists(folder) and not storage.is_folder(folder):
        raise UsageError(f"{folder}: is a file, and this command writes a folder")
    stale = _owned(folder, owned)
    if previous is None and stale:
        raise UsageError(f"{folder}: holds {stale[0]}, which is no part of this job. Choose another folder.")
    if previous is not None and stale and not overwrite:
        raise UsageError(
            f"{shown or folder}: was made with other inputs or settings ({'; '.join(changes[:3])}). {advice}"
        )
    clear(folder, owned)
    record(folder, job)
