"""Each test runs on the CPU's stand-in for graphs, and on a GPU with real ones."""

import gc
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradloom
from gradloom import GradloomError, Layout
from gradloom.testing import assert_gradients_equal
from tests.engine.replay import NoHostReads, taped
from tests.engine.zoo import LAYOUTS, Block, batch, build, check, loss_fn, on, start, two_batches
from tests.tiny import text, tiny


@pytest.fixture(params=["ranks", pytest.param("gpu_ranks", marks=pytest.mark.gpu)])
def pool(request):
    return request.getfixturevalue(request.param)


def follow(layout, make, loss_fn, batches, steps=5, between=lambda engine, optimizer, step: None, **options):
    """Train with and without graphs. Returns the counts of captures and replays."""
    with taped() as recorder:
        engines = [start(make(), layout, cuda_graph=on, **options) for on in (True, False)]
        optimizers = [engine.optimizer(torch.optim.AdamW, lr=0.01) for engine in engines]
        kept = []
        for step in range(steps):
            seen = []
            for engine, optimizer in zip(engines, optimizers, strict=True):
                torch.manual_seed(step)
                result = engine.forward_backward(loss_fn, batches(engine.data_rank, step))
                norm = engine.clip_grad_norm_(0.5)
                seen.append((result, norm, engine.full_gradients()))
                optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
                optimizer.step()
                optimizer.zero_grad(set_to_none=True)
                between(engine, optimizer, step)
            assert_gradients_equal(seen[0][2], seen[1][2])
            kept.append(seen)
        for engine in engines:
            engine.close()
        for (ours, our_norm, _), (eager, eager_norm, _) in kept:
            torch.testing.assert_close(vars(ours) | {"norm": our_norm}, vars(eager) | {"norm": eager_norm})
    return recorder.captures, recorder.replays


class Dropping(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.2)


def _counted(model, batch):
    total, count = loss_fn(model, batch)[:2]
    return total, (batch["ids"] > 2).sum(), {"tokens": (count, 1)}


def _with_dropout(layout):
    with pytest.raises(GradloomError, match=r"\(dropout\) under tensor") if layout.tp > 1 else nullcontext():
        assert follow(layout, lambda: build(block=Dropping), _counted, two_batches, bucket_mib=2e-4) == (1, 3)
    assert follow(layout, build, loss_fn, two_batches, recompute=True) == (1, 3)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(
    thorough=[
        "ranks-zero1x3",
        "ranks-hybrid2",
        "ranks-gtp-zero1",
        "gpu_ranks-one",
        "gpu_ranks-zero2x4",
        "gpu_ranks-hybrid1",
    ]
)
def test_replays_equal_eager_steps(pool, name):
    on(pool, name, _with_dropout)


def _with_mtp(layout):
    def make():
        model = tiny(tie_word_embeddings=True)
        gradloom.add_mtp(model, 1)
        return model

    def spoil_freed_memory(engine, optimizer, step):
        gc.collect()
        for pool in engine._sharder.pools:
            pool.trim(everything=True)
        return [torch.full((size,), float("nan"), device=engine.device) for size in range(1, 2000, 7)]

    def batches(rank, step):
        # At this length nothing can be skipped, which would take one more warm-up step.
        return [text(100 * step + 2 * rank + i, length=8) for i in range(2)]

    assert follow(layout, make, gradloom.causal_lm_loss, batches, between=spoil_freed_memory) == (1, 3)


@pytest.mark.parametrize(
    ("size", "layout"),
    [(1, Layout()), (2, Layout(zero=3)), (4, Layout(weight_shards=2)), (2, Layout(tp=2, sequence_parallel=True))],
    ids=str,
)
@pytest.mark.tiers(thorough=2)
def test_a_tied_head_with_mtp_uses_no_freed_memory(pool, size, layout):
    pool.run(size, _with_mtp, layout)


