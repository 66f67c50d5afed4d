"""Routers, experts and latent attention equal one process, with the model's own router loss."""

import copy
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradloom
from gradloom import GradloomError
from gradloom.core.spec import Slicing
from gradloom.model.experts import find_experts
from gradloom.tensor_parallel import apply
from gradloom.tensor_parallel.placements import PARTIAL
from gradloom.tensor_parallel.plan import default_plan, resolve, slicings
from gradloom.testing import assert_gradients_equal, hostile, recorded
from tests.tensor_parallel.common import batches, build, check_parity, check_step, compiled_with, share, start
from tests.tiny import mtp_loss, own_loss, shake, text

KINDS = ["mixtral", "qwen3_moe", "qwen2_moe", "gpt_oss", "deepseek_v3"]
EACH = pytest.mark.parametrize("kind", KINDS)
BOTH = pytest.mark.parametrize("sequence_parallel", [False, True])


def mixture(kind, **changes):
    routers = {} if kind == "deepseek_v3" else {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = build(kind, **{**routers, **changes})
    for name, param in model.named_parameters():
        if name.endswith("proj_bias"):
            nn.init.normal_(param, std=0.1)
    return model


def family(kind, tp, changes):
    for sequence_parallel in (False, True):
        model = mixture(kind, **changes)
        plain = copy.deepcopy(model)
        with hostile():
            engine = start(model, tp, sequence_parallel, tp_overlap=sequence_parallel)
            check_step(engine, plain)
            model.zero_grad()
            check_step(engine, plain, data=[text(rows=1, length=2)])
        plan = engine.tensor_parallel.plan
        assert plan.sequence_parallel == sequence_parallel
        assert [experts.output == PARTIAL for experts in plan.experts] == [True] * len(find_experts(plain))
        assert all(pair.heads for region in plan.regions if "attn" in region.name for pair in region.pairs)
        torch.testing.assert_close(model(**text()).logits, plain(**text()).logits)
        prompt = text()["input_ids"]
        model.config.output_router_logits = plain.config.output_router_logits = False
        assert torch.equal(*(m.eval().generate(prompt, max_new_tokens=2, do_sample=False) for m in (model, plain)))


@EACH
@pytest.mark.tiers(quick=1)
def test_family(ranks, kind):
    ranks.run(2, family, kind, 2, {})


@pytest.mark.parametrize("kind", ["qwen2_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.tiers(quick="gpt_oss")
def test_widths_that_tp_does_not_divide(ranks, kind):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 6 if kind == "deepseek_v3" else 3, "hidden_size": 24}
    widths = {"intermediate_size": 20, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 7}
    ranks.run(3, family, kind, 3, heads | widths)


def test_fewer_kv_heads_than_ranks(ranks):
    ranks.run(4, family, "gpt_oss", 4, {})


def test_latent_attention_without_a_query_latent(ranks):
    ranks.run(2, family, "deepseek_v3", 2, {"q_lora_rank": None, "attention_bias": True, "qk_nope_head_dim": 6})


def with_options(kind, **options):
    with hostile():
        check_parity(mixture(kind), tp_overlap=True, **options)


@EACH
@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3, "recompute": True},
        {"zero": 3, "recompute": "selective", "merge_gemms": None},
        {"weight_shards": 2, "fuse_wgrad": False},
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1, thorough=4)
def test_options(ranks, kind, sequence_parallel, options):
    ranks.run(4, with_options, kind, sequence_parallel=sequence_parallel, **options)


def compiled(kind, sequence_parallel, variant, backend="aot_eager"):
    """The hooks that collect the routers' logits may keep blocks from being compiled."""
    model = mixture(kind, output_router_logits=variant == "router loss")
    options = {"sequence_parallel": sequence_parallel, "compile": True, "recompute": variant == "recompute"}
    if variant == "apart":
        options["tp_plan"] = default_plan(model, 2, sequence_parallel=sequence_parallel)
    with compiled_with(backend) as graphs:
        check_parity(model, data=[text()], **options)
        assert variant == "router loss" or graphs()[0]


