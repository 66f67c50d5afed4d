"""What may go wrong around a capture, and what the process is left with."""

import gc
import os
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import gradloom
from gradloom import GradloomError, Layout
from gradloom.comm.mesh import Mesh
from gradloom.engine.cuda_graph.recorder import CudaRecorder
from tests.cuda import null
from tests.cuda.costs import modelled
from tests.cuda.models import Run, deep
from tests.cuda.races import checking_races
from tests.cuda.workspaces import checking_workspaces


def replays(run, steps=4):
    with null.counting() as counts:
        run.steps(steps)
    return counts["replay"]


def in_a_block(action):
    """A model that does this while a gather is in flight."""
    model = deep()
    model.model.layers[5].mlp.register_forward_hook(lambda module, args, output: action(output) and None)
    return model


@pytest.mark.parametrize(
    "action", [lambda x: x.sum().item() or None, lambda x: torch.cuda.synchronize()], ids=["python-error", "cuda-error"]
)
def test_a_failed_capture_leaves_the_process_as_it_was(job, action):
    with (
        Run(Layout(zero=3), in_a_block(action), cuda_graph=True) as run,
        pytest.raises(GradloomError, match="captured"),
    ):
        run.steps(3)
    with Run(Layout(zero=3), in_a_block(action), cuda_graph="auto") as run:
        with pytest.warns(UserWarning, match="Going on without graphs"), checking_races():
            assert replays(run) == 0
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        torch.rand(4, device="cuda")
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        torch.empty(1 << 28, device="cuda")
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == reserved
    with Run(Layout(zero=3), cuda_graph=True) as run:
        assert replays(run) == 2


def test_a_loss_function_may_keep_its_last_loss(job):
    def keeping(model, batch):
        result = gradloom.causal_lm_loss(model, batch)
        keeping.last = result[0]
        return result

    with Run(Layout(zero=1), loss_fn=keeping, cuda_graph=True) as run:
        assert replays(run) == 2


def test_an_engine_that_dies_during_a_capture_does_not_spoil_it(job):
    def dropping(model, batch):
        if torch.cuda.is_current_stream_capturing():
            run.engine.other = None
            gc.collect()
        return gradloom.causal_lm_loss(model, batch)

    with Run(Layout(zero=1), loss_fn=dropping, cuda_graph=True) as run:
        run.engine.other = Run(Layout(zero=1))  # A graph watches the loss function's state, but not the engine's.
        run.engine.other.steps(1)
        assert replays(run) == 2
    assert run.engine.other is None


def test_an_engine_that_dies_leaves_no_transfer_writing_to_free_memory(job):
    with checking_races():
        Run(Layout(zero=1)).steps(1)
        gc.collect()
        Run(Layout(zero=1)).steps(1)


def test_the_process_group_can_be_destroyed_under_a_live_graph():
    with null.first_rank_of(8):
        run = Run(Layout(zero=3), cuda_graph=True)
        assert replays(run) == 2


def replays_at(run, length, steps):
    run.batches = [{"input_ids": torch.arange(2)[:, None].repeat(1, length).pin_memory()}]
    return replays(run, steps)


def test_more_kinds_of_step_than_graphs_free_no_workspace_that_a_graph_uses(job):
    with Run(Layout(zero=1), deep(num_hidden_layers=2), cuda_graph=True) as run, checking_workspaces() as used:
        assert [replays_at(run, length, 3) for length in (8, 16, 24, 32, 40, 48)] == [1, 1, 1, 1, 0, 0]
        assert [replays_at(run, length, 1) for length in (8, 16, 24, 32, 40, 48)] == [1, 1, 1, 1, 0, 0]
        assert replays_at(run, 56, 10) == 3  # Once the four are stale.
        assert [replays_at(run, length, 1) for length in (8, 56)] == [1, 1]
    assert used


