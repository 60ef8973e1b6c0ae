"""What feeds the training loop, and what its workers hold."""

import functools
import resource
import sys
import tempfile
import time
from typing import Annotated

import psutil
import torch
import typer
from torch import distributed

from benchmarks import output
from benchmarks.options import Settings
from keystitch.config.recipe import Recipe
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.models import bundle
from keystitch.training import job, models, streams
from keystitch.training.process_group import ProcessGroup
from keystitch.training.worker import WorkerJob

Data = Annotated[str, typer.Argument(help="A data set that `keystitch prepare` wrote.")]
RecipeName = Annotated[str, typer.Option(help="A recipe with a pretrained model.")]
_CPU = torch.device("cpu")


def input_path(data: Data, recipe: RecipeName = "laptop", epochs: int = 4, settings: Settings = None) -> None:
    """Read a data set as one worker does, up to the tensors of each batch, with no model.

    Rates are per second of processor time, over all threads. Padding is not counted.
    """
    dataset = Dataset.open(data)
    own = job.for_data(load_recipe(recipe, [*(settings or ()), f"train.epochs={epochs}"]), dataset)
    reader = models.build_generator(own, dataset.manifest["settings"]["method"], None).train_spec(dataset, 0).reader
    process, rows = psutil.Process(), {}
    resident = process.memory_info().rss
    source = streams.stream(reader, own.train, own.seed, streams.Position(), ProcessGroup(_CPU))
    for name, last in (("first epoch", 1), ("later epochs", epochs)):
        started, tokens = time.process_time(), 0
        for sampled in source:
            sampled.batch.tensors(_CPU)
            tokens += sampled.batch.cells()[0]
            if sampled.epochs >= last:
                break
        rate, added = tokens / (time.process_time() - started), process.memory_info().rss - resident
        rows[name] = {"tokens": tokens, "tokens_per_second": round(rate), "added_megabytes": added / 1e6}
    output.table(data, rows)


def _worker(rank: int, recipe: Recipe, data: Dataset, out: str, results: "torch.multiprocessing.SimpleQueue") -> None:
    import peft  # noqa: F401 - libraries are not counted as the model's memory

    distributed.init_process_group("gloo", f"file://{out}/meeting", rank=rank, world_size=recipe.train.workers)
    resident, started = psutil.Process().memory_info().rss, time.process_time()
    WorkerJob(recipe, data, out).work(ProcessGroup(_CPU, rank, recipe.train.workers))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    results.put((peak - resident, time.process_time() - started))
    distributed.barrier()


def sharding(data: Data, recipe: RecipeName = "laptop", workers: int = 2, settings: Settings = None) -> None:
    """Train the same model with DDP and with FSDP, on worker processes of this machine's CPU.

    Memory is a worker's peak resident size from loading to saving, less its size after its imports. With DDP, the
    largest is that of the worker that builds the checkpoints in memory.
    """
    dataset = Dataset.open(data)
    table: dict[str, dict[str, output.Cell]] = {}
    load = functools.partial(load_recipe, recipe, settings or ())
    for kind in ("none", "fsdp"):
        own = job.for_data(load({"train": {"engine": "ray", "workers": workers, "sharding": kind}}), dataset)
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as out:
            torch.multiprocessing.spawn(_worker, (own, dataset, out, results), workers)
            peaks, seconds = zip(*(results.get() for _ in range(workers)), strict=True)
            loss = f"{bundle.read_history(out)[-1]['validation_loss']:.6f}"
        table[kind] = {"largest_gb": max(peaks) / 1e9, "smallest_gb": min(peaks) / 1e9}
        table[kind] |= {"cpu_seconds": sum(seconds), "validation_loss": loss}
    output.table("train.sharding", table)
