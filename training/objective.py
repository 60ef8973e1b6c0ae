"""The loss (IPS, equation 4), as a module so that DDP can wrap it."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import functional

from keystitch.text.pairs import END, HEAD, TAIL
from keystitch.training.batches import IGNORED, Tensors


class Objective(torch.nn.Module):
    """The summed negative log-probability of a batch's targets.

    Where a `single-pass` segment ends, the model predicts two things: the end mark, and, among the other tokens, the
    keyword's first. The mark is never an input, so the decoder reads the plain sentence and spends no step on marks.
    """

    def __init__(self, model: Any, tags: Mapping[str, int], label_smoothing: float, tagger: Any = None) -> None:
        super().__init__()
        self.model, self.tags, self.tagger = model, tags, tagger
        self.end_mark = tags[END.kind]
        self.label_smoothing = label_smoothing

    def _tagging_loss(self, batch: Tensors, encoded: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting, at each entity's first token, whether it is kept (RESEAL, appendix C.4.1)."""
        assert batch.kept is not None
        before = batch.inputs["input_ids"][:, :-1]
        starts = (before == self.tags[HEAD.kind]) | (before == self.tags[TAIL.kind])
        logits = self.tagger(encoded[:, 1:][starts])[:, 0].float()
        return functional.binary_cross_entropy_with_logits(logits, batch.kept[:, 1:][starts].float(), reduction="sum")

    def forward(self, batch: Tensors) -> torch.Tensor:
        scored = batch.labels != IGNORED
        # The output layer is the costliest, so it gets neither padding nor prompts.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][scored][None]) if head else nullcontext():
            output = self.model(**batch.inputs, use_cache=False)
        logits = (output.logits.squeeze(0) if head else output.logits[scored]).float()  # (tokens, vocabulary)
        labels, marks = batch.labels[scored], batch.marks[scored]
        loss = functional.cross_entropy(
            logits,
            labels.masked_fill(marks, self.end_mark),
            reduction="sum",
            label_smoothing=self.label_smoothing if self.training else 0.0,
        )
        if marks.any():
            at_keywords = logits[marks]
            at_keywords[:, self.end_mark] = -torch.inf
            loss = loss + functional.cross_entropy(at_keywords, labels[marks], reduction="sum")
        if self.tagger:
            loss = loss + self._tagging_loss(batch, output.encoder_last_hidden_state)
        return loss
