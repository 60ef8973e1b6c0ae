import pytest

from keystitch.files import templates
from keystitch.requests.request import parse_request


@pytest.mark.parametrize(
    ("cell", "facts"),
    [
        ('<p style="color: red">Soft&nbsp;wool.</p><ul><li>2 pockets</li></ul>', "Soft wool.\n2 pockets"),
        ("Soft wool.<br>Hand wash.<script>buy()</script>", "Soft wool.\nHand wash."),
        ("LumaTech&trade; Tee", "LumaTech™ Tee"),
        ("R&D; a <b and c> d\nsize < 5 & more; ?a=1&copy=2", "R&D; a <b and c> d\nsize < 5 & more; ?a=1&copy=2"),
    ],
)
def test_html_counts_as_the_text_that_it_shows(cell, facts):
    assert parse_request({"keywords": ["wool"], "source": cell}, 0).facts == facts
    assert templates.fill("{Body (HTML)}", {"Body (HTML)": cell}) == facts
