"""The whole Beam job on every core, writing staged pairs, against a plain loop that only calls yake."""

import itertools
import tempfile

import yake

from keystitch.commands.options import logged
from keystitch.files.lines import read_lines
from keystitch.files.recipes import load_recipe
from keystitch.pipelines.corpus import find_files
from keystitch.pipelines.job import prepare
from keystitch.runtime import machine

import trained
from timing import race, report, timed


def main() -> None:
    parser = trained.parser(__doc__, caches=False)
    parser.add_argument("--sample", type=int, default=3000, help="sentences for the plain loop")
    options = parser.parse_args()
    recipe = load_recipe(None, options.set, {"corpus": options.corpus, "method": "staged"})

    def job() -> int:
        with tempfile.TemporaryDirectory() as out:
            return int(prepare(recipe, out).manifest["read"])

    with logged():
        lines = (line.text for path in find_files(recipe.corpus) for line in read_lines(path))
        sample, extractor = list(itertools.islice(lines, options.sample)), yake.KeywordExtractor(n=1, top=4)
        plain = timed(lambda: len([extractor.extract_keywords(sentence) for sentence in sample]))
        outcomes = race({"Beam job": timed(job), "yake loop": plain}, options.runs)
        rows = {
            name: {"sentences": count, "seconds": seconds, "cores": cores, "per_core_second": count / seconds / cores}
            for (name, (seconds, count)), cores in zip(outcomes.items(), (machine.cores(), 1), strict=True)
        }
        ratio = rows["Beam job"]["per_core_second"] / rows["yake loop"]["per_core_second"]
        report(rows, {"prepare_vs_yake_loop": ratio}, as_json=options.json)


if __name__ == "__main__":
    main()
