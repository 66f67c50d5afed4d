"""The ways to fit in less memory keep the gradient: recompute_blocks, tiles and offload_weights."""

import copy
import warnings
from collections import Counter
from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.attention import function
from gradloom.model.info import ModelInfo
from gradloom.model.token_parts import token_parts
from gradloom.sharding import unit
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.engine import zoo
from tests.model import verdicts
from tests.optim.common import LAYOUTS, model_of
from tests.tiny import loss_by_document, own_loss, packed, text, tiny

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, offload")
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}


def with_lora(model, **settings):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def calls_of(modules):
    """Counts the runs of each module's class's forward, without a hook, which would turn tiles off."""
    calls = Counter()
    kind = type(modules[0])

    def forward(module, *args, inner=kind.forward, **kwargs):
        if module in modules:
            calls[modules.index(module)] += 1
        return inner(module, *args, **kwargs)

    return calls, patch.object(kind, "forward", forward)


def check_step(engine, plain):
    """Each rank has sequences of another length, and so another number of tiles."""
    data = [[text(rank, length=9 + 4 * rank), packed(rank)] for rank in range(engine.data_size)]
    engine.forward_backward(gradloom.causal_lm_loss, data[engine.data_rank])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_by_document, sum(data, []))[1])  # noqa: RUF017
    engine.zero_grad()


# recompute_blocks


def _some_blocks(layout, recompute):
    model = tiny(num_hidden_layers=6)
    plain = copy.deepcopy(model)
    calls, counting = calls_of([block.input_layernorm for block in model.model.layers])
    cuts = {"pp_cuts": [3]} if layout.pp > 1 else {}
    engine = gradloom.parallelize(model, layout, recompute=recompute, recompute_blocks=2, **cuts)
    check_step(engine, plain)
    with counting:
        engine.forward_backward(gradloom.causal_lm_loss, [text()])
    first = 3 * engine.mesh.stage
    assert [block for block, count in sorted(calls.items()) if count == 2] == [first, first + 1]


@pytest.mark.parametrize("recompute", [True, "selective", "offload"])
@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(pp=2)], ids=["zero3", "pp"])
@pytest.mark.tiers(quick=1, thorough=1)
def test_only_a_stages_first_blocks_are_recomputed(ranks, layout, recompute):
    ranks.run(2, _some_blocks, layout, recompute)


# Tiles


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen3", "self_attn.q_norm self_attn.k_norm mlp input_layernorm post_attention_layernorm"),
        ("gpt2", "ln_1 ln_2 mlp"),
        ("qwen2_moe", "mlp.experts mlp.shared_expert input_layernorm post_attention_layernorm"),
    ],
)
def test_the_parts_that_treat_each_token_by_itself(kind, expected):
    info = ModelInfo.of(with_lora(tiny(kind)) if kind == "qwen3" else tiny(kind))
    block = next(iter(info.blocks.values()))
    names = {module: name for name, module in block.named_modules()}
    assert {names[part.module] for part in token_parts(block, info.moe_layers, True)} == set(expected.split())


def test_a_part_that_mixes_tokens_or_is_the_users_own_is_not_tiled():
    class Own(nn.Sequential):
        pass

    def mlp(middle, kind=nn.Sequential):
        return kind(nn.Linear(4, 6), middle, nn.Linear(6, 4))

    block = nn.ModuleList([mlp(nn.GELU()), mlp(nn.Softmax(dim=-2)), mlp(nn.GELU(), Own), mlp(nn.GELU(), Own)])
    block[3].gradloom_tokenwise = True
    assert [part.module for part in token_parts(block, [], True)] == [block[0], block[3]]


def _tiles(kind, layout, lora, options):
    model = tiny(kind, **({"experts_implementation": "eager"} if "moe" in kind or kind == "gpt_oss" else {}))
    model = with_lora(model) if lora else model
    plain = copy.deepcopy(model)
    with hostile():
        engine = gradloom.parallelize(model, layout, **{"recompute": True, "tile_tokens": 5} | options)
        for _ in range(2):
            check_step(engine, plain)


