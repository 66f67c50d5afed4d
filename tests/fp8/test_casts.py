"""The casts and the GEMM, against arithmetic."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradloom.audit.verify import quantised
from gradloom.core import torch_compat
from gradloom.fp8 import casts

FORMATS = {casts.E4M3: quantised.E4M3, casts.E5M2: quantised.E5M2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@given(st.floats(2.0**-70, 2.0**120, width=32), st.sampled_from(list(FORMATS)))
def test_a_scale_is_the_least_power_of_two_that_serves(amax, dtype):
    for value in (amax, torch.finfo(dtype).max * 2.0 ** torch.frexp(torch.tensor(amax)).exponent.clamp(max=100).item()):
        scale = casts.scale_for(torch.tensor(value), dtype)
        assert torch.frexp(scale).mantissa == 0.5
        assert torch.finfo(dtype).max / 2 < value / scale.item() <= torch.finfo(dtype).max


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_bf16_value_rounds_as_the_oracle_says(device, dtype, by_row):
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    values = values[(values.abs() < 300) & (values.abs() > 1e-12)]
    x = torch.stack([values, values / 8, torch.zeros_like(values)])
    for cast in {casts.quantise, casts.fused(casts.quantise, device == "cuda")}:
        narrow, scale = (each.cpu() for each in cast(x.to(device), dtype, by_row))
        amax = x.abs().amax(1, keepdim=True) if by_row else x.abs().max()
        assert torch.equal(narrow.double() * scale, quantised.rounded(x.double(), FORMATS[dtype], amax))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(7, 32, 48), (1, 5, 3), (0, 16, 16), (300, 200, 1040)])
def test_any_shape_reaches_the_gemm_as_a_gpu_takes_it(monkeypatch, device, tokens, inputs, outputs, by_row):
    scaled_mm = torch_compat.scaled_mm

    def strict(a, b, *args):
        assert a.shape[1] % 16 == b.shape[0] % 16 == b.shape[1] % 16 == 0 and a.stride(1) == b.stride(0) == 1
        return scaled_mm(a, b, *args)

    monkeypatch.setattr(torch_compat, "scaled_mm", strict)
    x, w = (torch.randn(rows, inputs, generator=torch.Generator().manual_seed(rows)) for rows in (tokens, outputs))
    (a, scale_a), (b, scale_b) = casts.quantise(x, casts.E4M3, by_row), casts.quantise(w, casts.E4M3, False)
    operands = (each.to(device) for each in (a, b, scale_a, scale_b.expand(1, outputs + 16).contiguous()))
    found, expected = (
        casts.scaled_product(*operands, torch.bfloat16).cpu(),
        (a.double() * scale_a) @ (b.double() * scale_b).t(),
    )
    assert found.shape == expected.shape and (found - expected).norm() <= 4e-3 * expected.norm()
    # So an oracle that didn't round could check nothing.
    assert tokens < 300 or 0.03 < (expected - x @ w.t()).norm() / expected.norm() < 0.045
