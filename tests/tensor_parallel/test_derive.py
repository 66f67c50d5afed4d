"""Plans that are derived from a model's structure, and the probe that must prove them."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

from gradloom import RankError, UsageError
from gradloom.model.info import ModelInfo
from gradloom.model.probe_model import Sizes, build_probe_model
from gradloom.planner.tp_traffic import block_traffic
from gradloom.tensor_parallel.placements import REPLICATE
from gradloom.tensor_parallel.plan import default_plan, resolve, slicings
from gradloom.tensor_parallel.styles import read_styles
from gradloom.tensor_parallel.trial import Trial
from gradloom.testing import recorded
from tests.checkpoint.architectures import tiny_model
from tests.tensor_parallel.common import MLP_PLAN, Net, build, check_parity, start
from tests.tensor_parallel.test_architectures import expected_verdict, verdict
from tests.tiny import own_loss, text


@pytest.mark.parametrize("kind", ["opt", "bert", "bloom", "llama4_text", "qwen3_next", "axk1"])
@pytest.mark.tiers(quick="bert")
def test_equals_plain(ranks, kind):
    """An MLP in the block itself, a residual inside attention, ALiBi, dense experts, linear attention, and a norm
    behind the experts."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this version of transformers")
    assert ranks.run(2, verdict, kind, True)[0] == expected_verdict(kind, True)


def styles_of(model, block, tp=2):
    found = default_plan(model, tp, sequence_parallel=True)
    return {name.removeprefix(block + "."): style for name, style in found.items() if name.startswith(block + ".")}


def test_the_probe_tells_how_a_fused_weight_is_stored():
    assert styles_of(tiny_model("persimmon"), "model.layers.0")["self_attn.query_key_value"] == "interleaved_colwise"
    assert styles_of(tiny_model("openai-gpt"), "transformer.h.0")["attn.c_attn"] == "packed_colwise"


def test_a_plan_is_proven_for_the_number_of_ranks_that_use_it():
    """CodeGen stores q, k and v in four groups of heads."""
    model = tiny_model("codegen", n_head=16, n_embd=64, rotary_dim=2)
    if not hasattr(model.transformer.h[0].attn, "mp_num"):
        pytest.skip("in this version of transformers, its heads can't be cut at all")
    assert styles_of(model, "transformer.h.0", 4)["attn.out_proj"] == "rowwise"
    assert styles_of(model, "transformer.h.0", 8)["attn.out_proj"] == "rowwise_split_input"


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({}, None),
        ({"gate_up_proj": "interleaved_colwise"}, "differs"),
        ({"qkv_proj": "interleaved_colwise"}, "Error"),
        ({"input_layernorm": "replicate"}, None),
    ],
)
def test_a_trial_finds_a_wrong_plan(changes, failure):
    twin = build_probe_model(build("phi3"), None, Sizes(heads=4, kv_heads=2))
    plan = {"qkv_proj": "packed_colwise", "o_proj": "rowwise", "gate_up_proj": "packed_colwise", "down_proj": "rowwise"}
    found = Trial(twin, 2, False).failure(read_styles(twin, plan | changes), True)
    assert found is None if failure is None else failure in found


def test_a_large_model_is_planned_on_the_meta_device_and_left_alone():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV3Config(num_hidden_layers=6))
        state = torch.get_rng_state()
        found = slicings(model, 8, 7, sequence_parallel=True)
    assert torch.equal(state, torch.get_rng_state())
    assert not any("forward" in vars(module) for module in model.modules())
    block = model.model.layers[5]
    shapes = {name: found[p].local_shape(tuple(p.shape)) for name, p in block.named_parameters() if p in found}
    assert shapes["mlp.experts.gate_up_proj"] == (256, 512, 7168)
    assert shapes["self_attn.q_b_proj.weight"] == (16 * 192, 1536)
    assert "mlp.gate.weight" not in shapes


