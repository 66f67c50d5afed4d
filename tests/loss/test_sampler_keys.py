"""What an RL loss needs: a sampler's routing, and entropies. The oracle has no gradloom in it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointError, checkpoint

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.recurrent.families import build
from tests.tiny import VOCABULARY, own_loss, text, tiny


def _routed(seed):
    """Random routes, but for the last token, of which a sampler returns none."""
    routes = torch.rand(2, 9, 2, 4, generator=torch.Generator().manual_seed(seed)).argsort()[..., :2]
    routes[:, -1] = -1
    return text(seed) | {"routed_experts": routes}


def _forced(chosen, router, args, output):
    scores = output[0].softmax(-1)
    index = torch.where(chosen < 0, output[2], chosen)
    return output[0], scores.gather(1, index), index


def _plain_routed(model, batch):
    hooks = [
        layer.mlp.gate.register_forward_hook(partial(_forced, batch["routed_experts"][:, :, number].flatten(0, 1)))
        for number, layer in enumerate(model.model.layers)
        if "routed_experts" in batch
    ]
    loss = model(batch["input_ids"], labels=batch.get("labels", batch["input_ids"])).loss
    for hook in hooks:
        hook.remove()
    return loss * 16, 16


def _by_logprobs(model, batch):
    return -gradloom.token_logprobs(model, batch).sum(), 16


def _replayed(layout, options):
    batches = [_routed(0), text(1), _routed(2), _routed(3)]
    expected = plain_gradients(tiny("qwen3_moe"), _plain_routed, batches)[1]
    engine = gradloom.parallelize(tiny("qwen3_moe"), layout, timeout=60, **options)
    for loss_fn in (gradloom.causal_lm_loss, _by_logprobs):
        engine.forward_backward(loss_fn, batches[engine.data_rank :: engine.data_size])
        assert_gradients_equal(engine.full_gradients(), expected)
        engine.zero_grad()


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(ep=2), {"recompute": True}),
        (Layout(pp=2), {"recompute": True}),
        (Layout(cp=2), {"recompute": True}),
        (Layout(zero=3), {"recompute": "selective"}),
        (Layout(tp=2), {}),
        (Layout(tp=2, ep=2, sequence_parallel=True), {}),
        (Layout(tp=2, sequence_parallel=True), {}),
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1, thorough=2)
def test_tokens_go_to_the_given_experts(ranks, layout, options):
    ranks.run(2, _replayed, layout, options)


_SCORED = 132


def _samples(seed, length=48):
    """Four padded answers to one prompt. The last one's prompt takes other experts from its ninth token on."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (4, length), generator=generator)
    routes = torch.rand(4, length, 2, 4, generator=generator).argsort()[..., :2]
    ids[:, :20] = ids[0, :20]
    routes[:3, :20] = routes[0, :20]
    routes[3, :8] = routes[0, :8]
    mask = torch.arange(length) < torch.tensor([[length], [30], [25], [33]])
    routes[~mask] = -1
    labels = ids.masked_fill(~mask, -100)
    if seed % 2:  # A sampler may stack its layers first.
        routes = routes.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels, "routed_experts": routes}


def _of_all(score, model, batch):
    """All forwards come before the one backward."""
    return sum(score(model, part) for part in batch), 1


def _plain_sum(model, batch):
    return _plain_routed(model, batch)[0] / 16 * (batch["labels"][:, 1:] != -100).sum()


def _our_sum(model, batch):
    return -gradloom.token_logprobs(model, batch).sum()


def _skipping(layout, options):
    plain = tiny("qwen3_moe")
    engine = gradloom.parallelize(tiny("qwen3_moe"), layout, timeout=300, **options)
    for step in range(3):
        batch = [_samples(step), _samples(step + 5, length=40)][: 1 if layout.pp > 1 else 2]
        if step == 1:
            del batch[0]["routed_experts"]
        engine.forward_backward(partial(_of_all, _our_sum), [batch])
        expected = plain_gradients(plain, partial(_of_all, _plain_sum), [batch])[1]
        assert_gradients_equal(engine.full_gradients(), expected)
        engine.zero_grad()
        assert engine.skipped_share() > 0.4, "padding alone is 29% at most"


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(cp=2), {"recompute": True}),
        (Layout(ep=2), {"recompute": "selective"}),
        (Layout(pp=2), {"recompute": True}),
        (Layout(tp=2, ep=2, sequence_parallel=True), {}),
        (Layout(zero=3), {"recompute": True, "compile": True}),
    ],
    ids=str,
)
@pytest.mark.tiers(thorough=1)
def test_tokens_are_computed_once_where_their_routes_agree(ranks, layout, options):
    ranks.run(2, _skipping, layout, options)


