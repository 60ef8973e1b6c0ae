import random

import pytest

from keystitch import UsageError
from keystitch.config.prepare import KeywordSettings
from keystitch.pipelines.keywords import extract_spans, keyword_count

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
