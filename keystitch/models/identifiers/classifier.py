"""Which edit each word of a draft needs: the token classifier of X-MCMC-C (He and Li, AAAI 2021)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from keystitch.models.identifiers.layers import Labelled, WordEncoder, by_length, projection
from keystitch.text.edits import Edit


class EditClassifier(nn.Module):
    def __init__(self, config: dict[str, Any], tokenizer_json: str) -> None:
        super().__init__()
        self.encoder = WordEncoder(config["encoder"], tokenizer_json)
        hidden = projection(self.encoder.width, config["width"], config["dropout"])
        self.classifier = nn.Sequential(hidden, nn.Linear(config["width"], len(Edit)))

    def example(self, draft: Sequence[str], labels: Sequence[int] = ()) -> Labelled:
        """There is a label for each word, and one for the draft's end."""
        return Labelled(self.encoder.read([word.strip() for word in draft]), labels)

    def _logits(self, examples: Sequence[Labelled]) -> Tensor:
        """Return logits as (words and ends, edits). A draft's end is classified from the whole draft's vector."""
        whole, words = self.encoder([example.words for example in examples])
        rows = [(words[row, : len(one.words.edges)], whole[row, None]) for row, one in enumerate(examples)]
        return self.classifier(torch.cat([part for parts in rows for part in parts])).float()

    def forward(self, examples: Sequence[Labelled]) -> Tensor:
        """Return the summed loss."""
        logits = self._logits(examples)
        wanted = torch.tensor([label for one in examples for label in one.labels], device=logits.device)
        return functional.cross_entropy(logits, wanted, reduction="sum")

    @torch.inference_mode()
    def chances(self, draft: Sequence[str]) -> NDArray[np.float64]:
        """Return the probabilities as (words + 1, edits)."""
        return self._logits([self.example(draft)]).softmax(1).cpu().double().numpy()

    @torch.inference_mode()
    def measure(self, examples: Sequence[Labelled]) -> dict[str, float]:
        batches = [[examples[index] for index in batch] for batch in by_length([one.size for one in examples])]
        chosen = np.array([edit for batch in batches for edit in self._logits(batch).argmax(1).tolist()])
        wanted = np.array([label for batch in batches for one in batch for label in one.labels])

        def f1(edit: Edit) -> float:
            both = ((chosen == edit) & (wanted == edit)).sum()
            return float(200 * both / max((chosen == edit).sum() + (wanted == edit).sum(), 1))

        return {f"{edit.name.lower()}_f1": f1(edit) for edit in Edit}
