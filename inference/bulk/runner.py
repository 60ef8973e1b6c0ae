"""Running a job's open shards, in this process or on Ray Data."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from keystitch import storage
from keystitch.config.generate import GenerateSettings
from keystitch.errors import KeystitchError, UsageError
from keystitch.inference.bulk.shards import Shards
from keystitch.inference.rows import RowWriter
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import console

#: From here on, `--engine auto` finds Ray's start-up worth its time.
RAY_FROM_ROWS = 5000
_SHARDS_WANTED, _SMALLEST_SHARD, _LARGEST_SHARD = 32, 250, 5000


def shard_size(rows: int) -> int:
    return min(max(math.ceil(rows / _SHARDS_WANTED), _SMALLEST_SHARD), _LARGEST_SHARD)


class Stopped(KeystitchError):
    """The job was stopped by its server, or at `max_calls`. No row has failed for it."""

    def __init__(self, cause: str, done: tuple[int, int], usage: Mapping[str, int]) -> None:
        kept = "{:,} of {:,} rows are done".format(*done)
        super().__init__(f"{cause}. {kept}, after {console.usage(usage)}. The same command goes on from there.")
        self.cause = cause


def _rows_done(shards: Shards) -> tuple[int, int]:
    plan, finished = storage.read_json(shards.plan_path), shards.finished()
    whole = sum(min(plan["size"], plan["rows"] - shard * plan["size"]) for shard in finished)
    return whole + sum(len(shards.progress(shard)[1]) for shard in shards.begun() - finished), plan["rows"]


def keeping(
    precision: str | None, decoding: GenerationConfig, settings: GenerateSettings
) -> tuple[GenerationConfig, GenerateSettings]:
    """`auto` is chosen once for a job, although it may go on on another kind of machine."""
    if not precision or decoding.settings.precision != "auto":
        return decoding, settings
    if precision == "int8" and (settings.device == "cuda" or settings.gpus):
        raise UsageError("the job was started in int8, which is for CPUs. Go on without GPUs, or add --overwrite.")
    kept = replace(decoding, settings=decoding.settings.model_copy(update={"precision": precision}))
    return kept, settings.model_copy(update={"device": "cpu"}) if precision == "int8" else settings


def run_shards(
    shards: Shards, count: int, rows: int, decoding: GenerationConfig, settings: GenerateSettings, ray: str | None
) -> None:
    todo = sorted(set(range(count)) - shards.finished())
    if not todo:
        return
    with console.progress("generate") as advance:
        pace = console.pace("rows", rows)

        def report(done: int) -> None:
            advance(done / rows, pace(done))

        is_large = settings.actors or settings.gpus or rows >= RAY_FROM_ROWS
        if settings.engine == "ray" or (settings.engine == "auto" and is_large and decoding.for_workers()):
            from keystitch.inference.bulk.ray_driver import run_on_ray

            for done in run_on_ray(shards, todo, decoding, settings, ray):
                report(round(rows * (1 - (len(todo) - done) / count)))
            return
        writer = RowWriter(decoding, settings.device, settings.batch_size)
        saved = sum(len(shards.progress(shard)[1]) for shard in shards.begun() & set(todo))
        counter = itertools.count(rows - min(rows, round(rows * len(todo) / count)) + saved)

        def on_row() -> None:
            report(min(next(counter), rows))

        on_row()
        try:
            for shard in todo:
                shards.generate(shard, writer, on_row)
        except KeystitchError as error:
            if writer.engine.usage and type(error) is KeystitchError:
                raise Stopped(str(error), _rows_done(shards), writer.engine.usage) from None
            raise
