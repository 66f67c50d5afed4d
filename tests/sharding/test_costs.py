"""What a step moves and holds, against the theory. Nothing here is timed."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import gradloom
from gradloom import Layout
from gradloom.testing import recorded
from tests.engine.zoo import LAYOUTS, batch, build, loss_fn, on

DEPTH, WIDTH, MICROBATCHES = 6, 96, 3
BLOCKS = [f"blocks.{i}" for i in range(DEPTH)]
FIRST = (MICROBATCHES + 1) / MICROBATCHES
"""The gathers for each micro-batch of a unit that stays whole from one's backward to the next one's forward."""
_BOOKKEEPING = "the loss and the gradient norm"


def _start(layout, depth=DEPTH, **options):
    model = build(depth=depth, tied=False, width=WIDTH)
    numel = sum(param.numel() for param in model.parameters())
    engine = gradloom.parallelize(model, layout, **{"bucket_mib": 0.2, **options})
    return engine, engine.optimizer(torch.optim.AdamW), numel


def _step(engine, optimizer):
    engine.forward_backward(loss_fn, [batch(engine.data_rank, i) for i in range(MICROBATCHES)])
    engine.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()


def _launches(layout, **options):
    engine, optimizer, numel = _start(layout, **options)
    _step(engine, optimizer)
    with recorded() as events:
        _step(engine, optimizer)
    launches = [event for event in events if event.phase == "launch"]
    assert sum(event.tag == _BOOKKEEPING for event in launches) == 1
    return [event for event in launches if event.tag != _BOOKKEEPING], numel


# Whole fp32 models a step. The last two blocks are still whole when backward starts, and the first two when the next
# micro-batch does.
GATHERS = MICROBATCHES * (2 - 4 / DEPTH) + 2 / DEPTH
TRAFFIC = {
    "zero0": {"all_reduce": 1},
    "zero1": {"reduce_scatter": 1, "all_gather": 1},
    "zero2": {"reduce_scatter": MICROBATCHES, "all_gather": 1},
    "zero3": {"reduce_scatter": MICROBATCHES, "all_gather": GATHERS},
    "hybrid1": {"reduce_scatter": 1, "all_gather": 1, "all_reduce": 1 / 2},
    "hybrid3": {"reduce_scatter": MICROBATCHES, "all_gather": GATHERS, "all_reduce": 1 / 2},
}


@pytest.mark.parametrize("name", TRAFFIC)
@pytest.mark.tiers(quick="zero1")
def test_bytes_equal_the_theory(ranks, name):
    launches, numel = on(ranks, name, _launches)[0]
    sent = Counter()
    for event in launches:
        sent[event.kind] += event.nbytes / (4 * numel)
    assert sent == pytest.approx(TRAFFIC[name], rel=0.01)


def test_a_bf16_wire_halves_the_reduction(ranks):
    launches, numel = on(ranks, "zero1", _launches, reduce_dtype=torch.bfloat16)[0]
    assert sum(e.nbytes for e in launches if e.kind == "reduce_scatter") == pytest.approx(2 * numel, rel=0.01)


def _per_microbatch(launches, kind, tags):
    counts = Counter(event.tag for event in launches if event.kind == kind)
    return [counts[tag] / MICROBATCHES for tag in tags]


@pytest.mark.parametrize(
    ("options", "gathers"),
    [
        ({}, [FIRST] * 2 + [2] * (DEPTH - 4) + [1, 1]),
        ({"recompute": True}, [FIRST] * 2 + [2] * (DEPTH - 4) + [1, 1]),
        ({"keep_gathered": True}, [1 / MICROBATCHES] * 2 + [1] * (DEPTH - 2)),
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1)
def test_zero3_gathers_a_block_once_in_each_direction(ranks, options, gathers):
    launches, _ = on(ranks, "zero3", _launches, **options)[0]
    assert _per_microbatch(launches, "all_gather", BLOCKS) == gathers
    assert _per_microbatch(launches, "reduce_scatter", BLOCKS) == [1] * DEPTH


def test_weight_shards_gather_a_weight_once_in_each_direction(ranks):
    launches, _ = on(ranks, "gtp-zero1", _launches)[0]
    layers = [f"{block}.{layer}" for block in BLOCKS for layer in ("up", "down")]
    assert _per_microbatch(launches, "all_gather", layers) == [FIRST] * 2 + [2] * (len(layers) - 3) + [1]
    # The embedding's backward needs no weight, and the head and the layer before it are still whole.
    assert _per_microbatch(launches, "all_gather", ["embed", "head"]) == [1, 1]
    assert set(_per_microbatch(launches, "reduce_scatter", ["embed", *layers, "head"])) == {1}
    outer = Counter((event.kind, event.tag) for event in launches if "step" in event.group)
    assert outer and set(outer.values()) == {1}


def _timeline(layout, steps, **options):
    """The last step's events, with ("forward" or "backward", block) among them, and the following forward."""
    engine, optimizer, _ = _start(layout, **options)
    with recorded() as events:
        for name in BLOCKS:
            norm = engine.model.get_submodule(name).norm
            norm.register_forward_hook(lambda *_, name=name: events.append(("forward", name)))
            norm.register_full_backward_pre_hook(lambda *_, name=name: events.append(("backward", name)))
        for _ in range(steps):
            events.clear()
            engine.forward_backward(loss_fn, [batch(engine.data_rank)])
            optimizer.step()
            optimizer.zero_grad()
        events.append(("updated",))
        engine.evaluate(loss_fn, [batch(0)])
    return [tuple(event[:3]) for event in events]


