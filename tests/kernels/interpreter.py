"""Running a check in Triton's interpreter, which must be chosen before Triton is imported."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def _choose_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"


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
