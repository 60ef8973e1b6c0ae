"""Text to token ids and back, with spaces kept exactly and tags kept apart from text."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from keystitch.errors import UsageError


def _byte_alphabet() -> dict[str, int]:
    """Map byte-level BPE's characters to bytes. Printable bytes stand for themselves, and the rest follow U+00FF."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


def _without_added_spaces(step: Any) -> Any:
    """Return a normaliser or pre-tokeniser like `step` that neither adds a space in front nor drops one."""
    if step is None or step["type"] in ("WhitespaceSplit", "Prepend", "Strip"):
        return None
    if step["type"] == "Metaspace":
        return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": step.get("split", True)}
    if step["type"] == "Sequence":
        key = "normalizers" if "normalizers" in step else "pretokenizers"
        return {**step, key: list(filter(None, map(_without_added_spaces, step[key])))}
    return {**step, "add_prefix_space": False} if step["type"] == "ByteLevel" else step


def _is_control(token: Mapping[str, Any], ordinary: Collection[str]) -> bool:
    """Tell whether an added token is a control. Some are only text, such as Gemma's line breaks and HTML tags.

    Templates also use markers such as `<think>`, which are not flagged as special and have no ordinary token.
    """
    is_marker = re.fullmatch(r"<.+>|\[.+\]", token["content"]) and token["content"] not in ordinary
    return bool(token["special"] or is_marker)


class Vocabulary:
    """A tokenizer under which ` playing` and `playing` differ, and no text ever becomes a control token."""

    def __init__(self, tokenizer_json: str, tags: Mapping[str, int]) -> None:
        definition = json.loads(tokenizer_json)
        self._byte_level = '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]])
        if not self._byte_level and "▁" not in json.dumps(definition["decoder"], ensure_ascii=False):
            raise UsageError("the model's tokenizer is neither byte-level BPE nor SentencePiece, so it loses spaces")
        added, ordinary = definition["added_tokens"], dict(definition["model"]["vocab"])
        for token in added:
            token |= {"special": _is_control(token, ordinary), "lstrip": False, "rstrip": False}
        self.added: dict[str, int] = {token["content"]: token["id"] for token in added if token["special"]}
        """The control tokens, by their names."""
        self._added_text = {token["id"] for token in added if not token["special"]}
        definition |= {"post_processor": None, "padding": None, "truncation": None}
        definition |= {step: _without_added_spaces(definition[step]) for step in ("normalizer", "pre_tokenizer")}
        self._tokenizer = Tokenizer.from_str(json.dumps(definition))
        self._tokenizer.encode_special_tokens = True  # as the text that they are made of
        unknown = definition["model"].get(
            "unk_id", self._tokenizer.token_to_id(definition["model"].get("unk_token") or "")
        )
        self.tags = dict(tags)
        self.controls = frozenset({*self.added.values(), *tags.values(), unknown} - {None})
        self._never_from_text = self.controls - ({unknown} - set(tags.values()) if not self._byte_level else set())

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._as_text(text, encoding.ids) for text, encoding in zip(texts, encodings, strict=True)]

    def encode(self, text: str) -> list[int]:
        return self._as_text(text, self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _as_text(self, text: str, ids: list[int]) -> list[int]:
        if self._never_from_text.isdisjoint(ids):
            return ids
        # A SentencePiece model has `</s>` among its ordinary pieces. Cut at the bracket, and it cannot match.
        parts = [self._tokenizer.encode(part, add_special_tokens=False).ids for part in re.split(r"(?<=[<\[])", text)]
        return [token for part in parts for token in part if token not in self._never_from_text]

    @functools.cached_property
    def spellings(self) -> dict[int, bytes]:
        """Return the bytes that each ordinary token writes. Some are only part of a character."""
        alphabet = defaultdict(int, {ord(character): byte for character, byte in _byte_alphabet().items()})

        def spell(piece: str, token: int) -> bytes:
            if self._byte_level:
                return piece.encode() if token in self._added_text else piece.translate(alphabet).encode("latin-1")
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            return piece.replace("▁", " ").encode()

        pieces = self._tokenizer.get_vocab()
        return {token: spell(piece, token) for piece, token in pieces.items() if token not in self.controls}
