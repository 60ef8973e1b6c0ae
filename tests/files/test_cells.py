import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keystitch.files.cells import join_cell, split_bans, split_cell, split_keywords
from keystitch.files.number_formats import Shown


@pytest.mark.parametrize(
    ("cell", "entries"),
    [
        ("['storm'\n 'ferry']", ["storm", "ferry"]),
        ("""["rock 'n' roll", '12" pizza']""", ["rock 'n' roll", '12" pizza']),
        (r"['New\xa0York', 3.50]", ["New\xa0York", "3.50"]),
        ("('storm', 'ferry')", ["storm", "ferry"]),
        ("[['swim', 'swam'], ['lake']]", [["swim", "swam"], ["lake"]]),
        ("array(['storm', 'ferry'], dtype=object)", ["storm", "ferry"]),
        ("[np.str_('storm'), np.str_('ferry')]", ["storm", "ferry"]),
        ('c("storm", "ferry")', ["storm", "ferry"]),
        ("[storm, ferry]", ["storm", "ferry"]),
        ("[“storm”, “ferry”]", ["storm", "ferry"]),
        ('{storm,"New York"}', ["storm", "New York"]),
        ("暴风雨，渡轮", ["暴风雨", "渡轮"]),
        ("嵐、フェリー", ["嵐", "フェリー"]),
        ('"Paris, Texas", film', ["Paris, Texas", "film"]),
        ("{name}, {city}", ["{name}", "{city}"]),
        ("R&amp;D, labs", ["R&D", "labs"]),
        (r"red\, white, cotton", ["red, white", "cotton"]),
        ("Trinkflasche 0,75 l", ["Trinkflasche 0,75 l"]),
        ("Kabel, 1,5 m, 1.299,00 €", ["Kabel", "1,5 m", "1.299,00 €"]),
        ("2023,2024", ["2023", "2024"]),
        ("10,20,30", ["10", "20", "30"]),
        ("storm, ferry,\nrain", ["storm", "ferry", "rain"]),
        ("Paris, Texas\nfilm", ["Paris, Texas", "film"]),
        ("[sic]", ["[sic]"]),
        ("[]", []),
    ],
)
def test_lists_in_a_cell(cell, entries):
    assert split_cell(cell) == entries


@pytest.mark.parametrize(
    ("cell", "bans"),
    [
        ("best, cheap,\nfree", ["best", "cheap", "free"]),
        ("best, cheap; free|No. 1", ["best", "cheap", "free", "No. 1"]),
        ("cheap / cheaper", ["cheap", "cheaper"]),
        ('[["cheap", "cheaper"], "best"]', ["cheap", "cheaper", "best"]),
        ('"no, thanks", 1,000 | -20%', ["no, thanks", "1,000", "-20%"]),
        ('[cheap sofa], "second hand"', ["cheap sofa", "second hand"]),
        ('-[cheap sofa] -"second hand" -free', ["cheap sofa", "second hand", "free"]),
        ("- best\n- money back", ["best", "money back"]),
    ],
)
def test_every_ban_in_a_cell_holds(cell, bans):
    assert split_bans(cell) == bans


@pytest.mark.parametrize("split", [split_keywords, split_bans])
@given(st.lists(st.text("ab1 ,|;/[]\"'+-\\", min_size=1).map(str.strip).filter(bool), max_size=3))
def test_a_list_that_is_written_reads_back(split, entries):
    assert split(join_cell(entries, split)) == entries


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0.125, "0.0%", "12.5%"),
        (1234.5, "#,##0", "1,235"),
        (-5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(5.00)"),
        (19.9, "#,##0.00\\ [$€-407]", "19.90 €"),
        (5550100, "000-0000", "555-0100"),
        (datetime.datetime(2026, 5, 1), "d mmmm yyyy", "1 May 2026"),
        (datetime.datetime(2026, 5, 1), "mm-dd-yy", "2026-05-01"),
        (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
    ],
)
def test_number_formats(value, number_format, shown):
    assert Shown.of(value, number_format) == shown
