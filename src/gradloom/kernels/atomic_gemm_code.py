# mypy: allow-untyped-defs
"""The Triton source of the atomic GEMM. atomic_gemm.py launches it."""

import triton
import triton.language as tl

_GROUP = tl.constexpr(8)


@triton.jit
def _wait(counter, failed, wanted, spins):
    """Spin until the counter reaches `wanted`, and return whether it did so in time."""
    seen = tl.atomic_add(counter, 0, sem="acquire")
    left = spins
    while (seen < wanted) & (left > 0):
        seen = tl.atomic_add(counter, 0, sem="acquire")
        # An atomic is read once for the whole program, so its threads can't disagree about leaving the loop.
        left = tl.where(tl.atomic_add(failed, 0, sem="relaxed") != 0, 0, left - 1)
    if seen < wanted:
        tl.store(failed, 1)
    return seen >= wanted


@triton.jit(do_not_specialize=["chunk", "tiles", "spins"])
def wait_for_chunk(counters, failed, chunk, tiles, spins):
    _wait(counters + chunk, failed, tiles, spins)


@triton.jit
def _tile(
    x, x_row, x_step, depth, start, stop,
    matrix, out, width, matrix_step, matrix_column, column, arrived,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Compute one tile of `x[start:stop] @ matrix`. A tile whose chunk never arrived is filled with NaN."""
    rows = start.to(tl.int64) + tl.arange(0, BM)
    columns = column.to(tl.int64) * BN + tl.arange(0, BN)
    steps = tl.arange(0, BK)
    # Masked, so that a tile never reads the next chunk, which may not have arrived.
    in_rows = rows[:, None] < stop
    in_columns = columns[None, :] < width
    a = x + rows[:, None] * x_row + steps[None, :] * x_step
    b = matrix + steps[:, None] * matrix_step + columns[None, :] * matrix_column
    total = tl.zeros((BM, BN), dtype=tl.float32)
    for done in range(0, depth, BK):
        left = tl.load(a, mask=in_rows & (steps[None, :] < depth - done), other=0.0, cache_modifier=".cg")
        right = tl.load(b, mask=in_columns & (steps[:, None] < depth - done), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += BK * x_step
        b += BK * matrix_step
    total = tl.where(arrived, total, float("nan"))
    tl.store(out + rows[:, None] * width + columns[None, :], total.to(out.dtype.element_ty), mask=in_rows & in_columns)


@triton.jit(do_not_specialize=["tokens", "chunks", "chunk_rows", "first", "step", "spins"])
def chunked_matmul(
    x, tokens, depth, x_row, x_step,
    b0, out0, width0, b0_step, b0_column,
    b1, out1, width1, b1_step, b1_column,
    b2, out2, width2, b2_step, b2_column,
    counters, failed, chunks, chunk_rows, first, step, spins,
    MATRICES: tl.constexpr, WAITS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th tile. Tiles are numbered chunk by chunk, with the matrices side by side."""
    tiles_down = tl.cdiv(chunk_rows, BM)
    end0 = tl.cdiv(width0, BN)
    end1 = end0 + tl.cdiv(width1, BN)
    tiles_across = end1 + tl.cdiv(width2, BN)
    for tile in range(tl.program_id(0), chunks * tiles_down * tiles_across, tl.num_programs(0)):
        chunk = (first + tile // (tiles_down * tiles_across) * step) % chunks
        # Tiles that run together lie in a few rows, so that they share their operands in the cache.
        tile_in_chunk = tile % (tiles_down * tiles_across)
        top = tile_in_chunk // (_GROUP * tiles_across) * _GROUP
        height = tl.minimum(tiles_down - top, _GROUP)
        column = tile_in_chunk % (_GROUP * tiles_across) // height
        start = chunk * chunk_rows + (top + tile_in_chunk % (_GROUP * tiles_across) % height) * BM
        stop = tl.minimum((chunk + 1) * chunk_rows, tokens)
        arrived = chunk >= 0
        if WAITS:
            arrived = _wait(counters + chunk, failed, 1, spins)
        if column < end0:
            _tile(
                x, x_row, x_step, depth, start, stop, b0, out0, width0, b0_step, b0_column, column, arrived, BM, BN, BK
            )
        if MATRICES > 1:  # noqa: SIM102 (the outer test is decided at compile time)
            if (column >= end0) & (column < end1):
                _tile(
                    x, x_row, x_step, depth, start, stop,
                    b1, out1, width1, b1_step, b1_column, column - end0, arrived, BM, BN, BK,
                )  # fmt: skip
        if MATRICES > 2:  # noqa: SIM102
            if column >= end1:
                _tile(
                    x, x_row, x_step, depth, start, stop,
                    b2, out2, width2, b2_step, b2_column, column - end1, arrived, BM, BN, BK,
                )  # fmt: skip
        if not WAITS:
            # All of the program's threads have stored before one of them signals. Peers read the rows too.
            tl.debug_barrier()
            tl.atomic_add(counters + chunk, 1, sem="release", scope="sys")
