import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from keystitch import Generator
from keystitch.inference.runner import llamas, loading
from keystitch.inference.runner.decoders import CachedDecoder, Feed
from keystitch.inference.runner.kernels import Kernels
from keystitch.inference.runner.scores import Head
from keystitch.models import networks
from keystitch.models.bundle import Bundle
from support import models

SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0, 5.0, 6.0]}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
GEMMA = {"head_dim": 16, "sliding_window": 9, "query_pre_attn_scalar": 24}
#: As published configurations write them, which is not how today's Transformers saves them.
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama, tied and scaled": {"tie_word_embeddings": True, "rope_theta": 5e2, "rope_scaling": LLAMA3},
    "llama, dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "mistral": {"sliding_window": 9, "head_dim": 12},
    "mistral, no window": {"sliding_window": None},
    "qwen2": {"sliding_window": 9, "use_sliding_window": False, "tie_word_embeddings": True},
    "qwen2, windowed": {**WINDOWED, "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}},
    "mistral, a switch that only Qwen has": {"sliding_window": 9, "use_sliding_window": False},
    "smollm3": {"no_rope_layers": [1, 0, 1], "rope_theta": 5e6, "rope_scaling": None, "sliding_window": None},
    "smollm3, by interval": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    "qwen3": {**WINDOWED, "head_dim": 16},
    "gemma": {"hidden_act": "gelu", "head_dim": 16, "num_key_value_heads": 1},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA, "sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi": {},
    "phi3": {"sliding_window": 9},
    "phi3, long": {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, **ORIGINAL},
}
CPU = torch.device("cpu")


def save(folder, name, dtype=torch.float32, changes=None, **options):
    config = {"model_type": name.split(",")[0], **SIZES, **CONFIGS[name], **(changes or {})}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder), attn_implementation="eager"
    )
    for weight in model.parameters():  # norms and biases too
        weight.data = (0.3 * torch.randn_like(weight)).to(dtype)
    model.save_pretrained(folder, **options)
    return model.float().eval(), config


def prompts(shared):
    draws = np.random.default_rng(0)
    prefix = draws.integers(2, 128, shared).tolist()
    return [prefix + draws.integers(2, 128, size).tolist() for size in (1, 12, 5)]


@torch.inference_mode()
def gap(loaded, model, texts):
    """The largest difference in a log-probability, as each text goes on for twelve tokens."""
    decoder, head = CachedDecoder(loaded.network), Head(loaded.network, loaded.kernels, None)
    decoder.reset(len(texts))
    decoder.prefill(texts)
    slots, zeros, later = torch.arange(len(texts)), torch.zeros(len(texts), dtype=torch.long), list(range(20, 32))
    steps = [
        head(decoder.step(Feed(slots, zeros, zeros, zeros + token)), np.full((len(texts), 1), -1), 1) for token in later
    ]
    return max(
        np.abs(scores.whole(row)[0] - expected.numpy()).max()
        for row, text in enumerate(texts)
        for scores, expected in zip(
            steps, model(torch.tensor([text + later])).logits[0, len(text) :].log_softmax(1), strict=True
        )
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_has_transformers_logits(tmp_path, name):
    model, published = save(tmp_path, name)
    for config in ((tmp_path / "config.json").read_text(), json.dumps(published)):
        (tmp_path / "config.json").write_text(config)
        loaded = loading.load(Bundle(name, tmp_path), "float32", CPU)
        assert loaded.model is None
        assert max(gap(loaded, model, prompts(shared)) for shared in (0, 36)) < 2e-4
    # An adapter's model comes from Transformers.
    network = llamas.read_llama(model.config, model.state_dict(), loaded.kernels)
    assert gap(loaded._replace(network=network), model, prompts(36)) < 2e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
    ],
)
def test_a_feature_that_our_pass_lacks_is_left_to_transformers(tmp_path, name, changes):
    _, published = save(tmp_path, name, changes=changes)
    (tmp_path / "config.json").write_text(json.dumps(published))
    assert loading.load(Bundle(name, tmp_path), "float32", CPU).network is None


@pytest.mark.parametrize("save_original_format", [True, False])
def test_gemma_3_with_a_vision_tower_gives_the_logits_of_its_text_model(tmp_path, save_original_format):
    model = models.save_gemma3(tmp_path, save_original_format=save_original_format)
    bundle = Bundle("gemma3", tmp_path)
    loaded = loading.load(bundle, "float32", CPU)
    assert (loaded.model, loaded.config.eos_token_id) == (None, [1, 2])
    assert gap(loaded, model, prompts(36)) < 2e-4
    assert gap(loaded, networks.load_generator(bundle), prompts(0)) < 2e-4


def test_float32_is_exact_from_shards_of_16_bit_weights(tmp_path):
    model, _ = save(tmp_path, "qwen2", torch.bfloat16, max_shard_size="20KB")
    loaded = loading.load(Bundle("qwen2", tmp_path), "float32", CPU)
    assert loaded.network.output_weight.dtype == torch.bfloat16
    assert gap(loaded, model, prompts(36)) < 2e-4


def test_int8_withstands_an_outlier_in_every_row():
    torch.manual_seed(0)
    weight, rows = torch.randn(96, 256), torch.randn(8, 256)
    rows[:, 7] = 200

    def error(rotate):
        product = Kernels("int8", CPU, rotate).linear([weight[:32], weight[32:]], torch.ones(96))(rows)
        return (product - (rows @ weight.T + 1)).std()

    assert error(rotate=True) < error(rotate=False) / 2


@pytest.mark.parametrize("architecture", ["t5", "bart", "gpt2", "llama"])
@torch.inference_mode()
def test_a_step_reads_nothing_back_from_the_device(random_model, architecture):
    """Tensors on the meta device have no values, so any such read would fail."""
    bundle = Bundle(architecture, Path(random_model(architecture, None)))
    decoder = CachedDecoder(loading.load(bundle, "bfloat16", torch.device("meta")).network)
    decoder.reset(4)
    decoder.prefill(prompts(36))
    slots, beams = torch.tensor([0, 0, 1, 2]), torch.tensor([0, 1, 0, 0])
    features = decoder.step(Feed(slots, beams, torch.zeros(4, dtype=torch.long), slots))
    decoder.release(0)
    assert (features.is_meta, features.dtype, len(features)) == (True, torch.bfloat16, 4)


def test_another_architecture_says_that_it_runs_on_transformers(random_model, capsys):
    Generator.load(random_model("gpt_neox", None))
    assert "this gpt_neox model runs on Transformers" in " ".join(capsys.readouterr().err.split())


@pytest.mark.engines
def test_a_chat_model_writes_without_importing_transformers(tmp_path):
    program = (
        "import sys; from keystitch import Generator;"
        "[row] = Generator.load(sys.argv[1], max_tokens=8).generate([['storm']]);"
        "sys.exit('storm' not in (row['text'] or row['rejected_text']) or 'transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, models.save_chat_model(tmp_path)], check=True)
