"""Why RESEAL's summaries score below DBA's: each under the predicted dependencies, and under only the right ones."""

import argparse
import itertools
from typing import Any

import torch

from keystitch import Generator
from keystitch.evaluation import relation_metrics, scoring
from keystitch.evaluation.systems import Answer
from keystitch.models import loading
from keystitch.models.identifiers import folders
from keystitch.requests.request import parse_request

from guided import interval
from judging import read_requests

SYSTEMS: dict[str, dict[str, Any]] = {
    "dba": {"method": "dba"},
    "reseal": {"method": "reseal", "prefer_met": True},
    "reseal, by score": {"method": "reseal", "prefer_met": False},
}
_SAMPLES = 1000


def with_right_triples(model: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The triples that a faultless predictor would keep: those of the source that the reference has too."""
    bundle = loading.resolve(model)
    parser, predictor = (
        folders.read(bundle.part(name) or bundle.folder, torch.device("cpu")) for name in ("identifier", "predictor")
    )
    given = []
    for row in rows:
        source, summary = row["source"], parse_request(row, 0, source_suffices=True).references[0]
        tree, its_tree = parser.parse([source, summary])
        choices = predictor.example(source, tree, summary, its_tree)
        kept = list(itertools.compress(choices.triples, choices.labels)) if choices else []
        given.append(row | {"relations": kept})
    return given


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="of the `summarization` recipe")
    parser.add_argument("requests", help="such as its data set's dev.requests.jsonl")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--show", action="store_true", help="print the texts that differ from DBA's")
    options = parser.parse_args()
    torch.set_num_threads(1)
    predicted = read_requests(options.requests)[: options.rows]
    for arcs, rows in {"predicted": predicted, "right": with_right_triples(options.model, predicted)}.items():
        first: list[str] = []
        for name, settings in SYSTEMS.items():
            written = Generator.load(options.model, device="cpu", precision="int8", **settings).generate(rows)
            texts = [one["text"] or "" for one in written]
            answers = [
                Answer("", parse_request(row, 0, source_suffices=True), text, [], None)
                for row, text in zip(rows, texts, strict=True)
            ]
            measure = relation_metrics.rouge(answers, "rouge2", None)
            samples = scoring.resample(measure, _SAMPLES)
            if not first:
                first, baseline = texts, samples
            changed = [(old, new) for old, new in zip(first, texts, strict=True) if old != new]
            met, unmet = (sum(len(one[key] or ()) for one in written) for key in ("relations_met", "relations_unmet"))
            print(
                f"{arcs} arcs, {name}: ROUGE-2 {measure.value():.1f}, less DBA's {interval(samples - baseline)}; "
                f"met {100 * met / (met + unmet):.1f}%; {len(changed)} texts differ",
                flush=True,
            )
            for old, new in changed if options.show else ():
                print(f"    {old}\n      {new}")


if __name__ == "__main__":
    main()
