"""A folder's safetensors by name, each read when it is asked for."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from keystitch import storage

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Weights(Mapping[str, Tensor]):
    """`mapped` tensors are views of their file, which all processes on a host share. Others leave no mapping behind."""

    def __init__(self, folder: Path, *, mapped: bool) -> None:
        is_sharded = not (folder / _SINGLE).exists()
        names = set(storage.read_json(str(folder / _INDEX))["weight_map"].values()) if is_sharded else {_SINGLE}
        files = {folder / name: safe_open(folder / name, "pt") for name in names}
        self._paths = {key: path for path, file in files.items() for key in file.offset_keys()}
        self._mapped = files if mapped else None

    def __getitem__(self, name: str) -> Tensor:
        if self._mapped:
            return self._mapped[self._paths[name]].get_tensor(name)
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name).clone()

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
