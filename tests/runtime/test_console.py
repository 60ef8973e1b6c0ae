"""What a file or a server says is shown, and never acted on by the terminal."""

import json
import subprocess
import sys
import unicodedata

import pytest
from rich.table import Table
from rich.text import Text

from keystitch.runtime import console

ODD = "a\x1b]0;title\x07\x1b[2J\x9b1m\r\x08\x00\x7fz"


def controls(text):
    return {one for one in text if unicodedata.category(one) in ("Cc", "Cs")} - {"\n"}


@pytest.mark.parametrize(
    "show",
    [
        console.say,
        console.warn,
        lambda text: print(text, file=console.stdout()),
        lambda text: console.results().print(Text(text)),
        lambda text: console.results().print(Table(text)),
    ],
)
def test_no_printer_lets_a_control_character_through(capfd, show):
    show(ODD)
    shown = "".join(capfd.readouterr())
    assert not controls(shown) and "a\\u001b]0;title" in shown


def test_a_name_cannot_start_a_line_or_turn_one_around():
    assert console.printable("a\nerror: b\u202ec\udc9b é 日本") == "a\\u000aerror: b\\u202ec\\udc9b é 日本"


def test_json_keeps_its_meaning(capfd):
    print(json.dumps({"text": ODD}, ensure_ascii=False), file=console.stdout())
    assert json.loads(shown := capfd.readouterr().out) == {"text": ODD} and not controls(shown)


def test_our_own_colours_are_kept(capfd, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    console.warn("\x1b[2J")
    assert capfd.readouterr().err == "\x1b[33mwarning: \\u001b[2J\x1b[0m\n"


def test_an_error_quotes_a_column_and_a_file_name_safely(cli, tmp_path):
    (tmp_path / "a\x1b[2J.csv").write_text("text,b\x1b[31m\nOne.,two\n")
    status, _, err = cli("check", "a\x1b[2J.csv", "--keywords-column", "absent")
    assert status == 2 and "a\\u001b[2J.csv" in err and not controls(err)


def test_so_does_a_traceback():
    script = "import keystitch.__main__ as m; m.run = lambda _: exec('raise ValueError(chr(27) + \"[2J\")'); m.main()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "ValueError: \\u001b[2J" in result.stderr and not controls(result.stderr)
