"""State that changes after `parallelize`: buffers that are set late, and weights that are swapped out and back."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gradloom
from tests.checkpoint.common import Net, assert_same, batch, net_loss, setup, train


class Centred(nn.Linear):
    """Takes its centre from the first batch that it sees."""

    def __init__(self, declared=True):
        torch.manual_seed(0)
        super().__init__(3, 3)
        if declared:
            self.register_buffer("centre", None)

    def forward(self, x):
        if getattr(self, "centre", None) is None:
            self.register_buffer("centre", x.mean(0))
        return super().forward(x - self.centre)


def inputs(seed):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("declared", [True, False])
def test_a_buffer_that_the_first_batch_sets_is_saved_loaded_and_exported(tmp_path, declared):
    plain, engine = Centred(declared), gradloom.parallelize(Centred(declared), device="cpu")
    engine.save(tmp_path / "before")
    for model in (plain, engine.model):
        model(inputs(0))
    engine.save(tmp_path / "after")
    engine.export(tmp_path / "model")
    assert_same(load_file(tmp_path / "model/model.safetensors"), plain.state_dict())
    assert_same(engine.full_state_dict(), plain.state_dict())
    resumed = gradloom.parallelize(Centred(declared), device="cpu")
    resumed.load(tmp_path / "after")
    assert_same(resumed.model(inputs(1)), plain(inputs(1)))
    resumed.load(tmp_path / "before")
    assert resumed.model.centre is None


def set_on_some_ranks(folder, setters):
    engine = gradloom.parallelize(Centred(), gradloom.Layout(zero=1))
    if engine.rank in setters:
        engine.model(inputs(engine.rank))
    engine.save(folder / "checkpoint")
    engine.export(folder / "model")
    resumed = gradloom.parallelize(Centred(), gradloom.Layout(zero=1))
    resumed.load(folder / "checkpoint")
    return resumed.model.centre, engine.full_state_dict()["centre"]


@pytest.mark.parametrize("setters", [(0, 1), (1,)], ids=str)
@pytest.mark.tiers(quick=1)
def test_ranks_may_differ_in_a_late_buffer(ranks, tmp_path, setters):
    first = inputs(setters[0]).mean(0)
    for rank, (resumed, full) in enumerate(ranks.run(2, set_on_some_ranks, tmp_path, setters)):
        assert_same(resumed, inputs(rank).mean(0) if rank in setters else first)
        assert_same(full, first)
    assert_same(load_file(tmp_path / "model/model.safetensors")["centre"], first)


def export_an_average(folder, layout, inside):
    engine, optimizer = setup(**layout)
    train(engine, optimizer, range(2))
    trained, params = engine.full_state_dict(), list(engine.model.parameters())
    with engine.gathered():
        backups = [param.data for param in params]
        for param in params:
            param.data = param.data / 2
        if inside:
            engine.export(folder)
    if not inside:
        engine.export(folder)
    engine.model.eval()
    loss = engine.evaluate(net_loss, [batch(0, 0)]).loss
    with engine.gathered():
        for param, backup in zip(params, backups, strict=True):
            param.data = backup
    return trained, engine.full_state_dict(), loss


@pytest.mark.parametrize("layout", [{"zero": 0}, {"zero": 1}, {"zero": 2}, {"zero": 3}, {"weight_shards": 2}], ids=str)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.tiers(quick=1, thorough=4)
def test_weights_that_are_swapped_out_for_an_export_come_back(ranks, tmp_path, layout, inside):
    for trained, restored, loss in ranks.run(2, export_an_average, tmp_path, layout, inside):
        assert_same(restored, trained)
        average = {name: tensor if name == "shift" else tensor / 2 for name, tensor in trained.items()}
        (plain := Net().eval()).load_state_dict(average)
        torch.testing.assert_close(loss.float(), net_loss(plain, batch(0, 0)))
    del average["head.weight"]
    assert_same(load_file(tmp_path / "model.safetensors"), average)


def test_swapping_bf16_weights_out_and_back_changes_no_bit_of_the_run(tmp_path):
    def run(swap):
        engine, optimizer = setup(dtype=torch.bfloat16)
        train(engine, optimizer, range(2))
        if swap:
            backups = {param: param.data for param in engine.model.parameters()}
            for param in backups:
                param.data = torch.zeros_like(param)
            engine.export(tmp_path / "model")
            engine.save(tmp_path / "checkpoint", optimizer)
            for param, backup in backups.items():
                param.data = backup
        train(engine, optimizer, range(2, 4))
        return copy.deepcopy(engine.full_state_dict())

    assert_same(run(swap=True), run(swap=False))
    assert not load_file(tmp_path / "model/model.safetensors")["embed.weight"].any()
