"""The symmetric-memory link's slots and barriers, on files that the ranks map in place of GPU memory."""

import itertools
import math
import time
from contextlib import ExitStack, nullcontext
from unittest.mock import MagicMock, patch

import torch

from gradloom import Layout, Overlap
from gradloom.comm.links import SymmetricLink
from gradloom.comm.mesh import Mesh
from gradloom.core import distributed_compat
from gradloom.core.fast_paths import FastPaths
from gradloom.grads.linear import GEMM
from gradloom.tensor_parallel.overlap import Matrix, OverlapSchedule
from gradloom.tensor_parallel.placements import TP


class Mapped:
    def __init__(self, mesh, path, nbytes):
        self.mesh, self.memory = mesh, None
        if mesh.rank == 0:
            path.write_bytes(b"\xff" * (nbytes * mesh.size))
        self.barrier()
        self.memory = torch.from_file(str(path), True, nbytes * mesh.size, dtype=torch.uint8).view(mesh.size, nbytes)

    def get_buffer(self, rank, shape, dtype):
        if self.mesh.rank == 1 and rank != 1:
            time.sleep(0.01)  # a slow reader, whose peers would overwrite what it hasn't read
        return self.memory[rank].view(dtype)[: math.prod(shape)].view(shape)

    def barrier(self, channel=0, timeout_ms=0):
        self.mesh.host.barrier("symmetric memory")


def through_mapped_files(folder):
    mesh, made = Mesh(Layout(tp=3), device="cpu"), itertools.count()

    def allocate(nbytes, device, group):
        handle = Mapped(mesh, folder / str(next(made)), nbytes)
        return handle.memory[mesh.rank], handle

    with ExitStack() as stack:
        stack.enter_context(patch.object(distributed_compat, "symmetric_buffer", allocate))
        stack.enter_context(patch.object(mesh.group(TP), "process_group", object()))
        stack.enter_context(patch.object(mesh.group(TP), "send_recv", None))
        streams = {"current_stream": MagicMock(), "stream": nullcontext}
        stack.enter_context(patch.multiple(torch.cuda, is_current_stream_capturing=lambda: False, **streams))
        stack.enter_context(patch.object(mesh, "new_stream", MagicMock()))
        link = SymmetricLink(mesh, TP)
        assert link.works()
        schedule = OverlapSchedule(name="layer", switches=Overlap(), fast=FastPaths(tp_overlap=True), link=link)
        for tokens in (7, 2, 30_001, 7):
            torch.manual_seed(tokens)
            rows = -(-tokens // 3)
            x, weights = torch.randn(3, tokens, 4), torch.randn(3, 4, 16)
            total = torch.nn.functional.pad((x @ weights).sum(0), (0, 0, 0, 3 * rows - tokens))
            part = schedule.matmul_scatter(x[mesh.rank], Matrix(GEMM, weights[mesh.rank].t()))
            whole, (product,) = schedule.gather_matmul(part, [Matrix(GEMM, weights[0])], tokens)
            torch.testing.assert_close(part, total.view(3, rows, 16)[mesh.rank])
            torch.testing.assert_close(product, whole @ weights[0].t())
            torch.testing.assert_close(whole, total[:tokens])
    return next(made)


def test_chunks_arrive_and_the_buffer_grows_once(ranks, tmp_path):
    assert ranks.run(3, through_mapped_files, tmp_path) == [2] * 3
