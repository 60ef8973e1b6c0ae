"""The prepare job: a corpus becomes a data set, on any Beam runner."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from keystitch import claims, console, dataset, machine, storage
from keystitch.dataset import Dataset
from keystitch.errors import UsageError
from keystitch.pipelines import corpus, keywords
from keystitch.pipelines.steps import WORK, Receipt, Shard, Steps, Stripe, plan_stripes
from keystitch.settings import Recipe, trained_as

#: Below this much input, starting worker processes costs more than they save.
_IN_PROCESS_BYTES = 200_000
_OWNED = (dataset.MANIFEST, WORK, *dataset.SPLITS, *(f"{split}.requests.jsonl" for split in dataset.HELD_OUT))
_REMEDIES = {
    "too_long": "For running text, set prepare.unit=document.",
    "too_short": "Lower prepare.min_words to keep short texts.",
    "not_a_sentence": "For headlines or lower-cased text, set prepare.whole_sentences=false.",
}


def _runner_options(beam_options: Sequence[str], input_bytes: int) -> list[str]:
    if any(option.partition("=")[0] == "--runner" for option in beam_options):
        return list(beam_options)
    local = ["--runner=FnApiRunner"]  # the default runner downloads a binary
    if any("direct_num_workers" in option for option in beam_options) or input_bytes > _IN_PROCESS_BYTES:
        local += ["--direct_running_mode=multi_processing", f"--direct_num_workers={machine.cores()}"]
    return [*local, *beam_options]


def _run_pipeline(steps: Steps, stripes: list[Stripe], arguments: list[str]) -> None:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    try:
        options = PipelineOptions(arguments)
        known = options.get_all_options()
    except SystemExit as error:  # Beam's argparse has said why
        raise UsageError(f"Beam refused its options: {' '.join(arguments)}") from error
    if "--runner=FnApiRunner" in arguments:  # other runners add options of their own
        for name in (argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--")):
            if name not in known and name.removeprefix("no_") not in known and f"{name}s" not in known:
                raise UsageError(f"--{name}: Beam has no such option")
    try:
        pipeline = beam.Pipeline(options=options)
    except ValueError as error:
        raise UsageError(f"Beam refused its options: {' '.join(str(error).split())}") from error
    with pipeline:
        # Only names of work travel through Beam; sentences travel through files.
        _ = (
            pipeline
            | "Stripes" >> beam.Create([tuple(stripe) for stripe in stripes])
            | "Read" >> beam.Map(lambda stripe: steps.read(Stripe(*stripe)))
            | "Gather" >> beam.combiners.ToList()
            | "Plan" >> beam.FlatMap(lambda receipts: [tuple(shard) for shard in steps.plan(receipts)])
            | "Spread" >> beam.Reshuffle()
            | "Build" >> beam.Map(lambda shard: steps.build(Shard(*shard)))
        )


def _progress(steps: Steps, stripes: int) -> tuple[float, str]:
    done = len([name for name in storage.children(steps.work("receipts")) if name.endswith(".json")])
    if not storage.exists(steps.work("plan.json")):
        return 0.2 * done / stripes, "reading"
    shards = len(storage.read_json(steps.work("plan.json"))["shards"])
    return 0.2 + 0.8 * (done - stripes) / max(shards, 1), f"{done - stripes} of {shards} shards"


def _summarise(steps: Steps, stripes: list[Stripe], shards: list[Shard]) -> dict[str, Any]:
    def receipts(tasks: Sequence[Stripe | Shard]) -> list[Receipt]:
        return [storage.read_json(steps.work("receipts", f"{task.name}.json")) for task in tasks]

    reads = receipts(stripes)
    built = {split: receipts([shard for shard in shards if shard.split == split]) for split in dataset.SPLITS}
    builds = [receipt for split in built.values() for receipt in split]
    read = sum(receipt["read"] for receipt in reads)
    dropped = sum((Counter(receipt["dropped"]) for receipt in reads), Counter[str]())
    dropped["not_sampled"] = read - dropped.total() - sum(receipt["read"] for receipt in builds)
    dropped = sum((Counter(receipt["dropped"]) for receipt in builds), +dropped)
    return {
        "read": read,
        "kept": sum(receipt["examples"] for receipt in builds),
        "dropped": dict(sorted(dropped.items())),
        "problems": [problem for receipt in reads for problem in receipt["problems"]][: corpus.MAX_NAMED_PROBLEMS],
        "with_source": sum(receipt["with_source"] for receipt in builds),
        "splits": {
            split: {key: sum(receipt[key] for receipt in parts) for key in ("examples", "pairs")}
            for split, parts in built.items()
        },
        "shards": {
            split: [
                {"path": receipt["path"], "row_groups": math.ceil(receipt["pairs"] / dataset.GROUP_PAIRS)}
                for receipt in parts
                if receipt["pairs"]
            ]
            for split, parts in built.items()
        },
    }


def _check_not_empty(summary: dict[str, Any], inputs: Sequence[str]) -> None:
    if summary["splits"]["train"]["examples"]:
        return
    causes = [f"{count} {reason}" for reason, count in {"read": summary["read"], **summary["dropped"]}.items()]
    causes += [f"{summary['kept']} held out by prepare.test and prepare.validation"] if summary["kept"] else []
    hint = "".join(f" {_REMEDIES[reason]}" for reason in summary["dropped"] if reason in _REMEDIES)
    raise UsageError(
        f"{', '.join(inputs)}: no sentence is left to train on ({', '.join(causes)})."
        f"{hint} {''.join(summary['problems'][:1])}".strip()
    )


def _check_settings(recipe: Recipe) -> None:
    keywords.ranker(recipe.prepare.keywords.extractor, recipe.prepare.language, 1)
    if recipe.prepare.free_order_share and recipe.method in ("staged", "infill"):
        raise UsageError(f"prepare.free_order_share: {recipe.method} shows keywords in their order. Set it to 0.")


def prepare(recipe: Recipe, out: str, *, beam_options: Sequence[str] = (), overwrite: bool = False) -> Dataset:
    """Write the data set of `recipe.corpus` to `out`, unless it is there already."""
    out = storage.absolute(out)
    _check_settings(recipe)
    paths = [path for path in corpus.find_files(recipe.corpus) if not path.startswith(out + os.sep)]
    digests = {path: storage.file_digest(path) for path in paths}
    paths.sort(key=digests.__getitem__)  # so that renaming a file changes nothing
    settings = {
        "task": recipe.task,
        "method": trained_as(recipe.method),
        "seed": recipe.seed,
        "prepare": recipe.prepare.model_dump(mode="json"),
    }
    inputs = storage.fingerprint([digests[path] for path in paths])
    claims.claim(out, {"stage": "prepare", "inputs": inputs, **settings}, overwrite=overwrite, owned=_OWNED)
    if storage.exists(storage.join(out, dataset.MANIFEST)):
        console.skipped("prepare")
        return Dataset.open(out)

    steps = Steps(out, recipe.prepare, recipe.method, recipe.seed)
    sizes = [storage.size(path) for path in paths]
    stripes = plan_stripes(paths, sizes)
    storage.remove(steps.work("error.json"))
    with (
        console.progress("prepare") as advance,
        console.in_background(lambda: advance(*_progress(steps, len(stripes)))),
        machine.no_children_left(),
    ):
        _run_pipeline(steps, stripes, _runner_options(beam_options, sum(sizes)))
    try:
        if storage.exists(steps.work("error.json")):
            raise UsageError(storage.read_json(steps.work("error.json")))
        shards = [Shard(*shard) for shard in storage.read_json(steps.work("plan.json"))["shards"]]
        summary = _summarise(steps, stripes, shards)
        _check_not_empty(summary, recipe.corpus)
    except UsageError:  # the user must change something, and should not need --overwrite for that
        for name in _OWNED:
            storage.remove(storage.join(out, name))
        raise
    for problem in summary["problems"][:3]:
        console.warn(f"{problem} ({summary['dropped']['unreadable']} unreadable in all)")

    for split in dataset.HELD_OUT:
        with storage.writing(dataset.requests_path(out, split)) as file:
            for shard in shards:
                file.write(storage.read_bytes(steps.work("requests", shard.name)) if shard.split == split else b"")
    manifest = {
        "format_version": dataset.FORMAT_VERSION,
        "fingerprint": storage.fingerprint([inputs, settings]),
        "inputs": {"fingerprint": inputs, "files": len(paths), "bytes": sum(sizes)},
        "settings": settings,
        **summary,
    }
    storage.write_json(storage.join(out, dataset.MANIFEST), manifest)
    storage.remove(steps.work())
    return Dataset(out, manifest)
