"""Running a model's code to see what it does, without disturbing the caller or being disturbed by it."""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from gradloom.core import torch_compat

T = TypeVar("T")

_THREAD = "gradloom-sandbox"
_results: dict[Hashable, Any] = {}
_lock = threading.Lock()


def in_sandbox(probe: Callable[[], T], key: Hashable | None = None) -> T:
    """Return `probe()`. With a `key`, it runs only once in a process.

    It runs `quietly`, so all ranks get the same result. It also runs on a new thread, which has none of the caller's
    modes: no default device, no autocast, no dispatch mode and no hooks on saved tensors.
    """

    def run() -> T:
        if key is not None and key in _results:
            return _results[key]
        with quietly():
            result = probe()
        if key is not None:
            _results[key] = result
        return result

    if threading.current_thread().name.startswith(_THREAD):
        return run()
    with _lock, ThreadPoolExecutor(1, _THREAD) as pool:
        return pool.submit(run).result()


def on_threads(functions: Sequence[Callable[[], object]]) -> list[BaseException]:
    """Inside the sandbox, run each function on a thread of its own. Return what they raised."""
    with ThreadPoolExecutor(len(functions), _THREAD) as pool:
        runs = [pool.submit(function) for function in functions]
    return [error for run in runs if (error := run.exception()) is not None]


@contextmanager
def quietly() -> Iterator[None]:
    """Within it nothing warns, and torch's CPU generator gives a fixed stream and is then put back."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Leave the modes of whatever this rank is in the middle of, such as a checkpointed forward."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch_compat.no_dispatch_modes(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield
