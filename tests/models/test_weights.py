"""Weights load rightly, or are refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from keystitch import Generator, UsageError
from keystitch.config.train import TrainSettings
from keystitch.models import chat, networks
from keystitch.models.bundle import Bundle
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.prompts import Message
from keystitch.training import loop
from keystitch.training import models as training
from support import models
from support.corpora import tiny_data, tiny_recipe

UP = "model.layers.0.mlp.up_proj"


def edit(folder, tensors=None, **config):
    """Change a saved model. A tensor that is given as None is removed."""
    changed = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone() for name, tensor in changed.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def answer(folder, **settings):
    [row] = Generator.load(folder, max_tokens=8, beam=1, verify=False, **settings).generate([["storm"]])
    return row["text"], row["score"]


@pytest.fixture
def llama(tmp_path):
    models.save_chat_model(tmp_path)
    return tmp_path


def test_fp8_weights_keep_their_scales_on_a_gpu_that_has_fp8(llama, monkeypatch):
    stored, exact = {}, {}
    for name, weight in load_file(llama / "model.safetensors").items():
        if name.endswith("proj.weight"):
            blocks = weight.unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            levels = (blocks / scales).to(torch.float8_e4m3fn)
            stored |= {name: levels.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
            exact[name] = (levels.float() * scales).view(weight.shape)
    edit(llama, exact)
    text, score = answer(llama, precision="float32")
    edit(llama, stored, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8"
    monkeypatch.setattr(f"{quantizer}.is_torch_xpu_available", lambda: True)  # so that it does not widen them unasked
    assert answer(llama, precision="float32") == (text, pytest.approx(score, abs=1e-4))
    assert "quantization_config" not in networks.load_generator(Bundle("fp8", llama)).config.to_dict()


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        *(
            ({}, {"quantization_config": {"quant_method": method}}, f"quantised with {method}.*--server")
            for method in ("awq", "gptq", "bitsandbytes", "compressed-tensors")
        ),
        ({}, {"quantization": {"bits": 4, "group_size": 64}}, "quantised"),
        ({f"{UP}.weight_scale": torch.ones(1)}, {}, f"no place.*{UP}.weight_scale"),
        ({f"{UP}.bias": torch.ones(32)}, {}, f"no place.*{UP}.bias"),
        ({}, {"num_hidden_layers": 1}, "no place.*model.layers.1"),
        ({f"{UP}.weight": None}, {}, f"missing.*{UP}.weight"),
        ({"model.norm.weight": torch.ones(1)}, {}, "shape.*model.norm.weight"),
        ({}, {"num_key_value_heads": 4}, "shape.*k_proj"),
        ({"model.norm.weight": torch.full([16], torch.nan)}, {}, "not numbers"),
    ],
)
def test_weights_that_would_give_wrong_logits_are_refused(llama, tensors, config, cause):
    edit(llama, tensors, **config)
    with pytest.raises(UsageError, match=cause):
        answer(llama, precision="float32")


def test_stored_constants_and_other_heads_are_left_aside(llama):
    before = answer(llama)
    edit(llama, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2), "v_head.weight": torch.ones(1, 16)})
    assert answer(llama) == before
    assert networks.load_generator(Bundle("llama", llama)).config.model_type == "llama"


def test_t5_decodes_in_float16_although_its_residual_stream_overflows(tmp_path):
    models.save_transformers(tmp_path, "flan-t5")
    weights = load_file(tmp_path / "model.safetensors")
    edit(tmp_path, {name: weight * 2e5 for name, weight in weights.items() if name.endswith("wo.weight")})
    text, score = answer(tmp_path, precision="float32")
    assert answer(tmp_path, precision="float16") == (text, pytest.approx(score, abs=0.05))


@pytest.mark.parametrize(("is_recent", "expected"), [(True, torch.bfloat16), (False, None)])
def test_training_never_takes_float16_unasked(monkeypatch, is_recent, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_recent)
    assert loop.mixed_type(TrainSettings(), torch.device("cuda")) == expected


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_gemma_3_writes_and_what_is_trained_from_it_loads(tmp_path, lora_rank):
    models.save_gemma3(tmp_path / "gemma")
    assert "storm" in answer(tmp_path / "gemma")[0]
    recipe = tiny_recipe(method="single-pass", model={"pretrained": str(tmp_path / "gemma"), "lora_rank": lora_rank})
    generator = training.build_generator(recipe, "single-pass", None)
    training.export(generator, recipe, tiny_data(tmp_path, method="single-pass"), {}, str(tmp_path / "trained"))
    assert "storm" in answer(tmp_path / "trained")[0]
    assert "model.norm.weight" in load_file(tmp_path / "trained/generator/model.safetensors")


def test_a_templates_date_does_not_follow_the_clock(tmp_path):
    template = "{{ strftime_now('%d %B %Y') }} {{ messages[0].content }}"
    rendered = chat.ChatFormat(tmp_path, template, Vocabulary(models.tokenizer_json(), {})).parts(
        [Message("user", "x")]
    )
    assert rendered == ["01 January 2026 x"]


def test_a_changed_byte_in_trained_weights_is_refused(tmp_path, chat_model):
    recipe = tiny_recipe(method="single-pass", model={"pretrained": chat_model})
    generator = training.build_generator(recipe, "single-pass", None)
    training.export(generator, recipe, tiny_data(tmp_path, method="single-pass"), {}, str(tmp_path / "trained"))
    path = tmp_path / "trained/generator/model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(UsageError, match="does not match its checksum"):
        answer(tmp_path / "trained")