@EACH
@pytest.mark.parametrize(
    ("sequence_parallel", "variant"), [(True, "recompute"), (False, ""), (False, "apart"), (True, "router loss")]
)
@pytest.mark.tiers(thorough="True-recompute-qwen2_moe")
def test_compile(ranks, kind, sequence_parallel, variant):
    ranks.run(2, compiled, kind, sequence_parallel, variant)


@pytest.mark.slow
@BOTH
def test_inductor(ranks, sequence_parallel):
    ranks.run(2, compiled, "deepseek_v3", sequence_parallel, "", "inductor")


def adapted(kind, **options):
    import peft

    model = mixture(kind)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and "layers" in name]
    weights = [name for name, param in model.named_parameters() if param.ndim == 3]
    config = peft.LoraConfig(r=3, target_modules=layers, target_parameters=weights, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def with_lora(kind):
    for sequence_parallel in (False, True):
        model = adapted(kind)
        assert any("experts.lora_A" in name for name, _ in model.named_parameters())
        plan = check_parity(model, sequence_parallel=sequence_parallel).tensor_parallel.plan
        assert plan.experts and all(experts.output == PARTIAL for experts in plan.experts)


@EACH
@pytest.mark.tiers(quick="qwen3_moe")
def test_lora(ranks, kind):
    pytest.importorskip("peft")
    ranks.run(2, with_lora, kind)


def with_dropout(kind, sequence_parallel):
    import peft

    model = mixture(kind, attention_dropout=0.3)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and "layers" in name]
    config, results = peft.LoraConfig(r=3, target_modules=layers, lora_dropout=0.3, init_lora_weights=False), []
    model = peft.get_peft_model(model, config)
    for recompute in (False, True):
        engine = start(copy.deepcopy(model), 2, sequence_parallel, recompute=recompute)
        torch.manual_seed(dist.get_rank())
        engine.forward_backward(own_loss, [text()])
        results.append(engine.full_gradients())
    assert_gradients_equal(*results)
    return engine.model(**text()).logits.detach()


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3"])
@BOTH
@pytest.mark.tiers(quick="False-qwen2_moe", thorough=0)
def test_dropout_leaves_the_ranks_alike(ranks, kind, sequence_parallel):
    pytest.importorskip("peft")
    assert torch.equal(*ranks.run(2, with_dropout, kind, sequence_parallel))


def verified(kind, dtype):
    layout = gradloom.Layout(tp=2, sequence_parallel=True)
    # In bf16, rounding can turn a near tie between experts, so there every token takes them all.
    model = mixture(kind, num_experts_per_tok=4 if dtype == torch.bfloat16 else 2)
    report = gradloom.verify(model, own_loss, batches(), layout, dtype=dtype)
    assert report.ok, report


@EACH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.tiers(quick="torch.bfloat16-qwen3_moe", thorough=0)
def test_verify(ranks, kind, dtype):
    ranks.run(2, verified, kind, dtype)


def with_mtp(sequence_parallel):
    model = mixture("deepseek_v3")
    shake(gradloom.add_mtp(model, 1))
    engine = check_parity(model, gradloom.causal_lm_loss, None, mtp_loss, sequence_parallel=sequence_parallel)
    assert any(experts.name.startswith("mtp.") for experts in engine.tensor_parallel.plan.experts)


@BOTH
@pytest.mark.tiers(quick=1)
def test_mtp_blocks_are_cut_too(ranks, sequence_parallel):
    ranks.run(2, with_mtp, sequence_parallel)


def captured(kind, folder, sequence_parallel, fused):
    model = mixture(kind)
    plan = None if fused else default_plan(model, 2, sequence_parallel=sequence_parallel)
    engine = start(model, 2, sequence_parallel, tp_plan=plan)
    assert {experts.output == PARTIAL for experts in engine.tensor_parallel.plan.experts} == {fused}
    with gradloom.capture(engine, folder):
        engine.forward_backward(own_loss, share(engine, batches()))


