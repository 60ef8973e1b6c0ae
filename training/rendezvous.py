"""How the workers of an embedded cluster find each other: through a file.

PyTorch's usual TCP store listens on every interface, and asks DNS for the name of each peer.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend
from torch import distributed


def _join(backend: str, path: str, rank: int, size: int) -> None:
    distributed.init_process_group(backend, f"file://{path}", rank=rank, world_size=size)


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, config: "SingleMachineConfig") -> None:
        path, size = f"{config.folder}/{uuid.uuid4().hex}", len(worker_group)  # a restarted group needs a new file
        ray.get([worker_group.execute_single_async(r, _join, config.backend, path, r, size) for r in range(size)])


@dataclass
class SingleMachineConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend
