"""An identifier or a predictor on disk: its settings, its tokenizer and its weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.models.identifiers.classifier import EditClassifier
from keystitch.models.identifiers.lstm import Lstm
from keystitch.models.identifiers.parser import Parser
from keystitch.models.identifiers.predictor import Predictor

FORMAT_VERSION = 1
FILE, _TOKENIZER, _WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
KINDS: dict[str, Any] = {"parser": Parser, "lstm": Lstm, "predictor": Predictor, "classifier": EditClassifier}


def write(folder: str, network: torch.nn.Module, config: dict[str, Any], tokenizer_json: str) -> None:
    weights = {name: weight.detach().cpu().clone() for name, weight in network.state_dict().items()}
    storage.write_bytes(storage.join(folder, _WEIGHTS), save(weights))
    storage.write_bytes(storage.join(folder, _TOKENIZER), tokenizer_json.encode())
    storage.write_json(storage.join(folder, FILE), {"format_version": FORMAT_VERSION, **config})


def read(folder: Path, device: torch.device) -> Any:
    config = storage.read_versioned(str(folder / FILE), FORMAT_VERSION)
    try:
        network = KINDS[config["kind"]](config, storage.read_bytes(str(folder / _TOKENIZER)).decode())
        network.load_state_dict(load_file(folder / _WEIGHTS))
    except (KeyError, OSError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"{folder}: is damaged ({first_line(error)})") from error
    return network.requires_grad_(False).eval().to(device)
