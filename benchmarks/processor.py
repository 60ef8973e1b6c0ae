"""The logits processor against plain `generate` and against `guided`, with the same model and prompt, on CommonGen."""

import argparse
import copy
import time
from typing import Any

import torch
import transformers

from keystitch import Generator, KeywordLogitsProcessor
from keystitch.inference.runner.prefixes import common_length
from keystitch.models.decoding import DEFAULT_MODEL
from keystitch.requests import prompts
from keystitch.requests.request import parse_request

from guided import read_rows, report

SYSTEMS = ("prompt", "processor", "guided")
_BATCH, _TOKENS = 25, 48


@torch.no_grad()
def greedy(model: Any, tokenizer: Any, rows: list[dict[str, Any]], bonus: float | None) -> list[str]:
    """What the prompts start with is computed once, so the padding comes after it."""
    chats = [[one._asdict() for one in prompts.conversation(parse_request(row, 0), None, None)] for row in rows]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    shared = encoded[0][: min(common_length(encoded[0], tokens) for tokens in encoded)][:-1]
    prefix, texts = model(torch.tensor([shared]), logits_to_keep=1).past_key_values, []
    for start in range(0, len(rows), _BATCH):
        rests = [tokens[len(shared) :] for tokens in encoded[start : start + _BATCH]]
        own = tokenizer.pad({"input_ids": rests}, padding_side="left", return_tensors="pt")
        common = torch.tensor([shared] * len(rests))
        (cache := copy.deepcopy(prefix)).batch_repeat_interleave(len(rests))
        processors = []
        if bonus is not None:
            batch = rows[start : start + _BATCH]
            processors.append(KeywordLogitsProcessor(tokenizer, batch, max_new_tokens=_TOKENS, bonus=bonus))
        tokens = model.generate(
            inputs := torch.cat([common, own["input_ids"]], 1),
            attention_mask=torch.cat([torch.ones_like(common), own["attention_mask"]], 1),
            cache=cache,
            max_new_tokens=_TOKENS,
            do_sample=False,
            logits_processor=processors,
        )
        texts += tokenizer.batch_decode(tokens[:, inputs.shape[1] :], skip_special_tokens=True)
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--split", choices=("even", "odd"), default="even", help="odd rows are for tuning")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--bonus", type=float, default=2.0)
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows, by_system = read_rows("commongen-dev", options.split, options.rows), {}
    for system in options.systems:
        started = time.process_time()
        if system == "guided":
            texts = [row["text"] for row in Generator.load(options.model, precision="float32").generate(rows)]
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
            model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
            texts = greedy(model, tokenizer, rows, options.bonus if system == "processor" else None)
        by_system[system] = [{"text": text, "seconds": (time.process_time() - started) / len(rows)} for text in texts]
        print(*texts if options.show else (), sep="\n")
    report("commongen-dev", [parse_request(row, 0) for row in rows], by_system)


if __name__ == "__main__":
    main()