TILED = {
    "llama": (1, "llama", Layout(), False, {"merge_gemms": True}),
    "lora-zero3": (2, "qwen3", Layout(zero=3), True, {"negotiate": False, "recompute": "offload"}),
    "gpt2-zero2": (2, "gpt2", Layout(zero=2), False, {}),
    "gemma2-cp": (2, "gemma2", Layout(cp=2), False, {"fuse_wgrad": False}),
    "experts": (2, "qwen2_moe", Layout(zero=3), False, {}),
    "gpt_oss": (1, "gpt_oss", Layout(), False, {}),
    "ep": (2, "qwen2_moe", Layout(ep=2), False, {}),
    "pp": (2, "phi3", Layout(pp=2), True, {"offload_weights": True}),
}


@pytest.mark.parametrize("name", TILED)
@pytest.mark.tiers(quick="lora-zero3", thorough=["llama", "experts"])
def test_tiles_keep_the_gradient(ranks, name):
    ranks.run(TILED[name][0], _tiles, *TILED[name][1:])


def fitting_verdict(kind):
    """Every third tensor is frozen, so that tiles meet both offloaded weights and trained ones."""
    with warnings.catch_warnings(action="ignore"):
        try:
            # In CPM-Ant, fp32's rounding alone exceeds the tolerance.
            model = verdicts.sweep_model(kind).to(torch.float64 if kind == "cpmant" else verdicts.dtype_of(kind))
            for param in list(model.parameters())[1::3]:
                param.requires_grad_(False)
            expected = plain_gradients(copy.deepcopy(model), _with_router_loss, verdicts.sweep_batches())
        except Exception:
            return "not built"
        engine = gradloom.parallelize(model, recompute="offload", tile_tokens=4, offload_weights=True)
        loss = engine.forward_backward(_with_router_loss, verdicts.sweep_batches()).loss
        verdict = verdicts.compare((loss, engine.full_gradients()), expected)
        engine.close()
    return verdict


def _with_router_loss(model, batch):
    result = model(**batch, use_cache=False)
    loss = F.cross_entropy(result.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
    routers = getattr(result, "aux_loss", None)
    return loss + routers if isinstance(routers, torch.Tensor) else loss


@pytest.mark.slow
@verdicts.each_share
def test_tiles_and_offloaded_weights_in_every_architecture(share):
    verdicts.check_verdicts(fitting_verdict, {"not built": verdicts.NOT_BUILT}, share)


@pytest.mark.slow
def test_all_the_ways_together_on_pretrained_weights():
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M").float().train())
    plain = copy.deepcopy(model)
    options = {"recompute": "offload", "recompute_blocks": 20, "tile_tokens": 100, "offload_weights": True}
    engine = gradloom.parallelize(model, **options)
    batch = text(rows=1, length=256)
    engine.forward_backward(gradloom.causal_lm_loss, [batch])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, [batch])[1], rtol=1e-3)


def test_an_mlp_sees_only_tiles_and_runs_twice():
    model = tiny()
    engine = gradloom.parallelize(model, recompute=True, tile_tokens=6)
    shapes = []
    activation = type(model.model.layers[0].mlp.act_fn)
    with patch.object(activation, "forward", lambda _, x: shapes.append(x.shape) or nn.functional.silu(x)):
        engine.forward_backward(gradloom.causal_lm_loss, [text()])
    # A probe model, which is narrower, runs too.
    assert [shape for shape in shapes if shape[-1] == 24] == [(1, 6, 24)] * 3 * 2 * 2


@pytest.mark.parametrize("whose", ["transformers'", "the user's"])
def test_tiles_with_a_checkpoint_inside_the_block(whose):
    model = tiny()
    plain = copy.deepcopy(model)
    if whose == "transformers'":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        block = model.model.layers[0]
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    check_step(gradloom.parallelize(model, recompute=True, tile_tokens=5), plain)


def test_tiles_sum_bf16_gradients_in_fp32():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))

        def forward(self, x):
            return self.mlp(x)

    model = nn.Sequential(Block(), Block())
    engine = gradloom.parallelize(model, dtype=torch.bfloat16, recompute=True, tile_tokens=1)
    engine.forward_backward(lambda model, x: (model(x).float() * x).sum(), [torch.tensor([[256.0], [1.0]])])
    assert engine.full_gradients()["1.mlp.1.bias"].item() == 257


