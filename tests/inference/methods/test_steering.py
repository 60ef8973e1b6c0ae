"""What `guided` makes of a model whose every choice is known."""

from support.scripts import ScriptedChat, script


def test_a_draft_that_meets_the_request_is_kept_without_a_search():
    model = ScriptedChat(script((0.6, "The| ferry| sailed|."), (0.4, "A| ferry|.")))
    assert (model.write({"keywords": ["ferry"]}), model.searches) == ("The ferry sailed.", 1)


def test_a_keyword_counts_however_the_model_spells_it():
    model = ScriptedChat(script((1, "The| f|er|ry| sailed|.")), pieces=[" ferry"])
    assert (model.write({"keywords": ["ferry"]}), model.searches) == ("The ferry sailed.", 1)


def test_a_longer_word_does_not_meet_it():
    model = ScriptedChat(script((0.9, "The| art|ist| sang|."), (0.1, "The| art| sold|.")))
    assert model.write({"keywords": ["art"]}) == "The art sold."


def test_a_keyword_is_steered_into_its_sentence_and_not_tacked_on():
    texts = (0.97, "The| boat| sailed|."), (0.02, "The| boat| sailed|.| ferry|."), (0.01, "The| ferry| sailed|.")
    assert ScriptedChat(script(*texts)).write({"keywords": ["ferry"]}) == "The ferry sailed."


def test_the_article_suits_the_keyword():
    texts = (0.95, "It| is| a| pub|."), (0.04, "It| is| a| English| pub|."), (0.01, "It| is| an| English| pub|.")
    assert ScriptedChat(script(*texts)).write({"keywords": ["English"]}) == "It is an English pub."


def test_an_avoided_word_bars_only_itself():
    model = ScriptedChat(script((0.9, "Der| In|genieur| kam|."), (0.1, "Der| Mann| kam|.")))
    assert model.write({"keywords": ["kam"], "avoid": ["in"]}) == "Der Ingenieur kam."
    model = ScriptedChat(
        script((0.9, "See| the| ferry|."), (0.01, "See| the|re| ferry|."), (0.09, "See| our| ferry|."))
    )
    assert model.write({"keywords": ["ferry"], "avoid": ["the"]}) == "See our ferry."


def test_a_ban_does_not_bend_a_word_that_the_model_has_begun():
    texts = (0.7, "Des|igned| for| rain|."), (0.02, "Des|ired| for| rain|."), (0.28, "Made| for| rain|.")
    assert ScriptedChat(script(*texts)).write({"keywords": ["rain"], "avoid": ["designed"]}) == "Made for rain."


def test_a_bound_ends_the_text_at_a_sentence():
    model = ScriptedChat(script((1, "The| ferry| sailed|.| It| came| back| late|.")))
    assert model.write({"keywords": ["ferry"], "max_words": 5}) == "The ferry sailed."
    assert model.write({"keywords": ["ferry"], "max_sentences": 1}) == "The ferry sailed."


def test_a_bound_is_not_filled_with_digits():
    texts = (0.9, "The| boots| cost| 1|00| pounds| on| sale|."), (0.05, "The| boots| are| on| sale|.")
    model = ScriptedChat(script(*texts, (0.05, "The| boots| cost| 1|00|00|00| sale|.")))
    assert model.write({"keywords": ["boots", "sale"], "max_chars": 30}) == "The boots are on sale."


def test_a_text_gets_its_full_stop_and_its_ending():
    model = ScriptedChat(script((1, "The| ferry| sailed")), pieces=[" Bye", "Bye"])
    assert model.write({"keywords": ["ferry"]}) == "The ferry sailed."
    assert model.write({"keywords": ["ferry"], "ends_with": "Bye."}) == "The ferry sailed. Bye."


def test_a_grounded_text_has_only_the_numbers_of_its_request():
    texts = (0.5, "It| holds| 4|5| litres|."), (0.3, "It| holds| five| litres|."), (0.2, "It| holds| 4|0| litres|.")
    request = {"keywords": ["litres"], "source": "40 litres"}
    assert ScriptedChat(script(*texts)).write(request) == "It holds 45 litres."
    assert ScriptedChat(script(*texts), grounded=True).write(request) == "It holds 40 litres."


def test_a_keyword_may_take_a_capital_only_at_the_start_of_a_sentence():
    model = ScriptedChat(script((0.9, "Boots| sell|."), (0.1, "Our| boots| sell|.")), pieces=[" Boots"])
    assert model.write({"keywords": ["boots"]}) == "Our boots sell."
    model = ScriptedChat(model.script, capitalise=True)
    assert model.write({"keywords": ["boots"]}) == "Boots sell."
    model = ScriptedChat(script((0.9, "Our| Boots| sell|."), (0.1, "Our| boots| sell|.")), capitalise=True)
    assert model.write({"keywords": ["boots"]}) == "Our boots sell."


def test_a_name_does_not_double_its_article():
    texts = (0.9, "The| The| Eagle| is| near|."), (0.1, "The| Eagle| is| near|.")
    assert ScriptedChat(script(*texts)).write({"keywords": ["The Eagle"]}) == "The Eagle is near."


def test_a_keyword_waits_for_its_turn_and_is_not_written_twice():
    model = ScriptedChat(script((0.9, "The| ferry| met| a| storm| ferry|."), (0.1, "The| storm| hit| a| ferry|.")))
    assert model.write({"keywords": ["storm", "ferry"]}) == "The storm hit a ferry."
