import pickle
import random

import pytest

from keystitch.text.numbers import Facts

SUPPORTED = [
    ("25 kg", ["twenty-five kg", "25 kilograms", "25kg", "**25** kilos", "25", "２５ kg", "Twenty five in all"]),
    ("$20.00", ["$20", "20 dollars", "USD 20", "twenty US dollars"]),
    ("2026-05-01", ["1 May 2026", "May 1st, 2026", "the 1st of May", "01.05.2026", "05/01/2026", "in May 2026"]),
    ("1 May 2026", ["2026-05-01"]),
    ("09:00-17:30", ["9:00", "9 a.m. to 5:30 pm", "from nine", "5.30pm", "17:30"]),
    ("5 pm", ["17:00"]),
    ("Sofa, Preis 1.299,00 EUR", ["1299 EUR", "€1,299", "1.299,00 €", "1\u202f299 euros"]),
    ("Kanne, 1,5 l", ["1.5 litres", "1,5 Liter", "1½ L", "1 1/2 l", "one and a half litres", "one point five l"]),
    ("200 g; 28 h", ["200 grams", "a 28-hour battery", "two hundred grams"]),
    ("sizes 5-11", ["sizes 5 to 11", "5–11"]),
    ("£20-25", ["20 to 25 pounds", "£20-£25"]),
    ("116 x 62.2 x 11.6 mm, 36.5 cm2", ["116mm by 62.2 mm", "116x62.2x11.6mm", "36.5 cm²"]),
    ("SonicBud X2, IPX4, 40L", ["The X2 is IPX4 rated", "40 litres"]),
    ("USB 3.0, Android 4.4.2", ["USB3", "Android 4.4", "4.4.2"]),
    ("-20 C", ["−20 °C", "minus twenty degrees Celsius"]),
    ("20,000 mAh; 2,500,000 sold", ["20000mAh", "20K", "20 000 mAh", "2.5 million", "2.5M"]),
    ("14k gold", ["14-karat gold"]),
    ("price: 20; weight: 5; ages 3+", ["$20", "5 kg", "3 years and up"]),
    ("12 in skillet", ['12"', "12 inches"]),
    ("~146 ppi; 12 left. Two colours", ["146 pixels per inch", "twelve in stock. Two shades"]),
    ("1.299 €, mit 3 Jahren Garantie", ["1299 €", "3 Jahre", "1\u200b299 Euro"]),
    ("-50%", ["50 percent off", "half price"]),
    ("Octa-core, bands 1,2,3", ["eight cores", "bands 3,2,1"]),
    ("", ["One of a kind, the first one, second to none.", "often a tent", "1. Wash\n2. Dry", "zero fuss one day"]),
]
UNSUPPORTED = [
    ("19,90 €", ["90 €", "19 €", "$19.90"]),
    ("20 cm, 5 kg", ["twenty-five kg", "20 kg", "5 inches", "5 in", "5 million"]),
    ("5 kg", [".5 kg", "-5 kg", "5.5 kg", "5 g", "5,000 kg", "5K"]),
    ("-20 C", ["20 C", "-20 °F"]),
    ("two seater; seats: 2", ["$2"]),
    ("2 ports", ["2 years", "X2"]),
    ("Kanne, 1,5 l", ["5 l", "15 l"]),
    ("2 cm, 5 cm, 3 Jahre", ["2\u200b5 cm", "3 Monaten"]),
    ("IPX4", ["IPX7", "4 hours"]),
    ("116 x 62 mm", ["116 cm"]),
    ("2026-05-01", ["2026-05-02", "2026-06-01", "2025"]),
    ("09:00", ["9 pm", "9:30", "21:00"]),
    ("", ["½", "thousands", "dozen", "one year", "half", "1" * 5000]),
]


@pytest.mark.parametrize(("facts", "texts"), SUPPORTED)
def test_a_stated_number_passes_in_any_form_and_is_never_lost_on_the_way(facts, texts):
    known = Facts([facts])
    for text in (*texts, *(f"It is {text}, we say." for text in texts if "\n" not in text), facts):
        assert list(known.unsupported(text)) == [], text
        assert [text[:end] for end in range(len(text) + 1) if known.is_lost(text[:end])] == []


@pytest.mark.parametrize(("facts", "numbers"), UNSUPPORTED)
def test_another_value_sign_or_unit_is_found(facts, numbers):
    known = Facts([facts])
    for number in numbers:
        text = f"Now {number}{' price' * (number == 'half')}, sold here."
        assert [text[low:high] for low, high in known.unsupported(text)] == [number]
        assert known.is_lost(text)


def test_a_wrong_number_of_an_earlier_sentence_stays_lost():
    assert Facts(["5 kg"]).is_lost("It is 5 cm long. It weighs 5")


def test_a_day_belongs_to_its_month():
    assert list(Facts(["2026-05-01"]).unsupported("1 June")) == [(0, 1)]


@pytest.mark.parametrize(
    ("language", "facts", "right", "wrong"),
    [
        ("de", "1.299 €", "1299 Euro", "1,299 €"),
        ("de", "25 kg", "eine Kiste mit fünfundzwanzig Kilogramm", "sechsundzwanzig Kilogramm"),
        ("fr", "1299 € ; 80 cm", "un lit à 1 299 €, quatre-vingts centimètres", "299 €"),
        ("pt-BR", "2 h", "duas horas", "dois dias"),
        ("zh", "5 kg, 20000", "重5千克，2万个", "重5厘米"),
    ],
)
def test_numbers_are_read_in_the_language(language, facts, right, wrong):
    known = pickle.loads(pickle.dumps(Facts([facts], language)))
    assert not list(known.unsupported(right)) and list(known.unsupported(wrong))
    assert not any(known.is_lost(right[:end]) for end in range(len(right)))


@pytest.mark.parametrize("text", ["It is 7", "It is 26", "It is 19.8", "It is 2 k", "It is 25 cm ", "seven kg "])
def test_a_wrong_number_is_lost_as_soon_as_it_is_certain(text):
    known = Facts(["25 kg for 19.90"])
    assert known.is_lost(text) and not known.is_lost(text[:-1])


def test_no_start_of_a_text_that_passes_is_lost():
    parts = "1|2|5|12|20|000|.|,|:|/|-| | | | |$|%|½|x|X|k|m|kg|in|pm|May|of|and|a|half|one|two|twenty|million|\n|good"
    rng = random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices(parts.split("|"), k=rng.randint(1, 8)))
        known = Facts([text])
        assert not list(known.unsupported(text)), text
        assert not any(known.is_lost(text[:end]) for end in range(len(text) + 1)), text