def test_tiles_with_dropout_and_a_model_that_changes_before_backward():
    """The finite differences of `verify` show that backward draws forward's masks."""
    model = with_lora(tiny(), lora_dropout=0.3)
    assert gradloom.verify(model, gradloom.causal_lm_loss, [text()], recompute=True, tile_tokens=5).ok
    model = with_lora(tiny())
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, recompute=True, tile_tokens=5)
    loss, count, _ = gradloom.causal_lm_loss(model, text())
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.scaling = {"default": 0.0}
    engine.backward(loss, count=count, last=False, retain_graph=True)
    engine.backward(loss, count=count)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_by_document, [text()])[1])


def test_hooks_see_all_tokens_once():
    model = tiny()
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, recompute=True, tile_tokens=5)
    for layers in (model.model.layers, plain.model.layers):
        layers[0].mlp.up_proj.register_forward_hook(lambda _, __, y: y - y.mean(1, keepdim=True))
        layers[1].mlp.up_proj.weight.register_hook(lambda grad: grad / grad.norm())
    engine.forward_backward(own_loss, [text()])
    expected = plain_gradients(plain, own_loss, [text()])[1]
    assert_gradients_equal(engine.full_gradients(), expected)
    engine.zero_grad()
    loss = gradloom.causal_lm_loss(model, text())[0]
    model.model.layers[1].input_layernorm.weight.register_hook(lambda grad: grad)
    with pytest.raises(GradloomError, match="got a hook after a forward that ran in tiles"):
        engine.backward(loss)


def test_a_capture_changes_no_bit_and_leaves_out_what_is_inside_tiles(tmp_path):
    engine = gradloom.parallelize(tiny(), recompute=True, tile_tokens=5)
    engine.forward_backward(gradloom.causal_lm_loss, [text()])
    unseen = engine.full_gradients()
    engine.zero_grad()
    with gradloom.capture(engine, tmp_path / "tiled", dgrads=True, activations=True):
        engine.forward_backward(gradloom.causal_lm_loss, [text()])
    torch.testing.assert_close(engine.full_gradients(), unseen, rtol=0, atol=0)
    whole = gradloom.parallelize(tiny())
    with gradloom.capture(whole, tmp_path / "whole", dgrads=True, activations=True):
        whole.forward_backward(gradloom.causal_lm_loss, [text()])
    assert gradloom.diff(tmp_path / "tiled", tmp_path / "whole").ok


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_attentions_backward_in_tiles_of_heads(kind):
    model = tiny(kind, attention="eager" if kind == "gpt_oss" else None, **HEADS)
    plain = copy.deepcopy(model)
    batch = text() | {"position_ids": torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4]).expand(2, 9)}
    gradloom.causal_lm_loss(plain, batch)[0].backward()
    with patch.object(function, "_TILE_BYTES", 1):
        gradloom.causal_lm_loss(model, batch)[0].backward()
    assert_gradients_equal(*({name: p.grad for name, p in each.named_parameters()} for each in (model, plain)))


# offload_weights


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def _same_bits(kind, layout, options, folder):
    """Each goes on from the other's checkpoint."""
    runs = {}
    with hostile():
        for name in ("on", "off"):
            model = model_of(kind)
            for key, param in model.named_parameters():
                param.requires_grad_("norm" in key or "ln_" in key or ".0.mlp" in key)
            engine = gradloom.parallelize(model, layout, deterministic=True, offload_weights=name == "on", **options)
            optimizer = engine.optimizer(torch.optim.AdamW, lr=0.01)
            runs[name] = engine, optimizer
            for step in range(3):
                engine.forward_backward(gradloom.causal_lm_loss, [text(step + engine.data_rank), text(7)])
                engine.step(optimizer)
                engine.zero_grad()
            engine.save(folder / name, optimizer, store_frozen=True)
        same(*(engine.full_state_dict() for engine, _ in runs.values()))
        on, off = (engine.memory() for engine, _ in runs.values())
        assert on["host"] > 0 and on["weights"] < off["weights"]
        losses = []
        for (engine, optimizer), name in zip(runs.values(), ("off", "on"), strict=True):
            engine.load(folder / name, optimizer)
            losses.append(
                engine.evaluate(gradloom.causal_lm_loss, [text(rank) for rank in range(engine.data_rank + 1)])
            )
            engine.check_replicas()
            engine.export(folder / f"model-{name}")
            engine.close()
    same(*(result.loss for result in losses))
    same(*(load_file(folder / f"model-{name}" / "model.safetensors") for name in runs))


OFFLOADED = [{}, {"dtype": torch.bfloat16, "quantize": "nf4", "recompute": "offload"}]


