"""The built-in worked examples, which show a chat model what kind of text is wanted."""

from typing import Any

from keystitch.requests.request import Request

HEADLINE = "Write a headline."


def _example(reference: str, keywords: str, **fields: Any) -> Request:
    return Request("", tuple((word,) for word in keywords.split("|")), ordered=False, references=(reference,), **fields)


GENERAL = (
    _example("A baker is taking warm bread out of the oven.", "bread|oven|take"),
    _example(
        "The Harbour Inn is a cheap hotel in the old town near Castle Gate. It has a rating of 4 out of 5 and does not "
        "allow pets.",
        "Harbour Inn|hotel|old town|Castle Gate",
        instruction="Describe the place.",
        source="name: Harbour Inn; type: hotel; price: cheap; rating: 4 out of 5; area: old town; petsAllowed: no; "
        "near: Castle Gate",
    ),
    _example(
        "The Brisa is a quiet table fan with a timer and 3 speeds.",
        "table fan|quiet",
        instruction="Describe Brisa: 30 cm; 3 speeds; timer; 45 W",
        values={"max_chars": 70},
    ),
    _example("Two hikers read a map before they crossed the bridge.", "bridge|cross|map|read"),
)
#: Copy is written in one of these ways, by row, so that a job's texts do not all start alike.
BY_NAME = "Start with its name."
OPENINGS = ("Start with a verb.", BY_NAME, "Start with a feature.", "Start with who or what it is for.")
_DESCRIBE = "Write a description of this product."
#: One for each of the openings.
COPY = (
    _example(
        "Enjoy hot drinks on long days outside with the Alpen Flask. Its double walls hold heat for hours.",
        "Alpen Flask",
        instruction=_DESCRIBE,
        source="name: Alpen Flask\nA long day outside needs a hot drink. The Alpen Flask has double walls that hold "
        "heat for hours.\n• Lid doubles as a cup.\n• Hand wash.",
        values={"max_chars": 150},
    ),
    _example(
        "The Brisa Fan cools your bedroom quietly, with 3 speeds and a timer.",
        "Brisa Fan",
        instruction="Describe Brisa Fan: for bedrooms; quiet; 30 cm; 3 speeds; timer; 45 W",
        values={"max_chars": 110},
    ),
    _example(
        "A woven seat and a curved back make the Lund Chair comfortable through long dinners.",
        "Lund Chair",
        instruction=_DESCRIBE,
        source="name: Lund Chair\nWho wants to leave the table? You'll linger over dinner in the Lund Chair, thanks "
        "to its comfortable woven seat.\n• Curved back.\n• Stacks four high.",
        values={"max_chars": 130},
    ),
    _example(
        "Made for small balconies, the Terra Planter hooks onto a rail and waters your herbs by itself.",
        "Terra Planter",
        instruction=_DESCRIBE,
        source="name: Terra Planter\nNo garden? No problem. Even a small balcony has room for herbs.\n"
        "• Hooks onto a rail.\n• Self-watering.",
        values={"max_chars": 150},
    ),
)
PHRASES = (
    _example(
        "Quiet Table Fan With Timer",
        "Fan",
        instruction=HEADLINE,
        source="name: Brisa Fan; a quiet table fan; 3 speeds; timer",
        values={"max_chars": 30},
    ),
    _example(
        "Sourdough Baked Every Morning",
        "Sourdough",
        instruction=HEADLINE,
        source="Our bakery makes sourdough bread each morning, from rye.",
        values={"max_chars": 30},
    ),
    _example(
        "A Tent for Windy Nights",
        "Tent",
        instruction=HEADLINE,
        source="name: Ridge Tent\nIt stands firm in wind, and packs small.",
        values={"max_chars": 30},
    ),
)
OF_RELATIONS = tuple(
    Request("", (), relations=tuple(tuple(triple.split()) for triple in triples.split("|")), references=(reference,))
    for reference, triples in (
        ("The driver opened the back door for us.", "opened nsubj driver|opened obj door|door amod back"),
        ("We want to rent a flat for the summer.", "want xcomp rent|rent obl summer"),
        ("I can recommend the fish soup and the bread.", "soup compound fish|soup conj bread"),
        ("She said that the price of the tickets had risen.", "said ccomp risen|price nmod tickets"),
    )
)
#: A base model learns the task from its examples alone, so it needs more of them, and plainer ones.
SENTENCES = (
    _example("Heavy snow closed the road for two days.", "snow|road"),
    _example("She wrote a letter to her brother last night.", "letter|brother"),
    _example("The children planted flowers in the school garden.", "children|flowers|garden"),
    _example("We missed the train because the taxi was late.", "missed the train|taxi"),
    _example("A doctor examined his knee after the match.", "doctor|knee|match"),
    _example("Prices rose sharply at the fish market this week.", "rose|market"),
    _example("He plays the piano while his wife sings.", "piano|sings"),
    _example("An old cat was sleeping under the kitchen table.", "cat|sleeping|table"),
)
