"""The host's share of a decoding step: what is left when the model costs nothing, as it nearly does on a GPU."""

import time
from collections.abc import Callable
from typing import Any, cast

import torch

from keystitch import Generator
from keystitch.inference.engines.local import LocalEngine

import trained
from judging import read_requests
from timing import race, report


class _Stopwatch:
    """Leaves the time of the network's own calls out."""

    def __init__(self, generator: Generator) -> None:
        self.in_model, self.steps, scheduler = 0.0, 0, cast(LocalEngine, generator._engine).scheduler
        for owner, name in (
            (scheduler.decoder, "prefill"),
            (scheduler.decoder, "release"),
            (scheduler.decoder, "step"),
        ):
            setattr(owner, name, self._timed(getattr(owner, name), counts=name == "step"))
        setattr(scheduler, "head", self._timed(scheduler.head, counts=False))  # noqa: B010

    def _timed(self, call: Callable[..., Any], *, counts: bool) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.process_time()
            result = call(*arguments)
            self.in_model += time.process_time() - started
            self.steps += counts
            return result

        return timed


def main() -> None:
    parser = trained.parser(__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--avoided", type=int, default=1000, help="phrases, for a second contestant; 0 for none")
    options = parser.parse_args()
    everything = read_requests(trained.REQUESTS)
    requests = [{"keywords": row["keywords"]} for row in everything[: options.rows]]
    pairs = (" ".join(row["reference"].split()[at : at + 2]) for at in (3, 6) for row in everything[options.rows :])
    avoided = list(dict.fromkeys(pair for pair in pairs if pair.replace(" ", "").isalpha()))[: options.avoided]
    decoding = trained.decoding(options, "single-pass", {"precision": "int8", "shortlist": 2048})
    torch.set_num_threads(1)
    generator = Generator(decoding, "cpu", options.rows)
    watch = _Stopwatch(generator)

    def run(rows: list[dict[str, Any]]) -> tuple[float, tuple[float, int]]:
        watch.in_model, watch.steps, started = 0.0, 0, time.process_time()
        generator.generate(rows)
        seconds = time.process_time() - started
        return seconds, (seconds - watch.in_model, watch.steps)

    contestants = {"no phrases avoided": lambda: run(requests)}
    if avoided:
        contestants[f"{len(avoided)} avoided"] = lambda: run([{**request, "avoid": avoided} for request in requests])
    rows = {
        name: {"cpu_seconds": seconds, "host_seconds": on_host, "host_ms_per_step": 1000 * on_host / steps}
        for name, (seconds, (on_host, steps)) in race(contestants, options.runs).items()
    }
    none, *many = (row["cpu_seconds"] for row in rows.values())
    report(rows, {"avoiding_vs_none": many[0] / none} if many else {}, as_json=options.json)


if __name__ == "__main__":
    main()
