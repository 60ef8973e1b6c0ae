"""From the steps' receipts to a finished data set."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from keystitch import dataset, storage
from keystitch.dataset import Dataset
from keystitch.errors import UsageError
from keystitch.pipelines import corpus
from keystitch.pipelines.steps import Receipt, Shard, Steps, Stripe

_REMEDIES = {
    "too_long": "For running text, set prepare.unit=document.",
    "too_short": "Lower prepare.min_words to keep short texts.",
    "not_a_sentence": "For headlines or lower-cased text, set prepare.whole_sentences=false.",
    "held_out": "The training files repeat the held-out ones.",
}


def _listing(built: dict[str, list[Receipt]], rows: str, prefix: str = "") -> dict[str, Any]:
    return {
        split: [
            {"path": prefix + receipt["path"], "row_groups": math.ceil(receipt[rows] / dataset.GROUP_PAIRS)}
            for receipt in parts
            if receipt[rows]
        ]
        for split, parts in built.items()
    }


def summarise(steps: Steps, stripes: Sequence[Stripe], shards: Sequence[Shard]) -> dict[str, Any]:
    def receipts(tasks: Sequence[Stripe | Shard]) -> list[Receipt]:
        return [storage.read_json(steps.work("receipts", f"{task.name}.json")) for task in tasks]

    reads = receipts(stripes)
    built = {
        dataset.split_name(split, steps.task_name): receipts([shard for shard in shards if shard.split == split])
        for split in dataset.SPLITS
    }
    builds = [receipt for split in built.values() for receipt in split]
    read = sum(receipt["read"] for receipt in reads)
    dropped = sum((Counter(receipt["dropped"]) for receipt in reads), Counter[str]())
    dropped["not_sampled"] = read - dropped.total() - sum(receipt["read"] for receipt in builds)
    dropped = sum((Counter(receipt["dropped"]) for receipt in builds), +dropped)
    summary = {
        "read": read,
        "kept": sum(receipt["examples"] for receipt in builds),
        "dropped": dict(sorted(dropped.items())),
        "problems": [problem for receipt in reads for problem in receipt["problems"]][: corpus.MAX_NAMED_PROBLEMS],
        "with_source": sum(receipt["with_source"] for receipt in builds),
        "splits": {
            split: {key: sum(receipt[key] for receipt in parts) for key in ("examples", "pairs")}
            for split, parts in built.items()
        },
        "shards": _listing(built, "pairs"),
    }
    if steps.task_name == "keywords":
        return summary
    trained = {key: sorted({name for one in built["train"] for name in one[key]}) for key in ("labels", "categories")}
    return summary | trained | {"graph_shards": _listing(built, "graphs", f"{dataset.GRAPHS}/")}


def check_not_empty(summary: dict[str, Any], inputs: Sequence[str]) -> None:
    if summary["splits"]["train"]["examples"]:
        return
    causes = [f"{count} {reason}" for reason, count in {"read": summary["read"], **summary["dropped"]}.items()]
    causes += [f"{summary['kept']} held out for testing and validation"] if summary["kept"] else []
    hint = "".join(f" {_REMEDIES[reason]}" for reason in summary["dropped"] if reason in _REMEDIES)
    raise UsageError(
        f"{', '.join(inputs)}: no sentence is left to train on ({', '.join(causes)})."
        f"{hint} {''.join(summary['problems'][:1])}".strip()
    )


def _marked(lines: bytes, categories: Sequence[str]) -> bytes:
    """Requests, each saying whether training has seen its category."""
    rows = [json.loads(line) for line in lines.splitlines()]
    marked = (row | {"seen": row["category"] in categories} if "category" in row else row for row in rows)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in marked).encode()


def finish(steps: Steps, shards: Sequence[Shard], manifest: dict[str, Any]) -> Dataset:
    data = Dataset(steps.out, manifest)
    for split in dataset.HELD_OUT:
        with storage.writing(data.requests(split)) as file:
            for shard in shards:
                lines = storage.read_bytes(steps.work("requests", shard.name)) if shard.split == split else b""
                file.write(_marked(lines, manifest["categories"]) if manifest.get("categories") else lines)
    storage.write_json(storage.join(steps.out, dataset.MANIFEST), manifest)
    storage.remove(steps.work())
    for split in manifest["splits"]:
        storage.sweep(storage.join(steps.out, split))
    return data


def union(folder: str, parts: Sequence[Dataset], inputs: Sequence[str]) -> Dataset:
    """One data set of several that lie below `folder`. No shard is copied."""
    manifests = [part.manifest for part in parts]

    def total(counts: Sequence[dict[str, int]]) -> dict[str, int]:
        return {key: sum(one.get(key, 0) for one in counts) for key in sorted({key for one in counts for key in one})}

    def interleaved(kind: str, split: str) -> list[dict[str, Any]]:
        """So that the first shards are a sample of all parts."""
        placed = [
            (index / len(shards), shard | {"path": f"{part.folder.removeprefix(folder + '/')}/{shard['path']}"})
            for part in parts
            for shards in [part.manifest[kind][split]]
            for index, shard in enumerate(shards)
        ]
        return [shard for _, shard in sorted(placed, key=lambda entry: entry[0])]

    first, splits = manifests[0], manifests[0]["splits"]
    fingerprint = storage.fingerprint([manifest["fingerprint"] for manifest in manifests])
    sizes = total([{key: manifest["inputs"][key] for key in ("files", "bytes")} for manifest in manifests])
    whole = {
        "format_version": dataset.FORMAT_VERSION,
        "fingerprint": fingerprint,
        "inputs": {"fingerprint": storage.fingerprint([one["inputs"]["fingerprint"] for one in manifests]), **sizes},
        "settings": first["settings"],
        **{key: sum(manifest[key] for manifest in manifests) for key in ("read", "kept", "with_source")},
        "dropped": total([manifest["dropped"] for manifest in manifests]),
        "problems": [problem for one in manifests for problem in one["problems"]][: corpus.MAX_NAMED_PROBLEMS],
        "splits": {split: total([manifest["splits"][split] for manifest in manifests]) for split in splits},
    }
    for kind in first.keys() & {"shards", "graph_shards"}:
        whole[kind] = {split: interleaved(kind, split) for split in splits}
    for key in first.keys() & {"labels", "categories"}:
        whole[key] = sorted({name for manifest in manifests for name in manifest[key]})
    check_not_empty(whole, inputs)
    data = Dataset(folder, whole)
    for split in dataset.HELD_OUT:
        with storage.writing(data.requests(split)) as file:
            for part in parts:
                file.write(storage.read_bytes(part.requests(split)))
    storage.write_json(storage.join(folder, dataset.MANIFEST), whole)
    return data
