"""Free order against the order as given, on CommonGen dev. Each concept is a lemma, so its forms are alternatives."""

import argparse
import json
from pathlib import Path
from typing import Any

from lemminflect import getAllInflections

from keystitch.__main__ import run

import trained
from judging import read_requests


def request(item: dict[str, Any]) -> dict[str, Any]:
    keywords = []
    for concept in item["concept_set"].split("#"):
        lemma, _, kind = concept.rpartition("_")
        forms = getAllInflections(lemma, upos="VERB" if kind == "V" else "NOUN").values()
        keywords.append(list(dict.fromkeys([lemma, *(spellings[0] for spellings in forms)])))
    return {"keywords": keywords, "reference": item["scene"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `keystitch generate`.")
    parser.add_argument("--concepts", default=str(trained.DATA / "commongen/commongen.dev.jsonl"))
    parser.add_argument("--every", type=int, default=1, help="take every n-th concept set")
    parser.add_argument("--out", default="runs/free-order")
    options, passed = parser.parse_known_args()
    passed = ["--model", "starter", *passed]
    requests = Path(options.out, "requests.jsonl")
    requests.parent.mkdir(parents=True, exist_ok=True)
    items = read_requests(options.concepts)[:: options.every]
    requests.write_text("".join(json.dumps(request(item)) + "\n" for item in items))
    outputs = {order: f"{options.out}/{order}.jsonl" for order in ("fixed", "free")}
    for order, output in outputs.items():
        if status := run(["generate", str(requests), "--order", order, "--out", output, "--overwrite", *passed]):
            raise SystemExit(status)
    raise SystemExit(run(["evaluate", *outputs.values()]))


if __name__ == "__main__":
    main()
