import pytest

from keystitch.text import sentences


@pytest.mark.parametrize(
    "text",
    [
        "„Es regnet.“",
        "»Es regnet!«",
        "„Pada deszcz.”",
        "« Il pleut\u202f!\xa0»",
        "「雨が降る。」",
        "今天下雨（很大）。",
        "یہ گھر ہے۔",
        "วันนี้อากาศดี",
        "\u200bIt rains.\u200b",
    ],
)
def test_whole_sentences_in_any_script(text):
    assert sentences.is_whole_sentence(text) and sentences.count_sentences(text) == 1


@pytest.mark.parametrize("text", ["It rained. “", "„Es regnet.", "「雨が降る。", "今天下雨，", "Il pleut »."])
def test_what_is_left_open_is_no_sentence(text):
    assert not sentences.is_whole_sentence(text)


def test_a_second_sentence_needs_no_space():
    assert sentences.starts_another("下雨了。明天", 4) and not sentences.starts_another("下雨了。”", 4)
    assert sentences.count_sentences("下雨了。明天呢？") == sentences.count_sentences("It rains.\u200b We stay.") == 2


def test_each_script_has_its_own_full_stop():
    texts = ("été", "下雨2", "コーヒー", "อากาศดี", "घर है", "비가 온다")
    assert list(map(sentences.full_stop, texts)) == [".", "。", "。", "", "।", "."]
