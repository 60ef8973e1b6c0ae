"""Generating through a server, against prompting and retrying on the same server with the same prompt."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any, get_args
from unittest import mock

import numpy as np

from keystitch import storage
from keystitch.config.server import Repair, ServerSettings
from keystitch.evaluation import metrics, scoring
from keystitch.evaluation.systems import Answer
from keystitch.files.requests import Columns
from keystitch.inference.remote.endpoint import Draw
from keystitch.inference.remote.model import RemoteModel
from keystitch.inference.remote.replies import Reply
from keystitch.models.served import ServedDecoding
from keystitch.text import guarantee, prompts, sentences
from keystitch.text.request import Request, parse_request

from judging import read_requests

DATA = Path(__file__).parents[2] / "shared/data/benchmarks"
#: The most tokens of a reply.
SETS = {"commongen-dev": 96, "e2e-dev": 128}
PEERS = ("prompt", "retry")
_RETRIES, _TEMPERATURE, _SAMPLES = 7, 0.7, 1000

#: A text, and the calls and tokens that it took.
Result = dict[str, Any]


def _is_satisfied(request: Request, text: str | None) -> bool:
    return bool(text and not guarantee.violation(request, text, guarantee.locate_request(request, text)))


class Runner:
    """One row at a time. Each result is kept, so that a run can be resumed."""

    def __init__(self, url: str, model: str, name: str, folder: Path) -> None:
        self.server, self.name, self.folder = ServerSettings(url=url, model=model), name, folder
        self.model = functools.cache(self._load)

    def _load(self, repair: str) -> RemoteModel:
        server = self.server.model_copy(update={"repair": repair})
        return RemoteModel(ServedDecoding.at(server, None, {"max_tokens": SETS[self.name]}))

    def _mended(self, repair: str, row: dict[str, Any]) -> Result:
        """Its probes are counted too. Its first call is all that prompting alone does, and is kept as that."""
        model, drafts = self.model(repair), []
        before, chat = model.usage, model.endpoint.chat

        def recorded(*arguments: Any) -> Reply:
            reply = chat(*arguments)
            drafts.append({"text": reply.text, **(model.usage - before)})
            return reply

        with mock.patch.object(model.endpoint, "chat", recorded):
            [(_, texts)] = model.answer([Columns().row(row, 0)])
        text = texts[0].text if isinstance(texts, list) else None
        return {"text": text, **(model.usage - before), "draft": drafts[0] if drafts else None}

    def _generate(self, system: str, row: dict[str, Any]) -> Result:
        if system not in PEERS:
            return self._mended(system, row)
        first, request, model = self.result("auto", row)["draft"], parse_request(row, 0), self.model("auto")
        text, before = first["text"], model.usage
        for seed in range(0 if system == "prompt" or _is_satisfied(request, text) else _RETRIES):
            draw = Draw(SETS[self.name], _TEMPERATURE, seed=seed)
            sample = model.endpoint.chat(prompts.conversation(request, None, None), draw).text
            if _is_satisfied(request, sample):
                text = sample
                break
        return {"text": text, **{key: used - before[key] + first.get(key, 0) for key, used in model.usage.items()}}

    def result(self, system: str, row: dict[str, Any]) -> Result:
        path = self.folder / f"{self.name}-{system}-{storage.fingerprint(self.server.model)}.json"
        known = storage.read_json(str(path)) if path.exists() else {}
        if row["id"] not in known:
            known[row["id"]] = self._generate(system, row)
            storage.write_json(str(path), known)
        return known[row["id"]]


def report(name: str, requests: list[Request], by_system: dict[str, list[Result]]) -> None:
    print(f"\n{name}, {len(requests)} rows. A row that failed has an empty text.")
    bleus = {}
    for system, results in by_system.items():
        rows = [(request, result["text"] or "") for request, result in zip(requests, results, strict=True)]
        lowered = [
            Answer("", Request("", (), references=tuple(map(str.lower, request.references))), text.lower(), [], None)
            for request, text in rows
        ]
        bleu = metrics.bleu(lowered, 4)
        bleus[system] = scoring.resample(bleu, _SAMPLES)
        low, high = np.percentile(bleus[system] - next(iter(bleus.values())), [2.5, 97.5])
        means = {
            "satisfied %": [100 * _is_satisfied(*row) for row in rows],
            "sentence end %": [100 * sentences.ends_sentence(text) for _, text in rows],
            "words": [len(text.split()) for _, text in rows],
            **{key: [one[key] for one in results] for key in ("calls", "completion_tokens") if key in results[0]},
        }
        cells = "; ".join(f"{key} {np.mean(values):.2f}" for key, values in means.items())
        print(f"  {system:<12}BLEU {bleu.value():.1f}, less the first system's [{low:.1f}, {high:.1f}]; {cells}")


def spread_rows(name: str, split: str, count: int) -> list[dict[str, Any]]:
    rows = read_requests(str(DATA / f"{name}.jsonl"))[split == "odd" :: 2]
    return [rows[index * len(rows) // count] for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("model")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--systems", nargs="+", choices=[*PEERS, "auto", *get_args(Repair)], default=[*PEERS, "auto"])
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, default=100, help="of each set, spread evenly over the split")
    parser.add_argument("--cache", default=".cache/benchmarks/server", help="delete it after a change to the code")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    for name in options.sets:
        rows = spread_rows(name, options.split, options.rows)
        runner = Runner(options.server, options.model, name, Path(options.cache))
        by_system: dict[str, list[Result]] = {system: [] for system in options.systems}
        for row in rows:
            if options.show:
                print(parse_request(row, 0).describe()[:200])
            for system, results in by_system.items():
                results.append(runner.result(system, row))
                if options.show:
                    print(f"  {system:<12}{results[-1]['calls']} {json.dumps(results[-1]['text'], ensure_ascii=False)}")
        report(name, [parse_request(row, 0) for row in rows], by_system)


if __name__ == "__main__":
    main()