def test_a_failed_capture_frees_no_workspace_that_a_graph_uses(job):
    model = in_a_block(lambda x: x.sum().item() or None if x.shape[1] == 16 else None)
    with Run(Layout(zero=1), model, cuda_graph=True) as run, checking_workspaces():
        assert replays_at(run, 8, 3) == 1
        with pytest.raises(GradloomError, match="captured"):
            replays_at(run, 16, 3)
        gc.collect()
        assert replays_at(run, 8, 1) == 1


def test_two_engines_never_capture_on_one_stream(job):
    with Run(Layout(), deep(num_hidden_layers=1), cuda_graph=True) as run:
        first = run.engine._graphs._recorder
        for _ in range(33):  # torch has 32, and each recorder takes two.
            torch.cuda.Stream()
            assert CudaRecorder(first.mesh, lambda: None)._stream != first._stream


def test_closing_one_engine_leaves_anothers_graph(job):
    with Run(Layout(zero=3), cuda_graph=True) as run:
        run.steps(3)
        with Run(Layout(zero=3), cuda_graph=True) as other:
            other.steps(3)
        assert replays(run, 1) == 1


def test_the_watchdog_stays_on_its_device_and_out_of_a_users_capture(job):
    with Run(Layout(zero=3), timeout=1) as run:
        run.steps(1)
        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        run.engine.mesh.world.all_reduce(x, "the last one").wait()
        with torch.cuda.graph(graph):
            x.neg_()
            while run.engine.mesh.watchdog._watched:
                time.sleep(0.01)


def test_an_engine_on_a_subgroup_never_splits_the_world():
    """Every rank would have to join a split, and those outside the group aren't there to."""
    with null.first_rank_of(8, device_id=torch.device("cuda", torch.cuda.current_device())):
        group = dist.new_group([0, 1, 2, 3])
        with null.counting() as counts, Run(Layout(zero=3), group=group) as run:
            run.steps(1)
        assert counts["communicator"] and not counts["communicator split"]
        assert dist.group.WORLD.bound_device_id is not None


def test_an_engine_never_splits_a_world_that_is_bound_to_a_device():
    """Each of its 20 groups would take a split of all 64 ranks, one after another."""
    with null.first_rank_of(64, device_id=torch.device("cuda", torch.cuda.current_device())):
        with null.counting() as counts, Run(Layout(zero=3, tp=4), deep(num_hidden_layers=1)) as run:
            run.steps(1)
        assert counts["communicator"] and not counts["communicator split"]


@pytest.mark.parametrize(("settings", "register"), [("expandable_segments:True", "0"), ("", None)])
def test_nccl_registers_no_expandable_segment_in_a_graph(settings, register):
    with patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF=settings):
        os.environ.pop("NCCL_GRAPH_REGISTER", None)
        Mesh(Layout())
        assert os.environ.get("NCCL_GRAPH_REGISTER") == register


def idle_share(layout, nodes=1, **options):
    """Of a modelled step that is large enough for transfers to hide."""
    model = deep(hidden_size=2048, intermediate_size=8192, num_attention_heads=16, head_dim=128)
    with null.first_rank_of(8 * nodes, nodes), Run(layout, model, **options) as run, modelled() as costs:
        run.batches = [{"input_ids": torch.arange(4)[:, None].repeat(1, 2048).pin_memory()}] * 3
        run.steps(3)
        spent = costs.measure(run.steps)
    return spent.idle / spent.total


@pytest.mark.parametrize(
    ("layout", "nodes", "options", "most"),
    [
        (Layout(zero=1, replicas=2), 2, {}, 0.005),
        (Layout(zero=2), 1, {"cuda_graph": True}, 0.005),
        (Layout(zero=3), 1, {}, 0.005),
    ],
    ids=["replicas", "gathers-beside-a-replay", "between-micro-batches"],
)
def test_transfers_hide_behind_computation(layout, nodes, options, most):
    assert idle_share(layout, nodes, **options) < most
