"""Each kernel compiles for an H100, which needs no GPU. The interpreter accepts code that the compiler does not."""

import pytest

from gradloom.kernels import runtime

triton = pytest.importorskip("triton")

LOGITS = "*bf16 *i64 *fp32 *fp32 i32 i32 i32 fp32 fp32"
ADAMW = "*i64 *i32 *fp32 *i1 {} " + "fp32 " * 7
PACKED = {"ROW_BLOCKS": 23, "INPUTS": 2880, "BLOCK": 128, "BLOCK_BYTES": 68, "BITS": 4, "GROUP": 64, "SCALES_START": 64}
PACKED |= {"SCALE_BYTES": 2, "ZERO_POINTS_START": 0, "FACTOR": 0, "ROUNDING": "bfloat16", "TILE": 32}
CASES = [
    ("adamw", ADAMW.format("fp32"), {"LR_ON_DEVICE": False, "WEIGHT": True, "ALIGNED": True, "BLOCK": 1024}, 8),
    ("adamw", ADAMW.format("*fp32"), {"LR_ON_DEVICE": True, "WEIGHT": False, "ALIGNED": False, "BLOCK": 1024}, 8),
    ("cross_entropy", LOGITS, {"CAPPED": False, "STATISTICS": True, "GRADIENT": True, "BLOCK": 8192}, 16),
    ("cross_entropy", LOGITS, {"CAPPED": True, "STATISTICS": True, "GRADIENT": False, "BLOCK": 64}, 1),
    ("cross_entropy", LOGITS, {"CAPPED": True, "STATISTICS": False, "GRADIENT": True, "BLOCK": 64}, 1),
    ("rms_norm_forward", "*bf16 " * 3 + "i32 fp32 fp32", {"BLOCK": 2048}, 4),
    ("rms_norm_backward", "*bf16 " * 4 + "*fp32 i32 i32 fp32 fp32", {"TILE": 16, "BLOCK": 128}, 4),
    (
        "grouped_wgrad",
        "*bf16 *bf16 *i32 *fp32 i32 i32",
        {"OVERWRITE": False, "ROWS": 128, "COLUMNS": 128, "DEPTH": 32},
        8,
    ),
    ("dequantize", "*i32 *bf16 *fp32 *fp32 *bf16 i32", PACKED, 4),
    (
        "dequantize",
        "*i32 *u8 *fp32 *fp32 *fp32 i32",
        PACKED | {"SCALE_BYTES": 1, "ZERO_POINTS_START": 66, "FACTOR": 2},
        4,
    ),
    ("swiglu_forward", "*bf16 " * 3 + "i32 " * 3, {"BLOCK": 1024}, 4),
    ("swiglu_backward", "*bf16 " * 5 + "i32 " * 3, {"BLOCK": 1024, "RESULT": True}, 4),
]


@pytest.mark.parametrize(("name", "types", "constants", "warps"), CASES, ids=[case[0] for case in CASES])
def test_compiles_for_sm_90(name, types, constants, warps):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernel = getattr(runtime.device_code(), name)
    signature = dict(zip(kernel.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True))
    # The chunked loss aligns the rows of its logits, whatever the vocabulary.
    aligned = {(0,): [["tt.divisibility", 16]], (6,): [["tt.divisibility", 16]]} if name == "cross_entropy" else None
    if name == "dequantize":
        aligned = {(4,): [["tt.divisibility", 16]]}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})
    assert compiled.asm["cubin"]
    if name == "cross_entropy" and constants["BLOCK"] > 64:
        assert "ld.global.v4" in compiled.asm["ptx"] and "st.global.v4" in compiled.asm["ptx"]
    if name == "dequantize":
        assert "st.global.v4" in compiled.asm["ptx"]
    if name == "adamw":
        assert ("ld.global.v4" in compiled.asm["ptx"]) == constants["ALIGNED"]