@pytest.mark.parametrize("has_engine", [True, False])
@pytest.mark.tiers(thorough=1)
def test_blocks_that_the_user_has_compiled_never_ignore_the_routes(has_engine):
    model = tiny("qwen3_moe")
    for layer in model.model.layers:
        layer.compile(backend="eager")
    if has_engine:
        gradloom.parallelize(model, device="cpu")
    try:
        _our_sum(model, text(0))
        batch = _routed(0) | {"labels": text(0)["input_ids"]}
        if has_engine:  # Its own hooks already end a graph at each MoE layer.
            torch.testing.assert_close(_our_sum(model, batch), _plain_sum(tiny("qwen3_moe"), batch))
        else:
            with pytest.raises(GradloomError, match=r"layers\.0\..* didn't follow routed_experts.*torch\.compile"):
                _our_sum(model, batch)
    finally:
        torch.compiler.reset()


def _replayed_on_gpus(layout, dtype, options):
    """The given routes leave no near tie for bf16 to decide."""
    sizes = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 32, "initializer_range": 0.1}
    rounding = {} if dtype == torch.float32 else {"rtol": 0.05, "floor": 2e-3}
    plain = tiny("qwen3_moe", **sizes)
    engine = gradloom.parallelize(copy.deepcopy(plain), layout, dtype=dtype, timeout=120, **options)
    for step, loss_fn in enumerate(
        [gradloom.causal_lm_loss] * 5 + [lambda model, batch: (_our_sum(model, batch), _SCORED)]
    ):
        batches = [_samples(4 * step + number) for number in range(4)]
        engine.forward_backward(loss_fn, batches[engine.data_rank :: engine.data_size])
        expected = plain_gradients(plain, lambda model, batch: (_plain_sum(model, batch), _SCORED), batches)[1]
        assert_gradients_equal(engine.full_gradients(), expected, **rounding)
        engine.zero_grad()
    engine.close()


_GPU_WAYS = {
    "zero3": (Layout(zero=3), torch.float32, {"recompute": True}),
    "ep": (Layout(ep=2), torch.bfloat16, {"recompute": True, "kernels": True}),
    "graph": (Layout(zero=3), torch.bfloat16, {"cuda_graph": True, "kernels": True}),
    "compile": (Layout(zero=1), torch.bfloat16, {"compile": True, "recompute": True}),
    "cp": (Layout(cp=2), torch.float32, {}),
    "pp": (Layout(pp=2), torch.float32, {"recompute": True}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("way", _GPU_WAYS)
@pytest.mark.tiers(thorough=["graph", "ep"])
def test_tokens_go_to_the_given_experts_on_gpus(gpu_ranks, way):
    gpu_ranks.run(2, _replayed_on_gpus, *_GPU_WAYS[way])


_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 1, "first_k_dense_replace": 0}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "v_head_dim": 4}
_FAMILIES = {
    "deepseek_v2": _GROUPS
    | _LATENT
    | {"topk_method": "group_limited_greedy", "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "deepseek_v3": _GROUPS,
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 24},
}


def _forced_in_family(kind, chosen, router, args, output):
    if kind == "llama4_text":
        return output[1].sigmoid() * torch.zeros_like(output[1]).scatter(1, chosen, 1), output[1]
    weights = (output[0].softmax(-1) if kind == "deepseek_v2" else output[0].sigmoid()).gather(1, chosen)
    if kind == "deepseek_v3":
        weights = weights / weights.sum(-1, keepdim=True)
    return output[0], weights * router.routed_scaling_factor, chosen


def _other_router(kind, layout):
    batch = _routed(0)
    batch["routed_experts"][:, -1] = torch.arange(2)
    plain = tiny(kind, **_FAMILIES[kind])
    for number, layer in enumerate(plain.model.layers):
        router = layer.feed_forward.router if kind == "llama4_text" else layer.mlp.gate
        router.register_forward_hook(
            partial(_forced_in_family, kind, batch["routed_experts"][:, :, number].flatten(0, 1))
        )
    expected = plain_gradients(plain, own_loss, [text(0)])[1]
    engine = gradloom.parallelize(tiny(kind, **_FAMILIES[kind]), layout, recompute=True, timeout=60)
    engine.forward_backward(gradloom.causal_lm_loss, [batch])
    assert_gradients_equal(engine.full_gradients(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(ep=2)], ids=str)
@pytest.mark.parametrize("kind", _FAMILIES)
def test_grouped_and_dense_routers_weigh_the_given_experts_by_their_own_scores(ranks, kind, layout):
    ranks.run(2, _other_router, kind, layout)


def _forced_in_gemma(chosen, router, args, output):
    weights = output[0].gather(1, chosen)
    return output[0], weights / weights.sum(-1, keepdim=True) * router.per_expert_scale[chosen], chosen


_CHECKPOINTS = {
    "reentrant": (True, {}),
    "full": (None, {"recompute": True}),
    "selective": (None, {"recompute": "selective"}),
    "tiles": (None, {"recompute": True, "tile_tokens": 5, "recompute_blocks": 1}),
    "offload": (None, {"recompute": "offload"}),
    "transformers": (False, {}),
    "both": (False, {"recompute": True}),
}


