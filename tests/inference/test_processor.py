import functools

import pytest
import torch
import transformers

from keystitch import KeywordLogitsProcessor, UsageError
from support.checker import check

REQUESTS = [
    {"keywords": ["storm", "the ferry", "cat"]},
    {"keywords": ["New York", "York", ["dog", "dogs"], "New"], "order": "free"},
    {"keywords": ["cat", "cat", "1,200"]},
]
WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 3, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "at odds": {"no_repeat_ngram_size": 1, "min_new_tokens": 20},
}


@functools.cache
def load(folder):
    special = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>", "padding_side": "left"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", **special)
    is_seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    return tokenizer, kind.from_pretrained(folder)


def generate(folder, processor, prompts, limit, **way):
    tokenizer, model = load(folder)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    torch.manual_seed(0)
    tokens = model.generate(**inputs, max_new_tokens=limit, logits_processor=[processor], **way)
    start = 0 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    return tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)


def assert_has_keywords(request, text):
    from keystitch import check as verdict

    text = text.replace("\ufffd", "?")  # random weights write stray bytes
    check(request, {"text": text, "spans": verdict(request, text)["spans"]})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("architecture", ["llama", "bart"])
def test_every_sequence_of_a_batch_has_its_keywords(random_model, architecture, way):
    folder = random_model(architecture, None)
    processor = KeywordLogitsProcessor(load(folder)[0], REQUESTS, max_new_tokens=28)
    texts = generate(folder, processor, ["The", "The old cat", "A dog"], 28, **WAYS[way])
    for index, text in enumerate(texts):
        assert_has_keywords(REQUESTS[index * len(REQUESTS) // len(texts)], text)


@pytest.mark.parametrize(
    ("architecture", "keywords"), [("gpt2", ["雨", "café 🙂", "</s>"]), ("t5", ["the dog", "1,200"])]
)
def test_the_keywords_fit_in_any_room_that_is_accepted(random_model, architecture, keywords):
    folder, accepted = random_model(architecture, None), 0
    for limit in range(1, 26):
        try:
            processor = KeywordLogitsProcessor(load(folder)[0], [keywords], max_new_tokens=limit, bonus=0)
        except UsageError as error:
            assert "more than max_new_tokens" in str(error) and not accepted
            continue
        accepted += 1
        for prompts in (["The cat", "A"], ["A dog ran"]) if accepted < 5 else ():  # one processor, two calls
            for text in generate(folder, processor, prompts, limit, do_sample=True):
                assert_has_keywords({"keywords": keywords}, text)
    assert 4 < accepted < 25


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        (["storm"], "a list of requests"),
        ([{"keywords": ["cat"], "avoid": ["dog"]}], "cannot honour avoid"),
        ([["雨"]], "cannot write the keyword '雨'"),
        ([["cat"], ["dog"]], "2 requests do not fit a batch of 3"),
    ],
)
def test_what_cannot_be_guaranteed_is_refused(random_model, requests, message):
    folder = random_model("t5", None)
    with pytest.raises(UsageError, match=message):
        generate(folder, KeywordLogitsProcessor(load(folder)[0], requests, max_new_tokens=9), ["a", "a", "a"], 9)
