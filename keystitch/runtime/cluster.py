"""Ray: joining the user's cluster, or starting an embedded one that talks to nothing but this machine."""

import contextlib
import json
import logging
import math
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.runtime import console, machine, mlflow_client
from keystitch.storage import claims

_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray learns its address by opening a socket towards a public one, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_sessions: list[contextlib.ExitStack] = []
_embedded = threading.Event()
_ANSWER_SECONDS = 10
#: A node may first have to install the job's dependencies.
_NODE_SECONDS = 120


@contextlib.contextmanager
def session() -> Iterator[None]:
    """A cluster that `connect` starts lives until the outermost session ends, so that stages share one."""
    with contextlib.ExitStack() as cleanup:
        _sessions.append(cleanup)
        try:
            yield
        finally:
            _sessions.pop()


@contextlib.contextmanager
def _private_home() -> Iterator[str]:
    """Mirror the user's home in links, and add the file whose presence stops Ray's probe of cloud metadata."""
    marker = "ray_bootstrap_config.yaml"
    with tempfile.TemporaryDirectory(prefix="keystitch-home-") as folder:
        Path(folder, marker).write_text("{}\n")
        with contextlib.suppress(OSError):
            for entry in Path.home().iterdir():
                if entry.name != marker:
                    Path(folder, entry.name).symlink_to(entry)
        yield folder


def _init(**options: Any) -> None:
    """Call `ray.init`, and undo its handler for SIGTERM, which would abort before anything is cleaned up."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.WARNING, **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _start_embedded(cleanup: contextlib.ExitStack) -> None:
    cleanup.enter_context(machine.environment(**_EMBEDDED_ENVIRONMENT))
    import ray

    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:  # imported before the variable was set
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    home = cleanup.enter_context(_private_home())
    _embedded.set()
    cleanup.callback(_embedded.clear)
    cleanup.enter_context(machine.no_children_left())
    cleanup.callback(ray.shutdown)
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    with machine.environment(HOME=home, XDG_CACHE_HOME=cache):
        _init(
            address="local",
            num_cpus=machine.cores(),
            include_dashboard=False,
            object_store_memory=200_000_000,  # data goes through files
        )


def connect(address: str | None) -> None:
    """Join or start a cluster. Call it inside a `session`. A connection that the caller made is used as it is."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS")
    if address in (None, "local"):
        _start_embedded(_sessions[0])
        return
    import ray

    try:
        host, _, port = str(address).rpartition("/")[2].rpartition(":")
        if host and port.isdecimal():  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
        _init(address=address)
    except (OSError, ValueError) as error:
        raise UsageError(f"{address}: no Ray cluster answers there ({first_line(error)})") from error
    _sessions[0].callback(ray.shutdown)


def is_embedded() -> bool:
    return _embedded.is_set()


def external_address(address: str | None) -> str | None:
    """Return the address of the user's own cluster, if there is one."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" or is_embedded() else address


def can_reach_back(address: str | None) -> bool:
    """Whether there is a cluster whose nodes can connect to this process. Through Ray Client, they cannot."""
    return (address := external_address(address)) is not None and not address.startswith("ray://")


def _problem_with(paths: Sequence[str]) -> tuple[str, str] | None:
    """Return the first path that this node cannot use, and why."""
    for path in paths:
        try:
            if not storage.exists(path):
                return path, "does not see it"
        except (UsageError, OSError) as error:
            return path, f"cannot use it ({first_line(error)})"
    return None


def _ask_nodes(question: Callable[..., Any], *arguments: Any, having: str = "") -> Iterator[tuple[str, Any]]:
    """Call `question` on every node, or on those `having` a resource. Yield each node's address and its answer."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    task = ray.remote(num_cpus=0, max_calls=1)(question)
    asked = {
        task.options(scheduling_strategy=OnNode(node["NodeID"], soft=False)).remote(*arguments): node
        for node in ray.nodes()
        if node["Alive"] and (not having or node["Resources"].get(having))
    }
    for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_NODE_SECONDS)[0]:
        # A node may leave before it answers.
        with contextlib.suppress(ray.exceptions.TaskUnschedulableError, ray.exceptions.WorkerCrashedError):
            yield asked[answer]["NodeManagerAddress"], ray.get(answer)


def unshared(paths: Sequence[str]) -> str | None:
    """Say which of these files a node does not see, if any. A claim stands for its folder."""
    for node, problem in _ask_nodes(_problem_with, paths):
        if problem:
            return f"{problem[0].removesuffix('/' + claims.FILE)}: node {node} {problem[1]}"
    return None


def check_shared(address: str | None, folder: str, witness: str | None = None) -> None:
    """Check that every node of the user's cluster, if any, sees a folder. Call it inside a `session`.

    The nodes look for the file `witness`, or else for the folder's claim.
    """
    if external_address(address):
        connect(address)
        witness = witness or storage.join(folder, claims.FILE)
        if problem := unshared([witness]):
            raise UsageError(f"{problem.replace(witness, folder)}. Every node needs the same storage.")