@pytest.mark.parametrize("way", _CHECKPOINTS)
@pytest.mark.tiers(quick=["reentrant", "full"], thorough=["tiles", "both"])
def test_a_recomputed_block_that_calls_its_router_itself(way):
    reentrant, options = _CHECKPOINTS[way]
    sizes = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
    batch = _routed(0)
    batch["routed_experts"][:, -1] = torch.arange(2)
    plain = build("gemma4_moe", **sizes)
    for number, layer in enumerate(plain.model.layers):
        chosen = batch["routed_experts"][:, :, number].flatten(0, 1)
        layer.router.register_forward_hook(partial(_forced_in_gemma, chosen))
    model = build("gemma4_moe", **sizes)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    engine = gradloom.parallelize(model, device="cpu", **options)
    engine.forward_backward(gradloom.causal_lm_loss, [batch])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, [text(0)])[1])


@pytest.mark.parametrize(("reentrant", "error"), [(True, GradloomError), (False, CheckpointError)])
def test_a_checkpoint_around_the_router_alone_never_gives_another_gradient(reentrant, error):
    model = tiny("mixtral")
    for layer in model.model.layers:
        layer.mlp.gate.forward = partial(checkpoint, layer.mlp.gate.forward, use_reentrant=reentrant)
    with pytest.raises(error, match="checkpoint"):
        gradloom.causal_lm_loss(model, _routed(0))[0].backward()


@pytest.mark.slow
def test_verify_follows_routes_in_a_checkpointed_block_that_calls_its_router_itself():
    model = build("gemma4_moe", num_hidden_layers=2, layer_types=["full_attention"] * 2, num_kv_shared_layers=0).float()
    model.gradient_checkpointing_enable()
    assert str(gradloom.verify(model, gradloom.causal_lm_loss, [_routed(0)])).startswith("EQUAL")


@pytest.mark.slow
def test_prediction_depths_take_no_routes():
    model = tiny("deepseek_v3")
    expected = gradloom.token_logprobs(tiny("deepseek_v3"), _routed(0))
    gradloom.add_mtp(model)
    assert torch.equal(gradloom.token_logprobs(model, _routed(0)), expected)
    assert gradloom.causal_lm_loss(model, _routed(0))[0].isfinite()


def test_a_samplers_entries_for_dense_blocks_are_passed_over():
    model = tiny("deepseek_v3")
    seen = []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    gradloom.token_logprobs(model, _routed(0))
    assert torch.equal(seen[0].view(2, 9, 2)[:, :-1], _routed(0)["routed_experts"][:, :-1, 1])


def test_a_copy_of_a_model_follows_routes_too():
    model = tiny("qwen3_moe")
    expected = gradloom.token_logprobs(model, _routed(0))
    assert torch.equal(gradloom.token_logprobs(copy.deepcopy(model), _routed(0)), expected)
    assert not torch.allclose(gradloom.token_logprobs(model, text(0)), expected)


def test_routes_that_do_not_fit_are_refused():
    routes = _routed(0)["routed_experts"]
    for wrong, message in [
        (routes[:, 1:], "Fill it with -1"),
        (routes[:, :, :1], "1 layers"),
        (routes[..., :1], "top 1"),
    ]:
        with pytest.raises(GradloomError, match=message):
            gradloom.token_logprobs(tiny("qwen3_moe"), text() | {"routed_experts": wrong})
    with pytest.raises(UsageError, match="no MoE layer"):
        gradloom.token_logprobs(tiny(), _routed(0))


def _with_bonus(model, batch, plain=False):
    if plain:
        logs = (model(batch["input_ids"]).logits[:, :-1] / 0.7).log_softmax(-1)
        scores = logs.gather(2, batch["input_ids"][:, 1:, None])[..., 0], -(logs.exp() * logs).sum(-1)
        logprobs, entropies = (F.pad(score, (1, 0)) * batch["completion_mask"] for score in scores)
    else:
        logprobs, entropies = gradloom.token_logprobs(model, batch, temperature=0.7, chunk_tokens=4, entropies=True)
    return (0.1 * logprobs + entropies * torch.arange(9)).sum(), 1


def _entropies(layout, kind):
    batch = text() | {"completion_mask": (torch.arange(9) > 4).expand(2, 9)}
    loss, expected = plain_gradients(tiny(kind), partial(_with_bonus, plain=True), [batch])
    engine = gradloom.parallelize(tiny(kind), layout, timeout=60)
    assert float(engine.forward_backward(_with_bonus, [batch]).loss) == pytest.approx(float(loss), rel=1e-5)
    assert_gradients_equal(engine.full_gradients(), expected)


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(zero=3), Layout(cp=2), Layout(pp=2)], ids=str)
@pytest.mark.parametrize("kind", ["gemma2", "llama"])
@pytest.mark.tiers(quick=1, thorough=1)
def test_entropies_and_their_gradient(ranks, layout, kind):
    ranks.run(2, _entropies, layout, kind)
