"""The atomic GEMM: its arithmetic and counters in Triton's interpreter, and its place in a schedule."""

import threading
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom.comm.device_errors import DeviceErrorFlags, Fault
from gradloom.core.errors import RankError
from gradloom.kernels import atomic_gemm
from gradloom.testing import RankPool
from tests.kernels.interpreter import interpreter, mend_old_triton, on_kernels  # noqa: F401
from tests.tensor_parallel.common import MLP_PLAN, Net, check_parity, points, square_loss

ATOMIC = gradloom.Overlap(atomic_gemm_ag=True, atomic_gemm_rs=True)


def operands(device, tokens, widths, dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(tokens, 21, device=device, dtype=dtype)
    # Both layouts: a weight as Conv1D stores it, and the transpose of a Linear's.
    matrices = [x.new_empty(21, w) if i % 2 else x.new_empty(w, 21).t() for i, w in enumerate(widths)]
    return x, [matrix.normal_() for matrix in matrices], [x.new_full((tokens, w), 7.0) for w in widths]


def chunks(device, counters, rows, first=0, step=1, spins=5):
    counters = torch.tensor(counters, dtype=torch.int32, device=device)
    return atomic_gemm.Chunks(
        counters=counters, failed=counters.new_zeros(1), rows=rows, first=first, step=step, spins=spins
    )


def products(device, tokens, widths, dtype):
    for waits, step in ((True, -1), (False, 1)):
        x, matrices, outs = operands(device, tokens, widths, dtype)
        state = chunks(device, [int(waits)] * 3, -(-tokens // 3), first=1, step=step)
        tiles = atomic_gemm.matmul(x, matrices, outs, state, waits=waits)
        for matrix, out in zip(matrices, outs, strict=True):
            torch.testing.assert_close(out, (x.double() @ matrix.double()).to(dtype))
        assert state.counters.tolist() == [1 if waits else tiles] * 3
        assert not state.failed.item()


@pytest.mark.parametrize(
    ("tokens", "widths", "dtype"),
    [
        (50, (33, 5, 40), torch.float32),
        (2, (1,), torch.float32),
        (19, (8, 64), torch.float16),
        (440, (40,), torch.float32),
    ],
)
@pytest.mark.thorough
def test_equals_matmul(on_kernels, tokens, widths, dtype):  # noqa: F811
    on_kernels(products, tokens, widths, dtype)


def lost_chunk(device):
    x, matrices, (out,) = operands(device, 30, [9])
    state = chunks(device, [1, 0, 1], 10)
    atomic_gemm.matmul(x, matrices, [out], state, waits=True)
    assert state.failed.item() == 1
    assert out.isnan().all(1).tolist() == [False] * 10 + [True] * 10 + [False] * 10
    for wanted, failed in ((3, 0), (4, 1)):
        state = chunks(device, [0, 3], 10)
        atomic_gemm.wait_for(state, 1, wanted)
        assert state.failed.item() == failed


def test_waits_are_bounded(on_kernels):  # noqa: F811
    on_kernels(lost_chunk)


def test_a_lost_chunk_is_an_error():
    alarm = DeviceErrorFlags(torch.device("cpu"))
    alarm.check()
    alarm.flag(Fault.LOST_CHUNK).fill_(1)
    alarm.copy_to_host()
    with pytest.raises(RankError, match="gave up waiting for a chunk"):
        alarm.check()


def late_chunk():
    """Another thread delivers the second chunk only after it has seen the product of the first."""
    x, matrices, (out,) = operands("cpu", 20, [9])
    arriving, state = x.clone(), chunks("cpu", [0, 1], 10, first=1, step=-1, spins=10**5)
    arriving[:10] = torch.nan
    done = threading.Event()

    def deliver():
        while (out[10:] == 7).any() and not done.wait(0.005):
            pass
        arriving[:10] = x[:10]
        state.counters[0] = 1

    thread = threading.Thread(target=deliver)
    thread.start()
    try:
        atomic_gemm.matmul(arriving, matrices, [out], state, waits=True)
    finally:
        done.set()
        thread.join()
    torch.testing.assert_close(out, x @ matrices[0])


def test_computes_a_chunk_while_the_next_is_missing(interpreter):  # noqa: F811
    interpreter.submit(late_chunk).result()


def interpreted_step():
    with (
        patch.object(atomic_gemm, "unavailable", lambda device: None),
        patch.object(atomic_gemm, "matmul", wraps=atomic_gemm.matmul) as launches,
    ):
        check_parity(Net(depth=1), square_loss, points(1), sequence_parallel=True, tp_plan=MLP_PLAN, tp_overlap=ATOMIC)
    return [call.kwargs["waits"] for call in launches.call_args_list]


def on_two_ranks(fn):
    with RankPool() as pool:
        pool.run(2, mend_old_triton)
        return pool.run(2, fn)


@pytest.mark.thorough
def test_a_step_on_the_interpreted_kernel_equals_plain(interpreter):  # noqa: F811
    assert interpreter.submit(on_two_ranks, interpreted_step).result() == [[True, False, True]] * 2


@pytest.mark.parametrize(("matrices", "waits"), [pytest.param(3, True, marks=pytest.mark.slow), (1, True), (1, False)])
def test_compiles_to_pipelined_tensor_core_code_for_sm_90(matrices, waits):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from gradloom.kernels.atomic_gemm_code import chunked_matmul

    names = chunked_matmul.arg_names
    constants = {"MATRICES": matrices, "WAITS": waits, "BM": 128, "BN": 256, "BK": 64}
    constants |= dict.fromkeys(["x_step", "b0_step", "b1_step", "b2_step"], 1)
    signature = dict.fromkeys(names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(["x", "b0", "b1", "b2", "out0", "out1", "out2"], "*bf16")
    signature |= {"counters": "*i32", "failed": "*i32"}
    unaligned = {*constants, *chunked_matmul.do_not_specialize, "failed"}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if name not in unaligned}
    compiled = triton.compile(
        ASTSource(chunked_matmul, signature, constants, aligned),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": 8, "num_stages": 3},
    )
    assert "wgmma" in compiled.asm["ptx"]
    assert "cp.async" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 227 * 1024


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    x, matrix = torch.randn(70_000, 64, device="cuda").bfloat16(), torch.randn(64, 32_768, device="cuda").bfloat16()
    out = x.new_empty(len(x), matrix.shape[1])
    atomic_gemm.matmul(x, [matrix], [out], chunks("cuda", [1, 1], 35_000), waits=True)
    torch.testing.assert_close(out[-300:], (x[-300:].float() @ matrix.float()).bfloat16())
