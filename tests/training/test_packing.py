import numpy as np
import pytest
import torch
import transformers

from keystitch import UsageError
from keystitch.config.train import TrainSettings
from keystitch.training import packing
from keystitch.training.batches import Batch, Encoded
from keystitch.training.objective import Objective

END = 49
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}


def pair(prompt, target):
    return Encoded(np.array(prompt, np.int32), np.array(target, np.int32))


#: Two texts for one prompt, a prompt that is the start of another, and one that shares nothing.
PAIRS = [
    pair([3, 4, 5, 6], [7, 8, ~9, 10, 1]),
    pair([3, 4, 11], [7, ~12, 1]),
    pair([3, 4, 5, 6], [7, 13, 14, 1]),
    pair([3, 4], [7, 5, 6, 1]),
    pair([20, 4, 5], [7, 21, 1]),
]


def config(kind, **changes):
    own = {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}
    return transformers.AutoConfig.for_model(kind, vocab_size=END + 1, **SIZES, **own, **changes)


@pytest.mark.parametrize("kind", packing.ARCHITECTURES)
def test_a_packed_batch_has_the_loss_and_gradient_of_its_pairs(kind):
    model = transformers.AutoModelForCausalLM.from_config(config(kind)).eval()
    scored = []
    model.get_output_embeddings().register_forward_hook(lambda _, hidden, logits: scored.append(logits.shape[1]))

    def measure(batch):
        loss = Objective(model, {"end": END}, 0)(batch.tensors(torch.device("cpu")))
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    [packed] = packing.pack(PAIRS, 100)
    torch.testing.assert_close(measure(packed), measure(Batch(PAIRS, False)), rtol=1e-3, atol=1e-3)
    assert scored == [packed.target_tokens] * 2 == [14] * 2  # the output layer gets the targets alone
    assert packed.tensors(torch.device("cpu")).labels.shape == (1, packed.positions) == (1, 8 + 14)


def test_every_pair_is_packed_once_within_the_budget():
    draws = np.random.default_rng(0)
    prompts = [[1, 2, 3, *draws.integers(4, 9, draws.integers(1, 9))] for _ in range(30)]
    pairs = [pair(prompts[draws.integers(30)], [number, *[1] * draws.integers(1, 15)]) for number in range(300)]
    batches = list(packing.pack(pairs, 40))
    assert sorted(one.target[0] for batch in batches for one in batch.pairs) == list(range(300))
    assert all(batch.tensors(torch.device("cpu")).labels.numel() == batch.positions <= 40 for batch in batches)


def test_a_model_that_packing_would_train_wrongly_is_refused():
    with pytest.raises(UsageError, match="t5 cannot be packed"):
        packing.check_packable(transformers.T5Config(), TrainSettings())
    with pytest.raises(UsageError, match="only 64 tokens back"):
        packing.check_packable(config("mistral", sliding_window=64), TrainSettings())
    packing.check_packable(config("mistral", sliding_window=64), TrainSettings(max_pair_tokens=64))
