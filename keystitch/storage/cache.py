"""This machine's cache of downloaded models, logs and local stores."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "keystitch"
    return Path(os.environ.get("KEYSTITCH_CACHE") or default)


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
