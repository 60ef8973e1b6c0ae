import pytest
import torch

from keystitch import UsageError
from keystitch.storage import fences
from keystitch.storage.lease import Lease, Lost
from keystitch.training.checkpoints import Checkpoints, State


@pytest.fixture
def model():
    weights = {"weight": torch.nn.Parameter(torch.zeros(2))}
    return weights, torch.optim.AdamW(weights.values())


def test_a_worker_that_wakes_late_deletes_no_later_checkpoint(tmp_path, model):
    checkpoints = Checkpoints(str(tmp_path))
    for step in (10, 30, 20):
        checkpoints.save(State(step=step), *model)
    assert checkpoints.restore(*model).step == 30 and not (tmp_path / "checkpoints/step-000000010").exists()


def test_a_former_owner_saves_nothing(tmp_path, model):
    (former := Lease(str(tmp_path / "_lease"), 600)).take()
    former.release()
    with pytest.raises(Lost), fences.enforcing((former.fence,)):
        Checkpoints(str(tmp_path)).save(State(step=10), *model)
    assert not (tmp_path / "checkpoints").exists()


def test_a_checkpoint_is_restored_from_an_object_store(model):
    checkpoints, weight = Checkpoints("memory://checkpoints-test"), model[0]["weight"]
    weight.sum().backward()
    model[1].step()
    checkpoints.save(State(step=10), *model)
    fresh = {"weight": torch.nn.Parameter(torch.zeros(2))}
    checkpoints.restore(fresh, optimizer := torch.optim.AdamW(fresh.values()))
    torch.testing.assert_close((fresh["weight"], optimizer.state[fresh["weight"]]), (weight, model[1].state[weight]))


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_changed_byte_is_refused(tmp_path, model, name):
    model[0]["weight"].sum().backward()
    model[1].step()
    Checkpoints(str(tmp_path)).save(State(step=10, pairs=777), *model)
    path = tmp_path / "checkpoints/step-000000010" / name
    content = path.read_bytes()
    path.write_bytes(content.replace(b": 777", b": 778") if name == "state.json" else content[:-1] + b"\x01")
    with pytest.raises(UsageError, match=f"{name}: is damaged"):
        Checkpoints(str(tmp_path)).restore(*model)
