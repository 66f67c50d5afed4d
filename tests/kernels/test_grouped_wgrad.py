import pytest
import torch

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
