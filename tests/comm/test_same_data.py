import pytest
import torch

from gradloom.comm.same_data import checksum


def agree(a, b):
    (total, allowed), (other_total, other_allowed) = checksum(a).tolist(), checksum(b).tolist()
    return abs(total - other_total) <= max(allowed, other_allowed)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("shape", [(7,), (16, 4096), (400, 4096)])
def test_a_difference_in_one_column_shows(dtype, shape):
    values = (4 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).floor()
    changed = values.clone()
    changed[..., 1] = changed[..., 1] == 0
    values, changed = values.to(dtype), changed.to(dtype)
    assert agree(values, values.clone()) and not agree(values, changed)


def test_a_scalar_may_differ_only_by_rounding():
    assert not agree(torch.tensor(3.0), torch.tensor(3.0001))


def test_rounding_and_empty_tensors_raise_no_alarm():
    values = torch.rand(400, 4096, generator=torch.Generator().manual_seed(0))
    assert agree(values, values * 3 / 3) and agree(values[:0], values[:0])
