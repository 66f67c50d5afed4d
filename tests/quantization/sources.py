"""Tiny models stored in each published format. Its own library writes the codes, and decodes them for the oracle."""

import json
import re

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import tiny

# No size is a multiple of a block, and two ranks split the MLPs and the heads inside a block, and inside a group.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 8}
MODELS = {
    "llama": SIZES | {"attention_bias": True},
    "qwen3_moe": SIZES | {"moe_intermediate_size": 160},
    "gpt_oss": SIZES,
    "deepseek_v3": {**SIZES, "head_dim": 4, "moe_intermediate_size": 32, "kv_lora_rank": 32, "q_lora_rank": 32},
    "gpt2": SIZES,
}
_QUANTISED = re.compile(r"_proj(_with_mqa)?\.weight$")


def _fp8(weight, tile=(128, 128), scale_name="weight_scale_inv"):
    """transformers decodes only full tiles, so it is given the codes with padding."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rows, columns = weight.shape
    height, width = tile or weight.shape
    padded = F.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = tiles.abs().amax((1, 3)) / 448 * (1 + torch.rand(tiles.shape[0], tiles.shape[2]))
    codes = (tiles / scales[:, None, :, None]).reshape(padded.shape).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)[:rows, :columns]
    stored = {"weight": codes[:rows, :columns], scale_name: scales if tile else scales.reshape(())}
    return stored | ({} if tile else {"activation_scale": torch.ones(())}), values


def _compressed(weight, preset, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    weight = weight.bfloat16()
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    state = {"weight": weight}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def _modelopt(weight):
    """The same codes under ModelOpt's names, with a second scale that multiplies."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    stored, _ = _compressed(weight, "NVFP4A16")
    factor = (1 / stored["weight_global_scale"]).reshape(())
    codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
    values = codes * (stored["weight_scale"].float() * factor).repeat_interleave(16, 1)
    names = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "weight_scale_2": factor}
    return names | {"input_scale": torch.ones(())}, values.bfloat16()


def _deepseek_fp4(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
    scales = torch.randint(120, 124, (len(weight), weight.shape[1] // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def bitsandbytes(weight, kind="nf4", nested=False, storage=torch.uint8):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, quant_type=kind, compress_statistics=nested, quant_storage=storage)
    with torch.compiler.set_stance("force_eager"):
        values = dequantize_4bit(codes, state)
    return {"weight": codes} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}, values


def mxfp4_experts(weight):
    """Random codes for [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)


FORMATS = {
    "block-fp8": _fp8,
    "small-block-fp8": lambda weight: _fp8(weight, (16, 32), "scale"),
    "tensor-fp8": lambda weight: _fp8(weight, None),
    "row-fp8": lambda weight: _compressed(weight, "FP8_DYNAMIC"),
    "mxfp8": lambda weight: _compressed(weight, "MXFP8A16"),
    "mxfp4": lambda weight: _compressed(weight, "MXFP4A16"),
    "deepseek-mxfp4": _deepseek_fp4,
    "nvfp4": lambda weight: _compressed(weight, "NVFP4A16"),
    "modelopt-nvfp4": _modelopt,
    "int4": lambda weight: _compressed(weight, "W4A16", group_size=32),
    "asymmetric-int4": lambda weight: _compressed(weight, "W4A16_ASYM", group_size=16),
    "nf4": bitsandbytes,
    "nested-nf4": lambda weight: bitsandbytes(weight.bfloat16(), nested=True, storage=torch.bfloat16),
    "fp4": lambda weight: bitsandbytes(weight, "fp4"),
}


def nf4_values(weight):
    """What bitsandbytes makes of each row by itself."""
    padded = F.pad(weight, (0, -weight.shape[-1] % 64))
    return bitsandbytes(padded.flatten(0, -2).contiguous())[1].view(padded.shape)[..., : weight.shape[-1]]


def store(folder, kind, format, **changes):
    """Writes `folder/source` in a format, and `folder/decoded` with its library's values. Returns the two.

    "on-load" leaves the source unquantised, and its other folder has what `quantize="nf4"` should make of it.
    """
    model = tiny(kind, **MODELS[kind] | changes)
    source, decoded = folder / "source", folder / "decoded"
    model.save_pretrained(source)
    if format == "unquantised":
        return source, source
    if format == "on-load":
        for name, param in model.named_parameters():
            if re.search(r"(_proj(_with_mqa)?|c_attn|c_fc)(\.weight)?$", name):
                transposed = kind == "gpt2" or (kind == "gpt_oss" and param.ndim == 3)
                param.data = nf4_values(param.data.mT).mT.contiguous() if transposed else nf4_values(param.data).clone()
    model.save_pretrained(decoded)
    if format == "on-load":
        return source, decoded
    plain = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    stored = dict(plain)
    for name, weight in plain.items():
        if kind == "gpt_oss" and weight.ndim == 3:
            parts, values = mxfp4_experts(stored.pop(name))
            stored |= {name + suffix: part for suffix, part in parts.items()}
        elif kind != "gpt_oss" and _QUANTISED.search(name):
            parts, values = FORMATS[format](stored.pop(name))
            stored |= {name.removesuffix("weight") + leaf: part.contiguous() for leaf, part in parts.items()}
        else:
            continue
        plain[name] = values.float().contiguous()
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    save_file(plain, decoded / "model.safetensors", {"format": "pt"})
    if format.endswith("block-fp8"):
        tile = [128, 128] if format == "block-fp8" else [16, 32]
        declare(source, quant_method="fp8", activation_scheme="dynamic", weight_block_size=tile)
    return source, decoded


def declare(folder, **quantization):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options).train()
