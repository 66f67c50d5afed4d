"""What a card lacks is refused at the start, by name."""

import pytest
import torch

from gradloom import Layout, UsageError
from gradloom.core import torch_compat
from gradloom.grads import grouped
from tests.cuda.models import Run

pytestmark = pytest.mark.usefixtures("job")


def test_an_fp8_recipe_whose_gemm_fails_is_refused(monkeypatch):
    def without_rowwise(a, b, scale_a, *rest, usual=torch_compat.scaled_mm):
        if scale_a.ndim:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return usual(a, b, scale_a, *rest)

    monkeypatch.setattr(torch_compat, "scaled_mm", without_rowwise)
    with pytest.raises(UsageError, match=r'fp8="rowwise" fails .* CUBLAS_STATUS_NOT_SUPPORTED\. Use the other recipe'):
        Run(Layout(zero=3), fp8=True, fp8_include="*_proj")
    with Run(Layout(zero=3), fp8="tensorwise", fp8_include="*_proj") as run:
        run.steps(1)


def test_rocm_is_not_taken_for_hopper(monkeypatch):
    monkeypatch.setattr(torch_compat, "nvidia_capability", torch_compat.nvidia_capability.__wrapped__)
    device = torch.device("cuda", torch.cuda.current_device())
    assert grouped._has_grouped_kernel.__wrapped__(device)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not grouped._has_grouped_kernel.__wrapped__(device)
    with pytest.raises(UsageError, match="fp8 needs an NVIDIA GPU"):
        Run(Layout(zero=3), fp8=True, fp8_include="*_proj")
