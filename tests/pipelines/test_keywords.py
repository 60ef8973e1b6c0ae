import random

import pytest

from keystitch import UsageError
from keystitch.config.prepare import KeywordSettings
from keystitch.pipelines.keywords import extract_spans, given_spans, keyword_count

TEXT = "The World Health Organisation said on Monday that cholera had spread through northern Uganda after heavy rain."


def extracted(text=TEXT, language="en", **settings):
    spans = extract_spans(text, KeywordSettings(**settings), language, random.Random(0))
    assert spans == sorted(spans)
    return [text[start:end] for start, end in spans]


def test_the_count_is_the_papers():
    counts = [keyword_count(words, KeywordSettings(), random.Random(0)) for words in (1, 6, 7, 20, 21, 100)]
    assert counts == [1, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("extractor", ["yake", "yake-rust"])
def test_words_and_phrases(extractor):
    assert extracted(extractor=extractor) == ["World", "Health", "Organisation"]
    assert "World Health Organisation" in extracted(extractor=extractor, max_words=3)


@pytest.mark.parametrize("extractor", ["yake", "yake-rust"])
def test_the_language_chooses_the_stop_words(extractor):
    assert extracted("und der Hafen oder aber", "de", extractor=extractor, rate=1) == ["Hafen"]
    with pytest.raises(UsageError, match="no stop words for 'xx'"):
        extracted(language="xx", extractor=extractor)


@pytest.mark.parametrize("extractor", ["yake", "yake-rust"])
def test_chinese_and_japanese_keywords_are_words(extractor):
    settings = {"extractor": extractor, "rate": 1}
    assert extracted("😀渡轮被取消了。", "zh", **settings) == ["渡轮", "取消"]
    assert extracted("学校のそばに図書館があります。", "ja", **settings) == ["学校", "図書館"]
    assert extracted("是公共交通的。", "zh", max_words=2, **settings) == ["公共交通"]


@pytest.mark.parametrize(
    ("text", "keyword", "found"),
    [
        ("L'orage a fermé l'école.", "école", "école"),
        ("Köprü yarın İzmir için açılacak.", "köprü", "Köprü"),
        ("IŞIK YOK", "ışık", "IŞIK"),
        ("The men’s boots were sold.", "men's boots", "men’s boots"),
        ("台风过后，渡轮被取消了。", "渡轮", "渡轮"),
        ("İstanbul'da okullar kapalı.", "İstanbul", "İstanbul'da"),
        ("오늘 여객선이 취소되었습니다.", "여객선", "여객선이"),
        ("An artist came.", "art", ""),
        ("Don't go.", "Don", ""),
    ],
)
def test_own_keywords_are_found_as_the_text_writes_them(text, keyword, found):
    assert "".join(text[start:end] for start, end in given_spans(text, [keyword])) == found
