import os
import zlib
from collections import Counter, defaultdict

import pytest
import torch

from gradloom.testing import RankPool
from tests.cuda import null

# The models are tiny, and idle OpenMP threads would spin on the cores that the ranks need.
torch.set_num_threads(1)
# Where ranks outnumber cores, gloo's polling thread preempts the holder of a lock and then spins on that lock. Threads
# of this policy, which every rank inherits, don't preempt, and a message takes less than half the time.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

PRELOAD = [
    "pytest",
    "gradloom.engine.build",
    "gradloom.checkpoint.load",
    "gradloom.hf.export.export",
    "transformers.models.llama.modeling_llama",
]


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="Run one case of each GPU test, and no other test.")
    parser.addoption("--share", default="1/1", help="With --one-case, I/N runs the I-th of N equal shares of them.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        items[:] = _one_case_each(items, *map(int, config.getoption("--share").split("/")))
        return
    matrices = defaultdict(list)
    for item in items:
        if on_gpu := bool(item.get_closest_marker("gpu")):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
        mark = item.get_closest_marker("sampled")
        # A real GPU runs every case.
        if mark and not item.get_closest_marker("slow") and (null.LOADED or not on_gpu):
            matrices[item.function, on_gpu, *mark.args].append(item)
    for (*_, count), cases in matrices.items():
        for item in _left_out(cases, count):
            item.add_marker(pytest.mark.slow)
    on_ranks = defaultdict(list)
    for item in items:
        # A case that starts ranks or a run takes about a second.
        starts = not {"ranks", "settings"}.isdisjoint(item.fixturenames)
        if starts and hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            on_ranks[item.function].append(item)
    for cases in on_ranks.values():
        for item in _left_out(cases, 1):
            item.add_marker(pytest.mark.thorough)


def _one_case_each(items, share, shares):
    functions = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu") and not item.get_closest_marker("slow"):
            functions[item.function].append(item)
    return [min(cases, key=_scrambled) for cases in functions.values()][share - 1 :: shares]


def _scrambled(item):
    return zlib.crc32(item.name.encode())


def _left_out(cases, count):
    """All but `count` cases, which are always the same ones and use each argument's values as evenly as they can."""
    rest, used = sorted(cases, key=_scrambled), Counter()

    def values(item):
        return [(name, id(value)) for name, value in item.callspec.params.items()]

    for _ in range(min(count, len(rest))):
        chosen = min(rest, key=lambda item: sum(used[value] for value in values(item)))
        rest.remove(chosen)
        used.update(values(chosen))
    return rest


@pytest.fixture(scope="session")
def ranks():
    with RankPool(preload=PRELOAD) as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks():
    """NCCL ranks, which share a GPU if there are too few."""
    with RankPool(backend="nccl", preload=PRELOAD) as pool:
        yield pool