@pytest.mark.parametrize("name", ["zero0", "zero1"])
@pytest.mark.tiers(quick="zero1")
def test_buckets_reduce_during_the_first_steps_backward(ranks, name):
    events = on(ranks, name, _timeline, 1)[0]
    reductions = [i for i, e in enumerate(events) if e[0] == "launch" and "reduce" in e[1] and e[2] != _BOOKKEEPING]
    assert len(reductions) >= DEPTH
    assert sum(i > events.index(("backward", "blocks.0")) for i in reductions) <= 2


@pytest.mark.parametrize("name", ["zero1", "zero2"])
@pytest.mark.tiers(quick=1)
def test_new_weights_arrive_during_the_next_forward(ranks, name):
    events = on(ranks, name, _timeline, 1)[0]
    later = events[events.index(("updated",)) :]
    waits = [i for i, event in enumerate(later) if event[:2] == ("wait", "all_gather")]
    assert sum(i > later.index(("forward", "blocks.1")) for i in waits) >= DEPTH - 3


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.tiers(quick=1)
def test_zero3_transfers_are_in_flight_while_the_neighbouring_block_runs(ranks, steps):
    events = on(ranks, "zero3", _timeline, steps)[0]

    def in_flight(kind, tag, moment):
        earlier = events[: events.index(moment)]
        return earlier.count(("launch", kind, tag)) > earlier.count(("wait", kind, tag))

    for i in range(1, DEPTH - 1):
        assert in_flight("all_gather", BLOCKS[i + 1], ("forward", BLOCKS[i]))
        assert in_flight("all_gather", BLOCKS[i - 1], ("backward", BLOCKS[i]))
        assert in_flight("reduce_scatter", BLOCKS[i + 1], ("backward", BLOCKS[i]))


def _memory(layout, **options):
    engine, optimizer, numel = _start(layout, **options)
    for _ in range(2):
        _step(engine, optimizer)
    return engine.memory(), numel


@pytest.mark.parametrize("name", ["zero3", "zero3x3", "zero3x4"])
@pytest.mark.tiers(quick="zero3x4")
def test_zero3_keeps_one_nth_of_the_state(ranks, name):
    for memory, numel in on(ranks, name, _memory, dtype=torch.bfloat16):
        lasting = sum(memory[kind] for kind in ("weights", "gradients", "masters", "optimizer"))
        assert lasting == pytest.approx((2 + 4 + 4 + 8) * numel / LAYOUTS[name][0], rel=0.03)


def test_memory_lists_the_kinds_that_are_unused(ranks):
    for memory, _ in on(ranks, "zero3", _memory):
        assert memory["fp8"] == memory["host"] == 0


@pytest.mark.parametrize(("ahead", "recompute"), [(1, False), (1, True), (3, False)])
@pytest.mark.tiers(quick="3-False")
def test_passing_buffers_are_bounded_by_the_prefetch_depth(ranks, ahead, recompute):
    block = 4 * sum(param.numel() for param in build(width=WIDTH).blocks[0].parameters())
    options = {"depth": 12, "recompute": recompute, "prefetch_mib": (ahead + 0.5) * block / 2**20}
    memory, _ = on(ranks, "zero3", _memory, **options)[0]
    # The rest of a block's size is the model's root.
    assert (1 + ahead) * block <= memory["gathered"] <= (1.2 + ahead) * block
    assert memory["staging"] <= 2.2 * block


class _Outputs(TorchDispatchMode):
    def __init__(self, numel):
        super().__init__()
        self.numel, self.large = numel, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        written = args[0] if "_foreach" in func.__name__ and result is None else [result]
        if not func.is_view and any(isinstance(t, torch.Tensor) and t.numel() >= self.numel for t in written):
            self.large[func.__name__] += 1
        return result


def _weight_sized_writes(layout, **options):
    engine, optimizer, _ = _start(layout, **options)
    _step(engine, optimizer)
    with _Outputs(WIDTH * (2 * WIDTH + 1)) as outputs:
        engine.forward_backward(loss_fn, [batch(engine.data_rank, i) for i in range(2)])
    return dict(outputs.large)


@pytest.mark.parametrize("name", ["zero1x3", "zero3x4", "gtp"])
@pytest.mark.tiers(quick="zero3x4")
def test_only_the_gemm_writes_anything_of_a_weights_size(ranks, name):
    assert on(ranks, name, _weight_sized_writes, bucket_mib=0.15)[0] == {"addmm.out": 2 * 2 * DEPTH}
    assert "mm.default" in on(ranks, name, _weight_sized_writes, fuse_wgrad=False)[0]


def _profiled(layout):
    engine, optimizer, _ = _start(layout)
    with torch.profiler.profile() as profile:
        _step(engine, optimizer)
    return Counter(event.name for event in profile.events())


def test_the_profiler_shows_each_units_phases(ranks):
    names = on(ranks, "zero3", _profiled)[0]
    for phase in ("gather", "reduce", "forward", "backward"):
        assert all(names[f"gradloom {phase} {block}"] >= MICROBATCHES for block in BLOCKS)
    assert names["gradloom optimizer"] == 1
    # Each block's norm and bias are packed in one call.
    assert names["aten::_foreach_copy_"] == DEPTH * MICROBATCHES


def test_one_rank_of_a_fake_group_runs_a_step():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        memory, numel = _memory(Layout(zero=3), device="cpu")
    finally:
        dist.destroy_process_group()
    assert memory["weights"] == pytest.approx(4 * numel / 8, rel=0.03)
