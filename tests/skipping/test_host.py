"""The host's copy of a batch that the engine has moved."""

import pytest
import torch

from gradloom.engine.batches import batch_info, to_device
from gradloom.skipping.host import on_host
from tests.skipping.common import unshared


@pytest.mark.parametrize("inference", [False, True])
def test_an_edit_on_the_device_makes_the_host_forget_its_copy(inference):
    batch = unshared()
    with torch.inference_mode(inference):
        moved = to_device(batch, torch.device("meta"))
        assert on_host(moved["attention_mask"]) is batch["attention_mask"] and batch_info(moved).mask_is_causal
        moved["attention_mask"][:, :3] = 0
        assert on_host(moved["attention_mask"]) is None and not batch_info(moved).mask_is_causal
