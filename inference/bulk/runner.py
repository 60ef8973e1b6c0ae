"""Running a job's open shards, in this process or on Ray Data."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from keystitch import storage
from keystitch.config.generate import GenerateSettings
from keystitch.errors import KeystitchError, UsageError
from keystitch.inference.bulk import progress
from keystitch.inference.bulk.shards import Shards
from keystitch.inference.rows import RowWriter
from keystitch.models import backends
from keystitch.models.decoding import GenerationConfig
from keystitch.models.served import ServerConfig
from keystitch.runtime import console

#: From here on, `--engine auto` finds Ray's start-up worth its time.
RAY_FROM_ROWS = 5000
_SHARDS_WANTED, _SMALLEST_SHARD, _LARGEST_SHARD = 32, 250, 5000
_SMALLEST_VLLM_SHARD = 2500
#: Takes a number of finished rows, the error codes among them, and the calls and tokens that they took.
_Count = Callable[[int, Mapping[str, int], Mapping[str, int]], None]


def shard_size(rows: int, decoding: GenerationConfig | None = None) -> int:
    """vLLM's queue runs empty at the end of each shard, so its shards are larger. Their rows are saved as they come."""
    least = _SMALLEST_VLLM_SHARD if decoding and backends.may_use_vllm(decoding) else _SMALLEST_SHARD
    return min(max(math.ceil(rows / _SHARDS_WANTED), least), _LARGEST_SHARD)


class Stopped(KeystitchError):
    """The job was stopped by its server, or at `max_calls`. No row has failed for it."""

    def __init__(self, cause: str, done: tuple[int, int], usage: Mapping[str, int]) -> None:
        kept = "{:,} of {:,} rows are done".format(*done)
        super().__init__(f"{cause}. {kept}, after {console.usage(usage)}. The same command goes on from there.")
        self.cause = cause


def _so_far(shards: Shards) -> tuple[int, Counter[str], Counter[str]]:
    """Return the rows that are done, their error codes, and the calls and tokens that they took."""
    plan, finished = storage.read_json(shards.plan_path), shards.finished()
    done, errors, usage = sum(_rows_in(plan, shard) for shard in finished), Counter[str](), Counter[str]()
    for receipt in map(shards.receipt, finished):
        errors.update(receipt["errors"])
        usage.update(receipt.get("usage", {}))
    for used, rows in map(shards.progress, shards.begun() - finished):
        errors.update(row["error_code"] for row in rows.values() if row["error"])
        usage.update(used)
        done += len(rows)
    return done, errors, usage


def _rows_in(plan: Mapping[str, int], shard: int) -> int:
    size = plan.get("size") or math.ceil(plan["rows"] / plan["shards"])  # the first release recorded no size
    return min(size, plan["rows"] - shard * size)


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


class Runner:
    """One command has one of these. It keeps its model loaded from one set of shards to the next."""

    def __init__(self, folder: str, settings: GenerateSettings, ray_address: str | None) -> None:
        """`folder` is the job's, where `keystitch status` looks for its progress."""
        self.folder, self.settings, self.ray_address = folder, settings, ray_address
        self._loaded: tuple[GenerationConfig, RowWriter] | None = None
        self._earlier_usage = Counter[str]()
        """Of the writers that have been replaced."""

    def _writer(self, decoding: GenerationConfig) -> RowWriter:
        if self._loaded and self._loaded[0] is decoding:
            return self._loaded[1]
        if self._loaded:
            self._earlier_usage.update(self._loaded[1].engine.usage)
        self._loaded, limited = None, decoding
        if isinstance(decoding, ServerConfig) and (limit := decoding.server.max_calls):
            if (left := limit - self._earlier_usage["calls"]) <= 0:
                raise KeystitchError(f"stopped at the limit of {limit:,} calls. The same command goes on from there.")
            limited = replace(decoding, server=decoding.server.model_copy(update={"max_calls": left}))
        self._loaded = decoding, RowWriter(limited, self.settings.device, self.settings.batch_size)
        return self._loaded[1]

    def run(self, shards: Shards, rows: int, decoding: GenerationConfig) -> None:
        """Generate the shards that have no receipt. `rows` is the job's size, or in a retry that of its failures."""
        plan, settings = storage.read_json(shards.plan_path), self.settings
        if not (todo := sorted(set(range(plan["shards"])) - shards.finished())):
            storage.remove(storage.join(self.folder, progress.FILE))
            return
        with (
            console.progress("generate") as advance,
            progress.recording(self.folder, plan["rows"], *_so_far(shards)) as tally,
        ):
            pace, done = console.pace("rows", plan["rows"]), tally.read()["done"]

            def count(new: int, errors: Mapping[str, int], usage: Mapping[str, int]) -> None:
                nonlocal done
                tally.add(new, errors, usage)
                done = min(done + new, plan["rows"])
                advance(done / plan["rows"], pace(done))

            is_large = settings.actors or settings.gpus or rows >= RAY_FROM_ROWS
            if settings.engine == "ray" or (settings.engine == "auto" and is_large and decoding.for_workers()):
                self._on_ray(shards, todo, decoding, count)
            else:
                self._here(shards, todo, decoding, count)

    def _on_ray(self, shards: Shards, todo: list[int], decoding: GenerationConfig, count: _Count) -> None:
        from keystitch.inference.bulk.ray_driver import run_on_ray

        plan, counted = storage.read_json(shards.plan_path), shards.finished()
        for _ in run_on_ray(shards, todo, decoding, self.settings, self.ray_address):
            count(0, {}, {})
            for shard in shards.finished() - counted:
                counted.add(shard)
                receipt = shards.receipt(shard)
                count(_rows_in(plan, shard), receipt["errors"], receipt.get("usage", {}))

    def _here(self, shards: Shards, todo: list[int], decoding: GenerationConfig, count: _Count) -> None:
        writer = self._writer(decoding)
        used = Counter(writer.engine.usage)

        def on_row(row: Mapping[str, Any]) -> None:
            used.update(new := writer.engine.usage - used)
            count(1, {row["error_code"]: 1} if row["error"] else {}, new)

        count(0, {}, {})
        try:
            for shard in todo:
                shards.generate(shard, writer, on_row)
        except KeystitchError as error:
            if writer.engine.usage and type(error) is KeystitchError:
                usage = {name: used + self._earlier_usage[name] for name, used in writer.engine.usage.items()}
                done = _so_far(shards)[0], storage.read_json(shards.plan_path)["rows"]
                raise Stopped(str(error), done, usage) from None
            raise