@EACH
@BOTH
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.tiers(
    quick="True-False-mixtral",
    thorough=["False-False-qwen2_moe", "False-True-gpt_oss", "False-True-deepseek_v3", "True-True-qwen3_moe"],
)
def test_capture_merges_every_activation_gradient(ranks, tmp_path, kind, sequence_parallel, fused):
    model = mixture(kind)
    with gradloom.capture(model, tmp_path / "plain"):
        total = sum(batch["input_ids"][:, 1:].numel() for batch in batches())
        for batch in batches():
            (own_loss(model, batch)[0] / total).backward()
    ranks.run(2, captured, kind, tmp_path / "ours", sequence_parallel, fused)
    ours, plain = (gradloom.load_gradients(tmp_path / name) for name in ("ours", "plain"))
    assert set(ours.dgrads) == set(plain.dgrads)
    found = gradloom.diff(tmp_path / "ours", tmp_path / "plain")
    assert found.ok, found


def train_and_save(kind, folder):
    model = mixture(kind)
    engine = start(model, 2, True)
    optimizer = engine.optimizer(torch.optim.AdamW, lr=1e-2)
    engine.forward_backward(own_loss, [text()])
    optimizer.step()
    engine.save(folder / "checkpoint", optimizer=optimizer)
    engine.export(folder / "export")
    return engine.full_state_dict(), model(**text()).logits.detach()


def load(kind, folder):
    engine = gradloom.parallelize(mixture(kind, seed=1))
    engine.load(folder / "checkpoint")
    return engine.full_state_dict()


@EACH
@pytest.mark.tiers(quick="qwen3_moe")
def test_checkpoints_and_exports_hold_whole_experts(ranks, tmp_path, kind):
    state, logits = ranks.run(2, train_and_save, kind, tmp_path)[0]
    torch.testing.assert_close(ranks.run(1, load, kind, tmp_path)[0], state, rtol=0, atol=0)
    exported = type(mixture(kind)).from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(exported(**text()).logits, logits)


def transfers(kind, sequence_parallel):
    engine = start(mixture(kind), 2, sequence_parallel)
    with recorded() as events:
        engine.forward_backward(own_loss, [text()])
    return Counter(event.kind for event in events if event.phase == "launch" and "layers.1.mlp" in event.tag)


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.tiers(quick=1)
def test_routed_and_shared_experts_share_their_transfers(ranks, kind):
    """The routing weights' gradient has a small all-reduce of its own."""
    assert ranks.run(2, transfers, kind, True)[0] == {"all_gather": 2, "reduce_scatter": 2, "all_reduce": 1}
    assert ranks.run(2, transfers, kind, False)[0] == {"all_reduce": 3}


def cut_and_summed(info, *args, **kwargs):
    """Spreads the experts' tokens, and has their gradients summed over the ranks, as another axis would."""
    plan = resolve(info, *args, **{**kwargs, "experts_by_token": True})
    inner = [param for experts in find_experts(info.model).values() for param in experts.parameters()]
    assert inner and plan.slicings.keys().isdisjoint(inner)
    plan.slicings.update({param: Slicing.replicated(param.shape, plan.tp, partial=True) for param in inner})
    return plan


