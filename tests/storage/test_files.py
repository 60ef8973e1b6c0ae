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


@pytest.mark.engines
def test_a_consoles_folder_marker_is_no_file(s3):
    store = storage.filesystem("s3://bucket")
    for key in ("marked/", "marked/deep/"):
        store.call_s3("put_object", Bucket="bucket", Key=key, Body=b"")
    for name in ("a.txt", "deep/b.txt"):
        storage.write_bytes(f"s3://bucket/marked/{name}", b"text")
    assert storage.expand(["s3://bucket/marked"]) == ["s3://bucket/marked/a.txt", "s3://bucket/marked/deep/b.txt"]


@pytest.mark.engines
def test_a_small_read_fetches_little(s3):
    storage.write_bytes("s3://bucket/large", bytes(8_000_000))
    with storage.reading("s3://bucket/large") as file:
        file.read(100_000)
        assert file.cache.total_requested_bytes < 1_500_000


def test_a_link_is_what_it_leads_to(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a").write_text("text")
    for name, target in {"folder": "real", "file": "real/a", "broken": "absent"}.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    assert storage.children(str(tmp_path / "folder")) == ["a"] and storage.damage(str(tmp_path / "file"), 4) is None
    assert not storage.exists(str(tmp_path / "broken"))
