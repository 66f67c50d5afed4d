import pytest
import torch

from gradloom.kernels import cross_entropy
from gradloom.kernels.cross_entropy import LogitTransform
from tests.kernels.rounding import assert_rounded, exact

SQUASHES = [LogitTransform(), LogitTransform(-0.3), LogitTransform(1 / 30, 30.0), LogitTransform(0.5, 2.0)]


def check(device, name, columns, dtype, transform):
    kernel = cross_entropy.compiled() if name == "compiled" else getattr(cross_entropy, name)
    torch.manual_seed(0)
    memory = (4 * torch.randn(5, columns + 3, device=device)).to(dtype)
    targets = torch.tensor([0, columns - 1, -100, columns // 2, columns // 3], device=device)
    weights = torch.tensor([1, 0.05, 0, 1, 1], device=device)
    losses, gradient = exact(memory[:, :columns], targets, transform, weights)

    whole = memory.clone()
    found = kernel.both_(whole[:, :columns], targets, transform, weights)
    assert_rounded((found[0] - found[1]) * (targets >= 0), losses, scale=10)
    assert_rounded(whole[:, :columns], gradient, scale=1)
    assert torch.equal(whole[:, columns:], memory[:, columns:])
    if columns == 1:
        return

    # As two tensor-parallel ranks would.
    halves = [(memory[:, start:stop], targets - start) for start, stop in ((0, columns // 2), (columns // 2, columns))]
    parts = torch.stack([kernel.statistics(logits, local, transform) for logits, local in halves])
    log_sum = parts[:, 0].logsumexp(dim=0)
    for logits, local in halves:
        kernel.gradient_(logits, local, transform, weights, log_sum)
    assert_rounded((log_sum - parts[:, 1].sum(dim=0)) * (targets >= 0), losses, scale=10)
    assert_rounded(memory[:, :columns], gradient, scale=1)


@pytest.mark.parametrize("transform", SQUASHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference(dtype, transform):
    check("cpu", "REFERENCE", 37, dtype, transform)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_compiled_reference(device):
    check(device, "compiled", 37, torch.bfloat16, SQUASHES[-1])


def test_the_form_that_the_compiler_sees(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    check("cpu", "REFERENCE", 37, torch.float32, SQUASHES[-1])


@pytest.mark.parametrize("transform", SQUASHES)
@pytest.mark.parametrize(("columns", "dtype"), [(1, torch.float32), (37, torch.bfloat16), (17001, torch.float32)])
def test_the_kernel(on_kernels, columns, dtype, transform):
    on_kernels(check, "TRITON", columns, dtype, transform)


def check_extremes(device):
    logits = torch.zeros(3, 9000, device=device)
    logits[0, :8500], logits[1, 7], logits[2, 8999] = -torch.inf, 1e4, torch.nan
    targets, weights = torch.tensor([8999, 7, 0], device=device), torch.ones(3, device=device)
    found = cross_entropy.TRITON.both_(logits, targets, LogitTransform(), weights)
    expected = torch.tensor([500.0, 1.0, torch.nan], device=device).log()
    torch.testing.assert_close(found[0] - found[1], expected, equal_nan=True)
    assert logits.isnan().any(dim=1).tolist() == [False, False, True]


def test_infinite_huge_and_nan_logits(on_kernels):
    on_kernels(check_extremes)


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    rows, columns = 16801, 128257
    logits = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
    targets, weights = torch.randint(columns, (rows,), device="cuda"), torch.ones(rows, device="cuda")
    ends = [0, rows - 2, rows - 1]
    losses, gradient = exact(logits[ends], targets[ends], LogitTransform(), weights[ends])
    found = cross_entropy.TRITON.both_(logits, targets, LogitTransform(), weights)
    assert_rounded((found[0] - found[1])[ends], losses)
    assert_rounded(logits[ends], gradient, scale=1e-3)
