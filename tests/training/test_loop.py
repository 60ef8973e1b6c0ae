import itertools
from collections import Counter

import pytest
import torch

from keystitch.config.train import TrainSettings
from keystitch.errors import UsageError
from keystitch.files import dataset
from keystitch.training import loop, models, streams
from keystitch.training.batches import Batch
from keystitch.training.checkpoints import State
from keystitch.training.process_group import ProcessGroup
from keystitch.training.streams import Position
from support.corpora import sentences, tiny_data, tiny_recipe

ALONE = ProcessGroup(torch.device("cpu"))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Several windows of row groups."""
    monkeypatch.setattr(dataset, "GROUP_PAIRS", 16)
    return tiny_data(tmp_path, sentences(300), method="staged")


def train_spec(data):
    return models.build_generator(tiny_recipe(), "staged", models.train_tokenizer(data, 420)).train_spec(data, 0)


def contents(batch):
    return [(tuple(pair.prompt), tuple(pair.target)) for pair in batch.pairs]


def test_an_epoch_has_each_pair_once_within_the_token_budget(data):
    reader, settings = train_spec(data).reader, TrainSettings(batch_tokens=128)
    draws = list(itertools.takewhile(lambda d: d.epochs <= 2, streams.stream(reader, settings, 0, Position(), ALONE)))
    first = [pair for draw in draws if draw.epochs <= 1 for pair in contents(draw.batch)]
    second = [pair for draw in draws if draw.epochs > 1 for pair in contents(draw.batch)]
    assert len(first) == data.manifest["splits"]["train"]["pairs"]
    assert Counter(first) == Counter(second) and first != second
    assert all(tensor.numel() <= 128 for draw in draws for tensor in draw.batch.tensors(ALONE.device).inputs.values())
    for before, after in list(itertools.pairwise(draws))[::7]:
        resumed = next(streams.stream(reader, settings, 0, before.next_position, ALONE))
        assert contents(resumed.batch) == contents(after.batch)


def test_a_row_group_is_tokenised_once(data, monkeypatch):
    reader, encoded = train_spec(data).reader, []

    def three_epochs(planned):
        draws = streams.stream(reader, TrainSettings(epochs=planned), 0, Position(), ALONE)
        return [contents(draw.batch) for draw in itertools.takewhile(lambda draw: draw.epochs < 3, draws)]

    expected, encode = three_epochs(planned=1), type(reader).encode  # a run of one epoch stores nothing
    monkeypatch.setattr(type(reader), "encode", lambda self, group: encoded.append(group) or encode(self, group))
    assert three_epochs(planned=3) == expected
    assert sorted(encoded) == sorted(data.row_groups("train"))


def test_pairs_that_are_too_long_are_told_from_having_nothing_to_learn(data, monkeypatch):
    reader = train_spec(data).reader
    with pytest.raises(UsageError, match="every pair is above"):
        next(streams.stream(reader, TrainSettings(max_pair_tokens=1), 0, Position(), ALONE))
    monkeypatch.setattr(type(reader), "encode", lambda self, group: [])  # as a predictor does for texts without arcs
    with pytest.raises(UsageError, match="no relations to learn from"):
        next(streams.stream(reader, TrainSettings(), 0, Position(), ALONE))


def test_a_step_weighs_tokens_alike_however_they_are_batched(data):
    def gradient(cuts):
        model = train_spec(data)
        pairs = list(model.reader.encode(data.row_groups("train")[0]))
        trainer = loop.Trainer(model, TrainSettings(clip_norm=1e9), 0, ALONE)
        trainer.step(0, [Batch(pairs[start:end], True) for start, end in itertools.pairwise(cuts)], 1e-3)
        return [trainer.optimizer.state[weight]["exp_avg"] for weight in trainer.weights.values()]

    torch.testing.assert_close(gradient([0, 1, 4, 16]), gradient([0, 16]))


def test_bfloat16_on_a_cpu_follows_the_gradient_of_float32(data):
    def gradient(precision):
        model = train_spec(data)
        trainer = loop.Trainer(model, TrainSettings(precision=precision), 0, ALONE)
        trainer.step(0, [Batch(list(model.reader.encode(data.row_groups("train")[0])), True)], 1e-3)
        return torch.cat([trainer.optimizer.state[weight]["exp_avg"].flatten() for weight in trainer.weights.values()])

    exact, mixed = gradient("float32"), gradient("bfloat16")
    assert not exact.equal(mixed) and torch.cosine_similarity(exact, mixed, 0) > 0.99


def test_the_papers_schedule():
    settings = TrainSettings(schedule="inverse-sqrt", warmup_steps=4000, learning_rate=3e-4)
    rates = [loop.learning_rate(State(step=step - 1), settings) for step in (1000, 4000, 16_000)]
    assert rates == pytest.approx([0.75e-4, 3e-4, 1.5e-4])
