import gc
import tempfile
from unittest.mock import patch

import pytest
import torch
from torch import nn

import gradloom
from gradloom.audit.verify import memory, reference


def live_bytes():
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and torch._C._has_storage(tensor)]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def run(model):
    return gradloom.verify(model, lambda model, x: model(x).square().mean(), [torch.ones(2, 256)], device="cpu")


def test_the_reference_holds_16_bytes_a_parameter_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, peaks, update = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), [], reference.set_clipped_gradients
    count, before = sum(param.numel() for param in model.parameters()), live_bytes()
    with patch.object(
        reference, "set_clipped_gradients", lambda *args: (update(*args), peaks.append(live_bytes() - before))
    ):
        assert run(model).ok
    # The engine of one rank holds 16 as well.
    assert len(peaks) == 2 and 16 < max(peaks) / count < 33
    assert not list(tmp_path.glob("gradloom-verify-*"))


def test_no_room_for_the_weights_is_a_clear_error():
    full = patch.object(memory, "save_file", side_effect=OSError("No space left on device"))
    with full, pytest.raises(gradloom.GradloomError, match=r"No space left.*set TMPDIR"):
        run(nn.Linear(256, 2))
