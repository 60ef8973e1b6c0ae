"""Training speed of t5-small with LoRA: single-pass against staged, and the loop against its bare steps."""

import argparse
import itertools
import tempfile

import torch

from keystitch.commands.options import logged
from keystitch.config.methods import Method
from keystitch.training import loop, models, streams
from keystitch.training.checkpoints import Checkpoints, State
from keystitch.training.job import for_data
from keystitch.training.process_group import ProcessGroup

import trained
from timing import Contestant, race, report, timed

_ALONE = ProcessGroup(torch.device("cpu"))


class Sample:
    def __init__(self, options: argparse.Namespace, method: Method) -> None:
        self.data = trained.data(options, method)
        recipe = for_data(trained.recipe(options, method), self.data)
        self.settings = recipe.train.model_copy(update={"max_steps": options.steps, "validation_pairs": 1})
        self.train_spec = models.build_generator(recipe, method, None).train_spec(
            self.data, self.settings.label_smoothing
        )

    def real_loop(self) -> State:
        """From reading the first shard to writing the last checkpoint."""
        with tempfile.TemporaryDirectory() as out:
            return loop.fit(self.train_spec, self.settings, 0, Checkpoints(out), _ALONE, lambda state: None)

    def bare_steps(self) -> Contestant[None]:
        draws = streams.stream(self.train_spec.reader, self.settings, 0, streams.Position(), _ALONE)
        steps = [
            [draw.batch for draw in itertools.islice(draws, self.settings.accumulation)]
            for _ in range(self.settings.max_steps or 0)
        ]
        trainer = loop.Trainer(self.train_spec, self.settings, 0, _ALONE)

        def run() -> None:
            for number, step in enumerate(steps):
                trainer.step(number, step, self.settings.learning_rate / 10)

        return timed(run)

    def row(self, seconds: float, state: State) -> dict[str, float]:
        sizes = self.data.manifest["splits"]["train"]
        return {
            "sentences_per_second": state.pairs * sizes["examples"] / sizes["pairs"] / seconds,
            "pairs_per_second": state.pairs / seconds,
            "padding_percent": 100 * (1 - state.tokens / state.padded_tokens),
        }


def main() -> None:
    parser = trained.parser(__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with logged():
        staged, single = Sample(options, "staged"), Sample(options, "single-pass")
        contestants: dict[str, Contestant] = {
            "staged": timed(staged.real_loop),
            "single-pass": timed(single.real_loop),
            "single-pass, bare steps": single.bare_steps(),
        }
        outcomes = race(contestants, options.runs)
        rows = {
            "staged": staged.row(*outcomes["staged"]),
            "single-pass": single.row(*outcomes["single-pass"]),
            "single-pass, bare steps": single.row(outcomes["single-pass, bare steps"][0], outcomes["single-pass"][1]),
        }
        by_stages, in_one_pass, bare = (row["sentences_per_second"] for row in rows.values())
        ratios = {"single_pass_vs_staged_training": in_one_pass / by_stages, "loop_vs_bare_step": in_one_pass / bare}
        report(rows, ratios, as_json=options.json)


if __name__ == "__main__":
    main()
