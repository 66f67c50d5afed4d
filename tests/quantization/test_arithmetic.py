"""Sharding packed weights by blocks, and finding the stored rows of a converted tensor."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from gradloom.core.packing import Packing
from gradloom.core.spec import AxisShard, ParamSpec, Slicing
from gradloom.hf import quantised, tracing
from gradloom.hf.lazy import open_weights, read_full
from gradloom.hf.quantization.apply import packed_spec
from gradloom.hf.quantization.encode import nf4_codec, quantize_nf4, unpack
from gradloom.hf.rearranged import Rearranged
from tests.quantization.sources import FORMATS

CODEC = nf4_codec(torch.float32)


@settings(max_examples=40, deadline=None)
@given(
    st.integers(1, 300),
    st.integers(1, 5),
    st.integers(1, 2),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from([1, 128]),
)
def test_ranks_decode_their_shards_and_own_each_byte_once(width, ranks, parts, dim, transposed, unit):
    shape = tuple(width * parts if at == dim else 3 for at in range(3))
    packing = Packing(codec=CODEC, shape=shape, transposed=transposed)
    packed = quantize_nf4(torch.randn(packing.rows_shape), CODEC)
    owners = torch.zeros(packed.shape)
    for rank in range(ranks):
        slicing = replace(Slicing.packed([(width, Slicing.even(width, ranks, rank, unit=unit))] * parts), dim=dim)
        plain = ParamSpec(names=("weight",), shape=shape, axis_shards=(AxisShard("tp", rank, slicing),))
        expected = torch.zeros(plain.local_shape)
        for local, full in slicing.views(expected, unpack(packed, packing)):
            local.copy_(full)
        spec, decoder = packed_spec(plain, packing)
        held = torch.zeros(spec.local_shape, dtype=torch.uint8)
        spec = replace(spec, span=(0, held.numel()))
        for piece in spec.pieces(held):
            piece.tensor.copy_(packed[piece.box.slices])
        for piece in spec.owned(held):
            owners[piece.box.slices] += 1
        values = decoder(held, torch.float32)
        assert torch.equal(values.mT if transposed else values, expected)
    assert (owners == 1).all()


CONVERSIONS = {
    "experts": (lambda a, b, c, d: torch.cat([torch.stack([a, b]), torch.stack([c, d])], dim=1), True),
    "interleaved": (lambda a, b, c, d: torch.stack([a, b, c, d], dim=1).flatten(0, 1), True),
    "transposed": (lambda a, b, c, d: torch.stack([a, b, c, d]).transpose(1, 2), True),
    "side by side": (lambda a, b, c, d: torch.cat([a, b, c, d], dim=1), False),
    "half of each row": (lambda a, b, c, d: torch.cat([a, b, c, d])[:, :16], False),
    "reshaped": (lambda a, b, c, d: torch.cat([a, b, c, d]).reshape(-1, 16), False),
    "reversed": (lambda a, b, c, d: torch.cat([a, b, c, d]).flip(1), False),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_converted_tensor_stays_packed_only_if_full_rows_move(tmp_path, conversion):
    convert, moves_rows = CONVERSIONS[conversion]
    stored, values = {}, []
    for name in "abcd":
        parts, decoded = FORMATS["nf4"](torch.randn(32, 32))
        stored |= {f"{name}.{leaf}": part.clone() for leaf, part in parts.items()}
        values.append(decoded)
    save_file(stored, tmp_path / "model.safetensors")
    files = dict(sorted(quantised.decoded("test", open_weights(tmp_path)).items()))
    (recorded,) = tracing.record(lambda x: {"out": convert(*x.values())}, dict.fromkeys(files, (32, 32)))
    lazy = Rearranged("out", recorded, files, {})
    expected = convert(*values)
    assert torch.equal(read_full(lazy), expected) and (lazy.packing() is not None) == moves_rows
    slices = tuple(slice(1, size - 1) for size in expected.shape)
    assert torch.equal(lazy[slices], expected[slices])
    if moves_rows:
        packed = lazy.packed((slice(None),) * (expected.ndim - 1), torch.device("cpu"))
        assert torch.equal(unpack(packed, lazy.packing()), expected)
