"""A generator and an identifier that follow a script, behind the real search."""

import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from keystitch.inference.demands import Deriver
from keystitch.inference.methods import Context, Relating, answer
from keystitch.inference.reseal import Inquiry
from keystitch.inference.rules import Spelling
from keystitch.inference.scores import Head
from keystitch.inference.search import Scheduler
from keystitch.networks import Layout
from keystitch.pairs import tag_names
from keystitch.request import parse_request
from keystitch.settings import DecodeSettings
from keystitch.vocabulary import Vocabulary


class ScriptedDecoder:
    """`script` gives the probabilities of the next words after each text; `.` is the end token."""

    refills = False

    def __init__(self, script, words):
        self.script, self.words = script, words

    def reset(self, capacity):
        self.texts = []

    def admit(self, prompts):
        self.texts = [[None] for _ in prompts]

    def release(self, slot):
        self.texts[slot] = self.texts[-1]
        self.texts.pop()

    def step(self, feed):
        before, self.texts = self.texts, [[] for _ in self.texts]
        for slot, _, parent, token in torch.stack(feed, 1).tolist():
            text = before[slot][parent]
            self.texts[slot].append("" if text is None else f"{text} {self.words[token]}".strip())
        chances = (self.script.get(text, {}) for texts in self.texts for text in texts)
        return torch.tensor([[math.log(own.get(word, 1e-9)) for word in self.words] for own in chances])


class WordOrder:
    """A subject is any word before its verb, and an object any word after it."""

    labels = ("nsubj", "obj")

    def __init__(self):
        self.calls = []

    def score(self, queries):
        self.calls.append(list(queries))
        return [(0.9, 0.8 if (one.dependent < one.head) == (one.label == "nsubj") else 0.1) for one in queries]


def decode(script, method, requests, identifier, **settings):
    """Each request's candidates."""
    words = [".", "<unk>", *sorted({word for chances in script.values() for word in chances} - {"."})]
    tokenizer = Tokenizer(models.WordLevel({f"▁{word}": index for index, word in enumerate(words)}, "▁<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    vocabulary = Vocabulary(tokenizer.to_str(), {"eos": 0} | dict.fromkeys(tag_names("k2s"), 1))
    relating = Relating(Deriver("keywords", identifier, False, 0.6), Inquiry(identifier), Inquiry(identifier))
    layout, decode = Layout(vocabulary, True, 0, 100), DecodeSettings(**{"max_tokens": 16, **settings})
    context = Context(method, layout, Spelling(vocabulary), decode, {}, None, relating)
    scheduler = Scheduler(ScriptedDecoder(script, words), Head(None, None, None), torch.device("cpu"), 8)
    results = dict(scheduler.run(answer(context, parse_request(request, 0)) for request in requests))
    return [results[index] for index in range(len(requests))]
