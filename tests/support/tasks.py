"""Made-up corpora for the relation tasks."""

import itertools
import random
from xml.sax.saxutils import escape

from support import models
from support.corpora import write_jsonl, write_lines

_NOUNS = ["cat", "dog", "farmer", "nurse", "pilot", "goat"]
_VERBS = ["chased", "saw", "helped", "fed"]
_ADJECTIVES = ["old", "tired", "young"]
TOWNS = ["Alder_Bay", "Birchford", "Cedar_Falls", "Dunmoor", "Elmstead", "Fernhill", "Glenwick", "Hazel_Cross"]
_RIVERS = ["Wend", "Tarn", "Isk", "Lorne"]
_MAYORS = ["Ada_Reed", "Bo_Lund", "Cy_Marsh", "Di_Voss"]


def conllu(*words):
    """Each word is its form, tag, head and label, and perhaps its last column."""
    rows = (
        [str(number), form, "_", tag, "_", "_", str(head), label, "_", *(rest or ["_"])]
        for number, (form, tag, head, label, *rest) in enumerate(words, 1)
    )
    return [*map("\t".join, rows), ""]


def clauses():
    everything = [parts for parts in itertools.product(_ADJECTIVES, _NOUNS, _VERBS, _NOUNS) if parts[1] != parts[3]]
    return random.Random(0).sample(everything, len(everything))


def write_treebank(folder):
    trees = [
        conllu(
            ("The", "DET", 3, "det"),
            (adjective, "ADJ", 3, "amod"),
            (who, "NOUN", 4, "nsubj"),
            (verb, "VERB", 0, "root"),
            ("the", "DET", 6, "det"),
            (whom, "NOUN", 4, "obj", "SpaceAfter=No"),
            (".", "PUNCT", 4, "punct"),
        )
        for adjective, who, verb, whom in clauses()
    ]
    for split, part in {"test": trees[:8], "dev": trees[8:16], "train": trees[16:200]}.items():
        write_lines(folder / f"made-up-{split}.conllu", itertools.chain(*part))
    return str(folder)


def _entry(category, town, river, mayor):
    names = {"AGENT-1": town, "PATIENT-1": river, "PATIENT-2": mayor}
    facts = [f"{town} | riverName | {river}", f"{town} | leaderName | {mayor}"]
    templates = [
        "AGENT-1 lies on the PATIENT-1 . The mayor of AGENT-1 is PATIENT-2 .",
        "PATIENT-2 leads AGENT-1 on the PATIENT-1 .",
    ]
    sentences = [[facts[:1], facts[1:]], [facts]]
    parts = [
        f'<entry category="{category}"><modifiedtripleset>',
        *(f"<mtriple>{escape(one)}</mtriple>" for one in facts),
    ]
    parts.append("</modifiedtripleset>")
    for template, groups in zip(templates, sentences, strict=True):
        text = template.replace(" .", ".")
        for tag, name in names.items():
            text = text.replace(tag, name.replace("_", " "))
        stated = "".join(
            f"<sentence>{''.join(f'<striple>{one}</striple>' for one in group)}</sentence>" for group in groups
        )
        parts.append(
            f"<lex><sortedtripleset>{stated}</sortedtripleset><text>{text}</text><template>{template}</template></lex>"
        )
    return "".join(
        [
            *parts,
            "<entitymap>",
            *(f"<entity>{tag} | {name}</entity>" for tag, name in names.items()),
            "</entitymap></entry>",
        ]
    )


def write_webnlg(folder):
    """Enriched XML, in folders by split. Half of the test set is of a category that training lacks."""
    facts = list(itertools.product(TOWNS, _RIVERS, _MAYORS))
    random.Random(0).shuffle(facts)
    entries = [_entry("Village" if index < 2 else "Town", *fact) for index, fact in enumerate(facts)]
    for split, part in {"test": entries[:4], "dev": entries[4:8], "train": entries[8:]}.items():
        write_lines(folder / split / "towns.xml", ["<benchmark><entries>", *part, "</entries></benchmark>"])
    return str(folder)


def write_summaries(folder):
    pairs = [
        (f"The {adjective} {who} {verb} the {whom}.", f"The {adjective} {who} {verb}")
        for adjective, who, verb, whom in clauses()
    ]
    write_lines(folder / "train.source", [source for source, _ in pairs[4:120]])
    write_lines(folder / "train.target", [summary for _, summary in pairs[4:120]])
    write_jsonl(folder / "test.jsonl", [{"text": text, "summaries": [summary, text]} for text, summary in pairs[:4]])
    return str(folder)


def settings(folder):
    """Tiny auxiliary networks that learn these corpora in a second or two."""
    encoder = {"encoder": models.save_encoder(folder), "width": 24, "dropout": 0, "rate_factor": 2}
    train = {"max_steps": 60, "learning_rate": 1e-2}
    lstm = {"width": 24, "hidden_width": 24, "arc_width": 12, "dropout": 0, "train": train | {"max_steps": 120}}
    return {"identifier": {"parser": encoder | {"train": train}, "lstm": lstm}, "predictor": encoder | {"train": train}}
