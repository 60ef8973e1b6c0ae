"""WebNLG's XML, plain or enriched."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from keystitch.errors import UsageError
from keystitch.files.lines import decompressed


class Entry(NamedTuple):
    place: str
    category: str | None
    triples: list[list[str]]
    wordings: list[Element]
    tags: dict[str, str]
    """The entity behind each tag of the enriched templates."""

    def texts(self) -> list[str]:
        return [wording.findtext("text") or wording.text or "" for wording in self.wordings]


def is_xml(path: str) -> bool:
    with decompressed(path) as file:
        start = file.read(400).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return start.startswith((b"<?xml", b"<benchmark", b"<!--"))


def triples(elements: Iterable[Element]) -> list[list[str]]:
    return [(element.text or "").split(" | ", 2) for element in elements]


def read_entries(path: str) -> Iterator[Entry]:
    number = 0
    try:
        with decompressed(path) as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag == "entry":
                    number += 1
                    facts = triples(element.iter("mtriple"))
                    tags = {pair[0]: pair[-1] for pair in triples(element.iter("entity"))}
                    yield Entry(f"entry {number}", element.get("category"), facts, element.findall("lex"), tags)
                    element.clear()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{path}: not valid XML ({error})") from error
    if not number:
        raise UsageError(f"{path}: no <entry> in it, so it is not WebNLG")
