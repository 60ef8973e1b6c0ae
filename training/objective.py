"""The loss (IPS, equation 4), as a module so that DDP can wrap it."""

from typing import Any

import torch
from torch.nn import functional

from keystitch.training.batches import IGNORED, Tensors


class Objective(torch.nn.Module):
    """The summed negative log-probability of a batch's targets.

    Where a `single-pass` segment ends, the model predicts two things: the end mark, and, among the other tokens, the
    keyword's first. The mark is never an input, so the decoder reads the plain sentence and spends no step on marks.
    """

    def __init__(self, model: Any, end_mark: int, label_smoothing: float) -> None:
        super().__init__()
        self.model = model
        self.end_mark = end_mark
        self.label_smoothing = label_smoothing

    def forward(self, batch: Tensors) -> torch.Tensor:
        scored = batch.labels != IGNORED
        # The output layer is the costliest, so it gets neither padding nor prompts.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][scored][None]):
            logits = self.model(**batch.inputs, use_cache=False).logits.squeeze(0).float()  # (tokens, vocabulary)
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
        return loss
