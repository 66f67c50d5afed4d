"""A stand-in for symmetric memory, which the driver lacks: each peer's buffer is more memory of this rank's."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import torch

from gradloom.comm import links
from gradloom.core import distributed_compat
from tests.cuda.null import library

_BARRIER_NS = 4000


class _Peers:
    def __init__(self, nbytes, device, group):
        self._rank = group.rank()
        self.buffers = [torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(group.size())]

    def get_buffer(self, rank, shape, dtype):
        buffer = self.buffers[rank].view(dtype)[: math.prod(shape)].view(shape)
        return buffer if rank == self._rank else buffer.as_subclass(_Remote)

    def barrier(self, channel, timeout_ms):
        library.null_spend(torch.cuda.current_stream().cuda_stream, _BARRIER_NS)


class _Remote(torch.Tensor):
    """Copying from it occupies the link."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.copy_:
            with torch._C.DisableTorchFunctionSubclass():
                library.null_read_peer(torch.cuda.current_stream().cuda_stream, args[1].nbytes)
                return func(*args)
        return super().__torch_function__(func, types, args, kwargs)


def symmetric_buffer(nbytes, device, group):
    peers = _Peers(nbytes, device, group)
    return peers.buffers[group.rank()], peers


@contextmanager
def symmetric_memory():
    """Tensor-parallel ranks in here are linked as the GPUs of one node are."""
    with (
        patch.object(distributed_compat, "symmetric_buffer", symmetric_buffer),
        patch.object(links, "connect", links.SymmetricLink),
    ):
        yield
