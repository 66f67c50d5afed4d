import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import gradloom
from gradloom.checkpoint import contents, writer
from gradloom.checkpoint.reader import CheckpointReader
from gradloom.core.errors import UsageError
from gradloom.optim.optimizer import updater_of
from tests.checkpoint.common import (
    Net,
    assert_same,
    batch,
    llama,
    llama_loss,
    local_state,
    net_loss,
    read_with_torch,
    setup,
    train,
)
from tests.engine import zoo

KINDS = {
    "one": (1, {"zero": 0}),
    "ddp": (2, {"zero": 0}),
    "zero1": (3, {"zero": 1}),
    "zero2": (2, {"zero": 2}),
    "zero3": (3, {"zero": 3}),
    "hybrid": (4, {"zero": 3, "replicas": 2}),
    "weight_shards": (2, {"zero": 0, "weight_shards": 2}),
    "weight_shards_zero1": (4, {"zero": 1, "weight_shards": 2}),
    "tp": (2, {"zero": 0, "tp": 2}),
    "tp_sequence_zero3": (4, {"zero": 3, "tp": 2, "sequence_parallel": True}),
    "tp_weight_shards": (4, {"zero": 1, "tp": 2, "weight_shards": 2}),
}


def assert_holds(engine, optimizer, whole):
    """This rank's masters and moments are, bit for bit, their boxes of the whole tensors."""
    assert_same(engine.full_state_dict(), whole["model"])
    saved = whole["optimizer"]["state"]
    assert {
        updater_of(optimizer).masters.entries[master].spec.name for master, states in optimizer.state.items() if states
    } == set(saved)
    for master, states in optimizer.state.items():
        spec = updater_of(optimizer).masters.entries[master].spec
        for key, value in states.items():
            if key == "step":
                assert_same(value.cpu(), saved[spec.name][key])
                continue
            for piece in spec.pieces(value):
                assert_same(piece.tensor.cpu(), saved[spec.name][key][piece.box.slices])


