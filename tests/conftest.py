import gc
import os
import sys
from collections import defaultdict
from multiprocessing import forkserver

import pytest
import torch

from gradloom.launch.workers import COMMAND_PRELOAD
from gradloom.testing import RankPool
from tests.tiers import assign_tiers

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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that last. Python's collector would walk them again in every full collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The same goes for what a test imports, such as the compiler."""
    modules = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) > modules + 20:
            gc.collect()
            gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report as a leak whatever is still frozen at exit.


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Here a test still has all its cases, so their tiers don't depend on what the command line selects."""
    cases = yield
    if isinstance(cases, list) and cases and (mark := cases[0].get_closest_marker("tiers")):
        assign_tiers(cases, mark.kwargs)
    return cases


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("exhaustive"):  # So that `-m 'not slow'` leaves it out too.
            item.add_marker("slow")
    if config.getoption("--one-case"):
        items[:] = _one_case_each(items, *map(int, config.getoption("--share").split("/")))
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def _one_case_each(items, share, shares):
    """Takes each test's middle case, since its first is often one rank with no option."""
    functions = defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu") and not item.get_closest_marker("slow"):
            functions[item.function].append(item)
    return [cases[len(cases) // 2] for cases in functions.values()][share - 1 :: shares]


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Starts the server that forks all ranks, the trainer's too, with the imports that any of them needs.

    With a CUDA build, the first pool starts it instead: some of these imports would make CUDA unusable after a fork.
    """
    if not torch.backends.cuda.is_built():
        forkserver.set_forkserver_preload([*COMMAND_PRELOAD, "torch._dynamo", "gradloom.testing", "peft", *PRELOAD])
        forkserver.ensure_running()


@pytest.fixture(scope="session")
def ranks():
    with RankPool(preload=PRELOAD) as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks():
    """NCCL ranks, which share a GPU if there are too few."""
    with RankPool(backend="nccl", preload=PRELOAD) as pool:
        yield pool
