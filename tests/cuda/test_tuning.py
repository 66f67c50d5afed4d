"""Tuning, by the cost model's times."""

import gc

import pytest
import torch

from gradloom import Layout
from gradloom.engine.tuning import trials
from tests.cuda import costs, null
from tests.cuda.models import Run
from tests.cuda.races import checking_races
from tests.cuda.steady import SEQUENCE, check_steady_steps
from tests.cuda.symmetric import symmetric_memory

pytestmark = [pytest.mark.usefixtures("job"), pytest.mark.filterwarnings("error:.*([Tt]uning|tuned|CUDA graph)")]


@pytest.fixture(autouse=True)
def _few_trials(monkeypatch):
    monkeypatch.setattr(trials, "_TURNS", 2)


def chosen(run):
    return {path for path, on in run.engine.tuned.items() if on}


@pytest.mark.parametrize(("layout", "own"), [(Layout(zero=3), []), (SEQUENCE, ["tp_overlap"])], ids=["zero3", "tp"])
def test_every_path_passes_its_checks_and_the_result_is_a_steady_step(layout, own):
    with symmetric_memory(), Run(layout, tune=True, deterministic=True) as run:
        check_steady_steps(run, True)
        kernels = {"layer_kernels", "cross_entropy_kernel", "adamw_kernel"}
        assert chosen(run) == {"compile", "cuda_graph", "merge_gemms", *own, *kernels}


def test_compile_passes_its_check_after_eager_steps_in_fp8():
    others = dict.fromkeys(("cuda_graph", "merge_gemms"), False)
    with Run(Layout(zero=3), tune=True, deterministic=True, fp8=True, fp8_include="*_proj", **others) as run:
        check_steady_steps(run, False)
        assert {"compile", "layer_kernels"} <= chosen(run)


def test_the_trials_have_no_race_and_leave_no_memory_behind():
    with Run(Layout(zero=1), tune=True, compile=False, kernels=False, merge_gemms=False) as run:
        torch._C._cuda_clearCublasWorkspaces()
        while gc.collect():
            pass
        before = torch.cuda.memory_allocated()
        with checking_races(), null.counting() as counts:
            run.engine.tune(run.loss_fn, run.batches)
        torch._C._cuda_clearCublasWorkspaces()
        assert torch.cuda.memory_allocated() == before and counts["replay"]


def test_a_kernel_that_is_slower_on_this_device_stays_off(monkeypatch):
    monkeypatch.setattr(
        costs, "nanoseconds", lambda kernel, usual=costs.nanoseconds: usual(kernel) + 1e6 * (kernel.name == "adamw")
    )
    with Run(Layout(zero=1), tune=True, compile=False, cuda_graph=False, merge_gemms=False) as run, costs.modelled():
        run.engine.tune(run.loss_fn, run.batches)
    assert chosen(run) == {"layer_kernels", "cross_entropy_kernel"}


@pytest.mark.parametrize("room_for_moments", [True, False])
def test_a_graph_must_leave_room_for_the_optimizers_state(monkeypatch, room_for_moments):
    with Run(Layout(zero=0), tune=True, deterministic=True, compile=False, kernels=False, merge_gemms=False) as run:
        moments = 8 * sum(param.numel() for param in run.engine.model.parameters())

        def memory(device):
            return 0, 2 * torch.cuda.memory_reserved() + moments * (1.1 if room_for_moments else 0.9)

        monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
        run.engine.tune(run.loss_fn, run.batches)
    assert run.engine.tuned == {"cuda_graph": room_for_moments}
