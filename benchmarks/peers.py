"""Staged IPS as a competent user would write it on Transformers and on CTranslate2.

Both get our prompts. All requests go through a stage together, in batches of like length.
"""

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

#: Prompts to segments, each with the token that ended it.
Translate = Callable[[list[list[int]]], list[list[int]]]


class StagedPeers:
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

    def transformers(self, batch_size: int = _TRANSFORMERS_BATCH) -> Translate:
        @torch.inference_mode()
        def translate(prompts: list[list[int]]) -> list[list[int]]:
            order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
            segments: dict[int, list[int]] = {}
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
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

    def ctranslate2(self, scratch: Path, threads: int, batch_size: int = _CTRANSLATE2_BATCH) -> Translate:
        import ctranslate2

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.weights)
        for part in (self.model, tokenizer):
            part.save_pretrained(scratch / "merged")
        converter = ctranslate2.converters.TransformersConverter(str(scratch / "merged"))
        converter.convert(str(scratch / "converted"), quantization="int8", force=True)
        # A batch per thread is its fastest way to use several.
        translator = ctranslate2.Translator(
            str(scratch / "converted"), compute_type="int8", inter_threads=threads, intra_threads=1
        )

        def translate(prompts: list[list[int]]) -> list[list[int]]:
            results: Any = translator.translate_batch(
                [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts],
                max_batch_size=batch_size,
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
