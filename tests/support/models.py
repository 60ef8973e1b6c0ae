"""Tiny models with random weights, saved as Transformers folders or as bundles."""

import copy
import functools
import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from keystitch.config.tasks import tag_names
from support.corpora import sentences

_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
}
_CAUSAL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
#: The last two have no forward pass of ours.
ARCHITECTURES = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", {"d_model": 16, "init_std": 0.3, **_SIDES}),
    "marian": ("marian", {"d_model": 16, "init_std": 0.3, "scale_embedding": True, **_SIDES}),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
    "llama": ("llama", {**_CAUSAL, "num_key_value_heads": 2, "initializer_range": 0.3}),
    "pegasus": ("pegasus", {"d_model": 16, "init_std": 0.3, **_SIDES}),
    "gpt_neox": ("gpt_neox", {**_CAUSAL, "rotary_pct": 0.5, "initializer_range": 0.3}),
}
PAD, EOS = 0, 1


@functools.cache
def tokenizer_json(sentencepiece=False):
    """A byte-level BPE, or one like T5's, which has an unknown token and lacks most characters."""
    if sentencepiece:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = list("0123456789$,'-\"")
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    specials = ["<pad>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(
        vocab_size=420, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sentences(200), trainer)
    return tokenizer.to_str()


def save_transformers(folder, architecture, spare_tokens=0, **changes):
    kind, sizes = ARCHITECTURES[architecture]
    tokenizer = tokenizer_json(sentencepiece=architecture == "t5")
    size = Tokenizer.from_str(tokenizer).get_vocab_size() + spare_tokens
    special = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": EOS, "decoder_start_token_id": PAD}
    config = transformers.AutoConfig.for_model(kind, vocab_size=size, **special, **sizes | changes)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    return size


def save_bundle(folder, architecture, method):
    names = tag_names(method)
    size = save_transformers(folder / "generator", architecture, len(names))
    save_file({"counts": torch.arange(size)}, folder / "token_counts.safetensors")
    description = {
        "format_version": 1,
        "method": method,
        "task": "keywords",
        "parts": {"generator": "generator", "token_counts": "token_counts.safetensors"},
        "tags": {"eos": EOS} | {name: size - len(names) + index for index, name in enumerate(names)},
        "decode": {"max_tokens": 10, "beam": 3, "verify": False},
        "fingerprint": f"{architecture}-{method}",
    }
    (folder / "keystitch.json").write_text(json.dumps(description))


def save_encoder(folder):
    from tokenizers import processors

    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.post_processor = processors.TemplateProcessing(
        "<pad> $A </s>", special_tokens=[("<pad>", PAD), ("</s>", EOS)]
    )
    sizes = {"max_position_embeddings": 40, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, **_CAUSAL}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=tokenizer.get_vocab_size(), **sizes)).save_pretrained(
        folder
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


#: `<pad>` opens a turn, and `<unk>` closes it: another end token than the model's own.
CHAT_TEMPLATE = (
    "{% for message in messages %}<pad>{{ message.role }}\n{{ message.content }}<unk>\n{% endfor %}"
    "{% if add_generation_prompt %}<pad>assistant\n{% if enable_thinking is not false %}Hmm{% endif %}{% endif %}"
)


def save_chat_model(folder, architecture="llama", template=CHAT_TEMPLATE, **sizes):
    save_transformers(folder, architecture, max_position_embeddings=2048, **sizes)
    config = {"chat_template": template, "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@functools.cache
def gemma_tokenizer_json():
    """Like Gemma 3's: line breaks, runs of spaces and HTML tags are added tokens, and are not special."""
    specials, texts = ["<pad>", "</s>", "<unk>"], ["\n", "\n\n", "▁▁", "\t", "<b>"]
    pieces = [*specials, *texts, "▁", *(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_letters, "re"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "▁"), ("r", "e")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])
    return tokenizer.to_str()


def save_gemma3(folder, **options):
    """As Gemma 3 is published from 4B up: with a vision tower, and a `text_config` that leaves the defaults out."""
    text = {**_CAUSAL, "num_attention_heads": 8, "head_dim": 8, "sliding_window": 9, "vocab_size": 320}
    text |= {"model_type": "gemma3_text", "initializer_range": 0.3}
    vision = {**_CAUSAL, "model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4}
    config = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4, "eos_token_id": [EOS, 2]}
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(**copy.deepcopy(config)))
    model.save_pretrained(folder, **options)
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", **config}))
    (folder / "tokenizer.json").write_text(gemma_tokenizer_json(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE, "eos_token": "</s>"}))
    return model.eval()
