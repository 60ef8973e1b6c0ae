"""Adding a step with a model to a user's own Ray Dataset, which stays lazy."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from keystitch.config.generate import GenerateSettings
from keystitch.runtime import cluster

#: Loads the model on a device, within a share of its memory, and returns what turns a block of requests into outputs.
Loader = Callable[[str, float], Callable[[pa.Table], pa.Table]]

#: The loss of an actor costs a block. But a queue, as vLLM and servers have, runs empty at the end of each.
_BLOCK_ROWS, _QUEUED_BLOCK_ROWS = 256, 2048


class Needs(NamedTuple):
    """What one copy of a model takes."""

    gpus: int = 1
    memory_bytes: int = 0
    """On cores."""


def divide(settings: GenerateSettings, needs: Needs, most: float = math.inf) -> cluster.Share:
    """Divide the cluster among actors that generate."""
    return cluster.divide(
        settings.actors,
        settings.device,
        most=most,
        may_share_gpus=True,
        gpus_wanted=settings.gpus,
        gpus_each=needs.gpus,
        bytes_each=needs.memory_bytes,
    )


def send_modules_of(objects: Iterable[object]) -> None:
    """Have Ray pickle the modules of the user's own objects by value, so that the workers need not have them."""
    import ray

    for one in objects:
        module = sys.modules.get(type(one).__module__)
        if module and module.__name__.partition(".")[0] not in ("__main__", "keystitch"):
            ray.cloudpickle.register_pickle_by_value(module)


class Generate:
    """Ray shows this name for the step."""

    def __init__(self, load: Loader, device: str, share: cluster.Share, environment: dict[str, str]) -> None:
        self._load, self._device, self._share = load, device, share
        self._answer: Callable[[pa.Table], pa.Table] | None = None
        cluster.become_worker(environment)

    def __call__(self, block: pa.Table) -> pa.Table:
        if self._answer is None:  # If the constructor failed, Ray would restart the actor and bury the message.
            self._answer = self._load(self._device, self._share.memory)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(self._share.threads)
        return self._answer(block)


def map_blocks(dataset: Any, load: Loader, settings: GenerateSettings, needs: Needs, *, has_queue: bool = False) -> Any:
    """Return the Dataset with one more step, whose pool of actors grows with its work."""
    import ray.data

    share = divide(settings, needs)
    # The steps before and after need a core too, and Ray would wait for it for ever.
    cpus = min(share.cpus, max(ray.cluster_resources().get("CPU", 0) - 1, 0))
    device, rows = "cuda" if share.gpus else settings.device, _QUEUED_BLOCK_ROWS if has_queue else _BLOCK_ROWS
    return dataset.repartition(target_num_rows_per_block=rows).map_batches(
        Generate,
        fn_constructor_args=(load, device, share, cluster.tracking_environment()),
        batch_size=rows,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=share.workers),
        num_cpus=cpus,
        num_gpus=share.gpus,
        udf_modifying_row_count=False,
    )
