from keystitch.config.generate import DecodeSettings
from keystitch.inference.matching.style import Style
from keystitch.requests.request import parse_request
from support.scripts import Typed


def written(*pieces, settings=None, keywords=("ferry",), **fields):
    """The text after `pieces`, of which numbers place keywords, and whether it may end; None if one is refused."""
    rules = Typed({"keywords": keywords, **fields}, **settings or {})
    state = rules.start
    for piece in pieces:
        state = state and (rules.place(state, keywords[piece]) if isinstance(piece, int) else rules.write(state, piece))
    return state and (state.text[0], rules.can_end(state))


def test_avoid_holds_in_any_tokenisation_and_across_joins():
    assert written(" A", "r", "T", avoid=["art"]) is None
    assert written(" p", "art", "y", 0, avoid=["art"]) == ("party ferry", True)
    assert written(" The", 0, avoid=["the ferry"]) is None
    assert written(0, " sank", avoid=["ferry sank"]) is None


def test_a_keyword_cannot_run_on():
    assert written(0, "man") is None
    assert written(0, "'", "s") == ("ferry's", True)
    assert written(0, "'", "s", "ide") is None


def test_room_is_kept_for_the_keywords_to_come():
    assert written(" A", " big", max_words=2) is None
    assert written(" A", " big", max_chars=10) is None
    assert written(" A", " big", 0, max_words=3, max_chars=11) == ("A big ferry", True)
    assert written(" A", 0, min_words=3) == ("A ferry", False)


def test_no_figures_spares_keywords():
    assert written(0, " $", settings={"no_figures": True}) is None
    assert written(" For", 0, keywords=["$5"], settings={"no_figures": True}) == ("For $5", True)


def test_whole_sentences():
    whole = {"whole_sentences": True}
    assert written(" the", settings=whole) is None
    assert written(" The", 0, ")", settings=whole) is None
    assert written(' "', "The", 0, ".", settings=whole) == ('"The ferry.', False)
    assert written(' "', "The", 0, '."', settings=whole) == ('"The ferry."', True)


def test_one_sentence_spares_abbreviations():
    one = {"one_sentence": True}
    assert written(0, " sank.", " It", settings=one) is None
    assert written(0, " sank.", "It", settings=one) is None
    assert written(" In 2007.", 0, keywords=["Oslo"], settings=one) is None
    assert all(written(0, end, " It", settings=one) is None for end in (" of the 1930s.", " on the 24th.", " of NATO."))
    assert all(written(0, " sank.", mark, settings=one) is None for mark in ("10", "</", "[", "‡"))
    assert written(0, " cost 10.", "5", settings=one) is not None
    assert written(" Sen.", " Lee", " of the U.S.", " Navy", 0, settings=one) is not None
    assert written(0, " sank.", " It", min_words=50, settings=one) is not None


def test_a_run_of_marks_is_cut_short():
    three = {"max_marks": 3}
    assert written(0, "..", " .", " It", "?!", settings=three) == ("ferry.. . It?!", True)
    assert written(0, "..", " .", " -", settings=three) is None
    assert written(0, "....", settings=three) is None


def test_a_relations_word_gets_a_capital_only_where_a_sentence_starts():
    rules = Typed({"keywords": [["ferry", "Ferry"]]}, relation_words=1)
    states = [rules.start, *(rules.write(rules.start, text) for text in ("It sank.", "The"))]
    assert [bool(rules.place(state, "Ferry")) for state in states] == [True, True, False]


def test_a_discouraged_phrase_counts_once_when_its_last_letter_is_written():
    style = Style(parse_request({"keywords": ["ferry"]}, 0), DecodeSettings(discourage=("according to",)))
    text, counts = "", []
    for piece in ("Accord", "ing", " to", " him", ", according", " today", " according to them"):
        counts.append(style.discouragement(text + piece, len(text)) / 3)
        text += piece
    assert counts == [0, 0, 1, 0, 0, 0, 1]


def test_only_a_model_that_has_learnt_line_breaks_writes_them():
    assert written(0, ".\n") is None
    rules = Typed({"keywords": ["Ann", "Thanks"]}, whole_sentences=True, line_breaks=True)
    state = rules.write(rules.place(rules.start, "Ann"), ",\n")
    assert rules.may_glue(state) and not rules.place(state, "Thanks")
    state = rules.place(state, "Thanks", glued=True)
    assert (state.text[0], rules.can_end(state)) == ("Ann,\nThanks", True)
