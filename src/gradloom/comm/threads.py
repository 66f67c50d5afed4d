"""Collectives between the threads of one process, on which a way of sharding can be tried without ranks."""

from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from gradloom.core.errors import RankError


class ThreadGroup:
    """The collectives of a `Group`, between threads. Each is complete when it returns."""

    def __init__(self, queues: list[list[SimpleQueue[Any]]], rank: int) -> None:
        """`queues[a][b]` carries messages from rank a to rank b."""
        self._queues = queues
        self.rank = rank
        self.size = len(queues)

    @classmethod
    def connected(cls, size: int) -> list["ThreadGroup"]:
        """Return each rank's end of a new group."""
        queues: list[list[SimpleQueue[Any]]] = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
        return [cls(queues, rank) for rank in range(size)]

    def _gather(self, tensor: Tensor, tag: str) -> Tensor:
        for queue in self._queues[self.rank]:
            queue.put((tag, tensor.clone()))
        messages = [queues[self.rank].get() for queues in self._queues]
        if any(message is None or message[0] != tag for message in messages):
            raise RankError(f"Not all ranks took part in the transfer of {tag}.")
        return torch.stack([message[1] for message in messages])

    def close(self) -> None:
        """Keep the other threads from waiting for this one."""
        for queue in self._queues[self.rank]:
            queue.put(None)

    def all_reduce(self, tensor: Tensor, tag: str) -> "ThreadGroup":
        tensor.copy_(self._gather(tensor, tag).sum(0))
        return self

    def all_gather(self, out: Tensor, shard: Tensor, tag: str) -> "ThreadGroup":
        out.copy_(self._gather(shard, tag).view(out.shape))
        return self

    def reduce_scatter(self, out: Tensor, full: Tensor, tag: str) -> "ThreadGroup":
        out.copy_(self._gather(full, tag).sum(0).view(self.size, *out.shape)[self.rank])
        return self

    def wait(self) -> None:
        pass