def _one_then_ten(layout):
    with taped() as recorder:
        engine = gradloom.parallelize(nn.Linear(1, 1, bias=False), layout, cuda_graph=True)
        for _ in range(4):
            engine.forward_backward(lambda m, x: (m(x).sum(), 0.5), [torch.ones(1, 1), torch.full((1, 1), 10.0)])
            assert engine.full_gradients()["weight"] == 11
            engine.zero_grad()
    assert recorder.replays == 2


def _interrupted(layout, path):
    def between(engine, optimizer, step):
        engine.evaluate(loss_fn, two_batches(engine.data_rank, 9))
        folder = path / str(engine.options.cuda_graph)
        if step == 1:
            engine.save(folder, optimizer)
        if step == 3:
            engine.load(folder, optimizer)

    assert follow(layout, build, loss_fn, two_batches, steps=6, between=between) == (1, 4)


@pytest.mark.parametrize("name", ["one", "zero1", "zero3", "gtp"])
@pytest.mark.thorough
def test_microbatches_evaluation_and_loads_between_replays(pool, name, tmp_path):
    on(pool, name, _one_then_ten)
    on(pool, name, _interrupted, tmp_path)


def _kept_weights(layout):
    kept = []

    def between(engine, optimizer, step):
        assert all(torch.equal(view, copy) for view, copy in kept)
        with engine.gathered():
            kept.extend((view, view.clone()) for view in engine.model.state_dict().values())

    assert follow(layout, build, loss_fn, two_batches, between=between) == (1, 3)


def test_a_replay_leaves_alone_the_gathered_weights_that_a_user_kept(pool):
    on(pool, "zero3", _kept_weights)


def _past_the_limit(layout):
    lengths = [*sorted([8, 9, 10, 11, 12] * 3), 8, 11, *[12] * 10, 8]

    def batches(rank, step):
        return [{"input_ids": torch.randint(3, 20, (2, lengths[step]), generator=torch.Generator().manual_seed(step))}]

    def spoil_freed_memory(engine, optimizer, step):
        torch.cuda.empty_cache()

    assert follow(layout, tiny, gradloom.causal_lm_loss, batches, len(lengths), spoil_freed_memory) == (6, 8)


@pytest.mark.thorough
def test_more_kinds_of_step_than_graphs(pool):
    on(pool, "zero1", _past_the_limit)


def _changing(layout):
    def batches(rank, step):
        return [{"ids": batch(rank, 0, step)["ids"][:, : 3 + step % 2]}]

    assert follow(layout, build, loss_fn, batches, steps=8) == (2, 4)

    weight = {"now": 1.0}

    def weighted(model, batch):
        return loss_fn(model, batch)[0] * weight["now"] * model.temperature

    def make():
        model = build()
        model.temperature = 1.0
        return model

    def between(engine, optimizer, step):
        engine.model.temperature = 2.0 if step >= 3 else 1.0
        if not engine.options.cuda_graph:
            weight["now"] = 3.0 if step >= 6 else 1.0

    assert follow(layout, make, weighted, two_batches, steps=10, between=between) == (3, 4)


SETTINGS = SimpleNamespace(factors=[1.0])


class Scaled(Block):
    def forward(self, x):
        return super().forward(x) * SETTINGS.factors[0]


def _a_global_that_blocks_read(layout):
    def between(engine, optimizer, step):
        if not engine.options.cuda_graph:
            SETTINGS.factors[0] = 0.5 if 3 <= step < 7 else 1.0

    assert follow(layout, lambda: build(block=Scaled), loss_fn, two_batches, steps=8, between=between) == (2, 4)


class Weighted:
    def __init__(self, weight):
        self.weights = {"main": weight}

    def __call__(self, model, batch):
        return loss_fn(model, batch)[0] * self.weights["main"]


def _a_new_loss_object_in_each_step(layout):
    with taped():
        engines = [start(build(), layout, cuda_graph=on) for on in (True, False)]
        for step in range(5):
            for engine in engines:
                engine.zero_grad()
                engine.forward_backward(Weighted(1.0 + step), two_batches(engine.data_rank, 0))
            assert_gradients_equal(*(engine.full_gradients() for engine in engines))


