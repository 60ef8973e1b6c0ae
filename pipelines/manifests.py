"""From the steps' receipts to a finished data set."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from keystitch import storage
from keystitch.config.tasks import TASKS
from keystitch.files import dataset
from keystitch.files.dataset import Contents, Dataset, Manifest, ShardEntry, ShardKind, SplitSize
from keystitch.pipelines import corpus
from keystitch.pipelines.steps import BuildReceipt, ReadReceipt, Receipt, Shard, Steps, Stripe


def _listing(
    built: dict[str, list[BuildReceipt]], rows: Literal["pairs", "graphs"], prefix: str = ""
) -> dict[str, list[ShardEntry]]:
    return {
        split: [
            {"path": prefix + receipt["path"], "row_groups": math.ceil(receipt[rows] / dataset.GROUP_PAIRS)}
            for receipt in parts
            if receipt[rows]
        ]
        for split, parts in built.items()
    }


def _size(parts: Sequence[BuildReceipt | SplitSize]) -> SplitSize:
    return {"examples": sum(part["examples"] for part in parts), "pairs": sum(part["pairs"] for part in parts)}


def _names(parts: Sequence[BuildReceipt | Manifest], key: Literal["labels", "categories"]) -> list[str]:
    return sorted({name for part in parts for name in part[key]})


def summarise(steps: Steps, stripes: Sequence[Stripe], shards: Sequence[Shard]) -> Contents:
    def receipts(tasks: Sequence[Stripe | Shard], kind: type[Receipt]) -> list[Receipt]:
        return [storage.read_record(steps.work("receipts", f"{task.name}.json"), kind) for task in tasks]

    reads = receipts(stripes, ReadReceipt)
    built = {
        dataset.split_name(split, steps.task_name): receipts(
            [one for one in shards if one.split == split], BuildReceipt
        )
        for split in dataset.SPLITS
    }
    builds = [receipt for split in built.values() for receipt in split]
    read = sum(receipt["read"] for receipt in reads)
    dropped = sum((Counter(receipt["dropped"]) for receipt in reads), Counter[str]())
    dropped["not_sampled"] = read - dropped.total() - sum(receipt["read"] for receipt in builds)
    dropped = sum((Counter(receipt["dropped"]) for receipt in builds), +dropped)
    summary: Contents = {
        "read": read,
        "kept": sum(receipt["examples"] for receipt in builds),
        "dropped": dict(sorted(dropped.items())),
        "problems": [problem for receipt in reads for problem in receipt["problems"]][: corpus.MAX_NAMED_PROBLEMS],
        "with_source": sum(receipt["with_source"] for receipt in builds),
        "with_line_breaks": sum(receipt["with_line_breaks"] for receipt in builds),
        "splits": {split: _size(parts) for split, parts in built.items()},
        "shards": _listing(built, "pairs"),
    }
    if TASKS[steps.task_name].has_relations:
        summary["labels"], summary["categories"] = (
            _names(built["train"], "labels"),
            _names(built["train"], "categories"),
        )
        summary["graph_shards"] = _listing(built, "graphs", f"{dataset.GRAPHS}/")
    return summary


def _marked(lines: bytes, categories: Sequence[str]) -> bytes:
    """Requests, each saying whether training has seen its category."""
    rows = [json.loads(line) for line in lines.splitlines()]
    marked = (row | {"seen": row["category"] in categories} if "category" in row else row for row in rows)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in marked).encode()


def finish(steps: Steps, shards: Sequence[Shard], manifest: Manifest) -> Dataset:
    data = Dataset(steps.out, manifest)
    for split in dataset.HELD_OUT:
        with storage.writing(data.requests(split)) as file:
            for shard in shards:
                lines = storage.read_bytes(steps.work("requests", shard.name)) if shard.split == split else b""
                file.write(_marked(lines, manifest["categories"]) if manifest.get("categories") else lines)
    data.write_manifest()
    storage.remove(steps.work())
    for split in manifest["splits"]:
        storage.sweep(storage.join(steps.out, split))
    return data


def union(folder: str, parts: Sequence[Dataset]) -> Dataset:
    """One data set of several that lie below `folder`. No shard is copied."""
    manifests = [part.manifest for part in parts]

    def interleaved(kind: ShardKind, split: str) -> list[ShardEntry]:
        """So that the first shards are a sample of all parts."""
        placed = [
            (index / len(shards), shard | {"path": f"{part.folder.removeprefix(folder + '/')}/{shard['path']}"})
            for part in parts
            for shards in [part.manifest[kind][split]]
            for index, shard in enumerate(shards)
        ]
        return [shard for _, shard in sorted(placed, key=lambda entry: entry[0])]

    first, splits = manifests[0], manifests[0]["splits"]
    whole: Manifest = {
        "format_version": dataset.FORMAT_VERSION,
        "fingerprint": storage.fingerprint([one["fingerprint"] for one in manifests]),
        "inputs": {
            "fingerprint": storage.fingerprint([one["inputs"]["fingerprint"] for one in manifests]),
            "bytes": sum(one["inputs"]["bytes"] for one in manifests),
            "files": sum(one["inputs"]["files"] for one in manifests),
            "corpus": [file for one in manifests for file in one["inputs"].get("corpus", [])],
        },
        "settings": first["settings"],
        "read": sum(one["read"] for one in manifests),
        "kept": sum(one["kept"] for one in manifests),
        "with_source": sum(one["with_source"] for one in manifests),
        "with_line_breaks": sum(one["with_line_breaks"] for one in manifests),
        "dropped": dict(sorted(sum((Counter(one["dropped"]) for one in manifests), Counter[str]()).items())),
        "problems": [problem for one in manifests for problem in one["problems"]][: corpus.MAX_NAMED_PROBLEMS],
        "splits": {split: _size([one["splits"][split] for one in manifests]) for split in splits},
        "shards": {split: interleaved("shards", split) for split in splits},
    }
    if "graph_shards" in first:
        whole["graph_shards"] = {split: interleaved("graph_shards", split) for split in splits}
        whole["labels"], whole["categories"] = _names(manifests, "labels"), _names(manifests, "categories")
    data = Dataset(folder, whole)
    for split in dataset.HELD_OUT:
        with storage.writing(data.requests(split)) as file:
            for part in parts:
                file.write(storage.read_bytes(part.requests(split)))
    return data.write_manifest()
