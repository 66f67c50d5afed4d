"""`capture` and `verify` on steps that skip."""

import pytest
import torch

import gradloom
from gradloom import Layout
from tests.skipping.common import MOE, build, conversations, mixed, stacked, start, unshared
from tests.tiny import VOCABULARY, own_loss


def _verify(kind, changes, layout, shares):
    rank = torch.distributed.get_rank() if layout.data_size(2) == 2 else 0
    # Only one rank shares prefixes.
    batches = [unshared(rank), stacked(conversations()) if shares and not rank else unshared(5)]
    report = gradloom.verify(build(kind, **changes), gradloom.causal_lm_loss, batches, layout)
    assert report.verdict == "equal", str(report)
    compared = {tensor.name for tensor in report.steps[0].tensors if tensor.ok and not tensor.unchecked}
    inner = [name.rpartition("/")[2] for name in compared if ".mlp" in name and "/" in name]
    assert any(slot.startswith("forward") for slot in inner)
    assert any(not slot.startswith("forward") and slot.endswith("put0") for slot in inner) != shares


@pytest.mark.parametrize(
    ("kind", "changes", "layout", "shares"),
    [
        ("mixtral", MOE, Layout(ep=2), True),
        ("gpt2", {}, Layout(cp=2), False),
        pytest.param("qwen3", {}, Layout(tp=2, sequence_parallel=True), False, marks=pytest.mark.thorough),
        pytest.param("llama", {}, Layout(pp=2), True, marks=pytest.mark.thorough),
    ],
    ids=["ep", "cp", "tp", "pp"],
)
def test_verify_compares_activations_in_the_callers_shape(ranks, kind, changes, layout, shares):
    ranks.run(2, _verify, kind, changes, layout, shares)


def _verify_reentrant(layout, calls):
    def loss_fn(model, batches):
        losses, counts = zip(*(own_loss(model, batch) for batch in batches), strict=True)
        return sum(losses), sum(counts)

    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    # They have as many tokens in other places, fewer tokens, and nothing to skip.
    lengths = (50, 12, 23), (12, 23, 50), (50, 5, 4), (50, 50, 50)
    torch.manual_seed(0)
    batches = [stacked([torch.randint(VOCABULARY, (n,)) for n in of_batch]) for of_batch in lengths]
    report = gradloom.verify(model, loss_fn, [batches[at : at + calls] for at in range(0, 4, calls)], layout)
    assert report.verdict == "equal", str(report)
    compared = {tensor.name for tensor in report.steps[0].tensors if tensor.ok and not tensor.unchecked}
    assert "model.layers.0.mlp.up_proj/output0" in compared


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "layout", "calls"), [(1, Layout(), 2), (2, Layout(pp=2), 1)], ids=["calls", "pp"])
def test_reentrant_checkpointing_may_recompute_an_earlier_call(ranks, size, layout, calls):
    ranks.run(size, _verify_reentrant, layout, calls)


def test_looking_changes_nothing(tmp_path):
    engine = start(build())
    engine.forward_backward(gradloom.causal_lm_loss, mixed())
    expected = engine.full_gradients()
    engine.zero_grad()
    with gradloom.capture(engine, tmp_path / "step", activations=True):
        engine.forward_backward(gradloom.causal_lm_loss, mixed())
    torch.testing.assert_close(engine.full_gradients(), expected, rtol=0, atol=0)


def test_an_eager_capture_has_each_sequences_own_gradients(tmp_path):
    batch, plain = stacked(conversations()), build()
    with gradloom.capture(plain, tmp_path / "plain"):
        loss, count = own_loss(plain, batch)
        (loss / count).backward()
    engine = start(build())
    for name, eager in (("eager", True), ("usual", False)):
        with gradloom.capture(engine, tmp_path / name, eager=eager):
            engine.forward_backward(own_loss, [batch])
        engine.zero_grad()
        assert not gradloom.diff(tmp_path / "plain", tmp_path / name).differs
        saved = {tensor.name for tensor in gradloom.load_gradients(tmp_path / name).saved}
        assert ("model.layers.0.mlp.up_proj/output0" in saved) == eager
