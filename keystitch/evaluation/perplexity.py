"""Perplexity of whole texts under a causal language model, pooled over tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn import functional

from keystitch.errors import UsageError
from keystitch.evaluation.metrics import Measure, Skipped
from keystitch.evaluation.systems import Answer
from keystitch.models import loading, networks

_BATCH_TOKENS = {"cpu": 512, "cuda": 8192}


class Judge:
    def __init__(self, name: str) -> None:
        try:
            found = loading.resolve(name)
            self.model = networks.load_generator(found).to(networks.choose_device("auto"))
            self.tokenizer = Tokenizer.from_str(networks.tokenizer_json(networks.weights_folder(found)))
            config = self.model.config
            self.first = networks.end_token(config) if config.bos_token_id is None else config.bos_token_id
        except UsageError as error:
            raise Skipped(str(error)) from error
        if config.is_encoder_decoder:
            raise Skipped(f"{name} is not a causal language model")
        self.tokenizer.encode_special_tokens = True  # as text, that is
        self.positions = getattr(config, "max_position_embeddings", 1024)

    @torch.inference_mode()
    def _losses(self, rows: list[list[int]]) -> list[float]:
        tensors = [torch.tensor([self.first, *row], device=self.model.device) for row in rows]
        tokens = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-100)
        logits = self.model(input_ids=tokens[:, :-1].clamp(0), use_cache=False).logits
        losses = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(rows), -1).sum(1).tolist()

    def __call__(self, answers: Sequence[Answer]) -> Measure:
        texts = [answer.text or "" for answer in answers]
        rows = [found.ids[: self.positions] for found in self.tokenizer.encode_batch(texts, add_special_tokens=False)]
        statistics = np.array([(0.0, len(row)) for row in rows])
        order = sorted((index for index, row in enumerate(rows) if row), key=lambda index: len(rows[index]))
        if not order:
            raise Skipped("no row has a text")
        while order:
            count = max(1, _BATCH_TOKENS[self.model.device.type] // len(rows[order[-1]]))
            order, batch = order[:-count], order[-count:]
            statistics[batch, 0] = self._losses([rows[index] for index in batch])
        return Measure(statistics, lambda sums: math.exp(sums[0] / max(sums[1], 1)))
