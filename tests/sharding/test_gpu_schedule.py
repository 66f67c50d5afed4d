"""What ranks do differently on GPUs, with real values: their transport and their schedule, on CPU ranks."""

import gc
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import gradloom
from gradloom import Layout, RankError
from gradloom.comm.group import HostGroup
from gradloom.testing import assert_gradients_equal, plain_gradients, recorded
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.engine.replay import taped
from tests.engine.zoo import LAYOUTS, batch, build, check, loss_fn, two_batches
from tests.tiny import own_loss, text, tiny


def like_gpus(ranks, name, fn, *args, **kwargs):
    size, layout = LAYOUTS[name]
    return ranks.run(size, as_on_gpus, fn, layout, *args, **kwargs)


@contextmanager
def host_rounds():
    tags, combine = [], HostGroup.combine

    def counted(group, value, merge, tag, detail=None):
        tags.extend([tag] * (group.size > 1))
        return combine(group, value, merge, tag, detail)

    with patch.object(HostGroup, "combine", counted):
        yield tags


def _settled(layout, **options):
    engine = check(build(), layout, steps=4, **options)
    with host_rounds() as rounds:
        engine.forward_backward(loss_fn, two_batches(engine.data_rank, 0))
    return rounds


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "one"])
@pytest.mark.tiers(quick="gtp-zero1", thorough=["zero2x3", "zero2x4", "hybrid1", "gtp", "gtp-zero0", "gtp-tp"])
def test_steps_equal_plain_after_negotiation_has_stopped(ranks, name):
    layout = LAYOUTS[name][1]
    split = layout.zero > 1 or layout.weight_shards > 1
    assert like_gpus(ranks, name, _settled)[0] == ["the start of a step"] * split + ["the end of a step"]


def _short_fourth_step(rank, step):
    return [batch(rank, i, step) for i in range((3, 1, 0)[rank % 3] if step == 3 else 2)]


def _uneven(layout):
    engine = check(build(), layout, batches=_short_fourth_step, steps=5)
    assert not engine._sharder.negotiator.active


@pytest.mark.parametrize("name", ["zero2", "zero3x3", "hybrid3", "gtp-zero1"])
@pytest.mark.tiers(quick=1)
def test_an_epochs_uneven_last_step_equals_plain(ranks, name):
    like_gpus(ranks, name, _uneven)


def _uneven_by_other_calls(layout, graph):
    plain = build()
    with taped() as recorder:
        engine = gradloom.parallelize(build(), layout, cuda_graph=graph)
        for step in range(5):
            mine = _short_fourth_step(engine.rank, step)
            if graph:
                engine.forward_backward(loss_fn, mine)
            for i, each in enumerate([] if graph else mine):
                total, count = loss_fn(engine.model, each)
                engine.backward(total, count=count, last=i == len(mine) - 1)
            everyone = [each for rank in range(2) for each in _short_fourth_step(rank, step)]
            assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, everyone)[1])
            engine.zero_grad()
    assert recorder.replays == 2 * graph


@pytest.mark.parametrize("graph", [False, True], ids=["by-hand", "between-replays"])
@pytest.mark.tiers(quick="between-replays")
def test_an_uneven_step_in_other_loops(ranks, graph):
    like_gpus(ranks, "zero3", _uneven_by_other_calls, graph)


def _launch_order(layout):
    model = build()
    model.blocks[0].requires_grad_(False)
    model.embed.requires_grad_(False)

    def batches(rank, step):
        return [batch(rank, 0, step, order=(1, 0, 2) if rank % 2 else (1, 2))]

    with recorded() as events:
        check(model, layout, batches=batches, steps=3)
    return [(event.kind, event.tag) for event in events if event.phase == "launch"]


@pytest.mark.parametrize("name", ["gtp-zero0", "gtp-zero1", "hybrid3"])
@pytest.mark.tiers(quick=1)
def test_ranks_that_differ_launch_all_collectives_in_one_order(ranks, name):
    first, *others = like_gpus(ranks, name, _launch_order)
    assert all(other == first for other in others)


