"""What stands beside every speed, so that nothing wins by writing less or by rambling."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keystitch.evaluation import metrics
from keystitch.evaluation.systems import Answer
from keystitch.requests.request import parse_request

Row = dict[str, float]


def read_requests(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def judge(requests: Sequence[dict[str, Any]], seconds: float, texts: Sequence[str | None]) -> Row:
    answers = [Answer("", parse_request(row, 0), text, [], None) for row, text in zip(requests, texts, strict=True)]
    words = sum(len((text or "").split()) for text in texts)
    speed = {"sentences_per_second": len(texts) / seconds, "words_per_second": words / seconds} if seconds else {}
    return speed | {
        "mean_words": words / len(texts),
        "bleu_4": metrics.bleu(answers, 4).value(),
        "repeats_percent": metrics.repetition(answers).value(),
    }