@pytest.mark.parametrize("options", OFFLOADED, ids=["fp32", "nf4"])
@pytest.mark.parametrize("name", ["one", "zero2", "zero3", "weight-shards", "tp", "cp", "ep", "pp"])
@pytest.mark.tiers(quick="one-nf4", thorough=["zero2-fp32", "zero3-fp32"])
def test_offloaded_weights_change_no_bit(ranks, tmp_path, name, options):
    size, kind, layout = LAYOUTS[name]
    ranks.run(size, _same_bits, kind, layout, options, tmp_path)


def test_offloaded_weights_go_back_only_if_they_may_have_changed():
    model = with_lora(tiny())
    engine = gradloom.parallelize(model, offload_weights=True, recompute=True)
    with patch.object(unit, "write_back", side_effect=AssertionError):
        engine.forward_backward(gradloom.causal_lm_loss, [text()])
    engine.zero_grad()
    name, weight = next((name, param) for name, param in model.named_parameters() if "up_proj.base" in name)
    before = engine.full_state_dict()[name]
    with engine.gathered():
        weight.data.mul_(2)
    mlp = model.base_model.model.model.layers[0].mlp
    mlp.register_forward_pre_hook(lambda *_: weight.data.mul_(3) is None or None)
    engine.evaluate(gradloom.causal_lm_loss, [text()])
    same(engine.full_state_dict()[name], 6 * before)


def _alone(layout):
    model = with_lora(tiny())
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, layout, offload_weights=True)
    if engine.rank == 0:
        with torch.no_grad():
            same(model(**text()).logits, plain(**text()).logits)
        same(dict(model.state_dict()), dict(plain.state_dict()))
    check_step(engine, plain)


def test_offloaded_weights_need_no_other_rank(ranks):
    ranks.run(2, _alone, Layout(zero=2))


def test_what_can_not_work_is_refused():
    for options, message in [
        ({"recompute_blocks": 1}, "recompute_blocks has no effect without recompute"),
        ({"recompute": True, "recompute_blocks": -1}, "a whole number that isn't negative"),
        ({"recompute": "selective", "tile_tokens": 4}, "tile_tokens needs recompute=True"),
        ({"recompute": True, "tile_tokens": 4, "fp8": True}, "tile_tokens does not work with"),
        ({"offload_weights": True, "cuda_graph": True}, "does not work with offload_weights"),
    ]:
        with pytest.raises(UsageError, match=message):
            gradloom.parallelize(zoo.build(), **options)
    with pytest.warns(UserWarning, match="no block has frozen weights"):
        gradloom.parallelize(zoo.build(), offload_weights=True)


# On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("options", OFFLOADED, ids=["fp32", "nf4"])
@pytest.mark.parametrize("name", ["one", "tp-zero3"])
@pytest.mark.tiers(thorough=["one-nf4", "tp-zero3-fp32"])
def test_offloaded_weights_on_a_gpu(gpu_ranks, tmp_path, name, options):
    size, kind, layout = LAYOUTS[name]
    gpu_ranks.run(size, _same_bits, kind, layout, options, tmp_path)


def _long_sequences(lora, packed):
    """bf16 at a length at which the real attention kernels run, beside the same step without tiles."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 4096}
    batch = text(rows=1, length=4096)
    if packed:
        batch["position_ids"] = torch.arange(4096)[None] % 1500
    gradients = []
    for tile_tokens, tile_bytes in ((0, 1 << 40), (1000, 1)):
        model = tiny(initializer_range=0.05, **sizes, **HEADS)
        options = {"recompute": "offload", "recompute_blocks": 1, "offload_weights": lora, "kernels": lora}
        with patch.object(function, "_TILE_BYTES", tile_bytes):
            engine = gradloom.parallelize(
                with_lora(model) if lora else model, dtype=torch.bfloat16, tile_tokens=tile_tokens, **options
            )
            engine.forward_backward(gradloom.causal_lm_loss, [batch])
        gradients.append(engine.full_gradients())
        engine.close()
    assert_gradients_equal(*gradients, rtol=2e-2, floor=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("lora", "packed"), [(True, False), (False, True)], ids=["lora", "packed"])
@pytest.mark.tiers(thorough=2)
def test_tiles_on_a_gpu(gpu_ranks, lora, packed):
    gpu_ranks.run(1, _long_sequences, lora, packed)
