"""Quantised weights in models that store them, or read them, in unusual ways."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaMLP

import gradloom
from gradloom.cli.main import main
from gradloom.core import torch_compat
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.loading import find_model
from gradloom.hf.lora import add_lora
from gradloom.model.experts import find_expert_stacks
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import tiny_model
from tests.loss.test_stored_mtp import write_checkpoint
from tests.quantization.common import RANK, batches, factors, gradients, lora_engine, plain_lora
from tests.quantization.sources import FORMATS, declare, load
from tests.recurrent.families import build
from tests.tiny import VOCABULARY, own_loss, tiny

pytestmark = pytest.mark.slow


def equals_plain_peft(model, layout, **options):
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, gradloom.Layout(**layout), quantize="nf4", device="cpu", **options)
    plain.load_state_dict(engine.full_state_dict())
    assert_gradients_equal(gradients(engine), plain_gradients(plain, own_loss, batches())[1], rtol=1e-4, floor=1e-6)
    return [entry.spec.name for entry in engine.entries if entry.spec.packing]


def llama4_gradients(layout):
    torch.manual_seed(0)
    model = plain_lora(build("llama4", num_experts_per_tok=2, num_hidden_layers=2).eval())
    assert sum(".experts." in name for name in equals_plain_peft(model, layout)) == 4


@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2}, {"ep": 2}], ids=str)
def test_the_experts_of_llama_4(ranks, layout):
    ranks.run(2, llama4_gradients, layout)


STACKS = {"jetmoe": 4, "dbrx": 3, "inkling_text": 3}


def stacks_gradients(kind, layout, options):
    torch.manual_seed(0)
    model = plain_lora(tiny_model(kind)).eval()
    stacks = find_expert_stacks(model)
    assert stacks and len(stacks) % STACKS[kind] == 0
    assert all(stack.adapters for stack in stacks) == (kind != "dbrx")
    equals_plain_peft(model.train() if options else model, layout, **options)
    assert all(stack.param.dtype == torch.uint8 for stack in stacks)


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        *((kind, layout, {}) for kind in STACKS for layout in ({"zero": 3}, {"pp": 2})),
        *((kind, {"tp": 2}, {}) for kind in ("dbrx", "inkling_text")),
        ("inkling_text", {"ep": 2}, {}),
        ("dbrx", {"cp": 2}, {}),
        ("jetmoe", {"zero": 3}, {"recompute": "selective"}),
        ("inkling_text", {"zero": 3}, {"recompute": True, "compile": True}),
    ],
    ids=str,
)
def test_experts_that_run_their_own_code(ranks, kind, layout, options):
    ranks.run(2, stacks_gradients, kind, layout, options)


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("kind", ["jetmoe", "dbrx"])
def test_those_make_no_tensor_of_a_stacks_size(kind, quantize):
    model = plain_lora(tiny_model(kind)).eval()
    shapes = {stack.param.shape for stack in find_expert_stacks(model)}
    engine = gradloom.parallelize(model, quantize=quantize, device="cpu")

    def check(op, args, kwargs):
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not op.is_view and result.is_floating_point():
            assert result.shape not in shapes, op
        return result

    gradients(engine)
    with torch_compat.dispatch_mode(check):
        gradients(engine)


@pytest.mark.parametrize("kind", STACKS)
def test_peft_and_transformers_load_their_exports(tmp_path, kind):
    base = tiny_model(kind).eval()
    base.save_pretrained(tmp_path / "source")
    engine = lora_engine(tmp_path / "source")
    ids = batches()[0]["input_ids"]
    expected = engine.model.eval()(ids).logits
    engine.export(tmp_path / "adapter", lora="adapter")
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits, expected)
    engine = lora_engine(tmp_path / "source", quantize="nf4")
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "merged")
    torch.testing.assert_close(load(tmp_path / "merged")(ids).logits, engine.model.eval()(ids).logits)


def test_the_user_is_told_of_those_that_peft_cannot_adapt(tmp_path):
    for kind in ("jetmoe", "dbrx"):
        tiny_model(kind).save_pretrained(tmp_path / kind)
        notes = assemble(find_model(str(tmp_path / kind)), lora=Lora(rank=RANK))[1].notes
        assert any("experts get no adapters" in note for note in notes) == (kind == "dbrx")
    config = peft.LoraConfig(r=RANK, target_modules=[], target_parameters=["mlp.w1"])
    with pytest.raises(AttributeError, match="ParamWrapper"):
        peft.get_peft_model(tiny_model("dbrx"), config)(batches()[0]["input_ids"])


def test_a_plan_follows_their_adapters(tmp_path):
    tiny_model("inkling_text").save_pretrained(tmp_path)
    assert main(f"plan --model {tmp_path} --gpus 1 --seq-len 16 --lora-rank 4 --quantize nf4".split()) == 0


class FusedLinear(torch.autograd.Function):
    """Mamba's fused kernel takes the weight of `out_proj` like this."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, dy):
        return dy @ ctx.saved_tensors[0], None


class FusedMLP(LlamaMLP):
    def forward(self, x):
        return FusedLinear.apply(self.act_fn(self.gate_proj(x)) * self.up_proj(x), self.down_proj.weight)


def fused_gradients(layout, recompute):
    model = tiny(num_hidden_layers=5)
    for layer in model.model.layers:
        layer.mlp.__class__ = FusedMLP
    model = add_lora(model, base="base", rank=RANK, alpha=1.0, dropout=0.0, targets=["up_proj"])
    model.load_state_dict(factors(model), strict=False)
    equals_plain_peft(model, layout, recompute=recompute)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("layout", [{"zero": 1}, {"zero": 3}], ids=str)
def test_a_custom_function_that_saves_a_packed_weight(ranks, layout, recompute):
    ranks.run(2, fused_gradients, layout, recompute)


def head_gradients(folder, lora, layout):
    def with_head(model):
        gradloom.load_mtp(model, weights=folder)

    model, stored = assemble(find_model(str(folder)), lora=lora, extend=with_head)
    weights = stored.tensors | factors(model)
    engine = gradloom.parallelize(model, gradloom.Layout(**layout), weights=weights, device="cpu")
    result = gradients(engine)
    engine.save(folder.with_suffix(".checkpoint"))
    engine.export(folder.with_suffix(".out"), dtype=torch.float32)
    return result


@pytest.mark.parametrize("lora", [None, Lora(rank=RANK)], ids=["full", "lora"])
def test_an_mtp_head_that_is_stored_in_fp8(ranks, tmp_path, lora):
    source, decoded = tmp_path / "source", tmp_path / "decoded"
    write_checkpoint("deepseek", decoded)
    plain = {name: value.clone() for name, value in write_checkpoint("deepseek", source).items()}
    stored = dict(plain)
    for name in [name for name in plain if "_proj" in name and "eh_proj" not in name]:
        parts, values = FORMATS["block-fp8"](plain[name])
        plain[name] = values.contiguous()
        stored |= {name.removesuffix("weight") + leaf: part.contiguous() for leaf, part in parts.items()}
    for folder, tensors in ((source, stored), (decoded, plain)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    declare(source, quant_method="fp8", weight_block_size=[128, 128])
    ours = ranks.run(2, head_gradients, source, lora, {"ep": 2})[0]
    assert any(".mtp." in f".{name}" for name in ours)
    assert_gradients_equal(ours, head_gradients(decoded, lora, {}))
    exports = [load_file(folder.with_suffix(".out") / "model.safetensors") for folder in (source, decoded)]
    torch.testing.assert_close(*exports)


def source_gradients(folder, layout):
    engine = lora_engine(folder, layout)
    return gradients(engine), sum(".experts." in entry.spec.name for entry in engine.entries if entry.spec.packing)


@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2}, {"ep": 2}], ids=str)
def test_fp8_experts_that_are_stored_transposed(ranks, tmp_path, layout):
    """Qwen3-VL stores [experts, inputs, outputs], so the blocks of its codes run along the model's outputs."""
    text = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 160, "initializer_range": 0.1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    plain = dict(model.state_dict())
    stored = dict(plain)
    for name in [name for name in plain if ".experts." in name]:
        parts, values = zip(*(FORMATS["block-fp8"](expert.mT) for expert in plain[name]), strict=True)
        plain[name] = torch.stack(values).mT.contiguous()
        stored |= {name + key.removeprefix("weight"): torch.stack([part[key] for part in parts]) for key in parts[0]}
    for folder, tensors in ((tmp_path / "source", stored), (tmp_path / "decoded", plain)):
        config.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    declare(tmp_path / "source", quant_method="fp8", weight_block_size=[128, 128])
    ours, packed = ranks.run(2, source_gradients, tmp_path / "source", layout)[0]
    assert packed == 4
    model.load_state_dict(plain)
    assert_gradients_equal(ours, plain_gradients(plain_lora(model), own_loss, batches())[1], rtol=1e-4, floor=1e-6)


def test_llama_4_as_compressed_tensors_stores_it(ranks, tmp_path):
    source = tmp_path / "source"
    model = build("llama4", num_experts_per_tok=2, num_hidden_layers=2).float()
    model.save_pretrained(source)
    stored = {name: value.clone() for name, value in model.state_dict().items()}
    for name, weight in model.state_dict().items():
        if ".experts." in name:
            del stored[name]
            prefix, _, leaf = name.rpartition(".")
            kinds = leaf.split("_")[:-1]
            for number, expert in enumerate(weight):
                for kind, part in zip(kinds, expert.chunk(len(kinds), 1), strict=True):
                    parts, values = FORMATS["row-fp8"](part.T.contiguous())
                    part.copy_(values.T)
                    stored |= {f"{prefix}.{number}.{kind}_proj.{key}": value for key, value in parts.items()}
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    plain = plain_lora(model)
    expected = plain_gradients(plain, own_loss, batches())[1]
    for layout in ({"tp": 2}, {"ep": 2}):
        ours, packed = ranks.run(2, source_gradients, source, layout)[0]
        assert packed == 4
        assert_gradients_equal(ours, expected, rtol=1e-4, floor=1e-6)
    lora_engine(source).save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "out", dtype=torch.float32)
    ids = batches()[0]["input_ids"]
    torch.testing.assert_close(load(tmp_path / "out")(ids).logits, plain(ids).logits, atol=1e-4, rtol=1e-4)
