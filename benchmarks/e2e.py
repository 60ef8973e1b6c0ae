"""A model of the `e2e` recipe on the rows of E2E that `guided.py` uses, against guiding a larger one."""

import argparse
import itertools
import random
from typing import Any

import torch

from keystitch.files.requests import Columns, find_requests, read_rows
from keystitch.requests.request import Request, parse_request

import guided
import trained
from chat_peers import is_satisfied
from facts import dropped_and_added
from judging import read_requests

_EXAMPLES = 3


def _facts(request: Request) -> frozenset[str]:
    return frozenset((request.source or "").lower().split("; "))


def _texts(request: Request) -> list[str]:
    return [" ".join(text.lower().split()) for text in request.references]


def worked_examples(learnt: list[Request]) -> list[dict[str, Any]]:
    """Random rows of the corpus whose text has every fact and no other, so that a guided model knows its style too."""
    examples = (
        {"keywords": one.keywords, "instruction": one.instruction, "source": one.source, "reference": text}
        for one in random.Random(0).sample(learnt, len(learnt))
        for text in one.references[:1]
        if is_satisfied(one, text) and not any(dropped_and_added(one.source or "", text)[:2])
    )
    return list(itertools.islice(examples, _EXAMPLES))


def report_overlap(learnt: list[Request]) -> None:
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
    parser.add_argument("--guided", metavar="MODEL", help=f"a chat model to compare, shown {_EXAMPLES} of the corpus")
    parser.add_argument("--corpus", default=str(trained.DATA / "e2e"))
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, default=guided.SETS["e2e-dev"].rows)
    parser.add_argument("--set", action="append", default=[], metavar="decode.KEY=VALUE", help="for both models")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = guided.read_rows("e2e-dev", options.split, options.rows)
    requests = [parse_request(row, 0) for row in rows]
    learnt = [row.request() for row in read_rows(find_requests([options.corpus]), Columns())]
    by_system = {"trained": guided.timed(options.model, rows, options.set)}
    if options.guided:
        by_system["guided"] = guided.timed(options.guided, rows, options.set, examples=worked_examples(learnt))
    if options.show:
        guided.show(requests, by_system)
    guided.report("e2e-dev", requests, by_system)
    report_overlap(learnt)


if __name__ == "__main__":
    main()
