"""What the guarantee costs: t5-small translates news with a keyword, against peers that translate it freely."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import ctranslate2
import sacrebleu
import torch
import transformers

from keystitch import Generator
from keystitch.models import loading

import trained
from judging import read_requests
from timing import race, report, timed

_MODEL, _BEAM, _MAX_TOKENS, _MARGIN = "google-t5/t5-small", 5, 96, 2
#: Each peer's fastest on a CPU.
_TRANSFORMERS_BATCH, _CTRANSLATE2_BATCH = 8, 64

Translate = Callable[[], list[str]]


def _transformers(folder: str, sources: Sequence[str]) -> Translate:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)

    def translate() -> list[str]:
        texts: list[str] = []
        for start in range(0, len(sources), _TRANSFORMERS_BATCH):
            inputs = tokenizer(list(sources[start : start + _TRANSFORMERS_BATCH]), padding=True, return_tensors="pt")
            written = model.generate(**inputs, num_beams=_BEAM, early_stopping=True, max_new_tokens=_MAX_TOKENS)
            texts += tokenizer.batch_decode(written, skip_special_tokens=True)
        return texts

    return translate


def _ctranslate2(folder: str, sources: Sequence[str]) -> Translate:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        ctranslate2.converters.TransformersConverter(folder).convert(scratch, quantization="int8", force=True)
        translator = ctranslate2.Translator(scratch, compute_type="int8", intra_threads=1)

    def translate() -> list[str]:
        results: Any = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(tokenizer.encode(source)) for source in sources],
            max_batch_size=_CTRANSLATE2_BATCH,
            beam_size=_BEAM,
            max_decoding_length=_MAX_TOKENS,
        )
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return translate


def _ours(requests: Sequence[dict[str, Any]], **settings: Any) -> Translate:
    generator = Generator.load(_MODEL, method="dba", device="cpu", beam=_BEAM, max_tokens=_MAX_TOKENS, **settings)
    return lambda: [row["text"] or "" for row in generator.generate(requests)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder = str(loading.resolve(_MODEL).folder)
    sentences = sorted((row["reference"] for row in read_requests(trained.REQUESTS)[: options.rows]), key=len)
    sources = [f"translate English to German: {sentence}" for sentence in sentences]
    free = _transformers(folder, sources)
    exact = free()
    # A term that the translation must have: its longest word.
    terms = [max(filter(str.isalpha, text.split()), key=len) for text in exact]
    requests = [{"source": source, "keywords": [term]} for source, term in zip(sources, terms, strict=True)]
    systems = {
        "Transformers, float32": free,
        "ours, float32": _ours(requests),
        "CTranslate2, int8": _ctranslate2(folder, sources),
        "ours, int8": _ours(requests, precision="int8"),
        f"ours, int8, beam_margin={_MARGIN}": _ours(requests, precision="int8", beam_margin=_MARGIN),
    }
    outcomes = race({name: timed(work, time.process_time) for name, work in systems.items()}, options.runs)
    rows = {
        name: {
            "words_per_cpu_second": sum(len(text.split()) for text in texts) / seconds,
            "has_term_percent": 100 * sum(map(str.__contains__, texts, terms)) / len(terms),
            "bleu_against_transformers": sacrebleu.corpus_bleu(texts, [exact], force=True).score,
        }
        for name, (seconds, texts) in outcomes.items()
    }
    speeds = [row["words_per_cpu_second"] for row in rows.values()]
    ratios = {"float32_vs_transformers": speeds[1] / speeds[0], "int8_vs_ctranslate2": speeds[3] / speeds[2]}
    ratios["pruned_int8_vs_ctranslate2"] = speeds[4] / speeds[2]
    report(rows, ratios, as_json=options.json)


if __name__ == "__main__":
    main()
