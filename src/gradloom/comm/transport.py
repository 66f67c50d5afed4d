"""How bytes move on each back end.

Each method starts a collective and returns the function that finishes it. `key` is a hash of all that the group has
launched so far. With `comm_dtype`, values travel in that dtype and are summed in their own, so each rank's part rounds
once. A reduce-scatter with `add` adds its result to `out`, and may spoil `whole`.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from gradloom.comm.network import GLOO_INTERFACE, gloo_interface
from gradloom.comm.watchdog import Watchdog
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, RankError

Finish = Callable[[], None]
Transfers = Sequence[tuple[Tensor, int]]

CLOSED = "This engine is closed, and so are its communicators. Call close() last."

_UNANSWERED_TAG = 0x7FFFFFFF
_SMALL = 1 << 14


class Transport(Protocol):
    def all_reduce(self, key: int, tensor: Tensor, op: str, comm_dtype: torch.dtype | None) -> Finish: ...
    def all_gather(self, key: int, out: Tensor, part: Tensor) -> Finish: ...
    def reduce_scatter(
        self, key: int, out: Tensor, whole: Tensor, comm_dtype: torch.dtype | None, add: bool
    ) -> Finish: ...
    def broadcast(self, key: int, tensor: Tensor, src: int) -> Finish: ...
    def exchange(self, key: int, sends: Transfers, receives: Transfers) -> Finish: ...
    def all_to_all(
        self, key: int, outs: Sequence[Tensor], parts: Sequence[Tensor], coming: Sequence[int], leaving: Sequence[int]
    ) -> Finish: ...


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else tensor.view(-1)


def _combine(out: Tensor, parts: Sequence[Tensor], op: str = "sum") -> None:
    """Fold `parts` into `out` in order. Only the first two may alias it."""
    fold = torch.add if op == "sum" else torch.maximum
    if len(parts) > 1 and parts[0].dtype == out.dtype:
        fold(parts[0], parts[1], out=out)
        rest = parts[2:]
    else:
        out.copy_(parts[0])
        rest = parts[1:]
    for part in rest:
        fold(out, part, out=out)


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


class P2PTransport:
    """Collectives as tagged sends and receives, on gloo.

    That is three times faster than gloo's own reduce-scatter and all-gather, and safe: gloo aborts the process when
    sizes differ, but ranks that disagree use different tags, so no payload moves. A group is only a list of ranks.
    """

    def __init__(self, connection: Connection | None, ranks: Sequence[int], rank: int, patience: float) -> None:
        self._connection, self._ranks, self._rank = connection, ranks, rank
        self._patience = timedelta(seconds=patience)

    @cached_property
    def _peers(self) -> list[int]:
        return [peer for peer in range(len(self._ranks)) if peer != self._rank]

    def exchange(self, key: int, sends: Transfers, receives: Transfers) -> Finish:
        for (source, _), (target, _) in zip(*(self._with_self(side) for side in (sends, receives)), strict=True):
            target.copy_(source)
        works = self._post(key, sends, receives)

        def finish() -> None:
            for work in works:
                work.wait(self._patience)

        return finish

    def all_to_all(
        self, key: int, outs: Sequence[Tensor], parts: Sequence[Tensor], coming: Sequence[int], leaving: Sequence[int]
    ) -> Finish:
        sends = [(piece, peer) for part in parts for peer, piece in enumerate(part.split(list(leaving)))]
        receives = [(piece, peer) for out in outs for peer, piece in enumerate(out.split(list(coming)))]
        return self.exchange(key, sends, receives)

    def _with_self(self, transfers: Transfers) -> Transfers:
        return [transfer for transfer in transfers if transfer[1] == self._rank]

    def _post(self, key: int, sends: Transfers, receives: Transfers) -> list[dist.Work]:
        posts = [
            (verb, tensor, self._ranks[peer])
            for verb, transfers in (("recv", receives), ("send", sends))
            for tensor, peer in transfers
            if peer != self._rank and tensor.numel()
        ]
        if not posts:
            return []
        assert self._connection is not None
        if new := [peer for _, _, peer in posts if peer not in self._connection.routes]:
            self._connection.reach(new)
        works, earlier = [], dict[tuple[str, int], int]()
        for verb, tensor, peer in posts:
            backend, place = self._connection.routes[peer]
            number = earlier[verb, peer] = earlier.get((verb, peer), -1) + 1
            works.append(getattr(backend, verb)([tensor], place, (key + number) & 0x7FFFFFFF))
        return works

    def all_gather(self, key: int, out: Tensor, part: Tensor) -> Finish:
        return self._share(key, out.view(len(self._ranks), part.numel()).unbind(), part.view(-1))

    def _share(self, key: int, parts: Sequence[Tensor], mine: Tensor) -> Finish:
        finish = self.exchange(key, [(mine, p) for p in self._peers], [(parts[p], p) for p in self._peers])
        if parts[self._rank].data_ptr() != mine.data_ptr():
            parts[self._rank].copy_(mine)
        return finish

    def reduce_scatter(self, key: int, out: Tensor, whole: Tensor, comm_dtype: torch.dtype | None, add: bool) -> Finish:
        parts = whole.to(comm_dtype or whole.dtype).view(len(self._ranks), out.numel()).unbind()
        return self._sum_into(key, out.view(-1), parts, "sum", add)

    def _sum_into(self, key: int, out: Tensor, parts: Sequence[Tensor], op: str, add: bool = False) -> Finish:
        mine = parts[self._rank]
        arrived = [(torch.empty_like(mine), peer) for peer in self._peers]
        moved = self.exchange(key, [(parts[peer], peer) for peer in self._peers], arrived)

        def finish() -> None:
            moved()
            _combine(out, [*[out] * add, mine, *(tensor for tensor, _ in arrived)], op)

        return finish

    def all_reduce(self, key: int, tensor: Tensor, op: str, comm_dtype: torch.dtype | None) -> Finish:
        flat, size = tensor.view(-1), len(self._ranks)
        sent = flat.to(comm_dtype or flat.dtype)
        if size <= 2 or flat.numel() <= _SMALL:
            # All ranks add in rank order, so that their results are bit-equal.
            own = self._rank < 2 or sent.dtype != flat.dtype
            parts = [torch.empty_like(sent) for _ in self._peers]
            parts.insert(self._rank, sent if own else sent.clone())
            moved = self._share(key, parts, parts[self._rank])

            def finish() -> None:
                moved()
                _combine(flat, parts, op)

            return finish

        slices = flat.tensor_split(size)
        summed = self._sum_into(key, slices[self._rank], sent.tensor_split(size), op)

        def finish_both() -> None:
            summed()
            self._share(key + 1, slices, slices[self._rank])()

        return finish_both

    def broadcast(self, key: int, tensor: Tensor, src: int) -> Finish:
        if self._rank == src:
            return self.exchange(key, [(tensor, peer) for peer in self._peers], [])
        return self.exchange(key, [], [(tensor, src)])


class NcclTransport:
    """The back end's own collectives. On a GPU they run on `stream`; without one they are done when they return.

    Scratch is allocated on the caller's stream, and all operands stay referenced until the caller has waited for the
    closing event, so the allocator never hands out memory that a transfer still uses.
    """

    def __init__(self, group: dist.ProcessGroup, stream: torch.cuda.Stream | None) -> None:
        self._group, self._size, self.stream = group, group.size(), stream
        self._device = -1 if stream is None else stream.device.index
        self._fork: Any = None if stream is None else torch.cuda.Event()
        self.last_event: torch.cuda.Event | None = None

    def _run(self, work: Callable[[], object]) -> Finish:
        stream = self.stream
        if stream is None:
            work()
            return lambda: None
        # By hand, since `wait_stream` and `with stream` together take the host as long as the collective's launch.
        caller = torch_compat.current_stream(self._device)
        self._fork.record(caller)
        self._fork.wait(stream)
        torch.cuda.set_stream(stream)
        try:
            work()
        finally:
            torch.cuda.set_stream(caller)
        event = self.last_event = torch.cuda.Event()
        event.record(stream)
        return lambda _operands=work: event.wait(torch_compat.current_stream(self._device))  # type: ignore[misc]

    def all_gather(self, key: int, out: Tensor, part: Tensor) -> Finish:
        return self._run(lambda: torch_compat.all_gather_single(_flat(out), _flat(part), group=self._group))

    def reduce_scatter(self, key: int, out: Tensor, whole: Tensor, comm_dtype: torch.dtype | None, add: bool) -> Finish:
        out, whole = _flat(out), _flat(whole)
        if not add:
            return self._run(self._scatter_sum(out, whole, comm_dtype))
        mine = whole.narrow(0, self._group.rank() * out.numel(), out.numel())
        scatter = self._scatter_sum(mine, whole, comm_dtype)
        return self._run(lambda: (scatter(), out.add_(mine)))

    def _scatter_sum(self, out: Tensor, whole: Tensor, comm_dtype: torch.dtype | None) -> Callable[[], object]:
        if comm_dtype is None:
            return lambda: torch_compat.reduce_scatter_single(out, whole, group=self._group)
        sent, arrived = torch.empty_like(whole, dtype=comm_dtype), torch.empty_like(whole, dtype=comm_dtype)

        def work() -> None:
            dist.all_to_all_single(arrived, sent.copy_(whole), group=self._group)
            torch.sum(arrived.view(self._size, -1), 0, dtype=out.dtype, out=out)

        return work

    def all_reduce(self, key: int, tensor: Tensor, op: str, comm_dtype: torch.dtype | None) -> Finish:
        if comm_dtype is None:
            kind = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
            return self._run(lambda: dist.all_reduce(tensor, kind, group=self._group))
        flat = tensor.view(-1)
        mine = flat.view(self._size, -1)[self._group.rank()]
        scatter = self._scatter_sum(mine, flat, comm_dtype)

        def work() -> None:
            scatter()
            torch_compat.all_gather_single(flat, mine, group=self._group)

        return self._run(work)

    def broadcast(self, key: int, tensor: Tensor, src: int) -> Finish:
        return self._run(lambda: dist.broadcast(tensor, group=self._group, group_src=src))

    def all_to_all(
        self, key: int, outs: Sequence[Tensor], parts: Sequence[Tensor], coming: Sequence[int], leaving: Sequence[int]
    ) -> Finish:
        def work() -> None:
            for out, part in zip(outs, parts, strict=True):
                dist.all_to_all_single(out, part, list(coming), list(leaving), group=self._group)

        return self._run(work)

    @cached_property
    def _members(self) -> list[int]:
        """Given a place in the group instead, torch searches all its ranks for each transfer."""
        return dist.get_process_group_ranks(self._group)

    def exchange(self, key: int, sends: Transfers, receives: Transfers) -> Finish:
        ops = [
            dist.P2POp(verb, tensor, self._members[peer], self._group)
            for verb, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in transfers
            if tensor.numel()
        ]
        if self.stream is None and ops:  # As on a GPU, a send doesn't hold the host.
            works = dist.batch_isend_irecv(ops)
            return lambda _operands=ops: [work.wait() for work in works] and None  # type: ignore[misc,return-value]
        return self._run(lambda: [work.wait() for work in dist.batch_isend_irecv(ops)] if ops else None)
