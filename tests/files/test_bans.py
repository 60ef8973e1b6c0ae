import pytest

from keystitch import UsageError
from keystitch.files.bans import read_bans


def test_a_value_may_be_a_list():
    values = ["best,perfect", "cheap / cheaper", '"no, thanks"', "best", '["robots.txt"]']
    assert read_bans(values) == ["best", "perfect", "cheap", "cheaper", "no, thanks", "robots.txt"]


@pytest.mark.parametrize(("value", "message"), [("banned.txt", "--avoid-file"), (" ", "blank"), ("a" * 201, "limit")])
def test_a_value_that_would_ban_nothing_is_refused(value, message):
    with pytest.raises(UsageError, match=message):
        read_bans([value])


@pytest.mark.parametrize(
    ("content", "bans"),
    [
        (
            "café crème\r\n\r\n no, thanks \r\n[cheap sofa]\r\n".encode("cp1252"),
            ["café crème", "no, thanks", "cheap sofa"],
        ),
        ("best,\nfree;\n".encode("utf-16"), ["best", "free"]),
        (b"best, cheap, free\n", ["best", "cheap", "free"]),
        (b'[\n  "best",\n  "no, thanks"\n]', ["best", "no, thanks"]),
    ],
)
def test_a_file_has_a_phrase_on_each_line(tmp_path, content, bans):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_bans([], [str(tmp_path / "a.txt")]) == bans


def test_a_file_has_up_to_ten_thousand_phrases(tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"word {number}\n" for number in range(10_000)))
    assert len(read_bans([], [str(path)])) == 10_000
    with pytest.raises(UsageError, match="the limit is 10,000"):
        read_bans(["another"], [str(path)])
