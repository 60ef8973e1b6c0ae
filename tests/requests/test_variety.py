from collections import Counter
from dataclasses import replace

import pytest

from keystitch.requests import examples, prompts, variety
from keystitch.requests.request import parse_request


def product(number=0, **fields):
    row = {"keywords": ["Oslo Hat"], "instruction": "Describe this product.", "source": f"A wool hat, style {number}."}
    return parse_request(row | fields, number)


def allows(request, text):
    return not any(prompts.with_variety(request, None).violations(text))


def test_no_opening_and_no_stock_word_is_open_to_most_rows():
    rows = [product(number) for number in range(200)]
    openings = Counter(prompts.conversation(row, None, None)[-1].content.splitlines()[-1] for row in rows)
    assert set(openings) == set(examples.OPENINGS) and max(openings.values()) < 70
    for text in ("The Oslo Hat is warm.", "Oslo Hat is warm.", "Wear a stylish Oslo Hat.", "A perfect Oslo Hat."):
        assert 30 < sum(allows(row, text) for row in rows) < 110


def test_a_word_of_the_facts_is_never_barred():
    assert all(allows(product(source=f"Stylish, {number}."), "Wear a stylish Oslo Hat.") for number in range(20))


@pytest.mark.parametrize(
    "fields",
    [
        {"starts_with": "The"},
        {"keyword_within_chars": 5},
        {"instruction": "Describe the product. Begin with its name."},
    ],
)
def test_a_request_that_says_how_to_start_is_obeyed(fields):
    assert all(allows(product(number, **fields), "The Oslo Hat is warm.") for number in range(20))


def test_only_copy_under_the_built_in_examples_is_varied():
    summary = product(instruction="Summarise the text.")
    assert prompts.with_variety(summary, None) is summary
    assert prompts.with_variety(row := product(), examples.COPY[:1]) is row


def test_a_row_that_keeps_failing_may_start_with_its_name():
    assert {variety.opening(replace(product(number), attempt=2)) for number in range(20)} == {examples.BY_NAME}


@pytest.mark.parametrize(
    ("row", "gets_one"),
    [
        ({"keywords": ["of", "The"]}, True),
        ({"instruction": "Write a short paragraph.", "avoid": ["the"]}, True),
        ({"keywords": ["of", "storm"]}, False),
        ({"instruction": "Write a paragraph about bees."}, False),
        ({"keywords": ["of"], "source": "Bees dance."}, False),
    ],
)
def test_a_request_without_a_subject_is_given_one(row, gets_one):
    assert ("It is about" in prompts.describe(parse_request(row, 0))) == gets_one


def test_a_word_does_not_follow_another_of_its_family():
    row = product(starts_with="A", keywords=["Duran Duran Hat"])
    assert not allows(row, "A Duran Duran Hat is comfy, and comfortable.")
    assert allows(row, "A Duran Duran Hat goes with or without a coat.")


def test_a_stock_word_is_barred_with_its_longer_forms():
    rows = [product(number) for number in range(20)]
    short, long = ([allows(row, f"{word} the Oslo Hat.") for row in rows] for word in ("Experience", "Experiences"))
    assert short == long and not all(short)


def test_a_long_word_is_used_once_unless_it_is_dictated():
    row = product(starts_with="Get", keywords=["Winter Hat"])
    assert not allows(row, "Get the comfort of the Winter Hat, with even more comfort.")
    assert allows(row, "Get winter comfort from the Winter Hat, which is warm and snug, and which lasts all winter.")
