"""Capture under an engine, against the capture of a plain module, which test_capture.py checks by itself."""

import contextlib

import pytest
import torch

import gradloom
from gradloom import Layout, UsageError, capture, diff, load_gradients
from gradloom.audit.verify.plain import plain_causal_lm_loss
from gradloom.testing import assert_gradients_equal, recorded
from tests.tiny import text, tiny

from .models import Net, batches, loss_fn, save

SHAPES = [(2, 9), (1, 7), (3, 5), (2, 9)]
TP = Layout(tp=2)
SP = Layout(tp=2, sequence_parallel=True)


def build(kind="llama", mtp=0, **changes):
    model = tiny(kind, tie_word_embeddings=True, **changes)
    if mtp:
        gradloom.add_mtp(model, mtp)
    return model


def share(items, engine):
    size = len(items) // engine.data_size
    return items[engine.data_rank * size : (engine.data_rank + 1) * size]


def texts():
    return [text(seed, *shape) for seed, shape in enumerate(SHAPES)]


def plain_dump(path, **model):
    net, count = build(**model), sum(rows * (length - 1) for rows, length in SHAPES)
    with capture(net, path):
        for batch in texts():
            (plain_causal_lm_loss(net, batch)[0] / count).backward()
    return load_gradients(path)


def run(folder, layout, model, options):
    """Two steps each with nothing saved, all saved, and statistics saved. Returns each run's bits and collectives."""
    runs = []
    for settings in (None, {}, {"statistics_only": True}):
        engine = gradloom.parallelize(build(**model), layout, bucket_mib=0.002, **options)
        optimizer, seen = engine.optimizer(torch.optim.AdamW), []
        for step in (1, 2):
            path = folder / ("statistics" if settings else "full") / f"step_{step}"
            with (
                recorded() as events,
                contextlib.nullcontext() if settings is None else capture(engine, path, **settings),
            ):
                engine.forward_backward(gradloom.causal_lm_loss, share(texts(), engine))
            seen.append(engine.full_gradients())
            optimizer.step()
            optimizer.zero_grad()
        runs.append((seen, [(e.phase, e.kind, e.tag, e.nbytes) for e in events if not e.tag.startswith("capture")]))
        engine.close()
    return runs


