"""What must hold of a steady step, and options that several tests use."""

import gc
from contextlib import contextmanager

import torch

from gradloom import Layout
from tests.cuda import null
from tests.cuda.races import checking_races

SMALL, WIRE = {"bucket_mib": 4}, {"reduce_dtype": torch.bfloat16}
FP8 = {"fp8": True, "fp8_include": "*_proj"}
SEQUENCE = Layout(tp=4, sequence_parallel=True, zero=3)


@contextmanager
def nothing_left_to_the_collector():
    while gc.collect():  # What the compiler and earlier engines left takes several rounds.
        pass
    gc.disable()
    try:
        yield
        left = torch.cuda.memory_allocated()
        gc.collect()
        assert torch.cuda.memory_allocated() == left
    finally:
        gc.enable()


def check_steady_steps(run, replays):
    """Returns what a step launches."""
    run.steps(1 + replays)
    with checking_races():
        run.steps(2)
    with nothing_left_to_the_collector(), null.counting() as counts:
        run.steps(1)
        held = torch.cuda.memory_allocated()
        run.steps(1)
        assert torch.cuda.memory_allocated() == held
    assert counts["host sync"] == counts["event sync"] == counts["capture"] == 0
    assert counts["replay"] == 2 * replays
    assert (counts["gemm"] == 0) == replays
    return counts
