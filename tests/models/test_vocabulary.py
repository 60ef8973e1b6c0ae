import pytest
from hypothesis import given
from hypothesis import strategies as st

from keystitch.models.vocabulary import Vocabulary
from support.models import EOS, PAD, tokenizer_json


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
