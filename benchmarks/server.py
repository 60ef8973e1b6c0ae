"""Generating through a server, against prompting and retrying on the same server with the same prompt."""

import argparse
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_args

from keystitch import storage
from keystitch.config.server import Repair, ServerSettings
from keystitch.evaluation import scoring
from keystitch.inference.engines.server.dialect import SamplingParams
from keystitch.inference.engines.server.engine import ServerEngine
from keystitch.models.served import ServedDecoding
from keystitch.requests import prompts
from keystitch.requests.request import Request, parse_request

from chat_peers import RETRIES, TEMPERATURE, is_satisfied
from guided import measure, read_rows

#: The most tokens of a reply.
SETS = {"commongen-dev": 96, "e2e-dev": 128}
PEERS = ("prompt", "retry")
_SAMPLES = 1000

#: The `texts`, and the calls and tokens that they took together.
Result = dict[str, Any]


class Runner:
    """Each system's result is kept, so that a run can be resumed."""

    def __init__(self, server: ServerSettings, name: str, rows: list[dict[str, Any]], folder: Path) -> None:
        self.server, self.name, self.rows, self.folder = server, name, rows, folder

    def _load(self, repair: str) -> ServerEngine:
        server = self.server.model_copy(update={"repair": repair})
        return ServerEngine(ServedDecoding.at(server, None, {"max_tokens": SETS[self.name]}))

    def _mended(self, repair: str) -> Result:
        """Its probes are counted too."""
        model = self._load(repair)
        answers = dict(model.generate([parse_request(row, index) for index, row in enumerate(self.rows)]))
        texts = [texts[0].text if isinstance(texts, list) else None for _, texts in sorted(answers.items())]
        return {"texts": texts, **model.usage}

    def _prompted(self, first: Result | None) -> Result:
        """One greedy call a row. Given those as `first`, the retries for the texts that fall short."""
        model = self._load("auto")
        probes = model.usage

        def write(index: int) -> str:
            request = parse_request(self.rows[index], 0)
            messages = prompts.conversation(request, None, None)
            if not first:
                return model.endpoint.write(messages, SamplingParams(SETS[self.name], 0.0)).text
            draws = (SamplingParams(SETS[self.name], TEMPERATURE, seed=seed) for seed in range(RETRIES))
            texts = itertools.chain(
                [first["texts"][index]], (model.endpoint.write(messages, one).text for one in draws)
            )
            return str(next((text for text in texts if is_satisfied(request, text)), first["texts"][index]))

        with ThreadPoolExecutor(self.server.concurrency) as pool:
            texts = list(pool.map(write, range(len(self.rows))))
        return {
            "texts": texts,
            **{key: used - probes[key] + (first or {}).get(key, 0) for key, used in model.usage.items()},
        }

    def result(self, system: str) -> Result:
        path = self.folder / f"{self.name}-{system}-{storage.fingerprint([self.server.model, self.rows])}.json"
        if not path.exists():
            first = self.result("prompt") if system == "retry" else None
            storage.write_json(str(path), self._prompted(first) if system in PEERS else self._mended(system))
        return dict(storage.read_json(str(path)))


def report(name: str, requests: list[Request], by_system: dict[str, Result]) -> None:
    print(f"\n{name}, {len(requests)} rows. A row that failed has an empty text.")
    bleus = {}
    for system, result in by_system.items():
        measures = measure(requests, [{"text": text} for text in result["texts"]])
        bleus[system] = scoring.resample(measures["BLEU"], _SAMPLES)
        low, high = scoring.interval(bleus[system] - next(iter(bleus.values())))
        means = {key: one.value() for key, one in measures.items()}
        means |= {key: result[key] / len(requests) for key in ("calls", "completion_tokens")}
        cells = "; ".join(f"{key} {value:.2f}" for key, value in means.items())
        print(f"  {system:<12}{cells}; BLEU less the first system's [{low:.1f}, {high:.1f}]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("model")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--systems", nargs="+", choices=[*PEERS, "auto", *get_args(Repair)], default=[*PEERS, "auto"])
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, default=100, help="of each set, spread evenly over the split")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--cache", default=".cache/benchmarks/server", help="delete it after a change to the code")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    server = ServerSettings(
        url=options.server, model=options.model, concurrency=options.concurrency, timeout_seconds=1800
    )
    for name in options.sets:
        rows = read_rows(name, options.split, options.rows)
        runner = Runner(server, name, rows, Path(options.cache))
        by_system = {system: runner.result(system) for system in options.systems}
        for index, row in enumerate(rows if options.show else ()):
            print(parse_request(row, 0).describe()[:200])
            for system, result in by_system.items():
                print(f"  {system:<12}{json.dumps(result['texts'][index], ensure_ascii=False)}")
        report(name, [parse_request(row, 0) for row in rows], by_system)


if __name__ == "__main__":
    main()
