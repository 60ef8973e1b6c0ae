import json

import peft
import pytest
import torch
import transformers

from keystitch import Generator
from keystitch.models import loading, networks
from keystitch.models.chat_layout import read_frame
from keystitch.models.vocabulary import Vocabulary
from support import fake_vllm, models
from support.checker import check

TOKENS, MARK = torch.tensor([[5, 60, 7, 300]]), 420


def save_adapter(base, folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    networks.make_room(model, {"end": max(options.get("trainable_token_indices", [0]))})
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    (model := peft.get_peft_model(model, lora)).save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def trained_chat(folder, spare_tokens=0):
    """A chat model with an adapter and an end mark, as training leaves it."""
    base = models.save_chat_model(folder / "generator", spare_tokens=spare_tokens, tie_word_embeddings=True)
    save_adapter(base, folder / "adapter", trainable_token_indices=[MARK])
    frame, end = read_frame(folder / "generator", Vocabulary(models.tokenizer_json(), {}))
    description = {"format_version": 2, "method": "single-pass", "tags": {"eos": end, "end": MARK}, "chat": frame}
    description |= {"parts": {"generator": "generator", "adapter": "adapter"}}
    description |= {"trained_with": {"instruction": True, "source": True, "length_hints": True}}
    (folder / "keystitch.json").write_text(json.dumps(description))
    return str(folder)


@torch.no_grad()
@pytest.mark.parametrize("spare_tokens", [0, 12])
def test_a_chat_model_loads_in_transformers_with_its_adapter_merged_and_no_end_mark(cli, tmp_path, spare_tokens):
    model = trained_chat(tmp_path / "private-name", spare_tokens)
    assert cli("export", model, "--out", "out").status == 0
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    expected = networks.load_generator(loading.resolve(model), keep_adapter=True).eval()(TOKENS).logits
    torch.testing.assert_close(logits[..., :MARK], expected[..., :MARK], atol=1e-4, rtol=1e-4)
    assert logits.shape[2] == MARK + spare_tokens
    if spare_tokens:
        torch.testing.assert_close(logits[..., MARK], logits[..., :MARK].mean(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<pad>user\nHi<unk>\n"
    assert 2 in transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    card = (tmp_path / "out/README.md").read_text()
    assert "Use these words: KEYWORD" in card and "private-name" not in card


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["t5", "marian"])
def test_a_model_of_tags_gets_a_token_for_each(cli, tmp_path, architecture):
    models.save_bundle(tmp_path / "model", architecture, "single-pass")
    assert cli("export", "model", "--out", "out").status == 0
    bundle, inputs = loading.resolve(tmp_path / "model"), {"input_ids": TOKENS % 50, "decoder_input_ids": TOKENS % 50}
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert torch.equal(exported(**inputs).logits, networks.load_generator(bundle)(**inputs).logits)
    tags, tokenizer = bundle.description["tags"], transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.convert_tokens_to_ids("<keystitch:end>") == tags["end"]
    assert exported.generation_config.suppress_tokens == [tags["end"]]


def test_nothing_is_replaced_unasked_and_never_the_model_itself(cli, tmp_path):
    model = trained_chat(tmp_path / "model")
    (tmp_path / "out").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "model/generator")
    for name in ("notes.txt", "model-00001-of-00002.safetensors"):
        (tmp_path / "out" / name).write_text("old")
    assert "Add --overwrite" in cli("export", model, "--out", "out").err
    for out in ("model", "model/generator", "link", "out/notes.txt"):
        assert cli("export", model, "--out", out, "--overwrite").status == 2
    assert cli("export", model, "--out", "out", "--overwrite").status == 0
    assert [file.name for file in (tmp_path / "out").iterdir() if file.read_bytes() == b"old"] == ["notes.txt"]


@torch.no_grad()
def test_an_adapter_of_peft_is_a_model(tmp_path):
    adapted = save_adapter(models.save_chat_model(tmp_path / "base"), tmp_path / "adapter")
    merged = networks.load_generator(loading.resolve(tmp_path / "adapter"))
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert Generator.load(tmp_path / "adapter", max_tokens=8, verify=False).generate([["a"]])[0]["method"] == "guided"


def test_a_trained_chat_model_runs_on_vllm_merged_and_with_the_prompt_of_its_training(monkeypatch, tmp_path):
    vllm = fake_vllm.install(
        monkeypatch, lambda tokens: -abs(torch.arange(420.0) - (2 if tokens[-1] == 16 else 16)).numpy()
    )
    model, request = trained_chat(tmp_path / "model"), {"keywords": ["storm", "ferry"], "max_words": 20}
    check(request, Generator.load(model, backend="vllm", verify=False).generate([request])[0])
    prompt = transformers.AutoTokenizer.from_pretrained(vllm.started[0].model).decode(vllm.calls[0].prompt)
    assert "Length in words: 16\nUse these words in this order: storm, ferry<unk>" in prompt
    assert not any(
        "lora" in name for name in transformers.AutoModel.from_pretrained(vllm.started[0].model).state_dict()
    )