def _evaluation(layout, orders):
    plain, engine = build(depth=6), gradloom.parallelize(build(depth=6), layout)
    everyone = [[batch(rank, i, order=order) for i, order in enumerate(mine)] for rank, mine in enumerate(orders)]
    with host_rounds() as rounds:
        result = engine.evaluate(loss_fn, everyone[engine.rank])
    expected = plain_gradients(plain, loss_fn, [each for mine in everyone for each in mine])[0]
    torch.testing.assert_close(result.loss, expected.float())
    engine.forward_backward(loss_fn, two_batches(engine.rank, 0))
    both = two_batches(0, 0) + two_batches(1, 0)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, both)[1])
    return rounds.count("a micro-batch")


@pytest.mark.parametrize("way", [as_on_cpus, as_on_gpus])
@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(weight_shards=2)], ids=["zero3", "gtp"])
@pytest.mark.tiers(quick=1)
def test_an_evaluation_negotiates_once_a_forward_and_is_right_however_the_ranks_differ(ranks, way, layout):
    for orders in ([[None] * 3] * 2, [[None] * 3, [None]], [[None] * 3, []]):
        # One more at each end, and one where the first guess at the order misses the tied head.
        assert max(ranks.run(2, way, _evaluation, layout, orders)) <= 3 + 2 + (layout.weight_shards > 1)
    ranks.run(2, way, _evaluation, layout, [[None, (0, 1), (5, 2, 2)], [(0, 1, 4, 5), None]])


def _late_difference():
    engine = gradloom.parallelize(tiny(), Layout(tp=2))
    for step in range(20):
        with host_rounds() as rounds, recorded() as events:
            engine.forward_backward(gradloom.causal_lm_loss, [text(step), text(dist.get_rank() * (step == 19))])
        engine.zero_grad()
    assert rounds == ["the end of a step"]
    assert sum(event.phase == "launch" and "comparison" in event.tag for event in events) == 1
    with pytest.raises(RankError, match="different values"):
        engine.forward_backward(gradloom.causal_lm_loss, [text()])


def test_tensor_parallel_ranks_compare_their_data_once_a_step_without_the_host(ranks):
    ranks.run(2, as_on_gpus, _late_difference)


def _starts_to_draw():
    model, drawn = tiny(), []
    engine = gradloom.parallelize(model, Layout(tp=2))
    torch.manual_seed(dist.get_rank())
    for step in range(8):
        if step == 5:
            model.model.norm.register_forward_hook(lambda *_: drawn.append(float(torch.rand(()))))
        engine.forward_backward(own_loss, [text(step)])
        engine.zero_grad()
    return drawn


def test_tensor_parallel_ranks_draw_alike_when_a_model_starts_to_late(ranks):
    first, second = ranks.run(2, as_on_gpus, _starts_to_draw)
    assert first == second and len(set(first)) == 3


def _activations_alive(layout, **options):
    model, seen = tiny(), []
    engine = gradloom.parallelize(model, layout, **options)
    for module in (*model.model.layers, model.model.norm):
        module.register_forward_hook(lambda _, args, output: seen.append(weakref.ref(output.untyped_storage())))
    engine.forward_backward(gradloom.causal_lm_loss, [text()], last=False)
    seen.clear()
    gc.disable()
    try:
        engine.forward_backward(gradloom.causal_lm_loss, [text(), text()])
        assert seen and not any(storage() for storage in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["zero1", "zero3", "gtp"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.tiers(quick="False-gtp")
def test_no_activation_waits_for_the_collector(ranks, name, recompute):
    like_gpus(ranks, name, _activations_alive, recompute=recompute)


def _one_rank_leaves_the_loop(layout):
    engine = gradloom.parallelize(build(), layout, timeout=20)
    for step in range(3):
        engine.forward_backward(loss_fn, two_batches(engine.data_rank, step))
        engine.zero_grad()
    with pytest.raises(RankError, match=r"out of step: .* rank 1 is at the end"):
        if engine.rank == 0:
            engine.forward_backward(loss_fn, two_batches(0, 3))
        else:
            engine.broadcast_object(None, "the end")


def test_a_rank_that_leaves_a_steady_loop_is_named(ranks):
    like_gpus(ranks, "zero3", _one_rank_leaves_the_loop)
