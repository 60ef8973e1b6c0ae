"""How the training workers find each other."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import psutil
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
    """Workers meet through a file. PyTorch's TCP store listens on every interface, and asks DNS about each peer."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


def _use_rays_interface() -> None:
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class _NetworkBackend(_TorchBackend):
    def on_start(self, worker_group: Any, config: TorchConfig) -> None:
        worker_group.execute(_use_rays_interface)
        super().on_start(worker_group, config)


@dataclass
class SeveralHostsConfig(TorchConfig):
    """Workers meet on Ray's network. Gloo would go by the host's name, which on Debian and Ubuntu is loopback."""

    @property
    def backend_cls(self) -> type:
        return _NetworkBackend
