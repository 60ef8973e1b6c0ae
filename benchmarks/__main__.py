"""The entry point: `python -m benchmarks NAME [OPTIONS]`."""

import importlib
import sys

from benchmarks import options

#: The benchmarks of each module. A benchmark is the function of its name, and is imported only when it is run.
BENCHMARKS = {
    "chat": {
        "guided": "Quality of `guided` against prompting, retrying and llguidance's mask.",
        "processor": "Quality and cost of the logits processor against plain `generate`.",
        "server": "Quality and calls through a server against prompting and retrying there.",
    },
    "server_job": {"server-job": "Rows a CPU second of a bulk job whose server answers at once."},
    "updates": {
        "update": "Time and memory of an update of a million rows, of which 1% have changed.",
        "update-kills": "What an update loses when it is killed at random moments.",
    },
    "vllm_backend": {"vllm-backend": "Quality and tokens of the vLLM backend against the plain prompt."},
    "publishing": {
        "shop": "Rows that succeed, and their cost, for a shop's meta descriptions and headlines.",
        "claims": "Errors that the claims checker finds, and true texts that it passes.",
    },
    "reviewing": {"review": "Time to write, open and search the page for reviewers of a large job."},
    "speed": {
        "cost": "Speed of `guided` against Transformers and CTranslate2.",
        "translation": "Speed of t5-small with a keyword against Transformers and CTranslate2 without one.",
        "first-sentence": "Seconds to a first sentence against a minimal Transformers script.",
    },
    "methods": {
        "decode": "Decoding speed of the trained methods, and of a bulk job on Ray.",
        "host": "The time of a decoding step that is spent outside the network.",
        "train": "Training speed of single-pass against staged, and the loop's overhead.",
    },
    "stages": {
        "prepare": "Speed of the Beam job against a plain loop that calls yake.",
        "scale": "Time and memory of a stage as its input grows tenfold.",
        "estimate": "A dry run's estimate against the run itself.",
    },
    "nodes": {"nodes": "Speed, balance and memory of prepare on one Dask worker and on two."},
    "training": {
        "input-path": "Tokens a second that reach a training worker, with no model.",
        "sharding": "A worker's memory and the validation loss with FSDP against DDP.",
    },
    "trained": {
        "e2e": "A model of the `e2e` recipe against guiding a larger one.",
        "starter-chat": "A model of the `starter-chat` recipe against guiding its base.",
        "learning-curve": "BLEU against training time.",
        "copying": "How many texts share a run of ten words with the corpus.",
    },
    "relations": {
        "placement": "RESEAL's coverage and time against those of DBA and Rerank.",
        "placement-chat": "RESEAL on a chat model against prompting it and guiding only the words.",
    },
    "starter_corpus": {"starter-corpus": "Write the corpus on which the shipped `starter-chat` model is trained."},
    "gpu": {"gpu": "Check and time training and every method on a GPU."},
}


def usage() -> str:
    lines = (f"  {name:<16}{summary}" for group in BENCHMARKS.values() for name, summary in group.items())
    return "\n".join(
        ["Usage: python -m benchmarks NAME [OPTIONS]. NAME --help gives its method and options.\n", *lines]
    )


def main(name: str = "--help", *arguments: str) -> None:
    if name in ("--help", "-h"):
        print(usage())
        return
    module = next((module for module, group in BENCHMARKS.items() if name in group), None)
    if module is None:
        sys.exit(f"error: there is no benchmark {name!r}.\n{usage()}")
    benchmark = getattr(importlib.import_module(f"benchmarks.{module}"), name.replace("-", "_"))
    options.run(benchmark, arguments, f"python -m benchmarks {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
