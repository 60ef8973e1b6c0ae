"""Ray Train around the loop: it places the workers, joins them in a process group, and restarts lost ones."""

import tempfile
import uuid
from typing import Any

import torch

from keystitch import storage
from keystitch.errors import KeystitchError, UsageError, first_line
from keystitch.models import networks
from keystitch.runtime import cluster, console, tracking
from keystitch.storage import fences
from keystitch.training.checkpoints import FOLDER
from keystitch.training.process_group import ProcessGroup
from keystitch.training.worker import WorkerJob


def _worker(config: dict[str, Any]) -> None:
    import ray.train
    import ray.train.torch

    job, context = config["job"], ray.train.get_context()
    torch.set_num_threads(config["threads"])
    cluster.become_worker(config["environment"])
    if storage.exists(config["failure"]):  # restarted after an error that would only come again
        return
    run = None if context.get_local_rank() else config["run"]
    with fences.enforcing(config["fences"]), tracking.watching_node(run, f"node-{context.get_node_rank()}"):
        try:
            networks.choose_device(config["device"])
            node = ray.get_runtime_context().get_node_id()
            job.work(
                ProcessGroup(ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size(), node)
            )
        except KeystitchError as error:
            storage.write_json(config["failure"], {"usage": isinstance(error, UsageError), "message": str(error)})
            if context.get_world_size() > 1:  # the others wait for this one in a collective, until Ray ends them
                raise


def _ray_storage(folder: str) -> dict[str, Any]:
    """Ray's own client for an object store would have other settings and credentials than ours."""
    if storage.is_local(folder):
        return {"storage_path": folder}
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    class Handler(FSSpecHandler):
        def create_dir(self, path: str, recursive: bool) -> None:
            """An object store has no folders. s3fs would create the bucket, which a role for one bucket may not."""

    store = PyFileSystem(Handler(storage.filesystem(folder)))
    return {"storage_path": folder.partition("://")[2], "storage_filesystem": store}


def _fit(job: WorkerJob, device: str, ray_folder: str, failure_path: str, scratch: str) -> bool:
    """Train on the cluster as it is now. Return False if the workers found no room, as when a node is lost."""
    from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.failure_handling.default import RETRYABLE_CONTROLLER_ERRORS

    from keystitch.training.rendezvous import SeveralHostsConfig, SingleMachineConfig

    settings = job.recipe.train
    share = cluster.divide(settings.workers, device)
    resources = {"CPU": share.cpus} | ({"GPU": share.gpus} if share.gpus else {})
    config = {"job": job, "threads": share.threads, "environment": cluster.tracking_environment()}
    config |= {"device": "cuda" if share.gpus else "cpu", "failure": failure_path, "fences": fences.current()}
    config["run"] = None if cluster.is_embedded() else tracking.current_address()
    backend = "nccl" if share.gpus else "gloo"
    failures = FailureConfig(settings.max_failures, controller_failure_limit=0)
    trainer = TorchTrainer(
        _worker,
        train_loop_config=config,
        torch_config=SingleMachineConfig(backend, folder=scratch)
        if cluster.is_embedded()
        else SeveralHostsConfig(backend),
        scaling_config=ScalingConfig(
            num_workers=share.workers, use_gpu=bool(share.gpus), resources_per_worker=resources
        ),
        # Ray resumes a run whose name it has seen. Our checkpoints do the resuming, so each start has a new name.
        run_config=RunConfig(name=uuid.uuid4().hex, **_ray_storage(ray_folder), failure_config=failures),
    )
    try:
        trainer.fit()
    except ControllerError as error:
        if isinstance(error.controller_failure, RETRYABLE_CONTROLLER_ERRORS):
            return False
        raise
    return True


def run_on_ray(job: WorkerJob) -> None:
    ray_folder = storage.join(job.out, FOLDER, "ray")
    failure_path = storage.join(ray_folder, f"failure-{uuid.uuid4().hex}.json")  # never an earlier command's
    with cluster.session(), tempfile.TemporaryDirectory() as scratch:
        cluster.connect(job.recipe.ray_address)
        cluster.check_shared(job.recipe.ray_address, job.out)
        from ray.train import TrainingFailedError

        device = cluster.settled(job.recipe.train.device)
        try:
            while not _fit(job, device, ray_folder, failure_path, scratch):
                console.warn("the training workers could not be started; dividing the cluster among them again")
        except SystemExit:  # how Ray Train answers Ctrl-C, with status 0
            raise KeyboardInterrupt from None
        except TrainingFailedError as error:
            if not storage.exists(failure_path):
                cause = first_line(Exception(str(error).strip().rpartition("\n")[2]))
                raise KeystitchError(f"training failed: {cause}. The same command resumes it.") from error
    failure = storage.read_json(failure_path) if storage.exists(failure_path) else None
    storage.remove(ray_folder)
    if failure:
        raise (UsageError if failure["usage"] else KeystitchError)(failure["message"])
