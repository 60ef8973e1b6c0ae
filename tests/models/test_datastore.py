import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import numpy

from keystitch import UsageError
from keystitch.models import datastore
from keystitch.models.datastore import Datastore

END = 0
TOKENS = st.integers(1, 5)


def store(sentences):
    return Datastore(numpy.load(datastore.serialise([sentences], END))["tokens"])


def plainly_predicted(sentences, keywords, text, next_keywords, weight):
    counts = Counter([END, *(token for sentence in sentences for token in (*sentence, END))])
    history, weights = [END, *text], Counter()

    def places(keyword, sentence):
        return [at for at in range(len(sentence)) if sentence[at : at + len(keyword)] == keyword]

    for sentence in sentences:
        held = [keyword for keyword in keywords if places(keyword, sentence)]
        nats = sum(math.log(len(sentences) / sum(bool(places(one, other)) for other in sentences)) for one in held)
        for at, token in enumerate([*sentence, END]):
            matched = []
            for ours, theirs in zip(history[::-1], [END, *sentence[:at]][::-1], strict=False):
                if ours != theirs:
                    break
                matched.append(math.log(counts.total() / counts[ours]))
            if held and matched and not (token == END and next_keywords):
                gaps = [place - at for index in next_keywords for place in places(keywords[index], sentence)]
                weights[token] += math.exp(
                    datastore._MATCH * math.log1p(sum(matched[: datastore._LONGEST_MATCH]))
                    + datastore._KEYWORDS * nats
                    + datastore._NEARNESS / (1 + min((gap for gap in gaps if gap >= 0), default=math.inf))
                    - datastore._EVEN_ODDS
                )
    odds = weight * weights.total() ** datastore._SLOPE
    shares = {token: value / weights.total() * odds / (1 + odds) for token, value in weights.items()}
    return {token: share for token, share in shares.items() if share >= datastore._LEAST_PROBABILITY}


@given(
    st.lists(st.lists(TOKENS, min_size=1, max_size=8), min_size=1, max_size=6),
    st.lists(st.lists(TOKENS, min_size=1, max_size=2), min_size=1, max_size=3),
    st.data(),
)
def test_the_prediction_is_that_of_a_plain_scan(sentences, keywords, data):
    text = data.draw(st.lists(TOKENS, max_size=2)) + sentences[0][: data.draw(st.integers(0, 8))]
    next_keywords = data.draw(st.lists(st.integers(0, len(keywords) - 1), unique=True))
    neighbours = store(sentences).retrieve([[keyword] for keyword in keywords])
    predicted = neighbours.predict(text, next_keywords, 30) if neighbours else {}
    assert predicted == pytest.approx(plainly_predicted(sentences, keywords, text, next_keywords, 30))


def test_of_a_common_keywords_sentences_those_with_the_others_are_taken():
    sentences = [[1, 4]] * 80 + [[2, 4]] * 80 + [[1, 3, 2]]
    assert 3 in store(sentences).retrieve([[[1]], [[2]]]).predict([1], [1], 100)


def test_keywords_that_no_sentence_has_retrieve_nothing():
    assert store([[1, 2], [3]]).retrieve([[[2, 3]], [[99]], [[]]]) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-3], "is damaged"),
        (lambda content: content.replace(b'"format_version":"1"', b'"format_version":"2"'), "Upgrade"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, change, message):
    (tmp_path / "file").write_bytes(change(datastore.serialise([[[1, 2]]], END)))
    with pytest.raises(UsageError, match=message):
        Datastore.read(tmp_path / "file")
