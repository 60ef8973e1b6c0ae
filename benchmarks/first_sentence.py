"""Seconds and memory to a first sentence from the command line, against a minimal Transformers script."""

import argparse
import os
import subprocess
import sys
import time

from keystitch.models import loading
from keystitch.models.decoding import DEFAULT_MODEL

from timing import Contestant, race, report

_KEYWORDS = ("doctor", "Sunday", "hospital")
_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
written = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(written, skip_special_tokens=True))
"""


def _program(*arguments: str) -> Contestant[tuple[str, float]]:
    """Its output, and its peak resident memory in GB. That counts the pages of mapped weights."""

    def run() -> tuple[float, tuple[str, float]]:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
        assert process.stdout
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{arguments[:2]} failed")
        return time.perf_counter() - started, (text.strip(), usage.ru_maxrss * 1024 / 1e9)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="auto", help="ours; the script takes Transformers' default")
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    folder = str(loading.resolve(options.model).folder)
    flags = [f"--model={folder}", f"--precision={options.precision}", *(f"--keyword={word}" for word in _KEYWORDS)]
    contestants = {
        "keystitch": _program("-m", "keystitch", "generate", *flags),
        "Transformers": _program("-c", _SCRIPT, folder, f"Write one sentence with the words {', '.join(_KEYWORDS)}."),
    }
    outcomes = race(contestants, options.runs)
    for name, (_, (text, _)) in outcomes.items():
        print(f"{name}: {text}")
    rows = {name: {"seconds": seconds, "peak_GB": memory} for name, (seconds, (_, memory)) in outcomes.items()}
    ours, theirs = (row["seconds"] for row in rows.values())
    report(rows, {"seconds_vs_transformers": ours / theirs}, as_json=options.json)


if __name__ == "__main__":
    main()
