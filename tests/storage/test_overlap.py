import os

import pytest

from keystitch import storage


@pytest.fixture(autouse=True)
def _links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("real/deep")
    for name in ("real/a.csv", "real/b.csv", "real/deep/c.csv"):
        (tmp_path / name).write_text("the same")
    for name, target in {"folder": "real", "soft.csv": "real/a.csv", "into": "real/deep"}.items():
        os.symlink(target, name)
    os.link("real/a.csv", "hard.csv")


@pytest.mark.parametrize(
    "spelling",
    ["folder/a.csv", "soft.csv", "hard.csv", "real//deep/../a.csv", "file://{}/real/a.csv", "local://{}/real/a.csv"],
)
def test_a_file_is_the_same_under_any_name(tmp_path, spelling):
    assert storage.is_same(spelling.format(tmp_path), "real/a.csv")
    assert not storage.is_same(spelling.format(tmp_path), "real/b.csv")


def test_a_file_is_inside_the_folders_that_its_links_lead_to():
    paths = ["soft.csv", "into/c.csv", "folder/absent.csv", "really.csv"]
    assert storage.inside(paths, ["real"]) == paths[:3]
    assert storage.inside(paths, ["folder/deep"]) == ["into/c.csv"]


def test_objects_are_compared_by_their_keys():
    assert storage.inside(["memory:///bucket/a/b", "memory://bucket/ab"], ["memory://bucket/a/"]) == [
        "memory:///bucket/a/b"
    ]