def spread(kind, tp, variant):
    for sequence_parallel in (False, True):
        model, seen = adapted(kind) if variant == "lora" else mixture(kind), []
        model.set_experts_implementation("eager")
        plain = copy.deepcopy(model)
        plan = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
        experts = list(find_experts(model).values())[-1]
        experts.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(len(args[0])))
        experts.forward = partial(counting, experts.forward, seen)
        options = {"tp_plan": plan} if variant == "attention only" else {"recompute": variant == "recompute"}
        with patch.object(apply, "resolve", cut_and_summed), hostile():
            engine = start(model, tp, sequence_parallel, **options)
            for length in (7, 2):
                seen.clear()
                check_step(engine, plain, data=[text(rows=1, length=length)])
                model.zero_grad()
                mine = len(range(length)[dist.get_rank() * -(-length // tp) :][: -(-length // tp)])
                assert seen[:2] == [length, mine]


def counting(forward, seen, hidden, *rest):
    seen.append(len(hidden))
    return forward(hidden, *rest)


@pytest.mark.parametrize(
    ("kind", "tp", "variant"),
    [
        ("qwen3_moe", 4, "recompute"),
        ("gpt_oss", 2, ""),
        ("deepseek_v3", 4, ""),
        ("qwen2_moe", 2, "lora"),
        ("mixtral", 4, "attention only"),
    ],
)
@pytest.mark.tiers(quick="gpt_oss-2-")
def test_experts_by_token_get_each_token_once(ranks, kind, tp, variant):
    """With two tokens, two of four ranks have none."""
    ranks.run(tp, spread, kind, tp, variant)


def with_ep(kind, sequence_parallel, ep):
    model = mixture(kind)
    plain, layout = copy.deepcopy(model), gradloom.Layout(tp=2, ep=ep, sequence_parallel=sequence_parallel)
    engine = gradloom.parallelize(model, layout, recompute=sequence_parallel, timeout=120)
    for length in (7, 2):
        check_step(engine, plain, data=[text(seed, 1, length) for seed in range(engine.data_size)])
        model.zero_grad()


@EACH
@BOTH
@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.tiers(quick="4-True-deepseek_v3", thorough="2-False-mixtral")
def test_with_expert_parallelism(ranks, kind, sequence_parallel, ep):
    ranks.run(4, with_ep, kind, sequence_parallel, ep)


def test_experts_that_a_cut_would_change_stay_whole():
    def cut(model):
        return model.model.layers[0].mlp.experts.down_proj in slicings(model, 2, plan={"experts": "moe_tp_experts"})

    assert cut(mixture("mixtral"))
    normed = mixture("mixtral")
    for experts in find_experts(normed).values():
        experts.act_fn = nn.Softmax(-1)
    assert not cut(normed)
    interleaved = mixture("mixtral")
    interleaved.model.layers[0].mlp.experts.is_concatenated = False
    assert not cut(interleaved)


def by_keyword(sequence_parallel):
    def forward(self, x):
        flat = x.flatten(0, 1)
        _, weights, index = self.gate(flat)
        return self.experts(top_k_weights=weights, hidden_states=flat, top_k_index=index).view(x.shape) + x

    model = mixture("mixtral")
    for block in model.model.layers:
        block.mlp.__class__ = type("Residual", (type(block.mlp),), {"forward": forward})
    engine = check_parity(
        model, sequence_parallel=sequence_parallel, tp_plan={"experts": "moe_tp_experts", "self_attn": "replicate"}
    )
    assert len(engine.tensor_parallel.plan.experts) == 2


@BOTH
@pytest.mark.tiers(quick="True")
def test_a_plan_that_names_only_the_experts(ranks, sequence_parallel):
    ranks.run(2, by_keyword, sequence_parallel)


def jittering(sequence_parallel):
    """The noise is drawn in place, and must be the same on all ranks."""
    engine = start(mixture("mixtral", router_jitter_noise=0.5), 2, sequence_parallel)
    torch.manual_seed(dist.get_rank())
    engine.forward_backward(own_loss, [text()])
    return [entry.grad for entry in engine.entries if entry.spec.name.endswith("gate.weight")]


@BOTH
@pytest.mark.tiers(quick="True")
def test_router_noise(ranks, sequence_parallel):
    torch.testing.assert_close(*ranks.run(2, jittering, sequence_parallel), rtol=0, atol=0)


def misused():
    model, kept = mixture("gpt_oss"), []
    engine, block = start(model, 2, True), model.model.layers[0]
    block.mlp.experts.register_forward_hook(lambda *call: kept.append(call[-1]))
    for penalty, message in [
        (lambda: block.mlp.experts.down_proj.norm(), "experts.down_proj' is used outside its own layer"),
        (lambda: block.self_attn.sinks.norm(), "sinks' is used outside its attention"),
        (lambda: kept[-1].norm(), "experts' is partial"),
    ]:
        with pytest.raises(GradloomError, match=message):
            engine.forward_backward(lambda m, batch, penalty=penalty: own_loss(m, batch)[0] + penalty(), [text()])
        model.zero_grad()


def test_a_loss_on_a_ranks_own_part_is_refused(ranks):
    ranks.run(2, misused)
