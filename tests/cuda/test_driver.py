"""The driver and the race checker find what is planted, and the cost model adds up."""

import threading
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from gradloom import Layout
from gradloom.comm.transport import NcclTransport
from gradloom.engine.cuda_graph.recorder import CudaGate
from gradloom.sharding.reductions import Reductions
from tests.cuda import null
from tests.cuda.costs import BYTES_PER_NS, FLOPS_PER_NS, modelled
from tests.cuda.models import Run
from tests.cuda.races import checking_races
from tests.cuda.workspaces import checking_workspaces


def races():
    faults = null.take_faults()
    assert all(fault.startswith("race between") for fault in faults)
    return " ".join(faults)


@pytest.mark.parametrize(("ordered", "columns", "racy"), [(False, 5, True), (True, 5, False), (False, 4, False)])
def test_two_streams_race_only_on_the_same_bytes_without_an_order(ordered, columns, racy):
    flat, side = torch.empty(8, device="cuda"), torch.cuda.Stream()
    with checking_races():
        flat[:columns].fill_(1)
        if ordered:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            flat[4:].sum()
    assert races() == "race between fill_ and sum" * racy


def test_memory_that_the_allocator_hands_out_again_too_early_is_a_race():
    side = torch.cuda.Stream()
    with checking_races():
        first = torch.empty(1 << 20, device="cuda")
        with torch.cuda.stream(side):
            first.neg_()
        del first
        torch.zeros(1 << 20, device="cuda")
    assert "neg_ and zeros" in races()


def _never_waits(transport, work, run=NcclTransport._run):
    run(transport, work)
    return lambda: None


def _never_forks(transport, work, run=NcclTransport._run):
    with patch.object(transport, "_fork"):
        return run(transport, work)


def _unchained(reductions, bucket, after, reduce=Reductions._reduce):
    reduce(reductions, bucket, None)


@pytest.mark.parametrize(
    ("planted", "layout", "options", "found"),
    [
        ((NcclTransport, "_run", _never_waits), Layout(zero=3), {}, "all-gather and mm"),
        ((NcclTransport, "_run", _never_waits), Layout(zero=3), {"compile": True}, "all-gather and triton_"),
        ((NcclTransport, "_run", _never_waits), Layout(zero=3), {"kernels": True}, "all-gather and rms_norm_forward"),
        ((NcclTransport, "_run", _never_forks), Layout(zero=1), {}, "addmm and reduce-scatter"),
        ((Reductions, "_reduce", _unchained), Layout(zero=3, replicas=2), {}, "and all-reduce"),
        ((CudaGate, "wait", lambda gate: None), Layout(zero=1), {"cuda_graph": True}, "all-gather and mm"),
    ],
    ids=["no-wait", "no-wait-compiled", "no-wait-kernels", "no-fork", "no-chain", "no-gate"],
)
def test_a_race_planted_in_the_engine_is_found(job, planted, layout, options, found):
    with patch.object(*planted), Run(layout, **options) as run:
        run.steps(1)
        with checking_races():
            run.steps(3)
    assert found in races()


def test_a_host_read_is_counted_and_gives_zero():
    with null.counting() as counts:
        assert torch.ones(3, device="cuda").sum().item() == 0
    assert counts["host sync"] == 1 and counts["kernel"] == 2


def test_a_launch_on_another_devices_stream_is_a_fault():
    stream, library = torch.cuda.Stream(), null.library

    def launch():
        library.cudaSetDevice(1)
        library.cudaMemsetAsync(None, 0, 0, null.c_void_p(stream.cuda_stream))

    thread = threading.Thread(target=launch)
    thread.start()
    thread.join()
    assert list(null.take_faults()) == ["memset on another device's stream"]
    assert len(null.devices_with_a_context()) == 2
    library.null_close_context(1)


def test_ending_a_communicator_that_a_live_graph_uses_is_a_hang():
    with null.first_rank_of(2):
        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        dist.all_reduce(x)
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
    assert "hang" in "".join(null.take_faults())


@pytest.mark.parametrize("freed", [False, True])
def test_a_replay_whose_workspace_has_been_freed_is_a_fault(freed):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    workspace, library = torch.empty(1 << 20, dtype=torch.uint8, device="cuda"), null.library
    library.cublasSetStream_v2(None, null.c_void_p(stream.cuda_stream))
    library.cublasSetWorkspace_v2(None, null.c_void_p(workspace.data_ptr()), null.c_size_t(workspace.nbytes))
    with torch.cuda.graph(graph, stream=stream):
        library.cublasGemmEx()
    if freed:
        del workspace
    with checking_workspaces():
        graph.replay()
    assert list(null.take_faults()) == (["a replay writes to a freed workspace"] if freed else [])


def test_the_cost_model_hides_a_transfer_only_behind_independent_work(job):
    a, flat = torch.empty(8192, 8192, device="cuda", dtype=torch.bfloat16), torch.empty(1 << 26, device="cuda")
    gemm, wire = 2 * 8192**3 / FLOPS_PER_NS["gemm"] / 1e6, 2 * flat.nbytes * 7 / 8 / 360e6

    def overlapped():
        work = dist.all_reduce(flat, async_op=True)
        a @ a
        work.wait()

    with modelled() as model:
        overlapped()
        assert model.measure(overlapped).total == pytest.approx(max(gemm, wire), rel=0.02)
        serial = model.measure(lambda: (dist.all_reduce(flat, async_op=True).wait(), a @ a))
        assert (serial.total, serial.idle) == pytest.approx((gemm + wire, wire), rel=0.02)
        fused = torch.compile(lambda x: x.sin().cos() * 2)
        fused(flat)
        one_pass = 2 * flat.nbytes / BYTES_PER_NS["triton"] / 1e6
        assert model.measure(lambda: fused(flat)).total == pytest.approx(one_pass, rel=0.02)
