"""A model of the `starter-chat` recipe against guided search on its own base."""

import argparse

import torch

from keystitch.files.recipes import load_recipe
from keystitch.requests.request import parse_request

import guided

SETS = {"commongen-dev": 200, "e2e-dev": 100, "news-test": 100}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as runs/starter-chat")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, help="of each set, spread evenly over the split")
    parser.add_argument("--set", action="append", default=[], metavar="decode.KEY=VALUE", help="for the trained model")
    parser.add_argument("--alone", action="store_true", help="leave the base out")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    base = load_recipe("starter-chat").model.pretrained
    assert base
    for name in options.sets:
        rows = guided.read_rows(name, options.split, options.rows or SETS[name])
        requests = [parse_request(row, 0) for row in rows]
        by_system = {"trained": guided.timed(options.model, rows, options.set, precision="int8")}
        if not options.alone:
            by_system["guided"] = guided.timed(base, rows, precision="int8")
        if options.show:
            guided.show(requests, by_system)
        guided.report(name, requests, by_system)


if __name__ == "__main__":
    main()
