"""The data-parallel workers of one training run. Alone, every collective operation is a no-op."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

Item = TypeVar("Item")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1
    node: str = ""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, item: Item) -> list[Item]:
        """Return every worker's `item`, by rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        distributed.all_gather_object(items, item)
        return items

    def total(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(sums)
        return sums.tolist()
