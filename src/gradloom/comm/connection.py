"""gloo's sockets between the ranks of one mesh."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradloom.comm.network import GLOO_INTERFACE, gloo_interface
from gradloom.comm.watchdog import Watchdog
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, RankError

CLOSED = "This engine is closed, and so are its communicators. Call close() last."

_UNANSWERED_TAG = 0x7FFFFFFF


class Connection:
    """With `everyone`, a socket to every other rank. Otherwise one to each rank that this one talks to, as a gloo group
    of the two, so that a tree of messages takes only a tree's descriptors. Threads may share it."""

    def __init__(self, store: dist.Store, rank: int, size: int, watchdog: Watchdog, *, everyone: bool) -> None:
        self.store = store
        self._rank, self._watchdog, self._closed = rank, watchdog, False
        self.routes: dict[int, tuple[Any, int]] = {}
        """For each rank that has been reached, a gloo group, and its place in that."""
        if everyone:
            backend = self._open("all", rank, size, "the other ranks to connect")
            self.routes = {peer: (backend, peer) for peer in range(size) if peer != rank}
        watchdog.alarms.append(self.hang_up)

    def reach(self, peers: Iterable[int]) -> None:
        """Each of them must ask for this rank too. In order, so that no ranks wait for each other in a circle."""
        for peer in sorted(peer for peer in set(peers) if peer != self._rank and peer not in self.routes):
            if self._closed:
                raise GradloomError(CLOSED)
            name = f"{min(peer, self._rank)}-{max(peer, self._rank)}"
            place = int(self._rank > peer)
            self.routes[peer] = self._open(name, place, 2, f"rank {peer} to connect"), 1 - place

    def _open(self, name: str, rank: int, size: int, what: str) -> dist.ProcessGroupGloo:
        store, timeout = dist.PrefixStore(name, self.store), timedelta(seconds=self._watchdog.start_patience)
        try:
            with gloo_interface(store):
                return self._watchdog.within(what, partial(torch_compat.new_gloo, store, rank, size, timeout))
        except RankError as error:
            raise RankError(
                f"{error} If all ranks are running, gloo may be on the wrong network: set {GLOO_INTERFACE} to the "
                "interface on which the nodes reach each other."
            ) from error

    def hang_up(self) -> None:
        """Fails every wait for this rank at once. gloo has no call for that, but does it when a wait times out."""
        for backend, place in list(self.routes.values()):
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], place, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Frees the sockets and threads."""
        self.routes, self._closed = {}, True
