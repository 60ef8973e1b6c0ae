import random

import pytest

from keystitch.text.display import ad_length, least_ad_length, shown_text


@pytest.mark.parametrize(
    ("text", "length"),
    [
        ("北欧デザインの木製家具が今だけ全品送料無料です", 46),
        ("Shop {KeyWord:Garden Tools} Online", 24),
        ("{keyword:靴} in {LOCATION(City):town}", 10),
        ("From {CUSTOMIZER.price:$5}", 7),
        ("Hi {user_name} {note: x}", 24),
        ("ｾｰﾙ Ａ cafe\u0301", 11),
    ],
)
def test_length_is_counted_as_ad_platforms_count_it(text, length):
    assert ad_length(text) == least_ad_length(text) == length


def test_the_least_length_holds_for_every_longer_text():
    assert least_ad_length("Shop {KeyWord:Gar") == 8
    parts = ["{", "}", ":", "{KeyWord:", "{LOCATION(", ")", "{CUSTOMIZER.a", "e", "\u0301", "靴", " "]
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(parts, k=8))
        assert all(least_ad_length(text[:end]) <= ad_length(text) for end in range(len(text))), text


@pytest.mark.parametrize(
    ("html", "shown"),
    [
        ("<p>A salt &amp; pepper set.</p>", "A salt & pepper set."),
        ("<p>A <strong>mug</strong>\n  for t<i>ea</i>.</p>", "A mug for tea."),
        ("best&nbsp;price &#8364;5 &lt;b&gt; AT&T", "best price €5 <b> AT&T"),
        ("<ul> <li>One</li> <li>Two<br/>Three</li></ul>", "One\nTwo\nThree"),
        ("<style>p {}</style>A<!-- best --><script>x = '<p>'</script> <img alt='a > b'>B", "A B"),
        ("1 < 2 <![oops]>and 3 > 2", "1 < 2 and 3 > 2"),
        ("<p> </p>", ""),
    ],
)
def test_html_is_read_as_it_shows(html, shown):
    text, offsets = shown_text(html)
    assert text == shown
    assert len(offsets) == len(text) + 1 and list(offsets) == sorted(offsets)


def test_a_span_maps_back_to_the_html():
    html = "<h1>Set</h1>\r\n<p>A salt &amp; pepper set by AT&T&reg;</p>"
    text, offsets = shown_text(html)
    for shown, written in [("salt & pepper", "salt &amp; pepper"), ("T®", "T&reg;")]:
        start = text.index(shown)
        assert html[offsets[start] : offsets[start + len(shown)]] == written
