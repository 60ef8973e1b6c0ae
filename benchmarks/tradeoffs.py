"""What each setting that changes the text gains and costs, with the single-pass t5-small model on one thread."""

import time
from typing import Any

import torch

from keystitch import Generator
from keystitch.commands.options import logged

import trained
from judging import judge, read_requests
from timing import report

CHANGES: dict[str, dict[str, Any]] = {
    "the recipe's settings": {},
    **{f"{name}={value}": {name: value} for name, value in trained.FASTEST.items()},
    "all three": trained.FASTEST,
    "beam=1": {"beam": 1},
    "keyword_weight=0": {"keyword_weight": 0},
    "keyword_credit=0": {"keyword_credit": 0},
}


def main() -> None:
    parser = trained.parser(__doc__, races=False)
    parser.add_argument("--requests", default=trained.REQUESTS)
    parser.add_argument("--rows", type=int, default=64, help="how many of the requests")
    options = parser.parse_args()
    requests, rows = read_requests(options.requests)[: options.rows], {}
    exact: list[str] = []
    with logged():
        for name, changes in CHANGES.items():
            generator = Generator(trained.decoding(options, "single-pass", changes), "cpu")
            torch.set_num_threads(1)
            started = time.process_time()
            texts = [row["text"] for row in generator.generate(requests)]
            seconds, exact = time.process_time() - started, exact or texts
            same = sum(text == other for text, other in zip(texts, exact, strict=True))
            rows[name] = judge(requests, seconds, texts) | {"same_text_percent": 100 * same / len(texts)}
        report(rows, {}, as_json=options.json)


if __name__ == "__main__":
    main()
