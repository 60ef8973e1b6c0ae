import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from keystitch.models.vocabulary import Vocabulary
from support.models import EOS, PAD, gemma_tokenizer_json, tokenizer_json


@given(st.text(st.characters(codec="utf-8")))
def test_byte_level_tokens_spell_any_text(text):
    vocabulary = Vocabulary(tokenizer_json(), {"eos": EOS})
    assert b"".join(vocabulary.spellings[token] for token in vocabulary.encode(text)).decode() == text


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_spaces_count_and_text_is_never_a_control_token(sentencepiece):
    vocabulary = Vocabulary(tokenizer_json(sentencepiece), {"eos": EOS})
    for text in (" mayor", "mayor", " the old bridge."):
        assert b"".join(vocabulary.spellings[token] for token in vocabulary.encode(text)).decode() == text
    assert not {EOS, PAD} & set(vocabulary.encode("a </s> b<pad>"))


def spelt(vocabulary, text):
    return b"".join(vocabulary.spellings[token] for token in vocabulary.encode(text)).decode()


@pytest.mark.parametrize("text", ["red\ncar", "red\n\ncar", "red  car", "red\t<b>car"])
def test_gemmas_added_line_breaks_and_spaces_are_text(text):
    vocabulary = Vocabulary(gemma_tokenizer_json(), {})
    assert vocabulary.encode(text) == Tokenizer.from_str(gemma_tokenizer_json()).encode(text).ids
    assert spelt(vocabulary, f"{text}</s>") == f"{text}</s>"


def test_an_added_word_is_text_and_a_templates_marker_is_not():
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.add_tokens(["<think>", "   ", "Zürich"])
    vocabulary, text = Vocabulary(tokenizer.to_str(), {}), "<think>   Zürich"
    assert vocabulary.encode(text)[-2:] == tokenizer.encode(text).ids[-2:] and spelt(vocabulary, text) == text
    assert vocabulary.added["<think>"] == tokenizer.token_to_id("<think>") not in vocabulary.spellings
