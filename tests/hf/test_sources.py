import json
import random

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from gradloom.core.errors import UsageError
from gradloom.hf.initial import initial_values
from gradloom.hf.lazy import open_weights
from tests.checkpoint.common import hugging_face

TENSORS = {"a": torch.arange(24.0).view(2, 3, 4), "b": torch.tensor(3), "c": torch.ones(5).bfloat16()}


def write_shards(folder, index):
    save_file({"a": TENSORS["a"]}, folder / "one.safetensors")
    save_file({"b": TENSORS["b"], "c": TENSORS["c"]}, folder / "two.safetensors")
    if index:
        places = {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        save_file({"a": torch.zeros(1)}, folder / "unlisted.safetensors")
    return folder


@pytest.mark.parametrize("kind", ["file", "folder", "index", "mapping"])
def test_weights_read_by_slices(tmp_path, kind):
    if kind == "file":
        save_file(TENSORS, source := tmp_path / "w.safetensors")
    else:
        source = TENSORS if kind == "mapping" else write_shards(tmp_path, kind == "index")
    weights = open_weights(source)
    assert {name: lazy.shape for name, lazy in weights.items()} == {"a": (2, 3, 4), "b": (), "c": (5,)}
    for name, tensor in TENSORS.items():
        torch.testing.assert_close(weights[name][()], tensor, rtol=0, atol=0)
    for box in [(slice(1, 2), slice(0, 3), slice(1, 3)), (slice(2, 2),)]:
        assert torch.equal(weights["a"][box], TENSORS["a"][box])


def test_bad_weights_are_named(tmp_path):
    with pytest.raises(UsageError, match=r"no \.safetensors"):
        open_weights(tmp_path)
    write_shards(tmp_path, index=True)
    (tmp_path / "two.safetensors").write_bytes((tmp_path / "two.safetensors").read_bytes()[:-1])
    with pytest.raises(UsageError, match=r"two\.safetensors is not a whole"):
        open_weights(tmp_path)
    (tmp_path / "two.safetensors").unlink()
    with pytest.raises(UsageError, match=r"two\.safetensors does not exist"):
        open_weights(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(UsageError, match="a is in both"):
        open_weights(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral"])
def test_initial_values_follow_the_models_own_scheme(kind):
    plain = hugging_face(kind, "cpu", dtype=torch.bfloat16)
    values = dict(initial_values(hugging_face(kind, "meta", dtype=torch.bfloat16), seed=0))
    assert set(values) == {*dict(plain.named_parameters()), *dict(plain.named_buffers())}
    for name, buffer in plain.named_buffers():
        torch.testing.assert_close(values[name], buffer, rtol=0, atol=0)
    for name, param in plain.named_parameters():
        ours, theirs = values[name].float(), param.detach().float()
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.15), name
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.005), name
        assert torch.equal(ours.abs().sum(-1) == 0, theirs.abs().sum(-1) == 0), name


class Stack(nn.Module):
    """Its root initialiser writes into every block."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(3))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(3))
        self.attention = nn.MultiheadAttention(8, 2)

    def reset_parameters(self):
        nn.init.constant_(self.gain, random.random())
        for block in self.blocks:
            nn.init.uniform_(block[0].bias, 10, 11)


def test_values_depend_on_the_seed_alone():
    with torch.device("meta"):
        model = Stack()
    model.real = nn.Linear(2, 2)
    real, states = model.real.weight.clone(), (torch.get_rng_state(), random.getstate())
    later = initial_values(model, seed=1)
    some = dict(initial_values(model, seed=1, only={"blocks.1.0.bias", "gain", "real.weight"}))
    other = dict(initial_values(model, seed=2))
    model.blocks[0][0].weight = nn.Parameter(torch.empty(4, 8, device="meta"))
    values = dict(later)

    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert torch.equal(model.real.weight, real) and model.gain.is_meta
    assert values["blocks.0.0.weight"].shape == (8, 8)
    assert set(some) == {"blocks.1.0.bias", "gain"} and all(torch.equal(some[k], values[k]) for k in some)
    assert values["blocks.0.0.bias"].min() >= 10 and values["blocks.2.1.num_batches_tracked"] == 0
    assert not values["attention.out_proj.bias"].any()
    for name in ("blocks.0.0.weight", "blocks.0.0.bias"):
        assert not torch.equal(values[name], values[name.replace("0", "1", 1)])
        assert not torch.equal(values[name], other[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_tensor_that_nothing_initialises_is_an_error(dtype):
    model = nn.Sequential(nn.Linear(2, 2, device="meta"))
    model[0].register_buffer("mask", torch.ones(3, dtype=dtype, device="meta"), persistent=False)
    with pytest.raises(UsageError, match=r"0\.mask is on the meta device.*Linear\.reset_parameters"):
        list(initial_values(model, seed=0))


def test_lora_adapters_start_as_no_change():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(hugging_face("llama", "meta"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    values = dict(
        initial_values(model.to("meta"), seed=0, only={n for n, _ in model.named_parameters() if "lora" in n})
    )
    assert len(values) == 4
    assert all(value.any() == ("lora_A" in name) for name, value in values.items())
