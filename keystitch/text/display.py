"""A text as it is displayed: its length on an ad platform, and what a browser shows of HTML."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from html import unescape
from html.parser import HTMLParser

import regex

#: The start of something that an ad platform fills in, up to its default text: `{KeyWord:`, `{LOCATION(City):`.
_INSERTION_START = r"(?i)\{(?:keyword|param\d|customizer\.[^{}:]+|=?(?:location|if)\([^{}()]*\)|=[^{}:()]+):"
_INSERTION = regex.compile(_INSERTION_START + r"([^{}]*)\}")
_OPEN_INSERTION = regex.compile(_INSERTION_START)

_NEVER_SHOWN = {"script", "style", "template", "title"}
_BLOCK = re.compile(
    "address|article|aside|blockquote|br|caption|d[dlt]|details|div|fieldset|figcaption|figure|footer|form|h[1-6r]"
    "|header|legend|li|main|nav|[ou]l|option|p|pre|section|summary|table|t[dhr]"
)
_SIGN_OF_HTML = re.compile(rf"(?i)</(?:{_BLOCK.pattern}|a|b|em|font|i|span|strong|su[bp]|u)>|<br ?/?>|<(?:p|li)>|<img ")
_ENTITY = re.compile(r"&(?:#\d{2,6}|#[xX][\da-fA-F]{2,5}|[A-Za-z][A-Za-z\d]{1,8});")
_ENTITY_OR_CHARACTER = re.compile(r"&#?\w{1,32};?|.", re.DOTALL | re.ASCII)


def ad_length(text: str) -> int:
    """Count as ad platforms do: a wide character is two, and `{KeyWord:Garden Tools}` is its default text."""
    if "{" in text:
        text = _INSERTION.sub(r"\1", text)
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(one) in "WF") for one in unicodedata.normalize("NFC", text))


def least_ad_length(text: str) -> int:
    """Return a lower bound on the `ad_length` of any text that starts with `text`."""
    brace = text.rfind("{")
    if brace > text.rfind("}") and (start := _OPEN_INSERTION.match(text, brace, partial=True)):
        return ad_length(text[:brace] + text[start.end() :])
    return ad_length(text)


class _ShownCharacters(HTMLParser):
    """Collects each character of a page's text with its span in the HTML. The edge of a block is a line break."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.characters: list[tuple[str, int, int]] = []
        self._html, self._hidden_by = html, ""
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", html))]
        # The parser would lose the offsets of entities, and it raises on a `<![` that a browser takes for a comment.
        self.feed(html.replace("&", "%").replace("<![", "<!%"))
        self.close()

    def _position(self) -> int:
        line, column = self.getpos()
        return self._line_starts[line - 1] + column

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._break_at(tag)
        if tag in _NEVER_SHOWN and not self._hidden_by:
            self._hidden_by = tag

    def handle_endtag(self, tag: str) -> None:
        self._break_at(tag)
        if tag == self._hidden_by:
            self._hidden_by = ""

    def _break_at(self, tag: str) -> None:
        if _BLOCK.fullmatch(tag) and not self._hidden_by:
            self.characters.append(("\n", self._position(), self._position()))

    def handle_data(self, data: str) -> None:
        if not self._hidden_by:
            self.characters += _decoded(self._html, self._position(), self._position() + len(data))


def _decoded(html: str, start: int, end: int) -> Iterator[tuple[str, int, int]]:
    for match in _ENTITY_OR_CHARACTER.finditer(html, start, end):
        shown = unescape(match[0])
        for index, character in enumerate(shown):
            # Only the first character can stand for an entity's whole name: `&T` and `&amp` may both start a word.
            low = match.end() - len(shown) + index if index else match.start()
            yield " " if character.isspace() else character, low, match.end()


def shown_text(html: str) -> tuple[str, Sequence[int]]:
    """Return the text that `html` shows, and the offset in `html` of each of its characters and of its end."""
    shown: list[tuple[str, int, int]] = []
    for is_space, group in itertools.groupby(_ShownCharacters(html).characters, lambda one: one[0].isspace()):
        run = list(group)
        if not is_space:
            shown += run
        elif shown:
            shown.append(("\n" if any(one[0] == "\n" for one in run) else " ", *run[0][1:]))
    if shown and shown[-1][0].isspace():
        shown.pop()
    return "".join(one[0] for one in shown), [*(one[1] for one in shown), shown[-1][2] if shown else 0]


def as_plain_text(cell: str) -> str:
    """Return what a cell shows if it is HTML, as a shop's descriptions are. Elsewhere only entities change."""
    return shown_text(cell)[0] if _SIGN_OF_HTML.search(cell) else _ENTITY.sub(lambda one: unescape(one[0]), cell)
