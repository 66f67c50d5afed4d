import pytest
import torch

from gradloom.testing import RankPool

PRELOAD = [
    "pytest",
    "gradloom.engine.build",
    "gradloom.checkpoint.load",
    "gradloom.checkpoint.export",
    "transformers.models.llama.modeling_llama",
]


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def ranks():
    with RankPool(preload=PRELOAD) as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks():
    """NCCL ranks, which share a GPU if there are too few."""
    with RankPool(backend="nccl", preload=PRELOAD) as pool:
        yield pool
