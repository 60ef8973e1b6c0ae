import pytest
from hypothesis import given
from hypothesis import strategies as st

from keystitch.config.methods import build_pairs
from keystitch.text.pairs import BLANK, KEYWORD, SLOTS, TEXT, Example, Hints, show

FIGURE_2 = Example.from_spans("Jack and Bob like playing basketball in the park .", [(13, 17), (26, 36)])


def shown(method, example=FIGURE_2, hints=None):
    return [(show(source), show(target)) for source, target in build_pairs(method, example, hints or Hints())]


def test_figure_2():
    assert shown("staged") == [
        ("[pred] like [blank] basketball [blank]", "Jack and Bob [eos]"),
        ("Jack and Bob like [pred] basketball [blank]", "playing [eos]"),
        ("Jack and Bob like playing basketball [pred]", "in the park . [eos]"),
    ]


def test_the_other_methods_have_one_pair():
    listed = "[key] like [key] basketball"
    assert shown("single-pass") == [(listed, "Jack and Bob [end] like playing [end] basketball in the park . [eos]")]
    assert shown("k2s") == shown("dba") == [(listed, "Jack and Bob like playing basketball in the park . [eos]")]
    assert shown("infill") == [
        ("[slot0] like [slot1] basketball [slot2]", "[slot0] Jack and Bob [slot1] playing [slot2] in the park . [eos]")
    ]


def test_empty_segments_get_pairs():
    targets = [target for _, target in shown("staged", Example.from_spans("Red Cross", [(0, 3), (4, 9)]))]
    assert targets == ["[eos]"] * 3


def test_hints_and_source_come_first():
    example = Example.from_spans("Owls hunt mice.", [(0, 4), (10, 14)], source="barn")
    [(source, _)] = shown("single-pass", example, Hints(words=3, shuffled=("mice", "Owls")))
    assert source == "barn [source] [words] 3 [free] mice [free] Owls"


def test_text_that_looks_like_a_tag_is_text():
    [first, _] = build_pairs("staged", Example.from_spans("a [blank] b", [(2, 9)]), Hints())
    assert [piece.kind for piece in first.source].count(BLANK.kind) == 1


@st.composite
def examples(draw):
    text = " ".join(draw(st.text(min_size=2).filter(lambda text: len(text.split()) > 0)).split())
    edges = sorted(draw(st.sets(st.integers(0, len(text)), min_size=2, max_size=8)))
    spans = [
        span for span in zip(edges[::2], edges[1::2], strict=False) if " " not in (text[span[0]], text[span[1] - 1])
    ]
    return text, Example.from_spans(text, spans)


@pytest.mark.parametrize("method", ["staged", "single-pass", "k2s", "infill"])
@given(examples())
def test_pairs_rebuild_their_sentence(method, drawn):
    text, example = drawn
    rebuilt, keywords, glued = "", list(example.keywords), False
    placing = {"staged": ("eos", "glue"), "infill": [slot.kind for slot in SLOTS[1:]]}.get(method, ())
    for kind, piece in (piece for pair in build_pairs(method, example, Hints()) for piece in pair.target):
        glued = glued or kind == "glue"
        if kind in (TEXT, KEYWORD):
            rebuilt += piece
        elif kind in placing and keywords:
            rebuilt, glued = rebuilt + ("" if glued else " ") + keywords.pop(0), False
    assert rebuilt == " " + text
