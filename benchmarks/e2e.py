"""A model of the `e2e` recipe on the rows of E2E that `guided.py` uses, and whether its corpus had any of them."""

import argparse
import json
import time

import torch

from keystitch import Generator
from keystitch.files.recipes import load_recipe
from keystitch.files.requests import Columns, find_requests, read_rows
from keystitch.text.request import Request, parse_request

import guided
import trained
from judging import read_requests


def _facts(request: Request) -> frozenset[str]:
    return frozenset((request.source or "").lower().split("; "))


def _texts(request: Request) -> list[str]:
    return [" ".join(text.lower().split()) for text in request.references]


def report_overlap(corpus: str) -> None:
    learnt = [row.request() for row in read_rows(find_requests([corpus]), Columns())]
    facts, texts = set(map(_facts, learnt)), {text for request in learnt for text in _texts(request)}
    dev = [parse_request(row, 0) for row in read_requests(str(trained.DATA / "benchmarks/e2e-dev.jsonl"))]
    references = [text for request in dev for text in _texts(request)]
    print(
        f"The corpus has the facts of {sum(_facts(request) in facts for request in dev)} of {len(dev)} dev rows, "
        f"and {sum(text in texts for text in references)} of their {len(references)} references."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as runs/e2e")
    parser.add_argument("--corpus", default=str(trained.DATA / "e2e"))
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, default=guided.SETS["e2e-dev"].rows)
    parser.add_argument("--set", action="append", default=[], metavar="decode.KEY=VALUE")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = guided.read_rows("e2e-dev", options.split, options.rows)
    changes = load_recipe(None, options.set).decode.model_dump(mode="json", exclude_unset=True)
    generator = Generator.load(options.model, device="cpu", **changes)
    started = time.process_time()
    answers = generator.generate(rows)
    seconds = (time.process_time() - started) / len(rows)
    for answer in answers if options.show else ():
        print(json.dumps({name: answer[name] for name in ("id", "source", "text")}, ensure_ascii=False))
    results = [{"text": answer["text"], "seconds": seconds} for answer in answers]
    guided.report("e2e-dev", [parse_request(row, 0) for row in rows], {"trained": results})
    report_overlap(options.corpus)


if __name__ == "__main__":
    main()
