"""A worker that was cut off, and wakes up after the work has gone on without it."""

import pytest
import torch

from keystitch import KeystitchError
from keystitch.storage import claims
from keystitch.training.checkpoints import Checkpoints, State


@pytest.fixture
def model():
    weights = {"weight": torch.nn.Parameter(torch.zeros(2))}
    return weights, torch.optim.AdamW(weights.values())


def test_it_deletes_no_later_checkpoint(tmp_path, model):
    checkpoints = Checkpoints(str(tmp_path))
    for step in (10, 30, 20):
        checkpoints.save(State(step=step), *model)
    assert checkpoints.restore(*model).step == 30 and not (tmp_path / "checkpoints/step-000000010").exists()


def test_it_saves_nothing_into_another_job(tmp_path, model):
    claims.record(str(tmp_path), {"stage": "train", "seed": 2})
    with pytest.raises(KeystitchError, match="another job has taken it over"):
        Checkpoints(str(tmp_path), {"stage": "train", "seed": 1}).save(State(step=10), *model)
    assert not (tmp_path / "checkpoints").exists()