BF16 = {"dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}
CASES = {
    "one rank": (1, Layout(), {}, {}),
    "zero 0": (2, Layout(zero=0), {}, {}),
    "zero 1, bf16 on the wire": (2, Layout(zero=1), {}, BF16),
    "zero 2, GPT-2": (2, Layout(zero=2), {"kind": "gpt2"}, {}),
    "zero 3, recompute": (2, Layout(zero=3), {}, {"recompute": True}),
    "zero 3, merged GEMMs": (2, Layout(zero=3), {"kind": "qwen2"}, {"merge_gemms": True}),
    "hybrid": (4, Layout(zero=3, replicas=2), {}, {"fuse_wgrad": False}),
    "weight shards, MTP": (2, Layout(weight_shards=2), {"mtp": 2}, {"recompute": "selective"}),
    "tp, one KV head, q and k norms": (2, TP, {"kind": "qwen3", "num_key_value_heads": 1}, {}),
    "tp, fused qkv": (2, TP, {"kind": "gpt2"}, {"recompute": True}),
    "sequence parallel, overlap, zero 3": (4, Layout(tp=2, sequence_parallel=True, zero=3), {}, {"tp_overlap": True}),
    "sequence parallel, MTP": (2, SP, {"mtp": 1}, {"recompute": "selective"}),
    "tp and weight shards": (4, Layout(tp=2, sequence_parallel=True, weight_shards=2), {"kind": "phi3"}, {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.tiers(quick="zero 0", thorough=["zero 2, GPT-2", "weight shards, MTP"])
def test_every_layout_saves_the_same_and_changes_nothing(ranks, tmp_path, case):
    size, layout, model, options = CASES[case]
    results = ranks.run(size, run, tmp_path, layout, model, options)
    for (alone, collectives), *watched in results:
        for gradients, events in watched:
            assert events == collectives
            assert all(torch.equal(x[name], y[name]) for x, y in zip(alone, gradients, strict=True) for name in x)

    plain, ours = plain_dump(tmp_path / "plain", **model), load_gradients(tmp_path / "full", step=1)
    exact = results[0][0][0][0]
    assert set(ours.wgrads) == set(exact) and all(torch.equal(ours.wgrads[name], exact[name]) for name in exact)
    assert set(ours.left_out) <= {"lm_head", "lm_head/output0"}
    if options is not BF16:
        expected = {name: plain.dgrads[name] for name in plain.dgrads if not name.startswith(tuple(ours.left_out))}
        assert_gradients_equal(ours.dgrads, expected)
    assert diff(plain, ours).ok
    report = diff(tmp_path / "full", tmp_path / "statistics", precision="fp32")
    assert report.ok and len(report.steps) == 2, report


def by_hand(path):
    engine = gradloom.parallelize(Net(order=(0, 1, 0)), Layout(zero=2))
    mine = batches()[:3] if engine.rank == 0 else batches()[3:]
    with capture(engine.model, path):
        for index, batch in enumerate(mine):
            loss, count = loss_fn(engine.model, batch)
            engine.backward(loss, count=count, last=index == len(mine) - 1)
        engine.clip_grad_norm_(1e-3)
        engine.zero_grad()


def test_a_loop_by_hand_with_unequal_ranks_is_saved_unclipped(ranks, tmp_path):
    ranks.run(2, by_hand, tmp_path / "ours")
    report = diff(save(tmp_path / "plain", Net(order=(0, 1, 0))), tmp_path / "ours")
    assert report.ok and "blocks.0/input0#2" in report.tensors and not report.steps[0].not_compared


def misuse(folder):
    engine, messages = gradloom.parallelize(Net()), []
    for steps, path, options in [(0, "a", {}), (2, "b", {}), (1, "c", {"include": "nothing"}), (1, "taken", {})]:
        with pytest.raises(UsageError) as caught, capture(engine, folder / path, **options):
            for _ in range(steps):
                engine.forward_backward(loss_fn, batches())
                engine.zero_grad()
        messages.append(str(caught.value))
    assert not engine.observers
    return messages


def test_misuse_raises_on_every_rank(ranks, tmp_path):
    (tmp_path / "taken").write_text("mine")
    for messages in ranks.run(2, misuse, tmp_path):
        expected = ["no step was closed", "Two steps", "matched nothing", "is not a gradient dump"]
        assert all(words in message for words, message in zip(expected, messages, strict=True))
    assert [file.name for file in tmp_path.iterdir()] == ["taken"]


def compiled_steps(folder, device="cpu"):
    engine, gradients = gradloom.parallelize(Net(), compile=True, device=device, deterministic=True), []
    for settings in ({}, None, {"eager": True}):
        with contextlib.nullcontext() if settings is None else capture(engine, folder / str(len(settings)), **settings):
            engine.forward_backward(loss_fn, share(batches(), engine))
        gradients.append(engine.full_gradients())
        engine.zero_grad()
    assert all(torch.equal(gradients[0][name], gradients[1][name]) for name in gradients[0])


def check_compiled(folder):
    plain, boundaries = save(folder / "plain"), load_gradients(folder / "0")
    assert "blocks.1/input0" in boundaries.dgrads and "eager=True" in boundaries.left_out["blocks.1.up"]
    assert diff(plain, boundaries).ok
    report = diff(plain, folder / "1")
    assert report.ok and not report.steps[0].not_compared


@pytest.mark.slow
def test_compiled_blocks(ranks, tmp_path):
    ranks.run(1, compiled_steps, tmp_path)
    check_compiled(tmp_path)


@pytest.mark.gpu
def test_compiled_blocks_on_gpus(gpu_ranks, tmp_path):
    gpu_ranks.run(2, compiled_steps, tmp_path, "cuda")
    check_compiled(tmp_path)
