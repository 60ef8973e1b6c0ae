"""Decoding speed against Transformers and CTranslate2, with t5-small at beam 5."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from keystitch import Generator
from keystitch.commands.options import logged
from keystitch.config.generate import GenerateSettings
from keystitch.evaluation.systems import read_system
from keystitch.inference.bulk import job as bulk
from keystitch.models.decoding import Decoding
from keystitch.runtime import cluster, console, machine

import trained
from judging import Row, judge, read_requests
from peers import StagedPeers
from timing import Contestant, race, report, timed

#: The peers have no shortfall penalty. The paper's length penalty is their best way to texts of full length.
_AS_PEER: dict[str, Any] = {"length_penalty": 2, "shortfall_penalty": 0}
#: Peers bar repeated tokens within a segment, and we bar words across them, so the race on equal terms has neither.
_PLAIN = _AS_PEER | {"no_repeat_words": 0}
_BULK_ROWS_PER_CORE, _BULK_SHARD_ROWS = 200, 100

Texts = list[str | None]


def _in_process(options: argparse.Namespace, requests: Sequence[dict[str, Any]], scratch: Path) -> dict[str, Row]:
    def ours(decoding: Decoding) -> Contestant[Texts]:
        generator = Generator(decoding, "cpu")
        generator.generate(requests[:2])
        return timed(lambda: [row["text"] for row in generator.generate(requests)])

    plain, tuned = (trained.decoding(options, "staged", changes) for changes in (_PLAIN, _AS_PEER))
    single_pass, fastest = (trained.decoding(options, "single-pass", changes) for changes in ({}, trained.FASTEST))
    k2s = trained.decoding(options, "k2s", {})
    torch.set_num_threads(options.threads)
    keywords = [request["keywords"] for request in requests]
    peer, tuned_peer = (StagedPeers(plain.bundle.reference, decoding.settings) for decoding in (plain, tuned))
    converted = tuned_peer.ctranslate2(scratch, options.threads)
    contestants: dict[str, Contestant[Any]] = {
        "staged, Transformers": timed(lambda: peer.generate(peer.transformers(), keywords)),
        "staged": ours(plain),
        "staged, CTranslate2 int8": timed(lambda: tuned_peer.generate(converted, keywords)),
        "single-pass, fastest": ours(fastest),
        "single-pass": ours(single_pass),
        "k2s": ours(k2s),
    }
    return {name: judge(requests, *outcome) for name, outcome in race(contestants, options.runs).items()}


def _bulk(options: argparse.Namespace, requests: Sequence[dict[str, Any]], scratch: Path) -> dict[str, Row]:
    """An actor per core, against one process with a thread per core. The job's own clock leaves start-up out."""
    decoding, cores = trained.decoding(options, "single-pass", trained.FASTEST), machine.cores()
    requests = [requests[index % len(requests)] for index in range(_BULK_ROWS_PER_CORE * cores)]
    (scratch / "requests.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    torch.set_num_threads(cores)

    def job(**engine: Any) -> Contestant[Texts]:
        def run() -> tuple[float, Texts]:
            out, settings = tempfile.mkdtemp(dir=scratch), GenerateSettings(shard_rows=_BULK_SHARD_ROWS, **engine)
            summary = bulk.generate([str(scratch / "requests.jsonl")], out, decoding, settings)
            return summary["seconds"], [answer.text for answer in read_system(out).answers]

        return run

    with cluster.session():
        contestants = {f"bulk, {engine}": job(engine=engine, device="cpu") for engine in ("local", "ray")}
        return {name: judge(requests, *outcome) for name, outcome in race(contestants, options.runs).items()}


def _is_as_good(ours: Row, peer: Row, references: Row) -> bool:
    length, theirs, wanted = (row["mean_words"] for row in (ours, peer, references))
    is_long_enough = abs(length - theirs) <= 0.1 * theirs or abs(length - wanted) <= abs(theirs - wanted)
    return (
        is_long_enough and ours["bleu_4"] >= peer["bleu_4"] - 0.3 and ours["repeats_percent"] <= peer["repeats_percent"]
    )


def main() -> None:
    parser = trained.parser(__doc__)
    parser.add_argument("--requests", default=trained.REQUESTS)
    parser.add_argument("--rows", type=int, default=64, help="how many of the requests")
    parser.add_argument("--threads", type=int, default=1, help="for every contestant; a bulk job has an actor per core")
    options = parser.parse_args()
    everything = read_requests(options.requests)
    requests = everything[: options.rows]
    with logged(), tempfile.TemporaryDirectory() as scratch:
        rows = _in_process(options, requests, Path(scratch)) | _bulk(options, everything, Path(scratch))
        rows["references"] = judge(requests, 0, [request["reference"] for request in requests])

        def ratio(ours: str, theirs: str, unit: str = "words") -> float:
            return rows[ours][f"{unit}_per_second"] / rows[theirs][f"{unit}_per_second"]

        fastest, peer = "single-pass, fastest", "staged, CTranslate2 int8"
        counts = _is_as_good(rows[fastest], rows[peer], rows["references"])
        if not counts:
            console.warn("the fastest settings wrote worse text than the peer, so their speed does not count")
        ratios = {
            "staged_vs_transformers": ratio("staged", "staged, Transformers", "sentences"),
            "fastest_vs_ctranslate2": ratio(fastest, peer) if counts else None,
            "single_pass_vs_unconstrained": ratio("single-pass", "k2s"),
            "ray_vs_local": ratio("bulk, ray", "bulk, local"),
        }
        report(rows, ratios, as_json=options.json)


if __name__ == "__main__":
    main()