class Cumulative(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(1)


def changed():
    model = build("stablelm")
    model.model.layers[1].mlp.up_proj.__class__ = Cumulative
    plan = check_parity(model, sequence_parallel=True).tensor_parallel.plan
    return [plan.parameters[block.mlp.down_proj.weight] == REPLICATE for block in model.model.layers]


def test_a_part_that_the_miniature_lacks_stays_whole(ranks):
    assert ranks.run(2, changed)[0] == [False, True]


def test_a_model_of_which_nothing_can_be_cut_is_refused():
    with pytest.raises(UsageError, match=r"MambaForCausalLM has no tensor-parallel plan of its own.*tp=1"):
        slicings(tiny_model("mamba"), 2)


def test_sizes_that_only_the_models_own_plan_fits():
    """gpt-oss's own cuts no more than the vocabulary."""
    model = build("gpt_oss")
    own = {"embed_tokens": "embedding_rowwise"}
    model.config.base_model_tp_plan = own
    assert set(slicings(model, 3)) == {model.model.embed_tokens.weight, model.lm_head.weight}
    with pytest.raises(UsageError, match=r"Sizes that can: 1, 2, 4\."):
        slicings(build("stablelm"), 3)


def test_transformers_own_plan_for_latent_attention_and_experts():
    model = build("deepseek_v3")
    plan = {
        "q_b_proj": "colwise",
        "kv_a_proj_with_mqa": "mla_kv_a_proj",
        "kv_b_proj": "colwise",
        "o_proj": "rowwise",
        "self_attn": "local_params",
        "experts.gate_up_proj": "packed_colwise",
        "experts.down_proj": "rowwise",
        "mlp.experts": "moe_tp_experts",
    }
    found, derived = slicings(model, 2, plan=plan), slicings(model, 2)
    block = model.model.layers[1]
    params = [*block.self_attn.parameters(), *block.mlp.experts.parameters()]
    assert [found[param] for param in params] == [derived[param] for param in params]


def warnings_of(kind):
    with warnings.catch_warnings(record=True, action="always") as caught:
        start(tiny_model(kind), sequence_parallel=True)
    return " ".join(str(warning.message) for warning in caught)


def test_what_is_not_done_is_said(ranks):
    assert "sequence_parallel shards nothing, because transformer.h.0" in ranks.run(2, warnings_of, "openai-gpt")[0]
    assert "of the blocks' weights replicated" in ranks.run(2, warnings_of, "xlnet")[0]


def disagreeing():
    mine = {"blocks.0.mlp.up": "colwise", "blocks.0.mlp.down": "rowwise"} if torch.distributed.get_rank() else MLP_PLAN
    with pytest.raises(RankError, match="different tensor-parallel plans"):
        start(Net(), tp_plan=mine)


def test_ranks_must_have_one_plan(ranks):
    ranks.run(2, disagreeing)


def test_a_towers_width_does_not_set_the_decoders_traffic():
    config = transformers.Llama4Config(text_config={"num_hidden_layers": 2}, vision_config={"num_hidden_layers": 1})
    with torch.device("meta"):
        model = transformers.Llama4ForConditionalGeneration(config)
    forward, _ = block_traffic(resolve(ModelInfo.of(model), 2, 0, sequence_parallel=False, plan=None))
    assert forward.count(2 * config.text_config.hidden_size) == 4  # Each block's attention and experts.


def traffic(kind, sequence_parallel):
    model = tiny_model(kind)
    plan = resolve(ModelInfo.of(copy.deepcopy(model)), 2, 0, sequence_parallel=sequence_parallel, plan=None)
    forward, backward = block_traffic(plan)
    engine = start(model, sequence_parallel=sequence_parallel)
    with recorded() as events:
        engine.forward_backward(own_loss, [text(rows=2, length=8)])
    # A block's own transfers split and gather the sequence at the ends of the stack.
    inside = [e for e in events if e.phase == "launch" and e.tag.split()[0].count(".") > 2 and e.group == "tp"]
    features = [e.nbytes // (4 * 16) * (1 + (e.kind == "all_reduce")) for e in inside]
    # Without the routing weights.
    return sorted(width for width in features if width > 8), sorted(width for width in forward + backward if width > 8)


@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4_text", "qwen3_next"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.tiers(quick="False-llama4_text", thorough="True-qwen3_next")
def test_the_planner_is_told_each_transfer(ranks, kind, sequence_parallel):
    measured, told = ranks.run(2, traffic, kind, sequence_parallel)[0]
    assert measured == told
