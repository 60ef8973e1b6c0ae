"""Ray Train around the loop: it places the workers, joins them in a process group, and restarts lost ones."""

import os
import tempfile
import uuid
from typing import Any

import torch

from keystitch import storage
from keystitch.errors import KeystitchError, UsageError, first_line
from keystitch.models import networks
from keystitch.runtime import cluster
from keystitch.training.checkpoints import FOLDER
from keystitch.training.process_group import ProcessGroup
from keystitch.training.worker import WorkerJob


def _worker(config: dict[str, Any]) -> None:
    import ray.train
    import ray.train.torch

    job, context = config["job"], ray.train.get_context()
    torch.set_num_threads(config["threads"])
    os.environ.update(config["environment"])
    if storage.exists(job.failure_path):  # restarted after an error that would only come again
        return
    try:
        networks.choose_device(config["device"])
        node = ray.get_runtime_context().get_node_id()
        job.work(ProcessGroup(ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size(), node))
    except KeystitchError as error:
        storage.write_json(job.failure_path, {"usage": isinstance(error, UsageError), "message": str(error)})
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


def run_on_ray(job: WorkerJob) -> None:
    settings = job.recipe.train
    # Ray resumes a run whose name it has seen. Our checkpoints do the resuming, so each start has a new name.
    ray_folder = storage.join(job.out, FOLDER, "ray")
    storage.remove(job.failure_path)
    with cluster.session(), tempfile.TemporaryDirectory() as scratch:
        cluster.connect(job.recipe.ray_address)
        cluster.check_shared(job.recipe.ray_address, job.out)
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchConfig, TorchTrainer

        from keystitch.training.rendezvous import SingleMachineConfig

        share = cluster.divide(settings.workers, settings.device)
        resources = {"CPU": share.cpus} | ({"GPU": share.gpus} if share.gpus else {})
        config = {"job": job, "threads": share.threads, "environment": cluster.tracking_environment()}
        config["device"] = "cuda" if share.gpus else "cpu"
        backend = "nccl" if share.gpus else "gloo"
        trainer = TorchTrainer(
            _worker,
            train_loop_config=config,
            torch_config=SingleMachineConfig(backend, folder=scratch)
            if cluster.is_embedded()
            else TorchConfig(backend),
            scaling_config=ScalingConfig(
                num_workers=share.workers, use_gpu=bool(share.gpus), resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex, **_ray_storage(ray_folder), failure_config=FailureConfig(settings.max_failures)
            ),
        )
        try:
            trainer.fit()
        except SystemExit:  # how Ray Train answers Ctrl-C, with status 0
            raise KeyboardInterrupt from None
        except TrainingFailedError as error:
            if not storage.exists(job.failure_path):
                cause = first_line(Exception(str(error).strip().rpartition("\n")[2]))
                raise KeystitchError(f"training failed: {cause}. The same command resumes it.") from error
    storage.remove(ray_folder)
    if storage.exists(job.failure_path):
        failure = storage.read_json(job.failure_path)
        raise (UsageError if failure["usage"] else KeystitchError)(failure["message"])
