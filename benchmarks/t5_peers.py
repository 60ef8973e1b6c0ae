"""T5 as a competent user would run it on Transformers and on CTranslate2: as a translator, and as staged IPS."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from keystitch.config.generate import DecodeSettings
from keystitch.inference.methods.builder import length_hint
from keystitch.models import loading, networks
from keystitch.models.vocabulary import Vocabulary
from keystitch.text import pairs

#: On a CPU, Transformers is faster at 8 than at 32, since finished rows stay in its batch. CTranslate2 drops them.
_TRANSFORMERS_BATCH, _CTRANSLATE2_BATCH = 8, 64
_MAX_SEGMENT_TOKENS = 64

#: Takes prompts and returns their segments, each with the token that ended it.
Translate = Callable[[list[list[int]]], list[list[int]]]


def _to_ctranslate2(folder: str) -> Any:
    """Return the model in `folder` as a translator in int8, on one thread."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as scratch:
        ctranslate2.converters.TransformersConverter(folder).convert(scratch, quantization="int8", force=True)
        return ctranslate2.Translator(scratch, compute_type="int8", intra_threads=1)


def transformers_translator(folder: str, sources: Sequence[str], beam: int, limit: int) -> Callable[[], list[str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)

    def translate() -> list[str]:
        texts: list[str] = []
        for start in range(0, len(sources), _TRANSFORMERS_BATCH):
            inputs = tokenizer(list(sources[start : start + _TRANSFORMERS_BATCH]), padding=True, return_tensors="pt")
            written = model.generate(**inputs, num_beams=beam, early_stopping=True, max_new_tokens=limit)
            texts += tokenizer.batch_decode(written, skip_special_tokens=True)
        return texts

    return translate


def ctranslate2_translator(folder: str, sources: Sequence[str], beam: int, limit: int) -> Callable[[], list[str]]:
    tokenizer, translator = transformers.AutoTokenizer.from_pretrained(folder), _to_ctranslate2(folder)

    def translate() -> list[str]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(tokenizer.encode(source)) for source in sources],
            max_batch_size=_CTRANSLATE2_BATCH,
            beam_size=beam,
            max_decoding_length=limit,
        )
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return translate


class StagedPeers:
    """Both peers get our prompts. All requests go through a stage together, in batches of like length."""

    def __init__(self, folder: str, settings: DecodeSettings) -> None:
        found = loading.resolve(folder)
        self.settings, self.weights = settings, networks.weights_folder(found)
        self.model = networks.load_generator(found)
        self.vocabulary = Vocabulary(networks.tokenizer_json(self.weights), found.description["tags"])
        self.layout = networks.Layout.of(self.model.config, self.vocabulary)
        self.ends = [self.vocabulary.tags[tag.kind] for tag in (pairs.EOS, pairs.GLUE)]

    def _prompt(self, text: str, keywords: Sequence[str], stage: int) -> list[int]:
        hint = pairs.preamble(None, length_hint(len(keywords), self.settings.words_per_keyword))
        return self.layout.frame(self.layout.ids((*hint, *pairs.staged_source(text, keywords[stage:]))))[0]

    def generate(self, translate: Translate, requests: Sequence[Sequence[str]]) -> list[str]:
        texts = [""] * len(requests)
        for stage in range(max(map(len, requests)) + 1):
            rows = [row for row, keywords in enumerate(requests) if len(keywords) >= stage]
            segments = translate([self._prompt(texts[row], requests[row], stage) for row in rows])
            for row, tokens in zip(rows, segments, strict=True):
                texts[row] += b"".join(self.vocabulary.spellings.get(token, b"") for token in tokens).decode()
                if stage < len(requests[row]):
                    texts[row] += ("" if self.ends[1] in tokens else " ") + requests[row][stage]
        return [text.strip() for text in texts]

    def transformers(self) -> Translate:
        @torch.inference_mode()
        def translate(prompts: list[list[int]]) -> list[list[int]]:
            order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
            segments: dict[int, list[int]] = {}
            for start in range(0, len(order), _TRANSFORMERS_BATCH):
                batch = order[start : start + _TRANSFORMERS_BATCH]
                ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompts[index]) for index in batch], True, -1)
                written = self.model.generate(
                    input_ids=ids.clamp(0),
                    attention_mask=ids >= 0,
                    num_beams=self.settings.beam,
                    length_penalty=self.settings.length_penalty,
                    early_stopping=True,
                    eos_token_id=self.ends,
                    max_new_tokens=_MAX_SEGMENT_TOKENS,
                )
                segments.update(zip(batch, written.tolist(), strict=True))
            return [segments[index] for index in range(len(prompts))]

        return translate

    def ctranslate2(self, scratch: Path) -> Translate:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.weights)
        for part in (self.model, tokenizer):
            part.save_pretrained(scratch / "merged")
        translator = _to_ctranslate2(str(scratch / "merged"))

        def translate(prompts: list[list[int]]) -> list[list[int]]:
            results = translator.translate_batch(
                [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts],
                max_batch_size=_CTRANSLATE2_BATCH,
                beam_size=self.settings.beam,
                length_penalty=self.settings.length_penalty,
                end_token=tokenizer.convert_ids_to_tokens(self.ends),
                return_end_token=True,
                min_decoding_length=0,
                max_decoding_length=_MAX_SEGMENT_TOKENS,
                no_repeat_ngram_size=self.settings.no_repeat_words,
                disable_unk=True,
            )
            return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

        return translate
