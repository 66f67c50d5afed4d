"""The kernel decodes every layout of blocks as the reference does. tests/quantization checks the reference."""

from dataclasses import replace

import torch

from gradloom.core.packing import Codec
from gradloom.hf.quantization.encode import pack
from gradloom.kernels import dequantize
from tests.kernels.rounding import assert_rounded

CODECS = {
    "nf4": Codec(codes="nf4", group=64, scale="bfloat16"),
    "mxfp4": Codec(codes="e2m1", group=32, scale="e8m0"),
    "nvfp4": Codec(codes="e2m1", group=16, scale="e4m3", factor="divides", rounding="bfloat16"),
    "modelopt": Codec(codes="e2m1", group=16, scale="e4m3", factor="multiplies"),
    "int4": Codec(codes="int4", group=8, scale="float16", zero_points=True, rounding="float16"),
    "fp8": Codec(codes="e4m3", group=128, scale="float32"),
    "mxfp8": Codec(codes="e5m2", group=32, scale="e8m0"),
}


def check(device, codec):
    torch.manual_seed(0)
    inputs = 264
    groups = (2, 9, -(-inputs // codec.group))
    codes = torch.randint(256, (2, 9, inputs * codec.bits // 8), dtype=torch.uint8)
    if codec.bits == 8:
        codes &= 0xFB  # No NaN and no infinity.
    if codec.scale in ("e4m3", "e8m0"):
        scales = torch.randint(100, 125, groups, dtype=torch.uint8)
    else:
        scales = torch.randn(groups).to(getattr(torch, codec.scale))
    zero_points = torch.randint(-8, 8, groups, dtype=torch.int8) if codec.zero_points else None
    packed = pack(codec, codes, scales, zero_points, torch.tensor(3.3) if codec.factor else None)
    packed[1, 4] = 0  # As a shard is padded.
    exact = replace(codec, rounding="float32")
    expected = dequantize.reference(packed, exact, inputs, torch.float32)
    assert not expected[1, 4].any()
    assert torch.equal(dequantize.decode(packed.to(device), exact, inputs, torch.float32).cpu(), expected)
    narrow = dequantize.decode(packed.to(device), codec, inputs, torch.bfloat16).cpu()
    assert_rounded(narrow, dequantize.reference(packed, codec, inputs, torch.float32), scale=0)
    if device == "cuda":  # Only the interpreter rounds in another way.
        assert torch.equal(narrow, dequantize.reference(packed, codec, inputs, torch.bfloat16))


def check_all(device):
    for codec in CODECS.values():
        check(device, codec)


def test_the_kernel_has_the_references_bits(on_kernels):
    on_kernels(check_all)
