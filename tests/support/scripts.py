"""A generator and an identifier that follow a script, behind the real search."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from keystitch.config.generate import DecodeSettings
from keystitch.config.methods import METHODS
from keystitch.config.tasks import tag_names
from keystitch.inference.matching.forced import ForcedMatcher
from keystitch.inference.matching.relations import ConstraintExtractor
from keystitch.inference.matching.style import Style
from keystitch.inference.methods.answering import answer
from keystitch.inference.methods.builder import LoadedModel
from keystitch.inference.methods.forced_keywords import ForcedKeywordRules
from keystitch.inference.methods.relation_models import RelationModels
from keystitch.inference.methods.relation_queries import QueryBatcher
from keystitch.inference.methods.rules import Task, first_state
from keystitch.inference.revision.loop import RevisionLoop
from keystitch.inference.revision.verifier import Verifier
from keystitch.inference.runner.scores import Head
from keystitch.inference.search.scheduler import Scheduler
from keystitch.models.networks import Layout
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.request import parse_request


class ScriptedDecoder:
    """`script` gives the probabilities of the next words after each text; `.` is the end token."""

    refills = False

    def __init__(self, script, words, glue=" "):
        self.script, self.words, self.glue, self.admitted = script, words, glue, 0

    def reset(self, capacity):
        self.texts = []

    def prefill(self, prompts):
        self.admitted += len(prompts)
        self.texts = [[None] for _ in prompts]

    def release(self, slot):
        self.texts[slot] = self.texts[-1]
        self.texts.pop()

    def step(self, feed):
        before, self.texts = self.texts, [[] for _ in self.texts]
        for slot, _, parent, token in torch.stack(feed, 1).tolist():
            text = before[slot][parent]
            self.texts[slot].append("" if text is None else f"{text}{self.glue}{self.words[token]}".strip())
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


def _relation_models(identifier):
    extract = ConstraintExtractor("keywords", identifier, False, 0.6)
    return identifier and RelationModels(extract, QueryBatcher(identifier), QueryBatcher(identifier))


def decode(script, method, requests, identifier, **settings):
    """Each request's candidates."""
    words = [".", "<unk>", *sorted({word for chances in script.values() for word in chances} - {"."})]
    tokenizer = Tokenizer(models.WordLevel({f"▁{word}": index for index, word in enumerate(words)}, "▁<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    vocabulary = Vocabulary(tokenizer.to_str(), {"eos": 0} | dict.fromkeys(tag_names("k2s"), 1))
    layout, decode = Layout(vocabulary, True, 0, 100), DecodeSettings(**{"max_tokens": 16, **settings})
    context = LoadedModel(method, layout, decode, {}, None, _relation_models(identifier))
    scheduler = Scheduler(ScriptedDecoder(script, words), Head(None, None, None), 8)
    results = dict(scheduler.run(answer(context, parse_request(request, 0)) for request in requests))
    return [results[index] for index in range(len(requests))]


class Typed:
    """A trained method's rules for one request, which are given strings and not tokens. A refusal gives None."""

    def __init__(self, fields, *, can_backtrack=False, line_breaks=False, relation_words=0, **settings):
        decode = DecodeSettings(**settings)
        request = replace(parse_request(fields, 0), relation_words=relation_words).for_job(decode.model_dump())
        matcher = ForcedMatcher(request, request.keywords)
        table = SimpleNamespace(vocabulary=SimpleNamespace(tags={"eos": 0}), encode=lambda text: (1,))
        self.rules = ForcedKeywordRules(table, decode)
        task = Task(matcher, Style(request, decode), first_state(matcher), 100, can_backtrack, line_breaks)
        self.placements, self.start = self.rules.placements(task), self.rules.admit(np.array([0]), [task])

    def _extend(self, state, piece, action):
        pieces, partial = np.array([piece], object), np.array([b""], object)
        after, written = self.rules.extend(state, np.array([action < 0]), pieces, partial, np.array([action]))
        return after if written.allowed[0] else None

    def write(self, state, piece):
        return self._extend(state, piece, -1)

    def place(self, state, form, *, glued=False):
        return self._extend(state, "", [(one.form, one.glued) for one in self.placements].index((form, glued)))

    def may_glue(self, state):
        return bool(self.rules.matcher.may_glue(state.match, state.match.missing)[0])

    def can_end(self, state):
        return bool(self.rules.can_end(state, np.array([True]))[0])


def script(*texts):
    """Each text is its chance and its tokens, parted by `|`."""
    weights = {}
    for chance, text in texts:
        tokens = [*text.split("|"), "END"]
        for at, token in enumerate(tokens):
            own = weights.setdefault("".join(tokens[:at]).strip(), {})
            own[token] = own.get(token, 0) + chance
    return weights


class ScriptedChat:
    """A chat model over `words`, each of which is a token. `script` gives the next one's chances after each text."""

    def __init__(self, script, identifier=None, **settings):
        pieces = {piece for chances in script.values() for piece in chances} | set(settings.pop("pieces", ()))
        self.words = ["END", "<unk>", *sorted((pieces | {"."}) - {"END"})]
        vocabulary = [(word.replace(" ", "▁"), -1.0) for word in self.words]
        tokenizer = Tokenizer(models.Unigram(vocabulary, 1))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        self.vocabulary, self.script = Vocabulary(tokenizer.to_str(), {"eos": 0}), script
        self.method, self.relation_models = "reseal" if identifier else "guided", _relation_models(identifier)
        defaults = METHODS[self.method].for_model(is_chat=True).defaults
        self.settings = DecodeSettings(**defaults | {"max_tokens": 20} | settings)
        self.searches = 0

    def generate(self, requests):
        """As an engine."""
        decoder = ScriptedDecoder(self.script, self.words, glue="")
        prompter = SimpleNamespace(chat=True, encode=lambda request: [0, 0], end_tokens=(0,), examples=())
        layout = Layout(self.vocabulary, False, 0, 100)
        model = LoadedModel(self.method, layout, self.settings, {}, True, self.relation_models, prompter)
        results = list(Scheduler(decoder, Head(None, None, None), 8).run(answer(model, one) for one in requests))
        self.searches = decoder.admitted
        return results

    def _request(self, fields):
        return parse_request(fields, 0).for_job(self.settings.model_dump())

    def write(self, fields):
        [(_, candidates)] = self.generate([self._request(fields)])
        return candidates[0].text

    def row(self, fields):
        """The text or the error that the revision loop gives."""
        loop = RevisionLoop(self, Verifier("", is_chat=True), self.settings.revisions)
        [(_, result)] = loop.generate([self._request(fields)])
        return result[0].text if isinstance(result, list) else result
