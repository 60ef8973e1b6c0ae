"""How the prepare job scales over Dask workers."""

import functools
import importlib
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import distributed
import typer

from benchmarks import data, output
from benchmarks.options import Corpus
from benchmarks.stages import write_corpus
from benchmarks.timing import wall_time
from keystitch.commands.options import logged
from keystitch.files.recipes import load_recipe
from keystitch.pipelines import job, steps
from keystitch.runtime import cluster, dask_on_ray


def _prepare_on(count: int, corpus: Path) -> dict[str, float]:
    # The functions in here reach the workers by value, since those cannot import the benchmarks.
    def import_everything() -> None:
        for name in ("apache_beam.runners.dask.dask_runner", "keystitch.pipelines.tasks.plain"):
            importlib.import_module(name)

    def start_counting(dask_worker: Any) -> None:
        """Import what a worker needs, and count its CPU seconds in each step."""
        import_everything()

        def counted(step: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(step)
            def call(*arguments: Any) -> Any:
                started, result = time.thread_time(), step(*arguments)
                dask_worker.spent[step.__name__] += time.thread_time() - started
                return result

            return call

        dask_worker.spent = Counter()
        for owner, name in ((steps.Steps, "read"), (steps.Steps, "build"), (steps, "plan_all")):
            setattr(owner, name, counted(getattr(owner, name)))

    import_everything()
    recipe = load_recipe(None, changes={"corpus": str(corpus), "prepare": {"deduplicate": True}})
    with (
        tempfile.TemporaryDirectory() as out,
        dask_on_ray.workers(count) as address,
        distributed.Client(address, set_as_default=False) as client,
    ):
        client.wait_for_workers(count)
        client.run(start_counting)
        options, started = [f"--dask_client_address={address}"], time.thread_time()
        seconds, prepared = wall_time(lambda: job.prepare(recipe, out, beam_options=options))
        serial = time.thread_time() - started
        spent = [Counter(one) for one in client.run(lambda dask_worker: dict(dask_worker.spent)).values()]
        peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss).values()
    serial += sum(one["plan_all"] for one in spent)
    return {
        "sentences": prepared.manifest["read"],
        "seconds": seconds,
        "serial_cpu_seconds": serial,
        "critical_cpu_seconds": serial + sum(max(one[step] for one in spent) for step in ("read", "build")),
        "largest_share": max(map(Counter.total, spent)) / sum(map(Counter.total, spent)),
        "worker_peak_gb": max(peaks) / 1e6,
    }


def nodes(
    sentences: Annotated[int, typer.Option(help="The size of the corpus.")] = 200_000,
    workers: Annotated[list[int] | None, typer.Option(help="A number of workers; may be repeated. [1 and 2]")] = None,
    given_keywords: Annotated[bool, typer.Option(help="Skip YAKE, which takes most of the time.")] = False,
    corpus: Corpus = data.ONE_BILLION_WORD,
) -> None:
    """Compare prepare on one Dask worker with prepare on two, as they are started on Ray. Start-up is not counted.

    Each worker is a process with one thread, and they talk over TLS. `speed-up` goes by the clock, so it needs an idle
    core for each. The critical path does not. It adds the CPU seconds of the driver's main thread, of planning, of the
    busiest reader and of the busiest builder, and leaves out Dask's own.
    """
    with logged(), tempfile.TemporaryDirectory() as folder, cluster.session():
        write_corpus(corpus, Path(folder), sentences, with_keywords=given_keywords)
        cluster.connect(None)
        table = {f"{count} workers": _prepare_on(count, Path(folder)) for count in workers or (1, 2)}
    output.table("Preparing", table)
    first, *_, last = [*table.values()] * 2
    ratios = {"speed-up": "seconds", "speed-up of the critical path": "critical_cpu_seconds"}
    output.figures({name: first[column] / last[column] for name, column in ratios.items()})
