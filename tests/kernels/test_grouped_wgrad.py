from itertools import pairwise

import pytest
import torch

from gradloom.core import torch_compat
from gradloom.core.fast_paths import FastPaths
from gradloom.grads.grouped import Grouped, GroupedGemm, Groups
from gradloom.kernels import checks, grouped_wgrad
from tests.expert_parallel.common import build, check_parity


def _dtype(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def check(device, height, width):
    torch.manual_seed(0)
    sizes = [0, 70, 1, 0, 32]
    a, b = (torch.randn(sum(sizes), size, device=device, dtype=_dtype(device)) for size in (height, width))
    ends, out = torch.tensor(sizes).cumsum(0).int().to(device), torch.full((5, height, width), torch.nan, device=device)
    for overwrite in (True, False):
        grouped_wgrad.add(out, overwrite, a, b, ends)
    expected = [x.double().t() @ y.double() for x, y in zip(a.split(sizes), b.split(sizes), strict=True)]
    torch.testing.assert_close(out, 2 * torch.stack(expected).float(), rtol=1e-5, atol=1e-4)
    assert checks.check_grouped_wgrad(torch.device(device), _dtype(device), 50, height, width) is None


@pytest.mark.parametrize(("height", "width"), [(3, 20), (130, 129)])
def test_each_groups_product_is_added(on_kernels, height, width):
    on_kernels(check, height, width)


def _in_an_engine():
    check_parity(build("gpt_oss", num_hidden_layers=1), kernels=True)


def test_in_an_engine(interpreter):
    interpreter.submit(_in_an_engine).result()


@pytest.mark.parametrize("overwrite", [True, False])
def test_garbage_that_torchs_kernel_leaves_for_an_empty_group_is_not_a_gradient(monkeypatch, overwrite):
    def as_on_blackwell(a, b, ends):
        products = [a[:, start:end] @ b[start:end] for start, end in pairwise([0, *ends.tolist()])]
        return torch.stack([product if product.any() else product + torch.nan for product in products])

    monkeypatch.setattr(torch_compat, "grouped_mm", as_on_blackwell)
    monkeypatch.setattr(GroupedGemm, "wgrad_method", lambda *_: "torch")
    a, b, ends = torch.randn(9, 8), torch.randn(9, 16), torch.tensor([0, 4, 4, 9, 9], dtype=torch.int32)
    found, expected = torch.ones(5, 8, 16), torch.ones(5, 8, 16)
    GroupedGemm(Grouped(FastPaths(), False, True), Groups(ends)).wgrad(found, overwrite, a.t(), b)
    grouped_wgrad.reference(expected, overwrite, a, b, ends)
    torch.testing.assert_close(found, expected)
