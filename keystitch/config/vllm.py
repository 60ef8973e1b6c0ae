"""A recipe's `vllm` section, which holds arguments of vLLM's own engine."""

from typing import Annotated, Any

from pydantic import AfterValidator

from keystitch.config.server import DECODE_SETTINGS as _SERVER_SETTINGS

#: The decode settings that vLLM can honour. The others belong to our own search.
DECODE_SETTINGS = (*_SERVER_SETTINGS, "precision", "backend")
#: The arguments that decide the text. A job may be resumed with other values of the rest.
IDENTITY_ARGUMENTS = ("dtype", "quantization", "quantization_config", "kv_cache_dtype", "hf_overrides")
#: One copy of the model takes the product of these in GPUs.
PARALLEL_ARGUMENTS = ("tensor_parallel_size", "pipeline_parallel_size")

_OWN_MODEL = "keystitch finds the model and its tokenizer itself. Name it with --model"
_REFUSED = {
    **dict.fromkeys(("model", "tokenizer", "revision", "tokenizer_revision", "hf_token"), _OWN_MODEL),
    "data_parallel_size": "Ray's actors are the copies of the model. Give --actors or --gpus",
    "logprobs_mode": "repairs and scores need the model's own log-probabilities",
}


def _checked(section: dict[str, Any]) -> dict[str, Any]:
    """The names are spelt as in Python, or as in vLLM's own YAML files. vLLM checks the others when it starts."""
    arguments = {name.replace("-", "_"): value for name, value in section.items()}
    for name, value in arguments.items():
        if name in _REFUSED:
            raise ValueError(f"{name} cannot be set: {_REFUSED[name]}")
        if name in (*PARALLEL_ARGUMENTS, "max_num_seqs") and not (type(value) is int and value > 0):
            raise ValueError(f"{name} is a whole number above 0")
    return arguments


VllmArguments = Annotated[dict[str, Any], AfterValidator(_checked)]
