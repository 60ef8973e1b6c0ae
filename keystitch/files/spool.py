"""JSON Lines for work in progress. Dates, decimals and bytes from users' files come back as what they were."""

import base64
import datetime
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import msgspec

from keystitch import storage

_TAG = "$keystitch"
_TAG_BYTES = _TAG.encode()
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.time: (str, datetime.time.fromisoformat),
    datetime.timedelta: (datetime.timedelta.total_seconds, lambda seconds: datetime.timedelta(seconds=seconds)),
    Decimal: (str, Decimal),
    bytes: (lambda content: base64.b64encode(content).decode(), base64.b64decode),
}
_DECODERS = {kind.__name__: decode for kind, (_, decode) in _CODECS.items()}


def plain(value: Any) -> Any:
    """A value that JSON has no type for, as the text or number that people expect."""
    return next((encode(value) for kind, (encode, _) in _CODECS.items() if isinstance(value, kind)), str(value))


def _tagged(value: Any) -> Any:
    kind = next((kind for kind in _CODECS if isinstance(value, kind)), None)
    return {_TAG: kind.__name__, "value": plain(value)} if kind else str(value)


def _restored(content: dict[str, Any]) -> Any:
    return _DECODERS[content[_TAG]](content["value"]) if content.keys() == {_TAG, "value"} else content


_encode = json.JSONEncoder(default=_tagged, check_circular=False).encode
_decode, _decode_quickly = json.JSONDecoder(object_hook=_restored).decode, msgspec.json.Decoder().decode


def line(content: dict[str, Any]) -> bytes:
    return _encode(content).encode() + b"\n"


def parse(text: bytes) -> dict[str, Any]:
    if _TAG_BYTES not in text:
        try:
            return _decode_quickly(text)
        except msgspec.DecodeError:  # it takes neither NaN nor half of a surrogate pair
            pass
    return _decode(text.decode())


def read(path: str) -> Iterator[dict[str, Any]]:
    with storage.reading(path) as file:
        yield from map(parse, file)
