"""Telling whether two paths reach the same file, through links or under another spelling."""

import os
from collections.abc import Hashable, Iterable
from pathlib import PurePosixPath

from fsspec.implementations.local import LocalFileSystem

from keystitch.errors import UsageError
from keystitch.storage.files import absolute, filesystem


def _inode(path: PurePosixPath) -> Hashable:
    try:
        found = os.stat(path)
    except OSError:  # it may be made later
        return os.path.realpath(path)
    return found.st_dev, found.st_ino


def _lineage(path: str) -> list[Hashable]:
    """Identify what is at `path`, and then each folder above it. `-` is what standard input is redirected from."""
    store = filesystem(path := absolute("/dev/stdin" if path == "-" else path))
    plain = PurePosixPath(store._strip_protocol(path))
    if isinstance(store, LocalFileSystem):
        return list(map(_inode, (plain, *plain.parents, *PurePosixPath(os.path.realpath(plain)).parents)))
    return [(type(store), one) for one in (plain, *plain.parents)]


def is_same(first: str, second: str) -> bool:
    return _lineage(first)[0] == _lineage(second)[0]


def inside(paths: Iterable[str], targets: Iterable[str]) -> list[str]:
    """Return those of `paths` that are one of `targets`, or lie below one."""
    identities = {_lineage(target)[0] for target in targets}
    return [path for path in paths if identities and not identities.isdisjoint(_lineage(path))]


def protect_inputs(inputs: Iterable[str], targets: Iterable[str]) -> None:
    """Refuse to go on if replacing the files and folders in `targets` would replace an input."""
    if reached := inside(inputs, targets):
        shown = "standard input" if reached[0] == "-" else reached[0]
        raise UsageError(f"{shown}: is an input, and the output would replace it. Choose another output.")
