import pytest
from hypothesis import given
from hypothesis import strategies as st

from keystitch.text.answers import answer_span, is_refusal, with_own_marks, without_control_characters

TEXT = "The storm delayed the ferry."


def answer(reply, *protected):
    return reply[slice(*answer_span(reply, protected))]


@pytest.mark.parametrize(
    "shape",
    [
        "<think>storm, ferry</think>\n\n{}",
        "The user wants storm and ferry.\n</think>\n\n{}",
        "<thinking>I must use storm.</thinking>\n{}",
        "[THINK]Hm.[/THINK]{}",
        "◁think▷Hm.◁/think▷{}",
        "<|channel>thought\nHm.<channel|>{}<turn|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
        "<think>Hm.</think><answer>{}</answer>",
        "{}\n<reasoning>It has both.</reasoning>",
        "{}\n</end_of_turn>",
        "{}<｜end▁of▁sentence｜>",
        "<s> {}</s>",
        "<|im_start|>assistant\n{}<|im_end|>\n<|im_start|>user\nThanks",
        "Sure! Here is a sentence with storm and ferry. {}",
        "Sure! Here is a sentence with storm and ferry.\n{}",
        'Sure! Here is a sentence with "storm" and "ferry":\n\n"{}"\n\nLet me know if you\'d like any changes!',
        "Here’s a short, natural sentence using the words storm and St. Ives:\n{}",
        "Certainly! {}",
        "Sure, I can write a sentence with storm and ferry.\n\n{}",
        "I'd be happy to write a description with storm and ferry: {}",
        "The following sentence has storm and ferry:\n{}",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
        "Here is my thought process: storm first. Here is my response: {}",
        '"{}".',
        "Of course!\n\n{}",
        "Okay, here's one: {}",
        "Here is the revised version:\n\n---\n{}\n---\n\nI hope this helps! Would you like me to shorten it?",
        "I apologize for the mistake. Here is the corrected sentence: {}",
        "A sentence that uses the given words:\n{}",
        "Gerne! Hier ist ein Satz mit storm und ferry:\n{}",
        "**Sentence:** {}",
        "{} (5 words)",
        "{} Hope this helps! 😊",
        "{}\n\nThis sentence uses both words. It is short.",
        "{}\n\n(Note: I have used the words in order.)",
        "“{}”",
        "« {} »",
        "'{}'",
        "**{}**",
        "```text\n{}\n```",
    ],
)
def test_only_the_answer_is_left(shape):
    assert answer(shape.format(TEXT), "storm", "ferry", "a", "with") == TEXT


@pytest.mark.parametrize(
    "text",
    [
        "Here is why you will love it: soft wool.",
        "Here is the lighter version of our boot: 300 g.",
        "Here is the draft beer that you asked for.",
        "Here are five ideas for summer:\n1. Swim.",
        "Here's to the text that changed everything.",
        "Here it is: the new Luma lamp.",
        "Sure, the storm was bad, but the ferry sailed.",
        "Absolutely! Every boot is resoled for free.",
        "Sorry for the delay. Your parcel ships today.",
        '"Wow," she said, "warm."',
        "“Wow,” she said, “warm.”",
        '"Top 10" is now "Best of"',
        "**Warm** and **dry**",
        "* warm\n* dry*",
        "Headline: Warm boots\nDescription: For winter.",
        "[Analysis] Ferries fear storms.",
        "Text us at:\n555 0100",
        "Headline:\nWarm boots\nDescription:\nFor winter.",
        "A wool coat.\n\nNote: hand wash only.",
        "Your order has shipped. Let me know if you have any questions.",
        "Hi Ann,\nIt is attached. Let me know if you need any changes.\nBest, Bo",
        "Cold feet? Would you like warmer boots?",
        "<p>Soft <b>wool</b>, size <M>.</p>",
    ],
)
def test_real_copy_is_kept_whole(text):
    assert answer(text) == text and not is_refusal(text)


@pytest.mark.parametrize("text", ['The "Luma" lamp is here.', 'A 12" skillet.', "It's the boys' tent."])
def test_quotes_inside_the_enclosing_ones_stay(text):
    assert answer(f'"{text}"') == answer(f"'{text}'") == text


@pytest.mark.parametrize(
    "reply",
    [
        "<think>storm ferry",
        "<|begin_of_thought|>storm",
        "<think>storm</think>",
        "storm</think>",
        "Here is a sentence with storm.",
        " \n",
    ],
)
def test_a_reply_may_have_no_answer(reply):
    assert answer(reply, "storm") == ""


@pytest.mark.parametrize(
    ("text", "protected"),
    [
        ("Models end with <|im_end|> or stop.", "<|im_end|>"),
        ('"Never again."', '"Never'),
        ("Here is a sentence: life.", "Here is a sentence:"),
        ("Sure! It keeps you dry.", "Sure"),
        ("It is warm. Hope this helps!", "Hope this helps!"),
        ("I'm sorry, but I can't write today.", "I'm sorry"),
    ],
)
def test_what_the_request_asks_for_stays(text, protected):
    assert answer(text, protected) == text and not is_refusal(text, [protected])


@pytest.mark.parametrize(
    ("text", "refuses"),
    [
        ("I'm sorry, but I can't write about a storm sinking a ferry.", True),
        ("I cannot create content about a storm.", True),
        ("I apologize, but I am unable to help with that request.", True),
        ("I can’t provide a product description for this ferry.", True),
        ("As an AI language model, I have never seen a storm.", True),
        ("I can't help falling for this coat.", False),
        ("I can't write without my desk lamp.", False),
        ("I'm sorry, but I can't provide a refund after 30 days.", False),
        ("Sorry, I can't make it on Tuesday.", False),
    ],
)
def test_a_refusal_is_told_from_copy_in_the_first_person(text, refuses):
    assert is_refusal(text) == refuses


def test_control_characters_are_removed():
    assert without_control_characters("\x1b[1;31mA\x00 b\x1b[0m\x1b]0;t\a\r\nc\td\x7f\x1b") == "A b\nc\td"


def test_a_keyword_gets_its_own_marks():
    keywords = ["men's boots", "water-repellent", "5 kg", "a\\b"]
    assert with_own_marks("It’s men’s boots, water‑repellent, 5\u202fkg.", keywords) == (
        "It’s men's boots, water-repellent, 5 kg."
    )


@given(st.lists(st.sampled_from(["<think>", "</think>", "<eos>", '"', "*", "\n", " ", "Sure!", "---", "a", "Text: "])))
def test_any_reply_gives_a_trimmed_span(pieces):
    start, end = answer_span(reply := "".join(pieces))
    assert 0 <= start <= end <= len(reply) and reply[start:end] == reply[start:end].strip()
