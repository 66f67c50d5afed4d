"""What `inspect` says of a model, and a user's corrections to it."""

import copy

import pytest
import torch
from torch import nn

import gradloom
from gradloom import UsageError
from gradloom.cli.main import main
from gradloom.model import probe_model
from gradloom.model.call_order import SharedFirst, SharedLast, Side, shared_experts_order
from gradloom.model.info import ModelInfo
from tests.checkpoint.architectures import tiny_model
from tests.pipeline.common import Block, Stack, check_parity, rows, squares
from tests.tiny import tiny


def _refused(report):
    return {name for name, reason in report.refusals.items() if reason is not None}


def _sides(model):
    return {part.name: part.sides for part in ModelInfo.of(model).call_order}


def test_a_moe_model_with_adapters_on_the_meta_device():
    import peft

    model = peft.get_peft_model(tiny("qwen2_moe"), peft.LoraConfig(target_modules=["q_proj"])).to("meta")
    report = gradloom.inspect(model)
    info, layers = report.info, model.base_model.model.model.layers
    assert _refused(report) == set()
    assert list(info.blocks.values()) == list(layers)
    assert info.attention == (4, 2)
    assert list(info.adapters.values()) == [layer.self_attn.q_proj for layer in layers]
    found = [(moe.experts, moe.router, moe.shared, moe.count, moe.top_k) for moe in info.moe_layers]
    assert found == [(layer.mlp.experts, layer.mlp.gate, layer.mlp.shared_expert, 4, 2) for layer in layers]
    assert "2 x base_model.model.model.layers.*.mlp.experts; 4 experts, top 2" in str(report)


def test_a_model_that_is_not_of_transformers():
    report = gradloom.inspect(Stack())
    assert _refused(report) == {"packing", "skipping", "tp", "cp", "ep"}
    assert "4 x blocks.* (Block)" in str(report)
    assert _sides(Stack()) == {"stem": {Side.BEFORE}, "head": {Side.AFTER}}


def test_towers():
    info = ModelInfo.of(tiny_model("llava", "AutoModelForImageTextToText"))
    assert info.towers == ["model.vision_tower", "model.multi_modal_projector"]
    assert all(name.startswith("model.language_model.layers.") for name in info.layers)


def test_the_command_needs_only_a_config(tmp_path, capsys):
    tiny().config.save_pretrained(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    verdicts = dict(
        line.split()[:2] for line in capsys.readouterr().out.split("\n\n")[-1].splitlines() if line[0] != " "
    )
    assert verdicts == dict.fromkeys(("packing", "skipping", "tp", "cp", "pp"), "works") | {"ep": "no:"}
    assert main(["inspect", str(tmp_path / "missing.json")]) == 2


def _adapt(model, x):
    return model.adapter(x)


def test_a_traced_forward_shows_a_use_that_the_source_hides():
    class Adapted(type(tiny())):
        def __init__(self, config):
            super().__init__(config)
            self.adapter = nn.Linear(config.vocab_size, config.vocab_size)

        def forward(self, input_ids, **kwargs):
            return _adapt(self, self.lm_head(self.model(input_ids)[0]))

    assert _sides(Adapted(tiny().config))["adapter"] == {Side.AFTER}


def test_when_shared_experts_run():
    orders = [shared_experts_order(ModelInfo.of(tiny(kind)).moe_layers[-1]) for kind in ("qwen2_moe", "deepseek_v3")]
    assert orders == [SharedFirst(index_at=2, weights_at=1), SharedLast("block")]


def test_data_parallelism_builds_no_probe_model(monkeypatch):
    shrunk = []
    monkeypatch.setattr(probe_model, "_shrunk", lambda *args: shrunk.append(args))
    gradloom.parallelize(tiny("qwen2_moe", intermediate_size=25), gradloom.Layout(zero=3)).close()
    assert not shrunk


class Unlisted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.lower, self.upper = nn.Linear(4, 6), Block(), Block()

    def forward(self, x):
        return self.upper(self.lower(self.stem(x)))


def _annotated_pipeline():
    model = Unlisted()
    assert "pp" in _refused(gradloom.inspect(model))
    gradloom.annotate(model, blocks=Block)
    assert "pp" not in _refused(gradloom.inspect(copy.deepcopy(model)))
    check_parity(model, "1f1b", (3,), squares, data=rows)


def test_corrected_blocks_can_be_pipelined(ranks):
    ranks.run(2, _annotated_pipeline)


def test_corrections_replace_what_would_be_found():
    model = tiny("qwen2_moe")
    gradloom.annotate(model, routers="*.shared_expert_gate", shared_experts=[])
    gradloom.annotate(model, towers="lm_head")
    info = ModelInfo.of(model)
    assert [layer.router for layer in info.moe_layers] == [x.mlp.shared_expert_gate for x in model.model.layers]
    assert [layer.shared for layer in info.moe_layers] == [None, None]
    assert info.towers == ["lm_head"]


@pytest.mark.parametrize(("blocks", "message"), [("nothing", "no such module"), (nn.Module, "holds another block")])
def test_bad_corrections(blocks, message):
    with pytest.raises(UsageError, match=message):
        gradloom.annotate(Stack(), blocks=blocks)


def test_tp_is_tried_with_a_size_that_fits_the_kv_heads():
    assert gradloom.inspect(tiny(num_attention_heads=6, num_key_value_heads=3, hidden_size=24)).refusals["tp"] is None
