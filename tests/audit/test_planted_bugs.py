"""Bugs that training code has really had, each planted in a step and looked for with `diff`."""

import pytest
import torch
import torch.nn.functional as F

from gradloom import capture, diff

from .models import Net, batches, loss_fn, plain_step, save, scored

UP = "blocks.1.up.weight"


def after_backward(change):
    def step(model, data):
        plain_step(model, data)
        change(model.get_parameter(UP))

    return step


def dropped_reduction(model, data):
    """One weight keeps the gradient of the first of two data ranks."""
    plain_step(model, data[:2], scored(data))
    local = model.get_parameter(UP).grad.clone()
    plain_step(model, data[2:], scored(data))
    model.get_parameter(UP).grad = local


def overwritten_accumulator(model, data):
    plain_step(model, data[:1], scored(data))
    model.zero_grad()
    plain_step(model, data[1:], scored(data))


def mean_of_means(model, data):
    for batch in data:
        loss, count = loss_fn(model, batch)
        (loss / count / len(data)).backward()


def stale_weight(model, data):
    """Backward reads the weight as it was before an update."""
    layer = model.blocks[1].up
    stale = layer.weight.detach() + 0.3 * layer.weight.detach().roll(1)

    def forward(x):
        through_stale = F.linear(x, stale)
        return F.linear(x.detach(), layer.weight, layer.bias) + (through_stale - through_stale.detach())

    layer.forward = forward
    plain_step(model, data)


def stale_forward(model, data):
    with torch.no_grad():
        model.blocks[0].down.weight.copy_(model.blocks[0].down.weight.roll(1))
    plain_step(model, data)


def untied_head(model, data):
    model.head.weight = torch.nn.Parameter(model.embed.weight.detach().clone())
    plain_step(model, data)


def detached_residual(model, data):
    block = model.blocks[0]
    forward = block.forward
    block.forward = lambda x: forward(x) - x + x.detach()
    plain_step(model, data)


# The step, the first tensor that differs, the cause's kind and words, and whether bf16's tolerance catches it.
BUGS = {
    "dropped reduction": (dropped_reduction, UP, None, "", True),
    "doubled reduction": (after_backward(lambda p: p.grad.mul_(2)), UP, "factor", "B = 2 x A", True),
    "no division by micro-batches": (
        lambda model, data: plain_step(model, data, scored(data) / 4),
        *("head/output0", "factor", "the number of micro-batches (4)", True),
    ),
    "lost micro-batch": (
        lambda model, data: plain_step(model, data[:3], scored(data)),
        *("head/output0", "shape", "A has 8 samples and B has 6", True),
    ),
    "overwritten accumulator": (overwritten_accumulator, "norm.", None, "", True),
    "mean of means": (mean_of_means, "head/output0", "sample-factors", "mean of means", True),
    "untied head": (untied_head, "head.weight", "untied", "A ties it to embed.weight", True),
    "stale weight in backward": (stale_weight, "blocks.1.up/input0", None, "", True),
    "stale weight in forward": (stale_forward, "head/", None, "", True),
    "swapped shards": (
        after_backward(lambda p: p.grad.copy_(p.grad.roll(16, 0))),
        *(UP, "permuted", "permuted rows: 32 of 32", True),
    ),
    "one shard unreduced": (
        after_backward(lambda p: p.grad[8:16].mul_(0.5)),
        *(UP, "region", "rows 8:16 of 32, shard 1 of 4, where B = 0.5", True),
    ),
    "one shard lost": (
        after_backward(lambda p: p.grad[:, 8:].zero_()),
        *(UP, "region", "columns 8:16 of 16, shard 1 of 2, where B is all zeros", True),
    ),
    "zeroed gradient": (after_backward(lambda p: p.grad.zero_()), UP, "zeros", "all zeros in B", True),
    "overflow": (after_backward(lambda p: p.grad[3, :2].fill_(torch.inf)), UP, "non-finite", "2 in B", True),
    "missing gradient": (after_backward(lambda p: setattr(p, "grad", None)), UP, "missing", "missing from B", True),
    "detached residual": (detached_residual, "blocks.0/input0", None, "", True),
    "count off by one": (
        lambda model, data: plain_step(model, data, scored(data) + 1),
        *("head/output0", "factor", "B = 0.973 x A", True),
    ),
    "accumulator rounded to bf16": (after_backward(lambda p: p.grad.copy_(p.grad.bfloat16())), UP, None, "", False),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return save(tmp_path_factory.mktemp("plain") / "step")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.tiers(quick=18, thorough=0)
def test_is_caught_and_located(tmp_path, reference, bug, dtype):
    step, first, kind, words, shows_in_bf16 = BUGS[bug]
    model = Net().to(dtype)
    with capture(model, tmp_path / "step"):
        step(model, batches())
    report = diff(reference, tmp_path / "step")
    if dtype == torch.bfloat16 and not shows_in_bf16:
        assert report.ok
        return
    assert not report.ok and report.first.name.startswith(first)
    if kind:
        assert report.first.cause.kind == kind
        assert words in report.first.cause.text or (dtype == torch.bfloat16 and "B = " in words)


@pytest.mark.parametrize("statistics_only", [False, True])
@pytest.mark.parametrize("factor", [0.97, 1.03, 1.1])
def test_a_factor_that_all_wgrads_share_shows_in_bf16(tmp_path, reference, factor, statistics_only):
    model = Net().bfloat16()
    with capture(model, tmp_path / "step", statistics_only=statistics_only):
        plain_step(model, batches())
        for param in model.parameters():
            param.grad.mul_(factor)
    report = diff(reference, tmp_path / "step")
    assert report.verdict == "different" and report.first.cause.factor == pytest.approx(factor, abs=0.005), report
    assert {tensor.kind for tensor in report.steps[0].different} == {"wgrad"}
    assert diff(reference, tmp_path / "step", rtol=0.2).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.thorough
def test_twenty_healthy_seeds_raise_no_alarm(tmp_path, dtype):
    for seed in range(20):
        data = batches(seed)
        whole = {key: torch.cat([batch[key] for batch in data]) for key in data[0]}
        report = diff(save(tmp_path / "a", Net(seed), [whole]), save(tmp_path / "b", Net(seed).to(dtype), data))
        assert report.ok, report
        assert report.tensors["blocks.0.key.bias"].error > 0.1, "noise, which only the floor lets pass"
