"""A folder's safetensors by name, and what tells that a network would leave some of them out."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from keystitch import storage

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
#: A model that also reads images keeps its text model under this name. Only the text model is loaded.
TEXT_MODEL_NAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
_LAYER_OR_SCALE = re.compile(r"\.\d+\.|scale")
#: Older checkpoints store these constants. The rest are the parts that read images and sound.
_NOT_NEEDED = re.compile(r"(inv_freq|masked_bias|\.attn\.bias|\.attention\.bias)$|vision|visual|audio|projector")


def needed(names: Iterable[str]) -> list[str]:
    """Return the tensors without which the logits would change. A head for another task is not one of them."""
    return [name for name in names if _LAYER_OR_SCALE.search(name) and not _NOT_NEEDED.search(name)]


def _text_name(name: str) -> str:
    for pattern, replacement in TEXT_MODEL_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class Weights(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for.

    With `mapped`, tensors are views of their file, which all processes on a host share. Otherwise they are copies.
    """

    def __init__(self, folder: Path, *, mapped: bool) -> None:
        is_sharded = not (folder / SINGLE_FILE).exists()
        names = set(storage.read_json(str(folder / INDEX_FILE))["weight_map"].values()) if is_sharded else {SINGLE_FILE}
        files = {folder / name: safe_open(folder / name, "pt") for name in names}
        self._places = {_text_name(key): (path, key) for path, file in files.items() for key in file.offset_keys()}
        self._shapes = {name: files[path].get_slice(key).get_shape() for name, (path, key) in self._places.items()}
        self._mapped = files if mapped else None

    def __getitem__(self, name: str) -> Tensor:
        path, key = self._places[name]
        if self._mapped:
            return self._mapped[path].get_tensor(key)
        with safe_open(path, "pt") as file:
            return file.get_tensor(key).clone()

    def shape(self, name: str) -> list[int]:
        return self._shapes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
