"""Where the prepare job runs: on the runner that the user names, on the nodes of a Ray cluster, or on this machine."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

from keystitch.pipelines import runners
from keystitch.runtime import cluster, console, dask_on_ray, machine

#: Below this much input, starting a worker process costs more than it saves.
BYTES_PER_WORKER = 200_000
_DASK = re.compile(r"--runner[= ](\S*\.)?dask(runner)?( |$)", re.IGNORECASE)


def most_workers(input_bytes: int) -> int:
    return max(math.ceil(input_bytes / BYTES_PER_WORKER), 1)


def named_runner(options: Sequence[str]) -> list[str] | None:
    """Return Beam's options if they name a runner that needs no workers from us."""
    names = runners.names(options)
    if {"dask_client_address", "dask_scheduler_file"} & set(names):
        return [*options, runners.DASK]
    return list(options) if "runner" in names and not _DASK.search(" ".join(options)) else None


def check(options: Sequence[str], paths: Sequence[str]) -> None:
    """Check Beam's options, and the service or the Dask cluster that they name. Its workers must see `paths`."""
    if arguments := named_runner(options):
        runners.check(arguments, paths)
    elif options and "runner" not in runners.names(options):
        runners.check([runners.LOCAL, *options], paths)


def _is_for_ray(options: Sequence[str], ray_address: str | None, input_bytes: int, paths: Sequence[str]) -> bool:
    names = runners.names(options)
    if "runner" in names:
        return True
    if "direct_num_workers" in names or most_workers(input_bytes) == 1 or not cluster.can_reach_back(ray_address):
        return False
    cluster.connect(ray_address)
    if problem := cluster.unshared(paths):
        console.warn(f"{problem}, so prepare runs on this machine alone")
    return not problem


@contextlib.contextmanager
def placed(
    options: Sequence[str], ray_address: str | None, input_bytes: int, paths: Sequence[str]
) -> Iterator[list[str]]:
    """Yield all of Beam's options. Workers that are started on Ray must see `paths`, and end with the block."""
    with cluster.session():
        if arguments := named_runner(options):
            yield arguments
        elif _is_for_ray(options, ray_address, input_bytes, paths):
            cluster.connect(ray_address)
            count = cluster.divide(None, "cpu", most=most_workers(input_bytes)).workers
            console.say(f"prepare: starting {count} Dask workers on the cluster")
            with dask_on_ray.workers(count) as address:
                yield [*options, runners.DASK, f"--dask_client_address={address}", f"--num_workers={count}"]
        elif "direct_num_workers" in runners.names(options) or most_workers(input_bytes) > 1:
            processes = ["--direct_running_mode=multi_processing", f"--direct_num_workers={machine.cores()}"]
            yield [runners.LOCAL, *processes, *options]
        else:
            yield [runners.LOCAL, *options]
