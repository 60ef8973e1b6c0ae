import os

import pytest

from keystitch import UsageError, storage
from keystitch.storage import claims


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = str(tmp_path / "a")
    storage.write_bytes(path, b"old")
    with pytest.raises(ZeroDivisionError), storage.writing(path) as file:
        file.write(b"new")
        raise ZeroDivisionError
    assert storage.read_bytes(path) == b"old"
    assert os.listdir(tmp_path) == ["a"]


def test_uris_and_globs():
    for name in ("a.txt", "b.txt", "deep/c.md", "_work/d.txt"):
        storage.write_bytes(f"memory://bucket/{name}", name.encode())
    assert list(map(storage.name, storage.expand(["memory://bucket"]))) == ["a.txt", "b.txt", "c.md"]
    assert list(map(storage.read_bytes, storage.expand(["memory://bucket/*.txt"]))) == [b"a.txt", b"b.txt"]
    with pytest.raises(UsageError, match="no such file"):
        storage.expand(["memory://bucket/*.csv"])


def test_a_later_format_is_refused(tmp_path):
    storage.write_json(str(tmp_path / "a"), {"format_version": 2})
    with pytest.raises(UsageError, match="Upgrade keystitch"):
        storage.read_versioned(str(tmp_path / "a"), 1)


def test_a_claim_replaces_only_its_own_files_and_only_when_told(tmp_path):
    def claim(beam, overwrite=False, stage="generate"):
        claims.claim(str(tmp_path), {"stage": stage, "beam": beam}, overwrite=overwrite, owned=["part-*"])

    claim(1)
    for name in ("part-0", "notes.txt"):
        (tmp_path / name).touch()
    claim(1)
    with pytest.raises(UsageError, match=r"beam was 1, is now 2.*--overwrite"):
        claim(2)
    with pytest.raises(UsageError, match="keystitch generate"):
        claim(1, overwrite=True, stage="train")
    assert (tmp_path / "part-0").exists()
    claim(2, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["_job.json", "notes.txt"]
