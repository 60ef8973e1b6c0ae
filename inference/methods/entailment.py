"""How well a text agrees with its source, by a natural language inference model."""

import sys
from collections.abc import Sequence

import torch

from keystitch.errors import UsageError, first_line
from keystitch.models import loading, networks

_BATCH = 8


class Entailment:
    def __init__(self, reference: str, device: torch.device) -> None:
        import transformers

        folder = loading.resolve(reference).folder
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.model = networks.load_pretrained(transformers.AutoModelForSequenceClassification, folder).to(device)
        except (OSError, ValueError) as error:
            raise UsageError(f"{reference}: cannot be loaded as a classifier ({first_line(error)})") from error
        labels = {name.lower(): number for number, name in self.model.config.id2label.items()}
        if "entailment" not in labels:
            raise UsageError(f"{reference}: is no NLI model, since its labels are {', '.join(labels)}")
        self.label = labels["entailment"]

    @torch.inference_mode()
    def logits(self, pairs: Sequence[tuple[str, str]], max_tokens: int = sys.maxsize) -> torch.Tensor:
        """Return a row of logits for each premise and hypothesis. The pairs are run as one batch."""
        inputs = self.tokenizer(
            [premise for premise, _ in pairs],
            [hypothesis for _, hypothesis in pairs],
            padding=True,
            truncation=True,
            max_length=min(max_tokens, self.model.config.max_position_embeddings - 2),
            split_special_tokens=True,
            return_tensors="pt",
        )
        logits: torch.Tensor = self.model(**inputs.to(self.model.device)).logits
        return logits

    def __call__(self, source: str, texts: Sequence[str]) -> list[float]:
        """For each text, the log-probability that `source` entails it."""
        values: list[float] = []
        for start in range(0, len(texts), _BATCH):
            batch = [(source, text) for text in texts[start : start + _BATCH]]
            values += self.logits(batch).log_softmax(1)[:, self.label].tolist()
        return values
