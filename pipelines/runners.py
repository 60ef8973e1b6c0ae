"""Beam around the prepare job's steps. Only names of work travel through it; sentences travel through files."""

import contextlib
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from keystitch.errors import KeystitchError, UsageError, first_line
from keystitch.pipelines import dask_runner
from keystitch.pipelines.steps import Shard, Steps, Stripe, plan_all
from keystitch.runtime import console, credentials
from keystitch.storage import fences

_ANSWER_SECONDS = 10
LOCAL = "--runner=FnApiRunner"  # the default runner downloads a binary
DASK = f"--runner={dask_runner.NAME}"


def names(arguments: Sequence[str]) -> list[str]:
    return [argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--")]


def _pipeline(arguments: list[str]) -> Any:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    if DASK in arguments:
        import apache_beam.runners.dask.dask_runner  # it declares its options
    try:
        options = PipelineOptions(arguments)
        known = options.get_all_options()
    except SystemExit as error:  # Beam's argparse has said why
        raise UsageError(f"Beam refused its options: {' '.join(arguments)}") from error
    for name in names(arguments) if LOCAL in arguments else ():  # other runners add options of their own
        if name not in known and name.removeprefix("no_") not in known and f"{name}s" not in known:
            raise UsageError(f"--{name}: Beam has no such option")
    if ":" in (endpoint := known.get("job_endpoint") or ""):
        host, _, port = endpoint.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
        except (OSError, ValueError) as error:
            raise UsageError(f"{endpoint}: no job service answers there ({error})") from error
    try:
        return beam.Pipeline(options=options)
    except (ValueError, ImportError) as error:
        raise UsageError(f"Beam refused its options: {' '.join(str(error).split())}") from error


def _on_loopback() -> contextlib.AbstractContextManager[Any]:
    """The local runner's gRPC servers listen on every interface, and Beam has no option for that."""
    import grpc

    make_server = grpc.server

    def server(*arguments: Any, **options: Any) -> Any:
        made = make_server(*arguments, **options)
        listen = made.add_insecure_port
        made.add_insecure_port = lambda address: listen(address.replace("[::]", "localhost"))
        return made

    return mock.patch.object(grpc, "server", server)


def _run_to_end(pipeline: Any, *, is_local: bool) -> None:
    """A remote job outlives its submitter, so an interruption cancels it."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    job = pipeline.run()
    try:
        if signal.getsignal(signal.SIGINT) is not on_interrupt:  # Beam's would stop the job service first
            signal.signal(signal.SIGINT, on_interrupt)
        if not is_local:
            console.say("prepare: the job is submitted, and an interrupt cancels it")
        job.wait_until_finish()
    except (KeyboardInterrupt, SystemExit):
        try:
            job.cancel()
        except Exception as error:
            cause = credentials.hidden(first_line(error))
            console.warn(f"the Beam job could not be cancelled ({cause}). Stop it on its runner before you resume.")
        raise


def check(arguments: list[str], paths: Sequence[str]) -> None:
    """Refuse options that Beam does not take, and a service that does not answer. Workers must see `paths`."""
    pipeline = _pipeline(arguments)
    if DASK in arguments:
        dask_runner.check(pipeline.options, paths)


def run(parts: Sequence[tuple[Steps, Sequence[Stripe]]], arguments: list[str], paths: Sequence[str]) -> None:
    """One pipeline, for any number of data sets. Its workers must see `paths`."""
    import apache_beam as beam

    steps = [own for own, _ in parts]
    work = [(part, tuple(stripe)) for part, (_, stripes) in enumerate(parts) for stripe in stripes]
    pipeline, held = _pipeline(arguments), fences.current()

    def fenced(step: Callable[..., Any]) -> Callable[[Any], Any]:
        """A worker that outlives this command's lease on the folder may write no more."""

        def call(element: Any) -> Any:
            with fences.enforcing(held):
                return step(*element)

        return call

    _ = (
        pipeline
        | "Stripes" >> beam.Create(work)
        | "Read" >> beam.Map(fenced(lambda part, stripe: (0, (part, steps[part].read(Stripe(*stripe))))))
        | "Gather" >> beam.GroupByKey()
        | "Plan" >> beam.FlatMap(fenced(lambda _, reads: [(part, tuple(one)) for part, one in plan_all(steps, reads)]))
        | "Spread" >> beam.Reshuffle()
        | "Build" >> beam.Map(fenced(lambda part, shard: steps[part].build(Shard(*shard))))
    )
    try:
        if DASK in arguments:
            dask_runner.run(pipeline, len(work), paths)
        else:
            with _on_loopback() if LOCAL in arguments else contextlib.nullcontext():
                _run_to_end(pipeline, is_local=LOCAL in arguments)
    except (KeystitchError, OSError):
        raise
    except Exception as error:  # a worker's failure arrives as text, inside each runner's own kind of error
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        cause = credentials.hidden(next((line for line in reversed(lines) if "Error" in line), lines[-1]))
        raise KeystitchError(f"prepare failed: {cause[:400]}. The same command resumes it.") from error
