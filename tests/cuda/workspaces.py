"""Finding replays whose GEMMs write to a cuBLAS workspace that torch has freed since the capture."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.cuda import null


def _is_held(start, size):
    for segment in torch.cuda.memory_snapshot():
        if segment["address"] <= start < segment["address"] + segment["total_size"]:
            in_graph_pool = tuple(segment["segment_pool_id"]) != (0, 0)
            blocks = (block for block in segment["blocks"] if block["state"] == "active_allocated")
            return in_graph_pool or any(b["address"] == start and b["requested_size"] >= size for b in blocks)
    return False


@contextmanager
def checking_workspaces():
    """Such a replay becomes a fault of the driver. Yields the workspaces that replays have used."""
    replay, seen = torch.cuda.CUDAGraph.replay, set()

    def checked(graph):
        with null.tracing() as events:
            replay(graph)
        used = {(int(event[1]), int(event[2])) for event in events if event[0] == "workspace"}
        seen.update(used)
        if not all(_is_held(*workspace) for workspace in used):
            null.library.null_fault(b"a replay writes to a freed workspace")

    with patch.object(torch.cuda.CUDAGraph, "replay", checked):
        yield seen
