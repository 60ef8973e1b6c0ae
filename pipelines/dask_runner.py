"""What Beam's DaskRunner needs to run the prepare job on all the workers of a Dask cluster."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import keystitch
from keystitch import storage
from keystitch.errors import KeystitchError, UsageError, first_line
from keystitch.runtime import console

NAME = "apache_beam.runners.dask.dask_runner.DaskRunner"
_ANSWER_SECONDS = 10
#: The shards are divided among this many tasks, so that all workers finish at nearly the same time.
_TASKS_PER_THREAD, _FEWEST_TASKS = 16, 64
#: Dask gathers the stripes' receipts with many small tasks for each partition, so reading gets fewer partitions.
_TASKS_PER_READER = 4


def _problem_with(version: str, paths: Sequence[str]) -> str | None:
    """Say why the worker that calls this cannot take part in the job."""
    if keystitch.__version__ != version:
        return f"has keystitch {keystitch.__version__}, and this machine has {version}"
    missing = next((path for path in paths if not storage.exists(path)), None)
    return missing and f"does not see {missing}"


def _own(options: Any) -> Any:
    from apache_beam.runners.dask.dask_runner import DaskOptions

    return options.view_as(DaskOptions)


def check(options: Any, paths: Sequence[str]) -> int:
    """Check the cluster that Beam's `options` name, and that its workers see `paths`. Return their count of threads."""
    import distributed

    own = _own(options)
    place, seconds = own.address or own.scheduler_file or "Dask", own.timeout or _ANSWER_SECONDS
    if own.scheduler_file and not storage.exists(own.scheduler_file):  # Dask would wait for it without end
        raise UsageError(f"{place}: no such file")
    try:
        client = distributed.Client(
            own.address, scheduler_file=own.scheduler_file, timeout=seconds, set_as_default=False
        )
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # the last two are for missing TLS settings
        raise UsageError(f"{place}: no Dask scheduler can be used there ({first_line(error)})") from error
    with client:
        for worker, problem in client.run(_problem_with, keystitch.__version__, paths, on_error="return").items():
            if problem:
                cause = problem if isinstance(problem, str) else f"cannot run the job ({first_line(problem)})"
                raise UsageError(f"{place}: worker {worker} {cause}. Each needs this keystitch and the same storage.")
        return sum(client.nthreads().values())


@contextlib.contextmanager
def _spreading(options: Any, threads: int, stripes: int) -> Iterator[None]:
    """Make the runner divide the stripes, and then the shards, among `threads`.

    By itself it reads 128 stripes in one task and ignores `Reshuffle`, so that one worker would build every shard.
    """
    from apache_beam.runners.dask import overrides, transform_evaluator

    if not (threads := max(threads, options.get_all_options()["num_workers"] or 0)):
        console.warn("the Dask cluster has no workers; waiting for it to grow")
    tasks, own = max(_TASKS_PER_THREAD * threads, _FEWEST_TASKS), _own(options)
    if not own.npartitions and not own.partition_size:
        own.npartitions = min(stripes, tasks // _TASKS_PER_READER)

    class Repartition(transform_evaluator.DaskBagOp):
        def apply(self, input_bag: Any, side_inputs: object = None) -> Any:
            return input_bag.repartition(npartitions=1).repartition(npartitions=tasks)

    with mock.patch.dict(transform_evaluator.TRANSLATIONS, {overrides._Reshuffle: Repartition}):
        yield


def run(pipeline: Any, stripes: int, paths: Sequence[str]) -> None:
    """Run a pipeline to its end. Dask cancels the job when its client is closed or lost."""
    with _spreading(pipeline.options, check(pipeline.options, paths), stripes):
        job = pipeline.run()
    with job.client:
        job.wait_until_finish()
        if any(future.status != "finished" for future in job.futures):  # Beam calls such a job done
            raise KeystitchError("prepare failed: the Dask scheduler has stopped. The same command resumes it.")
