"""Requests that are hard to keep the guarantee for, and requests that must fail."""

import keystitch
from support.corpora import sentences

ANSWERABLE = [
    {"keywords": ["like", "basketball"]},
    {"keywords": ["Red", "Cross", "Society", "Kenya"]},
    {"keywords": ["art", "can"]},
    {"keywords": ["step", "step"]},
    {"keywords": ["San José", "José"]},
    {"keywords": ["out of the blue", "letter"]},
    {"keywords": ["Århus", "Kraków", "🎻", "東京"]},
    {"keywords": ["{first_name}", "a<b"]},
    {"keywords": ["[blank]", "</s>", "[pred]", "<extra_id_1>", "<unk>"]},
    {"keywords": ["D'Arcy", "2.75", "4,500", "F-16", "$9"]},
    {"keywords": ["judge", "June", "appeal", "farm", "river", "fine", "mine", "court", "dam", "fish"]},
    {"keywords": ["  cafe\u0301 ", 42]},
    {"keywords": [["run", "ran", "running"], "hill"]},
    {"keywords": [["sea", "sea wall"], "winter"]},
    {"keywords": ["kite", "beach", "child"], "order": "free"},
    {"keywords": ["doctor", "Sunday"], "avoid": ["the", "A", "on Sunday"]},
    {"keywords": ["tea", "evening"], "min_words": 8, "max_words": 10},
    {"keywords": ["boots", "sale"], "max_chars": 30},
    {"keywords": ["full moon", "tide"], "max_words": 3, "max_chars": 14},
    {"keywords": ["out of the blue"], "avoid": ["the", "blue sky"]},
    {"keywords": [["owl", "hawk"], "barn"], "avoid": ["owl"]},
]
FAILING = [
    ({"keywords": []}, "invalid_request"),
    ({"keywords": ["  "]}, "invalid_request"),
    ({"keywords": [[]]}, "invalid_request"),
    ({"keywords": ["owl"], "order": "any"}, "invalid_request"),
    ({"keywords": ["owl"], "max_words": "many"}, "invalid_request"),
    ({"keywords": ["owl"], "avoids": ["barn"]}, "invalid_request"),
    ({"keywords": ["owl"] * 33}, "invalid_request"),
    ({"keywords": ["o" * 201]}, "invalid_request"),
    ({"keywords": ["owl"], "avoid": ["OWL"]}, "unsatisfiable"),
    ({"keywords": ["full moon", "tide"], "max_words": 2}, "unsatisfiable"),
    ({"keywords": ["full moon", "tide"], "max_chars": 13}, "unsatisfiable"),
    ({"keywords": ["owl"], "min_words": 9, "max_words": 8}, "unsatisfiable"),
    ({"keywords": ["owl"], "relations": [["hunts", "nsubj", "owl"]]}, "unsupported"),
]


def satisfiable(draws, *, edges):
    """A request that a known text meets, often with no room to spare."""
    text = " ".join(draws.sample(sentences(50), draws.randint(1, 2)))
    words = text.replace(".", "").split()
    places = sorted(draws.sample(range(len(words)), draws.randint(1, min(6, len(words)))))
    request = {"keywords": [words[place] for place in places], "order": draws.choice(["fixed", "free"])}
    optional = {
        "min_words": len(words) - draws.randint(0, 3),
        "max_words": len(words) + draws.randint(0, 2),
        "max_chars": len(text) + draws.randint(0, 5),
        "avoid": [word for word in ("a", "the", "of", "in", "e", "s") if word not in text.lower().split()],
    }
    if edges:
        optional |= {"starts_with": " ".join(words[:2]), "ends_with": " ".join(text.split()[-2:])}
        optional |= {"max_sentences": text.count(".")}
    return request | {key: value for key, value in optional.items() if draws.random() < 0.6}


#: Sentences, with `|` between the words and phrases that may become keywords.
_HARD = (
    "Dr. Lee|left|the|U.S.|at|5 p.m.|today.",
    "Our|men's boots|cost|$19.90|at|Acme Inc.|in|St. Louis.",
    "Mr. Smith|sold|1,200|water-repellent|coats|for|3.5%|less.",
    "The|storm|closed|the|ferry|to|New York|and|York.",
    "Yahoo!|bought|a|café|in|Łódź|on|Jan. 5|last year.",
    "Is|the|No. 1|best seller|a|C++|book?",
)


def hard_but_satisfiable(draws):
    """A request with abbreviations, marks and every kind of field, which `check` finds a known text to meet."""
    chosen = draws.sample(_HARD, draws.randint(1, 2))
    parts = [part for one in chosen for part in one[:-1].split("|")]
    text = " ".join(chosen).replace("|", " ")
    keywords = [parts[place] for place in sorted(draws.sample(range(len(parts)), draws.randint(1, 5)))]
    words = text.split()
    optional = {
        "order": "free",
        "avoid": [word for word in ("a", "the", "of", "in", "best", "it") if word not in text.lower().split()],
        "min_words": len(words) - draws.randint(0, 3),
        "max_words": len(words) + draws.randint(0, 7),
        "min_chars": len(text) - draws.randint(0, 20),
        "max_chars": len(text) + draws.randint(0, 20),
        "min_sentences": len(chosen),
        "max_sentences": len(chosen),
        "starts_with": " ".join(words[: draws.randint(1, 3)]),
        "ends_with": " ".join(words[-draws.randint(1, 3) :]),
        "max_keyword_uses": 1,
        "keyword_within_chars": text.find(keywords[0]) + draws.randint(1, 10),
    }
    request = {"keywords": keywords} | {name: value for name, value in optional.items() if draws.random() < 0.4}
    return request if keystitch.check(request, text)["satisfied"] else hard_but_satisfiable(draws)