def in_one_process(checkpoint):
    """PyTorch's converter would otherwise involve the default group."""
    whole = [read_with_torch(checkpoint) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(whole)
    return whole[0]


def save_llama(folder, layout, background=False):
    engine, optimizer = setup(llama(num_hidden_layers=1), **layout)
    train(engine, optimizer, range(2), llama_loss)
    if handle := engine.save(folder, optimizer, background=background):
        handle.wait()
    whole = in_one_process(folder)
    assert_holds(engine, optimizer, whole)
    return whole


def load_each(saved, layout):
    engine, optimizer = setup(llama(seed=1, num_hidden_layers=1), **layout)
    for folder, whole in saved.items():
        engine.load(folder, optimizer)
        assert_holds(engine, optimizer, whole)
    plain = llama(seed=2, num_hidden_layers=1).to(engine.device)
    plain.load_state_dict(whole["model"])
    expected = sum(llama_loss(plain, batch(5, rank).to(engine.device)).item() for rank in range(engine.data_size))
    assert train(engine, optimizer, [5], llama_loss)[0] == pytest.approx(expected / engine.data_size, rel=1e-5)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return {root / kind: ranks.run(size, save_llama, root / kind, layout)[0] for kind, (size, layout) in KINDS.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.tiers(quick="weight_shards", thorough=["zero2", "zero3"])
def test_every_layout_loads_every_other(ranks, saved, kind):
    size, layout = KINDS[kind]
    ranks.run(size, load_each, saved, layout)


def test_each_element_is_written_once(saved):
    for folder, whole in saved.items():
        index = CheckpointReader(folder).index
        assert not [key for key in index if key[0] == "ranks"]
        for name, tensor in whole["model"].items():
            assert sum(chunk.box.numel for chunk in index["model", name].chunks) == tensor.numel()
        assert index["model", "lm_head.weight"].chunks == index["model", "model.embed_tokens.weight"].chunks


@pytest.mark.gpu
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.tiers(thorough=["False", "True"])
def test_round_trip_on_gpus(gpu_ranks, ranks, tmp_path, background):
    whole = gpu_ranks.run(2, save_llama, tmp_path / "c", {"zero": 3}, background)[0]
    gpu_ranks.run(2, load_each, {tmp_path / "c": whole}, {"zero": 1, "tp": 2})
    ranks.run(1, load_each, {tmp_path / "c": whole}, {"zero": 0})


def test_pytorch_reads_plain_pytorchs_state(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "CHUNK_BYTES", 16)
    monkeypatch.setattr(writer, "FILE_BYTES", 500)
    engine, optimizer = setup()
    train(engine, optimizer, range(3))
    engine.save(tmp_path / "c", optimizer, extra={"step": 3})
    plain = Net().to(engine.device)
    reference = torch.optim.AdamW([p for p in plain.parameters() if p.requires_grad], lr=1e-2)
    for step in range(3):
        torch.manual_seed(100 * step)
        net_loss(plain, batch(step, 0).to(engine.device)).backward()
        reference.step()
        reference.zero_grad()

    whole = read_with_torch(tmp_path / "c")
    assert len(list((tmp_path / "c").glob("rank*"))) > 4 and whole["extra"] == {"step": 3}
    torch.testing.assert_close(whole["model"], plain.state_dict(), check_device=False)
    moments = {name: reference.state[p] for name, p in plain.named_parameters() if p in reference.state}
    torch.testing.assert_close(whole["optimizer"]["state"], moments, check_device=False)
    other = Net(seed=1)
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": other.state_dict()}, checkpoint_id=tmp_path / "c")
    assert_same(other.state_dict(), whole["model"])


def resume_exactly(folder, layout, background):
    def start(seed):
        options = {"dtype": torch.bfloat16, "broadcast_buffers": False}
        engine = gradloom.parallelize(Net(seed, norm=True), gradloom.Layout(**layout), **options)
        params = [p for p in engine.model.parameters() if p.requires_grad]
        groups = [{"params": params[:3], "weight_decay": 0.3 + seed}, {"params": params[3:], "lr": 3e-3}]
        optimizer = engine.optimizer(torch.optim.AdamW, groups, lr=1e-2)
        schedules = torch.optim.lr_scheduler
        phases = [schedules.LinearLR(optimizer, 0.1, total_iters=3), schedules.CosineAnnealingLR(optimizer, 7)]
        return engine, optimizer, schedules.SequentialLR(optimizer, phases, [3])

    engine, optimizer, scheduler = start(0)
    train(engine, optimizer, range(5), scheduler=scheduler)
    handle = engine.save(folder, optimizer, scheduler.state_dict(), background=background)
    unbroken = train(engine, optimizer, range(5, 10), scheduler=scheduler), scheduler.get_last_lr()
    if background:
        handle.wait()
    expected = local_state(engine, optimizer)

    engine, optimizer, scheduler = start(1)
    scheduler.load_state_dict(engine.load(folder, optimizer))
    assert (train(engine, optimizer, range(5, 10), scheduler=scheduler), scheduler.get_last_lr()) == unbroken
    assert_same(local_state(engine, optimizer), expected)
    return expected["blocks.0.norm.running_mean"]


@pytest.mark.parametrize(("layout", "background"), [({"zero": 1}, True), ({"zero": 3}, False)])
@pytest.mark.tiers(quick=1)
def test_a_resumed_run_has_the_unbroken_runs_bits(ranks, tmp_path, layout, background):
    first, second = ranks.run(2, resume_exactly, tmp_path / "c", layout, background)
    assert not torch.equal(first, second)
    engine, _ = setup(Net(norm=True))
    engine.load(tmp_path / "c")
    assert_same(
        engine.model.blocks[0].norm.running_mean.cpu(),
        read_with_torch(tmp_path / "c")["model"]["blocks.0.norm.running_mean"],
    )


def go_back(folder):
    engine, optimizer = setup(zero=3)
    engine.save(folder / "fresh", optimizer)
    fresh = local_state(engine, optimizer)
    train(engine, optimizer, range(2))
    engine.save(folder / "later", optimizer)
    later = local_state(engine, optimizer)
    assert not [name for name in later if name.startswith("unused/")]
    train(engine, optimizer, range(2, 4))

    def addresses():
        states = [value for states in optimizer.state.values() for value in states.values()]
        return [t.data_ptr() for t in (*states, *engine.model.buffers(), *(e.master for e in engine.entries))]

    before = addresses()
    engine.load(folder / "later", optimizer)
    assert addresses() == before
    assert_same(local_state(engine, optimizer), later)
    engine.load(folder / "fresh", optimizer)
    assert_same(local_state(engine, optimizer), fresh)


def test_loading_is_in_place_and_forgets_later_state(ranks, tmp_path):
    ranks.run(2, go_back, tmp_path)


def two_optimizers(seed, zero):
    engine = gradloom.parallelize(Net(seed), gradloom.Layout(zero=zero), device="cpu")
    params = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
    inner = [params.pop(name) for name in list(params) if name.startswith("blocks")]
    return engine, {
        "blocks": engine.optimizer(torch.optim.SGD, inner, lr=torch.tensor(0.01 + seed), momentum=0.9),
        "rest": engine.optimizer(torch.optim.NAdam, list(params.values()), lr=1e-2),
    }


def pass_on(source, target, zero):
    engine, optimizers = two_optimizers(1, zero)
    rate = optimizers["blocks"].param_groups[0]["lr"]
    engine.load(source, optimizers)
    assert optimizers["blocks"].param_groups[0]["lr"] is rate and rate == torch.tensor(0.01)
    engine.save(target, optimizers)
    train(engine, optimizers, [2])


def test_several_optimizers_and_a_scalar_parameter_reshard(ranks, tmp_path):
    engine, optimizers = two_optimizers(0, zero=0)
    train(engine, optimizers, range(2))
    engine.save(tmp_path / "a", optimizers)
    ranks.run(3, pass_on, tmp_path / "a", tmp_path / "b", zero=3)
    first, second = read_with_torch(tmp_path / "a"), read_with_torch(tmp_path / "b")
    assert_same(second["model"], first["model"])
    for name in optimizers:
        assert_same(second["optimizers"][name]["state"], first["optimizers"][name]["state"])
    assert set(first["optimizers"]["rest"]["state"]["scale"]) == {"step", "mu_product", "exp_avg", "exp_avg_sq"}
    engine.load(tmp_path / "b", {"rest": optimizers["rest"]})


def adafactor(folder, saving):
    engine, optimizer = setup(Net(seed=not saving), torch.optim.Adafactor, zero=0)
    if saving:
        train(engine, optimizer, range(2))
        engine.save(folder, optimizer)
    else:
        engine.load(folder, optimizer)
    return local_state(engine, optimizer)


def test_factored_state_loads_on_other_ranks(ranks, tmp_path):
    expected = ranks.run(2, adafactor, tmp_path / "c", True)[0]
    assert expected["embed.weight/row_var"].shape == (13, 1)
    for found in ranks.run(3, adafactor, tmp_path / "c", False):
        assert_same(found, expected)


def shard_local_state(folder, saving):
    engine, optimizer = setup(zero=1)
    master = optimizer.param_groups[0]["params"][0]
    if saving:
        optimizer.state[master]["norm"] = torch.full((2, 2), float(engine.rank))
        engine.save(folder, optimizer)
    else:
        engine.load(folder, optimizer)
    assert_same(optimizer.state[master]["norm"], torch.full((2, 2), float(engine.rank)))


def test_state_that_belongs_to_a_shard_loads_only_on_it(ranks, tmp_path):
    ranks.run(2, shard_local_state, tmp_path / "c", True)
    ranks.run(2, shard_local_state, tmp_path / "c", False)
    with pytest.raises(UsageError, match=r"norm is not elementwise.*on 2 ranks"):
        ranks.run(3, shard_local_state, tmp_path / "c", False)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_and_a_modules_extra_state(tmp_path):
    import random

    import numpy as np

    engine, _ = setup(nn.Sequential(Counting(2, 2)))
    engine.model[0].calls = 7
    view = torch.arange(100_000.0)[:2]
    extra = {
        "view": view,
        "rng": random.getstate(),
        "big": 2**100,
        "np": np.float64(0.5),
        3: [{1}, None, b"\xff", b"", 1j],
    }
    handle = engine.save(tmp_path / "c", extra=extra, background=True)
    view += 1
    engine.model[0].calls = 0
    handle.wait()
    found = engine.load(tmp_path / "c")
    assert found.pop("view").tolist() == [0, 1] and (tmp_path / "c/extra.distcp").stat().st_size < 10_000
    assert found == {key: value for key, value in extra.items() if key != "view"}
    assert engine.model[0].calls == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("blocks", r"lacks the model's blocks\.2\.up\.weight"),
        ("fewer", r"the model lacks its blocks\.1\.up\.weight"),
        ("shape", r"unused has the shape \[2, 3, 2\] in it and \[12\] in the model"),
        ("tie", r"blocks\.0\.down\.weight and blocks\.1\.down\.weight are tied in the model"),
        ("class", "saved from AdamW, not SGD"),
        ("groups", r"parameter group 0 lacked blocks\.0\.up\.weight"),
        ("name", r"holds optimizer, but optimizers\.main"),
        ("foreign", "no optimizer of this engine"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, change, message):
    engine, optimizer = setup()
    engine.save(tmp_path / "c", optimizer)
    model = Net(seed=1, blocks={"blocks": 3, "fewer": 1}.get(change, 2))
    if change == "shape":
        model.unused = nn.Parameter(torch.rand(12))
    if change == "tie":
        model.blocks[1].down.weight = model.blocks[0].down.weight
    if change == "groups":
        model.requires_grad_(True)
    engine, own = setup(model, torch.optim.SGD if change == "class" else torch.optim.AdamW)
    before = local_state(engine, own)
    with pytest.raises(UsageError, match=message):
        engine.load(tmp_path / "c", {"name": {"main": own}, "foreign": optimizer}.get(change, own))
    assert_same(local_state(engine, own), before)


class Narrowing(torch.optim.Optimizer):
    """Like an 8-bit optimizer, it keeps a large tensor's momentum in another dtype, with a scale beside it."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            state, large = self.state[param], param.numel() > 20
            momentum = param.grad + state.get("momentum", 0) * state.get("scale", 1) / 2
            if large:
                state["scale"] = momentum.abs().max().view(1) / 100 + 1e-9
            state["momentum"] = (momentum / state["scale"]).to(torch.int8) if large else momentum
            param.data -= 0.1 * momentum


def _narrowing(folder, zero):
    def run(before):
        engine = gradloom.parallelize(zoo.build(), gradloom.Layout(zero=zero))
        optimizer = engine.optimizer(Narrowing, elementwise=True)
        for step in range(2):
            before(engine, optimizer, step)
            engine.forward_backward(zoo.loss_fn, [zoo.batch(engine.rank, step=step)])
            optimizer.step()
            optimizer.zero_grad()
        return engine.full_state_dict()

    def resume(engine, optimizer, step):
        if step:
            optimizer.state.clear()
            engine.load(folder, optimizer)

    if zero == 3:
        torch.testing.assert_close(run(lambda e, o, step: step and e.save(folder, o)), run(resume), rtol=0, atol=0)
    else:
        with pytest.raises(UsageError, match="loads only on 2 ranks"):
            run(resume)


def test_states_whose_form_differs_between_ranks_resume_under_the_same_layout(ranks, tmp_path):
    for zero in (3, 1):
        ranks.run(2, _narrowing, tmp_path / "checkpoint", zero)
