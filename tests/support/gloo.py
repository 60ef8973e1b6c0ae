"""Training workers as plain processes, which start far sooner than Ray's."""

import functools
import multiprocessing
import os
import signal
import tempfile

import cloudpickle
import torch
from torch import distributed

from keystitch.training import loop
from keystitch.training.process_group import ProcessGroup

_MODELS = ("llama", "t5", "gpt2", "marian")
_PRELOADED = ["keystitch.training.worker", "keystitch.training.shard_files", "peft"]


def _worker(rank, size, folder, function, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    cloudpickle.loads(function)(ProcessGroup(torch.device("cpu"), rank, size))
    distributed.barrier()


def run(function, size):
    """Call `function` with each worker's process group. The workers are forked from one that has done the imports."""
    multiprocessing.set_forkserver_preload([*_PRELOADED, *(f"transformers.models.{m}.modeling_{m}" for m in _MODELS)])
    with tempfile.TemporaryDirectory() as folder:
        arguments = (size, folder, cloudpickle.dumps(function), dict(os.environ))
        torch.multiprocessing.start_processes(_worker, arguments, size, start_method="forkserver")


def _work_until(job, killed_at, process_group):
    step = loop.Trainer.step

    def step_or_die(self, number, *rest):
        if number == killed_at and not process_group.is_leader:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(self, number, *rest)

    loop.Trainer.step = step_or_die
    job.work(process_group)


def run_job(job, killed_at=None):
    """Stands in for `run_on_ray`."""
    run(functools.partial(_work_until, job, killed_at), job.recipe.train.workers)
