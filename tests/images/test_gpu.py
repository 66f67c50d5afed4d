"""Images on GPUs, against each conversation alone on the CPU."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from gradloom.train.run import train
from tests.cuda import null
from tests.images.test_gradients import steps
from tests.images.test_trainer import check_first_step, settings  # noqa: F401

pytestmark = pytest.mark.gpu

BF16 = {"dtype": torch.bfloat16, "tolerance": {"rtol": 0.1, "floor": 1e-2}}
WAYS = {
    "gemma3-fp32": (1, "gemma3", {}, {}),
    "gemma3-zero3": (2, "gemma3", {"zero": 3}, BF16 | {"changes": {"head_dim": 64, "query_pre_attn_scalar": 64}}),
    "gemma3-cp": (2, "gemma3", {"cp": 2}, BF16 | {"recompute": True}),
    "llava-graph": (1, "llava", {}, {"cuda_graph": "auto"}),
    "qwen3_vl-fp32": (2, "qwen3_vl", {"zero": 3}, {}),
    "qwen3_vl-cp": (2, "qwen3_vl", {"cp": 2}, BF16),
}


@contextmanager
def exact_convolutions():
    """The null driver has none in cuDNN, and reads 0 for the number of image tokens, which the model checks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        if null.LOADED:
            patch.setattr(torch.backends.cudnn, "enabled", False)
            patch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
        yield


def _steps(*args, **options):
    with exact_convolutions():
        steps(*args, device="cuda", **options)


@pytest.mark.tiers(thorough=["gemma3-zero3", "gemma3-cp", "qwen3_vl-fp32"])
@pytest.mark.parametrize("way", WAYS)
def test_gradients(gpu_ranks, way):
    size, family, layout, options = WAYS[way]
    if null.LOADED and family == "qwen3_vl":
        pytest.skip("its tower reads the images' sizes from the device")
    gpu_ranks.run(size, _steps, family, layout, **options)


@pytest.mark.tiers(thorough="eager")
@pytest.mark.parametrize("options", [{"tune": False, "compile": False}, {}], ids=["eager", "defaults"])
def test_the_trainer(settings, options):  # noqa: F811
    config = settings("gemma3", device="cuda", steps=4, train_towers=True, save_wgrads_interval=1)
    with exact_convolutions():
        train(replace(config, **options))
    check_first_step(config, "gemma3", rtol=0.1, floor=1e-2)
