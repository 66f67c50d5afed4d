"""How many threads torch uses on the host."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def host_threads(count: int) -> Iterator[None]:
    """Comparing takes one: its operations are many and small, and on a busy machine each would wait for the thread
    that has no core."""
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
