"""A Dask cluster for one stage, on the nodes of a Ray cluster.

The scheduler runs in this process, and each worker is a Ray task. Ray therefore starts a lost worker again, and ends
all of them when this process dies.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from keystitch.errors import KeystitchError, first_line
from keystitch.runtime import cluster
from keystitch.storage import threads

_CONNECT_SECONDS = 60
#: Dask always opens an HTTP port, which has no TLS. It is bound to loopback, has no routes, and is closed at once.
_HTTP_ADDRESS = "127.0.0.1:0"
_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.worker-saturation": 1.0,  # no task waits at one worker while another is idle
    "distributed.worker.profile.enabled": False,
}


def dask_worker(scheduler: str, settings: dict[str, Any]) -> None:
    """Be a Dask worker until the connection to the scheduler is lost."""
    import dask
    import distributed
    import ray

    async def serve() -> None:
        own = {"host": ray.util.get_node_ip_address(), "dashboard_address": _HTTP_ADDRESS}
        limits = {"nthreads": 1, "memory_limit": 0, "death_timeout": _CONNECT_SECONDS}  # Ray watches the memory
        async with distributed.Worker(scheduler, protocol="tls", **own, **limits) as worker:
            worker.http_server.stop()
            await worker.finished()

    cluster.become_worker({})
    with dask.config.set(settings):
        while True:  # a worker that was cut off joins again, and fails if the scheduler stays out of reach
            asyncio.run(serve())


def _with_new_credentials() -> dict[str, Any]:
    """Return Dask's settings with a key and a certificate that both ends of every connection must have."""
    from distributed import Security

    made = Security.temporary()
    settings = {"distributed.comm.require-encryption": True, "distributed.comm.tls.ca-file": made.tls_ca_file}
    for role in ("client", "scheduler", "worker"):
        settings[f"distributed.comm.tls.{role}.key"] = made.tls_client_key
        settings[f"distributed.comm.tls.{role}.cert"] = made.tls_client_cert
    return _SETTINGS | settings


@contextlib.contextmanager
def workers(count: int) -> Iterator[str]:
    """Yield the address of a scheduler with `count` workers of one core, which join as Ray finds room for them.

    Inside the block, a Dask client of this process has the credentials. Call it while connected to Ray.
    """
    import dask
    import distributed
    import ray

    settings, host = _with_new_credentials(), ray.util.get_node_ip_address()
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=0,
            host=host,
            protocol="tls",
            dashboard_address=_HTTP_ADDRESS,
            scheduler_kwargs={"dashboard": False},
        ) as own,
    ):
        own.loop.add_callback(own.scheduler.http_server.stop)
        task = ray.remote(num_cpus=1, max_calls=1, max_retries=-1, scheduling_strategy="SPREAD")(dask_worker)
        # The key is an argument, because Ray shows a task's environment to whoever asks.
        tasks = [task.remote(own.scheduler_address, settings) for _ in range(count)]
        failures: list[Exception] = []

        def stop_without_workers() -> None:
            if not failures and not ray.wait(tasks, num_returns=count, timeout=0)[1]:
                try:
                    ray.get(tasks[0])
                except Exception as error:
                    failures.append(getattr(error, "cause", error))
                    own.close()

        try:
            with threads.in_background(stop_without_workers, at_end=False):
                yield own.scheduler_address
        except Exception as error:
            if failures:
                raise KeystitchError(
                    f"no Dask worker could run on the cluster ({first_line(failures[0])}). Each node needs the package "
                    f"`distributed`, and must reach {host}. To prepare here, add `-- --direct_num_workers=8`."
                ) from error
            raise
        finally:
            for one in tasks:
                ray.cancel(one, force=True)
