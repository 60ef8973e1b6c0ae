"""Dependency placement at beam 20: RESEAL's coverage against DBA's and Rerank's, and what it costs."""

import json
from pathlib import Path

import torch

from keystitch import storage
from keystitch.commands.options import logged
from keystitch.files.recipes import load_recipe
from keystitch.inference.generator import Generator
from keystitch.models.decoding import Decoding
from keystitch.pipelines.job import prepare
from keystitch.workflows import run

import trained
from timing import race, report, timed


def main() -> None:
    parser = trained.parser(__doc__)
    parser.add_argument("--rows", type=int, help="score only this many test requests; their order is random")
    parser.add_argument("--timed-rows", type=int, default=150, help="test requests that are decoded in each timed run")
    parser.add_argument("--threads", type=int, default=1)
    parser.set_defaults(corpus=str(trained.DATA / "ewt/*.conllu.xz"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    local = {"train": {"engine": "local"}, "tracking": {"enabled": False}}
    recipe = load_recipe("placement", ["decode.precision=int8", *options.set], {"corpus": options.corpus, **local})
    with logged():
        out = storage.absolute(Path(options.cache, "placement"))
        data, scored = prepare(recipe, f"{out}/data", overwrite=True), f"{out}/requests.jsonl"
        lines = storage.read_bytes(data.requests("test")).splitlines(keepends=True)[: options.rows]
        storage.write_bytes(scored, b"".join(lines))
        settings = recipe.generate.model_copy(update={"requests": (scored,)})
        outcome = run.run(recipe.model_copy(update={"generate": settings}), out)
        requests = list(map(json.loads, lines[: options.timed_rows]))

        def decode(method: str) -> tuple[float, object]:
            """With a newly loaded model, so that no run finds the states that the last one left."""
            generator = Generator(
                Decoding.choose(outcome.model, method, recipe.decode_changes("reseal"), inherit=False)
            )
            return timed(lambda: generator.generate(requests))()

        seconds = race({"dba": lambda: decode("dba"), "reseal": lambda: decode("reseal")}, options.runs)
        keys = ("keyword_coverage", "uc", "lc", "bleu_4")
        rows = {one["name"]: {key: one["metrics"][key] for key in keys} for one in outcome.evaluation["systems"]}
        for method, (taken, _) in seconds.items():
            rows[method]["rows_per_second"] = len(requests) / taken
        figures = {
            f"{key}_{method}": rows[method][key] for key in ("lc", "bleu_4") for method in ("reseal", "dba", "rerank")
        }
        figures |= {"word_coverage_reseal": rows["reseal"]["keyword_coverage"]}
        report(rows, {"reseal_time_vs_dba": seconds["reseal"][0] / seconds["dba"][0], **figures}, as_json=options.json)


if __name__ == "__main__":
    main()
