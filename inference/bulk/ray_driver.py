"""Ray Data around the bulk job. Only shard numbers flow through it; each actor commits its own shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from keystitch.config.generate import GenerateSettings
from keystitch.errors import KeystitchError, UsageError, message
from keystitch.inference.bulk.shards import Shards
from keystitch.inference.rows import RowWriter
from keystitch.models import backends
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import cluster, ray_data
from keystitch.storage import fences


class _Actor:
    def __init__(
        self,
        shards: Shards,
        held: fences.Fences,
        configure: Callable[[], GenerationConfig],
        environment: dict[str, str],
        settings: GenerateSettings,
        share: cluster.Share,
    ) -> None:
        import torch

        torch.set_num_threads(share.threads)
        self.shards, self.fences, self.problem = shards, held, ""
        cluster.become_worker(environment)
        try:
            decoding = replace(configure(), memory_share=share.memory)
            self.writer = RowWriter(decoding, settings.device, settings.batch_size)
        except UsageError as error:  # raised here, Ray would restart the actor and bury the message
            self.problem = str(error)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        failure = ""
        try:
            with fences.enforcing(self.fences):  # an actor that has lost its cluster lives on for a while
                for shard in [] if self.problem else batch["shard"]:
                    self.shards.generate(int(shard), self.writer)
        except (KeystitchError, OSError) as error:
            failure = message(error)
        return {"problem": [self.problem] * len(batch["shard"]), "failure": [failure] * len(batch["shard"])}


def run_on_ray(
    shards: Shards, todo: Sequence[int], decoding: GenerationConfig, settings: GenerateSettings, address: str | None
) -> Iterator[int]:
    """Yield the number of shards that are done, as it grows."""
    with cluster.session():
        cluster.connect(address)
        cluster.check_shared(address, shards.folder, shards.plan_path)  # an update's batch has no claim
        import ray.data

        share = ray_data.divide(settings, ray_data.Needs(*backends.needs_of_a_copy(decoding)), most=len(todo))
        ray_data.send_modules_of(decoding.constraints)
        if share.gpus:  # an actor that cannot use its GPU must say so, not run on the CPU
            settings = settings.model_copy(update={"device": "cuda"})
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.op_resource_reservation_enabled = False  # there is one operator, and it may have everything
        work = ray.data.from_items([{"shard": shard} for shard in todo], override_num_blocks=len(todo)).map_batches(
            _Actor,
            fn_constructor_args=(
                shards,
                fences.current(),
                decoding.for_workers(),
                cluster.tracking_environment(),
                settings,
                share,
            ),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=share.workers, max_tasks_in_flight_per_actor=1),
            num_cpus=share.cpus,
            num_gpus=share.gpus,
        )
        yield 0
        for done, batch in enumerate(work.iter_batches(batch_size=None, prefetch_batches=0), 1):
            if problem := batch["problem"][0]:
                raise UsageError(problem)
            if failure := batch["failure"][0]:
                raise KeystitchError(failure)
            yield done
