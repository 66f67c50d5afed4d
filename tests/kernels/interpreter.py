"""Running a check in Triton's interpreter, which must be chosen before Triton is imported."""

import functools
import multiprocessing
import multiprocessing.util
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def _choose_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    mend_old_triton()


@functools.cache
def mend_old_triton():
    """Triton 3.6's interpreter turns a loop's bounds into ints in a way that NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.squeeze()))

    if triton.__version__.startswith("3.6."):
        interpreter._patch_lang_tensor = patch


@pytest.fixture(scope="session")
def interpreter():
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_interpreter) as pool:
        yield pool


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_kernels(request):
    """`on_kernels(check, *args)` calls `check(device, *args)` where the kernels can run."""
    if request.param == "gpu":
        return lambda check, *args: check("cuda", *args)
    pool = request.getfixturevalue("interpreter")
    return lambda check, *args: pool.submit(check, "cpu", *args).result()


@functools.cache
def _rank_pool():
    from gradloom.testing import RankPool

    pool = RankPool(preload=["tests.kernels.test_engine"])
    multiprocessing.util.Finalize(pool, pool.close, exitpriority=1)
    return pool


def _on_two_ranks(check, *args):
    _rank_pool().run(2, mend_old_triton)
    return _rank_pool().run(2, check, "cpu", *args)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_kernel_ranks(request):
    """The same on two ranks, which the interpreter's process starts so that they inherit its choice."""
    if request.param == "gpu":
        return lambda check, *args: request.getfixturevalue("gpu_ranks").run(2, check, "cuda", *args)
    pool = request.getfixturevalue("interpreter")
    return lambda check, *args: pool.submit(_on_two_ranks, check, *args).result()
