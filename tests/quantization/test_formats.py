"""Each format decodes to its own library's bits, and what can't be read is refused by name."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.core.errors import UsageError
from gradloom.hf.assembly import assemble
from gradloom.hf.formats import declared_codec, find_quantised
from gradloom.hf.lazy import open_weights, read_full
from gradloom.hf.loading import find_model
from gradloom.hf.quantization.encode import nf4_codec, quantize_nf4
from gradloom.hf.source import source_of
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.quantization.common import batches, gradients
from tests.quantization.sources import FORMATS, bitsandbytes, declare, load, mxfp4_experts, store
from tests.tiny import own_loss

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"


def lazy_weight(stored, prefix="layer.", **config):
    (lazy,) = find_quantised(open_weights({prefix + key: value for key, value in stored.items()}), config)
    return lazy


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_has_the_bits_of_its_librarys_decoder(format):
    torch.manual_seed(0)
    stored, expected = FORMATS[format](torch.randn(144, 288) * torch.rand(144, 1).exp())
    lazy = lazy_weight(stored, **{"weight_block_size": [128, 128]} if format == "block-fp8" else {})
    assert torch.equal(read_full(lazy), expected.float())
    assert torch.equal(lazy[slice(7, 133), slice(120, 261)], expected[7:133, 120:261].float())


def read_with(stored, **config):
    return read_full(lazy_weight(stored, **config))


def test_the_size_of_a_tile_or_a_group_is_never_guessed():
    codes = torch.ones(192, 192).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale_inv": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}
    for size in (96, 128):
        values = read_with(stored, weight_block_size=[size, size])
        assert values[size - 1 : size + 1, size - 1 : size + 1].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(UsageError, match="size of a tile"):
        read_with(stored)
    ones = torch.full((8, 24), 0x99999999 - (1 << 32), dtype=torch.int32)
    stored = {
        "weight_packed": ones,
        "weight_shape": torch.tensor([8, 192]),
        "weight_scale": torch.tensor([[1.0, 2]] * 8),
    }
    scheme = {"num_bits": 4, "type": "int", "group_size": 128}
    assert read_with(stored, config_groups={"all": {"weights": scheme}})[0].tolist() == [1] * 128 + [2] * 64
    with pytest.raises(UsageError, match="weight_zero_point is missing"):
        read_with(stored, config_groups={"all": {"weights": scheme | {"symmetric": False}}})


def test_a_config_may_name_a_preset_or_have_no_groups():
    stored, expected = FORMATS["int4"](torch.randn(8, 64))
    assert torch.equal(read_with(stored, config_groups={"W4A16": ["Linear"]}), expected.float())
    by_row = {"config_groups": {"all": {"weights": {"num_bits": 4, "type": "int", "group_size": -1}}}}
    assert declared_codec(by_row, f"{UP}.weight", is_experts=False).group == 128


def test_mxfp4_experts_have_the_bits_of_transformers_decoder():
    stored, expected = mxfp4_experts(torch.empty(3, 160, 10))
    lazy = lazy_weight(stored, "experts.down_proj")
    assert torch.equal(read_full(lazy), expected.float())
    assert torch.equal(lazy[slice(1, 3), slice(30, 140), slice(2, 5)], expected[1:3, 30:140, 2:5].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_quantising_gives_the_codes_of_bitsandbytes(dtype):
    torch.manual_seed(0)
    weight = torch.randn(300, 576).to(dtype)
    weight[3, :64] = 0
    theirs = lazy_weight(bitsandbytes(weight)[0])
    ours = quantize_nf4(weight, theirs.packing().codec)
    # The codes of a group of zeros don't matter.
    same = ours == theirs.packed((slice(None),), CPU)
    assert same[:3].all() and same[4:].all() and same[3, 32:].all()
    assert nf4_codec(dtype).row_bytes(512) * 8 / 512 == {torch.float32: 4.5, torch.bfloat16: 4.25}[dtype]


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "tensor-fp8"), ("gpt_oss", "mxfp4"), ("deepseek_v3", "block-fp8"), ("qwen3_moe", "int4")],
)
@pytest.mark.tiers(quick=1, thorough=1)
def test_weights_that_train_are_decoded_and_exported_in_bf16(tmp_path, kind, format):
    source, decoded = store(tmp_path, kind, format)
    model, stored = assemble(find_model(str(source)))
    assert any("Weights that train are decoded" in note for note in stored.notes)
    engine = gradloom.parallelize(model, weights=stored.tensors, device="cpu")
    plain = load(decoded)
    assert_gradients_equal(gradients(engine), plain_gradients(plain, own_loss, batches())[1])
    engine.export(tmp_path / "out")
    exported = load(tmp_path / "out", dtype="auto")
    assert exported.dtype == torch.bfloat16 and not hasattr(exported.config, "quantization_config")
    torch.testing.assert_close(exported.bfloat16().state_dict(), plain.bfloat16().state_dict(), rtol=0, atol=0)


def changed(folder, format, change):
    source, _ = store(folder, "llama", format)
    stored = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    change(stored)
    save_file(stored, source / "model.safetensors")
    return source


def put(name, value):
    return lambda stored: stored.__setitem__(name, value)


FAULTS = {
    "no scale": ("block-fp8", lambda stored: stored.pop(f"{UP}.weight_scale_inv"), "up_proj.weight as float8"),
    "plain with a scale": ("block-fp8", put(f"{UP}.weight", torch.ones(160, 64)), "up_proj.weight_scale_inv"),
    "second scale": ("block-fp8", put(f"{UP}.pre_quant_scale", torch.ones(64)), "up_proj.pre_quant_scale"),
    "scale of a norm": ("block-fp8", put("model.norm.scales", torch.ones(1)), "norm.scales"),
    "misshapen scale": ("block-fp8", put(f"{UP}.weight_scale_inv", torch.ones(7, 3)), "in no known way"),
    "reordered groups": ("int4", put(f"{UP}.weight_g_idx", torch.ones(64, dtype=torch.int32)), "weight_g_idx"),
    "int8": ("int4", put(f"{UP}.weight_packed", torch.ones(160, 16, dtype=torch.int32)), "is quantised: it holds"),
    "no global scale": ("nvfp4", lambda stored: stored.pop(f"{UP}.weight_global_scale"), "is quantised: it holds"),
    "global scale of open meaning": (
        "modelopt-nvfp4",
        lambda stored: stored.update({f"{UP}.weight_global_scale": stored.pop(f"{UP}.weight_scale_2")}),
        "is quantised: it holds",
    ),
    "another table": ("nf4", put(f"{UP}.weight.quant_map", torch.ones(16)), "is quantised: it holds"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.tiers(quick=3)
def test_a_scale_that_is_missing_or_unused_is_refused(tmp_path, fault):
    format, change, message = FAULTS[fault]
    with pytest.raises(UsageError, match=message):
        assemble(find_model(str(changed(tmp_path, format, change))))


@pytest.mark.slow
def test_the_kv_caches_scales_are_left_out_of_attention_that_is_not_quantised(tmp_path):
    def as_modelopt_leaves_attention(stored):
        plain = load_file(tmp_path / "decoded" / "model.safetensors")
        for name in [name for name in stored if "self_attn" in name]:
            del stored[name]
        stored |= {name: value for name, value in plain.items() if "self_attn" in name}
        stored |= {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.ones(()) for x in "kv"}

    model, _ = assemble(find_model(str(changed(tmp_path, "modelopt-nvfp4", as_modelopt_leaves_attention))), on_cpu=True)
    torch.testing.assert_close(model.state_dict(), load(tmp_path / "decoded").state_dict(), rtol=0, atol=0)
    assert not source_of(model).carried


def test_another_format_is_refused_by_name(tmp_path):
    def as_gptq(stored):
        del stored[f"{UP}.weight"]
        stored |= {f"{UP}.qweight": torch.ones(8, 160, dtype=torch.int32), f"{UP}.scales": torch.ones(1, 160)}

    declare(source := changed(tmp_path / "gptq", "on-load", as_gptq), quant_method="gptq")
    with pytest.raises(UsageError, match="in the format of gptq"):
        assemble(find_model(str(source)))
    source, _ = store(tmp_path / "rotated", "llama", "tensor-fp8")
    declare(source, quant_method="compressed-tensors", transform_config={"config_groups": {"u": {}}})
    with pytest.raises(UsageError, match="rotated weights"):
        assemble(find_model(str(source)))
