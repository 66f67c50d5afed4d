"""Tensor parallelism with the engine's other options."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import gradloom
from gradloom import UsageError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded
from tests.tensor_parallel.common import (
    batches,
    build,
    check_parity,
    check_step,
    compiled_with,
    lora_model,
    share,
    start,
)
from tests.tiny import mtp_loss, own_loss, shake, text

BOTH = pytest.mark.parametrize("sequence_parallel", [False, True])


def with_options(**options):
    with hostile():
        check_parity(build("qwen2", tie_word_embeddings=True), gradloom.causal_lm_loss, None, own_loss, **options)


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"fuse_wgrad": False},
        {"zero": 3, "recompute": True},
        {"zero": 3, "recompute": "selective"},
        {"zero": 3, "units": torch.nn.Linear},
        {"weight_shards": 2},
        {"weight_shards": 2, "recompute": True, "zero": 0},
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1, thorough=5)
def test_options(ranks, sequence_parallel, options):
    ranks.run(4, with_options, sequence_parallel=sequence_parallel, tp_overlap=True, **options)


def weight_gathers(sequence_parallel):
    engine = start(build(num_hidden_layers=3), sequence_parallel=sequence_parallel, weight_shards=2, prefetch_mib=0)
    for _ in range(2):
        with recorded() as events:
            engine.forward_backward(own_loss, [text()])
        engine.model.zero_grad()
    gathers = [e.tag for e in events if (e.phase, e.kind) == ("launch", "all_gather") and e.group != "tp"]
    return Counter(tag for tag in gathers if "layers.1" in tag)


@BOTH
@pytest.mark.tiers(quick=1)
def test_siblings_gather_each_sharded_weight_once_a_pass(ranks, sequence_parallel):
    assert list(ranks.run(4, weight_gathers, sequence_parallel)[0].values()) == [2] * 7


def with_mtp(sequence_parallel, **options):
    model = build(tie_word_embeddings=True)
    shake(gradloom.add_mtp(model, 2))
    with hostile():
        check_parity(model, gradloom.causal_lm_loss, None, mtp_loss, sequence_parallel=sequence_parallel, **options)
    assert model.mtp.depths[1].block.mlp.up_proj.weight.shape == (12, 16)


@BOTH
@pytest.mark.tiers(quick=1)
def test_mtp_blocks_are_cut_too(ranks, sequence_parallel):
    ranks.run(2, with_mtp, sequence_parallel, recompute=True)
    ranks.run(4, with_mtp, sequence_parallel, weight_shards=2)


def with_lora(kind):
    for sequence_parallel in (False, True):
        model = lora_model(kind, fan_in_fan_out=kind == "gpt2")
        check_parity(
            model, gradloom.causal_lm_loss, None, own_loss, sequence_parallel=sequence_parallel, tp_overlap=True
        )
        engine = start(lora_model(kind, fan_in_fan_out=kind == "gpt2", lora_dropout=0.5), 2, sequence_parallel)
        torch.manual_seed(dist.get_rank())
        loss = engine.forward_backward(own_loss, [text()]).loss
    with pytest.raises(UsageError, match="variant of LoRA"):
        start(lora_model(kind, fan_in_fan_out=kind == "gpt2", use_dora=True))
    return loss, [entry.grad for entry in engine.entries if "k_proj.lora_A" in entry.spec.name]


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "olmo2"])
@pytest.mark.tiers(quick="olmo2")
def test_lora(ranks, kind):
    pytest.importorskip("peft")
    first, second = ranks.run(2, with_lora, kind)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def partly_frozen(sequence_parallel):
    model = build()
    for name, param in model.named_parameters():
        param.requires_grad_(
            not any(word in name for word in ("embed", "0.input_layernorm", "k_proj", "1.mlp", "head"))
        )
    check_parity(model, sequence_parallel=sequence_parallel, tp_overlap=True)


@BOTH
@pytest.mark.tiers(quick=1)
def test_frozen_layers(ranks, sequence_parallel):
    ranks.run(2, partly_frozen, sequence_parallel)


def narrow(autocast):
    """bf16 is no further from fp32 than twice what plain bf16 is."""

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return own_loss(model, batch)

    model = build("qwen2")
    exact = plain_gradients(copy.deepcopy(model), own_loss, batches())[1]
    rounded = plain_gradients(
        copy.deepcopy(model) if autocast else copy.deepcopy(model).bfloat16(), loss_fn, batches()
    )[1]
    engine = start(model, 2, True, tp_overlap=True, dtype=torch.float32 if autocast else torch.bfloat16)
    engine.forward_backward(loss_fn, batches())
    ours = engine.full_gradients()
    errors = [torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm() for found in (ours, rounded)]
    assert 0 < errors[0] < 2 * errors[1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.tiers(quick="True")
def test_bf16(ranks, autocast):
    ranks.run(2, narrow, autocast)


def compiled(kind, sequence_parallel, backend, lengths=(9,), **options):
    model = build(kind, num_hidden_layers=3, num_key_value_heads=1)
    plain, found = copy.deepcopy(model), []
    with compiled_with(backend) as graphs:
        engine = start(model, sequence_parallel=sequence_parallel, compile=True, tp_overlap=True, **options)
        for length in lengths:
            check_step(engine, plain, data=[text(seed, 3, length) for seed in range(2 * engine.data_size)])
            model.zero_grad()
            found.append(graphs())
    return found[0]


def test_one_graph_serves_all_blocks(ranks):
    assert ranks.run(2, compiled, "llama", True, "aot_eager", recompute=True) == [(1, [])] * 2


@pytest.mark.slow
def test_compiled_blocks_take_other_token_counts(ranks):
    ranks.run(2, compiled, "llama", True, "aot_eager", lengths=(9, 6, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sequence_parallel"), [("qwen3", True), ("gpt2", False), ("phi3", True), ("olmo2", True)]
)
def test_inductor(ranks, kind, sequence_parallel):
    assert ranks.run(2, compiled, kind, sequence_parallel, "inductor", fuse_wgrad=kind != "phi3") == [(1, [])] * 2


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("options", [{"weight_shards": 2}, {"zero": 3, "recompute": True}], ids=str)
def test_compile_with_sharded_weights(ranks, sequence_parallel, options):
    ranks.run(4, compiled, "llama", sequence_parallel, "aot_eager", **options)


def compiled_dropout(sequence_parallel):
    torch.compiler.reset()
    results = []
    for recompute in (False, True):
        model = build("gpt2", attn_pdrop=0.5, resid_pdrop=0.5)
        engine = start(model, sequence_parallel=sequence_parallel, compile=True, recompute=recompute)
        torch.manual_seed(dist.get_rank())
        engine.forward_backward(own_loss, [text()])
        results.append(engine.full_gradients())
    assert_gradients_equal(*results)
    return model(**text()).logits.detach()


@pytest.mark.slow
@BOTH
def test_compile_with_dropout(ranks, sequence_parallel):
    assert torch.equal(*ranks.run(2, compiled_dropout, sequence_parallel))


def captured(kind, folder, tp, sequence_parallel):
    gradients = []
    for capturing in (True, False):
        engine = start(build(kind), tp, sequence_parallel, tp_overlap=True)
        with gradloom.capture(engine, folder) if capturing else torch.enable_grad():
            engine.forward_backward(own_loss, share(engine, batches()))
        gradients.append(engine.full_gradients())
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "tp", "sequence_parallel"),
    [("qwen3", 4, True), ("gemma3_text", 2, False), ("gpt2", 2, True), ("olmo2", 2, True), ("phi3", 4, False)],
)
@pytest.mark.tiers(quick="gpt2-2-True", thorough="phi3-4-False")
def test_capture_merges_every_activation_gradient(ranks, tmp_path, kind, tp, sequence_parallel):
    model = build(kind)
    with gradloom.capture(model, tmp_path / "plain"):
        total = sum(batch["input_ids"][:, 1:].numel() for batch in batches())
        for batch in batches():
            (own_loss(model, batch)[0] / total).backward()
    ranks.run(tp, captured, kind, tmp_path / "ours", tp, sequence_parallel)
    ours, plain = (gradloom.load_gradients(tmp_path / name) for name in ("ours", "plain"))
    assert set(ours.dgrads) == set(plain.dgrads)
    assert gradloom.diff(tmp_path / "ours", tmp_path / "plain").ok