def tracking_environment() -> dict[str, str]:
    """Return the variables that a worker needs to find `models:/name/version`."""
    return {name: os.environ[name] for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI") if name in os.environ}


def become_worker(environment: Mapping[str, str]) -> None:
    """Set up a worker's process. It may start at any time of a job, even while the store or MLflow is down."""
    os.environ.update(environment)
    storage.work_for_a_driver()
    mlflow_client.be_patient()


def _thread_limit() -> str:
    """Return the user's `OMP_NUM_THREADS`. Ray sets it to 1 for a submitted job's driver, which is ignored."""
    limit, job = os.environ.get("OMP_NUM_THREADS", ""), os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    if job and limit == "1":
        return str((json.loads(job).get("runtime_env") or {}).get("env_vars", {}).get("OMP_NUM_THREADS", ""))
    return limit


class Resources(NamedTuple):
    """What a cluster or this machine has."""

    cpus: float
    gpus: float
    node_cpus: float
    """Of the largest node."""
    node_memory_bytes: float
    is_local: bool = False

    @classmethod
    def of(cls, nodes: Sequence[Mapping[str, float]]) -> "Resources":
        """`nodes` has each node's resources, as Ray names them."""
        cpus, gpus, memory = ([node.get(name, 0) for node in nodes] for name in ("CPU", "GPU", "memory"))
        return cls(sum(cpus), sum(gpus), max(cpus, default=0), max(memory, default=0))


def resources() -> Resources:
    import ray

    return Resources.of([node["Resources"] for node in ray.nodes() if node["Alive"]])


class Share(NamedTuple):
    """How many workers there are, and what each gets."""

    workers: int
    cpus: float
    gpus: float
    threads: int
    memory: float = 1.0
    """The part of its GPUs' memory, or else of its node's, that is a worker's."""


def _torch_has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def settled(device: str) -> str:
    """Return what `auto` means now. A job that then loses its GPUs waits for others, and does not move to the cores.

    Ray also counts GPUs that PyTorch cannot use for CUDA, such as Apple's, so the nodes that have one are asked.
    """
    answers = [] if device == "cpu" else [answer for _, answer in _ask_nodes(_torch_has_gpu, having="GPU")]
    if device == "cuda" and answers and not any(answers):
        raise UsageError("device is cuda, but PyTorch finds no GPU that it can use on any node")
    return device if device != "auto" else "cuda" if any(answers) else "cpu"


def _places_on_cores(nodes: Sequence[Mapping[str, float]], bytes_each: int) -> float:
    """Ray places workers by their cores, so the node with the least memory for each core sets the number for all."""
    nodes = [node for node in nodes if node.get("CPU")]
    fitting = (max(node["memory"] // bytes_each, 1) / node["CPU"] for node in nodes if bytes_each)
    return round(sum(node["CPU"] for node in nodes) * min([1, *fitting]))


def divide(
    workers: int | None,
    device: str,
    *,
    most: float = math.inf,
    may_share_gpus: bool = False,
    gpus_wanted: int | None = None,
    gpus_each: int = 1,
    bytes_each: int = 0,
) -> Share:
    """Divide the cluster among `workers`: by default one per GPU, or else one per core, up to `most`.

    With `gpus_each` above 1, a worker gets that many whole GPUs of one node. On cores, the default is also no more
    than each node has `bytes_each` for.
    """
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus, gpus = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    on_gpus = bool(gpus_wanted) or device == "cuda" or (gpus > 0 and settled(device) == "cuda")
    gpus_each = gpus_each if on_gpus else 1
    if gpus_each > 1:
        gpus, may_share_gpus = sum(node.get("GPU", 0) // gpus_each * gpus_each for node in nodes), False
    places = (gpus_wanted or gpus) // gpus_each if on_gpus else _places_on_cores(nodes, bytes_each)
    workers = int(min(workers or max(places, 1), most))
    if gpus_each > 1 and gpus_wanted and gpus_wanted < workers * gpus_each:
        raise UsageError(f"{workers} workers of {gpus_each} GPUs each need more than the {gpus_wanted} GPUs given")
    needed = workers * gpus_each if gpus_each > 1 else gpus_wanted or (1 if may_share_gpus else workers)
    if on_gpus and gpus < needed:
        grouped = f" in groups of {gpus_each}" if gpus_each > 1 else ""
        asked = f"{max(needed, gpus_wanted or workers)} GPUs are needed{grouped}"
        if is_embedded():
            raise UsageError(f"{asked}, and this machine has {gpus:g}")
        console.warn(f"{asked} and the cluster has {gpus:g}; waiting for it to grow")
    gpus = gpus_wanted or gpus
    smallest = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
    per_node = math.ceil(workers / max(1, sum(bool(node.get("CPU")) for node in nodes)))
    each = max(cpus, 1) / workers
    each = max(1, smallest // per_node) if each >= 1 else math.floor(100 * smallest / per_node) / 100
    gpu = (1 / math.ceil(workers / gpus) if may_share_gpus and gpus else gpus_each) if on_gpus else 0
    # Threads that share cores with other work spin for each other, and run many times slower than one would.
    limit = _thread_limit()
    threads = max(1, int(min(each, int(limit)) if limit.isdecimal() else each))
    gpu = math.floor(100 * gpu) / 100
    return Share(workers, min(each, 1) if on_gpus else each, gpu, threads, min(gpu, 1) if on_gpus else 1 / per_node)
