"""How the chunks of a pipelined all-gather or reduce-scatter travel: by send and receive, or through symmetric memory.

The caller computes on each chunk while the next one is on its way.
"""

import math
import socket
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.comm.mesh import Mesh
from gradloom.core import distributed_compat
from gradloom.core.axes import Axes

_FIRST_BYTES = 1 << 20


class Link:
    """Send and receive, on any back end. Buffers hold one chunk for each rank along their first dimension."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def gather(self, gathered: Tensor, tag: str) -> Iterator[int]:
        """Fill in the other ranks' chunks. Yields chunks rank, rank - 1, ..., each while the next is on its way."""
        rank, size = self.group.rank, self.group.size
        for step in range(size - 1):
            ready = (rank - step) % size
            send = gathered[ready], (rank + 1) % size
            receive = gathered[(ready - 1) % size], (rank - 1) % size
            transfer = self.group.send_recv([send], [receive], tag)
            yield ready
            transfer.wait()
        yield (rank + 1) % size

    def outbox(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Return the buffer for the next `scatter`."""
        return like.new_empty(shape)

    def scatter(self, parts: Tensor, arrived: Tensor, produce: Callable[[int], None], tag: str) -> None:
        """Have `produce` fill chunks rank + 1, rank + 2, ... of `parts`, and send each to its rank meanwhile.

        This rank's own chunk comes last. What the others computed for it lands in `arrived`.
        """
        rank, size = self.group.rank, self.group.size
        transfers = []
        for step in range(1, size):
            target, source = (rank + step) % size, (rank - step) % size
            produce(target)
            transfers.append(self.group.send_recv([(parts[target], target)], [(arrived[step - 1], source)], tag))
        produce(rank)
        for transfer in transfers:
            transfer.wait()


class _SymmetricBuffer(NamedTuple):
    memory: Tensor
    handle: Any
    """torch's handle, which maps the peers' buffers and has their barrier."""


class SymmetricLink(Link):
    """Each GPU copies chunks straight out of its peers' memory, with a copy engine, so the GEMM keeps all its cores.

    A barrier before a read says that the chunk is written. One after the last read lets its owner write again.
    """

    def __init__(self, mesh: Mesh, axes: Axes) -> None:
        super().__init__(mesh.group(axes))
        self._device = mesh.device
        self._timeout_ms = min(int(mesh.timeout * 1000), 2**31 - 1)
        self._stream: Any = mesh.new_stream()
        # Outgrown buffers stay, because a CUDA graph may refer to them. Each is at least twice the one before.
        self._buffers: list[_SymmetricBuffer] = []

    def _reserve(self, nbytes: int) -> bool:
        """Return whether the buffer can hold so much. It grows if need be, which is collective, except in a capture."""
        capacity = self._buffers[-1].memory.numel() if self._buffers else 0
        if nbytes > capacity and not torch.cuda.is_current_stream_capturing():
            assert self.group.process_group is not None
            capacity = max(nbytes, 2 * capacity, _FIRST_BYTES)
            memory, handle = distributed_compat.symmetric_buffer(capacity, self._device, self.group.process_group)
            self._buffers.append(_SymmetricBuffer(memory, handle))
        return 0 < nbytes <= capacity

    def _buffer_of(self, rank: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._buffers[-1].handle.get_buffer(rank, shape, dtype)

    def _barrier(self) -> None:
        self._buffers[-1].handle.barrier(0, self._timeout_ms)

    def gather(self, gathered: Tensor, tag: str) -> Iterator[int]:
        rank, size = self.group.rank, self.group.size
        shape = tuple(gathered.shape[1:])
        if not self._reserve(gathered[0].nbytes):
            yield from super().gather(gathered, tag)
            return
        current = torch.cuda.current_stream(self._device)
        landed = []
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            self._buffer_of(rank, shape, gathered.dtype).copy_(gathered[rank])
            self._barrier()
            for step in range(1, size):
                source = (rank - step) % size
                gathered[source].copy_(self._buffer_of(source, shape, gathered.dtype))
                landed.append((source, self._stream.record_event()))
            self._barrier()
        yield rank
        for source, event in landed:
            current.wait_event(event)
            yield source
        current.wait_stream(self._stream)

    def outbox(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if not self._reserve(math.prod(shape) * like.element_size()):
            return super().outbox(shape, like)
        return self._buffer_of(self.group.rank, shape, like.dtype)

    def scatter(self, parts: Tensor, arrived: Tensor, produce: Callable[[int], None], tag: str) -> None:
        rank, size = self.group.rank, self.group.size
        if not self._reserve(parts.nbytes):
            return super().scatter(parts, arrived, produce, tag)
        current = torch.cuda.current_stream(self._device)
        for step in range(1, size):
            produce((rank + step) % size)
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                self._barrier()
                peers_parts = self._buffer_of((rank - step) % size, tuple(parts.shape), parts.dtype)
                arrived[step - 1].copy_(peers_parts[rank])
                if step == size - 1:
                    self._barrier()
        produce(rank)
        current.wait_stream(self._stream)

    def works(self) -> bool:
        """Whether a trial gather brings the right values. Collective."""
        expected = torch.arange(1, self.group.size + 1, device=self._device).repeat_interleave(64).view(-1, 64)
        gathered = expected * (expected == self.group.rank + 1)
        list(self.gather(gathered, "a trial of symmetric memory"))
        return torch.equal(gathered, expected)


def connect(mesh: Mesh, axes: Axes) -> Link:
    """Return the best link between this rank's peers along `axes`. Collective over them."""
    if mesh.device.type != "cuda" or mesh.simulated:
        return Link(mesh.group(axes))
    # Symmetric memory needs one node, a card for each rank, and peer access between all those cards.
    count = torch.cuda.device_count()
    reachable = {
        str(torch.cuda.get_device_properties(index).uuid)
        for index in range(count)
        if index == mesh.device.index or torch.cuda.can_device_access_peer(mesh.device, index)
    }
    mine = (socket.gethostname(), str(torch.cuda.get_device_properties(mesh.device).uuid), reachable)
    peers = mesh.host_group(axes).all_gather_object(mine, "the choice of a link")
    hosts = {host for host, _, _ in peers}
    cards = {card for _, card, _ in peers}
    if len(hosts) > 1 or len(cards) < len(peers) or not all(cards <= seen for _, _, seen in peers):
        return Link(mesh.group(axes))
    link = SymmetricLink(mesh, axes)
    try:
        problem = None if link.works() else "a trial gave wrong values"
    except (RuntimeError, ImportError) as error:
        problem = str(error)
    problems = [text for text in mesh.host_group(axes).all_gather_object(problem, "the choice of a link") if text]
    if problems:
        warnings.warn(f"Symmetric memory is not usable ({problems[0]}), so chunks go by NCCL.", stacklevel=1)
        return Link(mesh.group(axes))
    return link