def _shapes_differ_between_ranks(layout):
    def batches(rank, step):
        return [{"ids": batch(rank, 0, step)["ids"][:, : 3 + (rank == 1 and step == 3)]}]

    assert follow(layout, build, loss_fn, batches, steps=6) == (1, 3)


@pytest.mark.parametrize(
    "case", [_changing, _a_global_that_blocks_read, _a_new_loss_object_in_each_step, _shapes_differ_between_ranks]
)
def test_new_shapes_and_python_state_never_replay_an_old_graph(pool, case):
    on(pool, "zero3", case)


def _reads_the_host(model, batch):
    total, count = loss_fn(model, batch)[:2]
    return total * (1 if total.item() > 0 else 2), count


def _draws_on_the_host(model, batch):
    return loss_fn(model, batch)[0] * (random.random() * 0 + 1)


def _uncapturable(layout, fn, cause):
    from tests.engine.zoo import check

    with taped(), pytest.raises(GradloomError, match=cause):
        check(build(), layout, fn, steps=3, cuda_graph=True)
    with taped() as recorder, pytest.warns(UserWarning, match=cause):
        check(build(), layout, fn, steps=4, cuda_graph="auto")
    assert recorder.replays == 0


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.parametrize(("fn", "cause"), [(_reads_the_host, r"total\.item"), (_draws_on_the_host, "random numbers")])
def test_a_step_that_cannot_be_captured_names_the_cause(pool, name, fn, cause):
    on(pool, name, _uncapturable, fn, cause)


def _no_host_reads(layout):
    engine = gradloom.parallelize(tiny(), layout, dtype=torch.bfloat16)
    optimizer = engine.optimizer(torch.optim.AdamW)
    addresses = []
    for step in range(4):
        with NoHostReads() if step else torch.enable_grad():
            engine.forward_backward(gradloom.causal_lm_loss, [text(step), text(step + 1)])
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        pools = engine._sharder.pools
        lasting = [t.data_ptr() for entry in engine.entries for t in (entry.master, entry.grad)]
        addresses.append((lasting, {slot.tensor.data_ptr() for pool in pools for slot in pool.slots.values()}))
    assert addresses[-1][0] == addresses[0][0]
    assert layout.weight_shards > 1 or addresses[-1][1] == addresses[-2][1]


@pytest.mark.parametrize("name", ["zero1", "zero3", "gtp"])
def test_a_steady_step_reads_nothing_on_the_host_and_keeps_its_addresses(pool, name):
    on(pool, name, _no_host_reads)


def _compiled(layout):
    def batches(rank, step):
        return [text(100 * step + 2 * rank + i) for i in range(2)]

    options = {"compile": True, "recompute": True, "deterministic": True}
    assert follow(layout, lambda: tiny(attention_dropout=0.1), gradloom.causal_lm_loss, batches, **options) == (1, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one", "zero1", "zero3x4", "gtp-zero1"])
@pytest.mark.tiers(thorough="zero1")
def test_graphs_hold_compiled_blocks(gpu_ranks, name):
    on(gpu_ranks, name, _compiled)


def test_without_a_gpu_the_user_is_told():
    with pytest.warns(UserWarning, match="needs a GPU"):
        gradloom.parallelize(build(), cuda_graph=True, device="cpu")


def _assigning_hook():
    model = build()

    def mask(layer, _):
        layer.weight.data = layer.weight.data * (layer.weight.data > 0)

    model.blocks[1].up.register_forward_pre_hook(mask)
    with taped() as recorder:
        check(model, Layout(), steps=5, cuda_graph=True)
    assert recorder.replays == 3


def test_a_replay_keeps_the_data_that_a_hook_assigns(ranks):
    ranks.run(1, _assigning_hook)
