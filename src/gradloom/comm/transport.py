"""The two implementations of the collectives: sends and receives on gloo, and NCCL's own.

Each method of a transport launches a collective and returns the function that waits for it. They share these arguments:

- `key` is a hash of every collective that the group has launched so far. gloo uses it as the messages' tag.
- `comm_dtype` is the dtype on the wire. The sum is still taken in the tensor's own dtype, so each rank's contribution
  is rounded only once.
- `add` makes a reduce-scatter add its result to `out`. It may then overwrite its input.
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
from gradloom.core import distributed_compat, torch_compat
from gradloom.core.errors import GradloomError, RankError

Finish = Callable[[], None]
"""Waits for a collective. On a GPU it makes the current stream wait, not the host."""
Transfers = Sequence[tuple[Tensor, int]]
"""Tensors, each with the rank in the group that it is sent to or received from."""

CLOSED = "This engine is closed, and so are its communicators. Call close() last."

_MAX_TAG = 0x7FFFFFFF
_DIRECT_ALL_REDUCE_NUMEL = 1 << 14


class Transport(Protocol):
    def all_reduce(self, key: int, tensor: Tensor, op: str, comm_dtype: torch.dtype | None) -> Finish: ...
    def all_gather(self, key: int, out: Tensor, part: Tensor) -> Finish: ...
    def reduce_scatter(
        self, key: int, out: Tensor, full: Tensor, comm_dtype: torch.dtype | None, add: bool
    ) -> Finish: ...
    def broadcast(self, key: int, tensor: Tensor, src: int) -> Finish: ...
    def send_recv(self, key: int, sends: Transfers, receives: Transfers) -> Finish: ...
    def all_to_all(
        self,
        key: int,
        outs: Sequence[Tensor],
        parts: Sequence[Tensor],
        output_splits: Sequence[int],
        input_splits: Sequence[int],
    ) -> Finish: ...


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else tensor.view(-1)


def _reduce_into(out: Tensor, parts: Sequence[Tensor], op: str = "sum") -> None:
    """Reduce `parts` into `out`, in order. Only the first two may alias `out`."""
    reduce = torch.add if op == "sum" else torch.maximum
    if len(parts) > 1 and parts[0].dtype == out.dtype:
        reduce(parts[0], parts[1], out=out)
        rest = parts[2:]
    else:
        out.copy_(parts[0])
        rest = parts[1:]
    for part in rest:
        reduce(out, part, out=out)


class Connection:
    """The gloo sockets from this rank to the other ranks of a mesh. Threads may share it.

    With `all_pairs`, it connects to every rank at once. Otherwise it connects to a peer on first use, through a gloo
    group of just the two. Messages along a tree then need only log2(size) sockets.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, watchdog: Watchdog, *, all_pairs: bool) -> None:
        self.store = store
        self._rank = rank
        self._watchdog = watchdog
        self._closed = False
        self.routes: dict[int, tuple[Any, int]] = {}
        """Maps each connected peer to a gloo group and to the peer's rank in that group."""
        if all_pairs:
            backend = self._open("all", rank, size, "the other ranks to connect")
            self.routes = {peer: (backend, peer) for peer in range(size) if peer != rank}
        watchdog.alarms.append(self.hang_up)

    def reach(self, peers: Iterable[int]) -> None:
        """Connect to these peers, each of which must also ask for this rank.

        Every rank connects in ascending order, so that ranks can't wait for each other in a cycle.
        """
        new_peers = {peer for peer in peers if peer != self._rank and peer not in self.routes}
        for peer in sorted(new_peers):
            if self._closed:
                raise GradloomError(CLOSED)
            name = f"{min(peer, self._rank)}-{max(peer, self._rank)}"
            rank_in_pair = int(self._rank > peer)
            backend = self._open(name, rank_in_pair, 2, f"rank {peer} to connect")
            self.routes[peer] = backend, 1 - rank_in_pair

    def _open(self, name: str, rank: int, size: int, what: str) -> dist.ProcessGroupGloo:
        store = dist.PrefixStore(name, self.store)
        timeout = timedelta(seconds=self._watchdog.start_patience)
        try:
            with gloo_interface(store):
                return self._watchdog.within(what, partial(distributed_compat.new_gloo, store, rank, size, timeout))
        except RankError as error:
            raise RankError(
                f"{error} If all ranks are running, gloo may be on the wrong network: set {GLOO_INTERFACE} to the "
                "interface on which the nodes reach each other."
            ) from error

    def hang_up(self) -> None:
        """Make every peer that waits for this rank fail at once.

        gloo has no call for that, but it closes its sockets when a wait times out. So this waits for a message that
        nobody sends.
        """
        for backend, peer in list(self.routes.values()):
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, _MAX_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Free the sockets and threads."""
        self.routes = {}
        self._closed = True


class P2PTransport:
    """Collectives built from tagged sends and receives on gloo.

    These are three times faster than gloo's own reduce-scatter and all-gather. They are also safer. gloo aborts the
    process when the ranks' sizes differ, but here such ranks use different tags, so no payload moves. A group needs no
    connection of its own: it is only a list of ranks.
    """

    def __init__(self, connection: Connection | None, ranks: Sequence[int], rank: int, patience: float) -> None:
        self._connection = connection
        self._ranks = ranks
        self._rank = rank
        self._patience = timedelta(seconds=patience)

    @cached_property
    def _peers(self) -> list[int]:
        return [peer for peer in range(len(self._ranks)) if peer != self._rank]

    def send_recv(self, key: int, sends: Transfers, receives: Transfers) -> Finish:
        for source, target in zip(self._local(sends), self._local(receives), strict=True):
            target.copy_(source)
        works = self._post(key, sends, receives)

        def finish() -> None:
            for work in works:
                work.wait(self._patience)

        return finish

    def all_to_all(
        self,
        key: int,
        outs: Sequence[Tensor],
        parts: Sequence[Tensor],
        output_splits: Sequence[int],
        input_splits: Sequence[int],
    ) -> Finish:
        sends = [(piece, peer) for part in parts for peer, piece in enumerate(part.split(list(input_splits)))]
        receives = [(piece, peer) for out in outs for peer, piece in enumerate(out.split(list(output_splits)))]
        return self.send_recv(key, sends, receives)

    def _local(self, transfers: Transfers) -> list[Tensor]:
        return [tensor for tensor, peer in transfers if peer == self._rank]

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
        if new_peers := [peer for _, _, peer in posts if peer not in self._connection.routes]:
            self._connection.reach(new_peers)
        works = []
        posted: dict[tuple[str, int], int] = {}
        for verb, tensor, peer in posts:
            # Successive tensors between the same two ranks get successive tags.
            index = posted.get((verb, peer), 0)
            posted[verb, peer] = index + 1
            backend, peer_in_backend = self._connection.routes[peer]
            works.append(getattr(backend, verb)([tensor], peer_in_backend, (key + index) & _MAX_TAG))
        return works

    def all_gather(self, key: int, out: Tensor, part: Tensor) -> Finish:
        return self._gather_into(key, out.view(len(self._ranks), part.numel()).unbind(), part.view(-1))

    def _gather_into(self, key: int, parts: Sequence[Tensor], local: Tensor) -> Finish:
        """All-gather every rank's `local` into `parts`."""
        sends = [(local, peer) for peer in self._peers]
        receives = [(parts[peer], peer) for peer in self._peers]
        finish = self.send_recv(key, sends, receives)
        if parts[self._rank].data_ptr() != local.data_ptr():
            parts[self._rank].copy_(local)
        return finish

    def reduce_scatter(self, key: int, out: Tensor, full: Tensor, comm_dtype: torch.dtype | None, add: bool) -> Finish:
        parts = full.to(comm_dtype or full.dtype).view(len(self._ranks), out.numel()).unbind()
        return self._scatter_reduce(key, out.view(-1), parts, "sum", add)

    def _scatter_reduce(self, key: int, out: Tensor, parts: Sequence[Tensor], op: str, add: bool = False) -> Finish:
        """Send `parts[i]` to rank i, and reduce the parts that are meant for this rank into `out`."""
        local = parts[self._rank]
        receives = [(torch.empty_like(local), peer) for peer in self._peers]
        wait = self.send_recv(key, [(parts[peer], peer) for peer in self._peers], receives)

        def finish() -> None:
            wait()
            operands = [out, local] if add else [local]
            operands += [tensor for tensor, _ in receives]
            _reduce_into(out, operands, op)

        return finish

    def all_reduce(self, key: int, tensor: Tensor, op: str, comm_dtype: torch.dtype | None) -> Finish:
        """All-gather a small tensor and reduce it locally. A large one is reduce-scattered and then all-gathered."""
        flat = tensor.view(-1)
        size = len(self._ranks)
        sent = flat.to(comm_dtype or flat.dtype)
        if size <= 2 or flat.numel() <= _DIRECT_ALL_REDUCE_NUMEL:
            # All ranks add in rank order, so that their results are bit-equal.
            needs_copy = self._rank >= 2 and sent.dtype == flat.dtype  # Only the first two parts may alias the output.
            parts = [torch.empty_like(sent) for _ in self._peers]
            parts.insert(self._rank, sent.clone() if needs_copy else sent)
            wait_for_parts = self._gather_into(key, parts, parts[self._rank])

            def finish() -> None:
                wait_for_parts()
                _reduce_into(flat, parts, op)

            return finish

        shards = flat.tensor_split(size)
        wait_for_shard = self._scatter_reduce(key, shards[self._rank], sent.tensor_split(size), op)

        def finish_and_gather() -> None:
            wait_for_shard()
            self._gather_into(key + 1, shards, shards[self._rank])()

        return finish_and_gather

    def broadcast(self, key: int, tensor: Tensor, src: int) -> Finish:
        if self._rank == src:
            return self.send_recv(key, [(tensor, peer) for peer in self._peers], [])
        return self.send_recv(key, [], [(tensor, src)])


class NcclTransport:
    """The process group's own collectives. On a GPU they run on `stream`. With no stream they block.

    Scratch buffers are allocated on the caller's stream, and the returned function keeps every operand alive until the
    caller has waited. So the allocator never hands out memory that a collective still uses, and `record_stream` isn't
    needed.
    """

    def __init__(self, group: dist.ProcessGroup, stream: torch.cuda.Stream | None) -> None:
        self.stream = stream
        self._group = group
        self._size = group.size()
        self._device = -1 if stream is None else stream.device.index
        self._fork: Any = None if stream is None else torch.cuda.Event()
        self.last_event: torch.cuda.Event | None = None

    def _run(self, work: Callable[[], object]) -> Finish:
        """Run `work` on the communication stream, after everything that the caller's stream has been given so far."""
        stream = self.stream
        if stream is None:
            work()
            return lambda: None
        # `wait_stream` and `with stream` together would take the host as long as the collective's launch.
        caller = torch_compat.current_stream(self._device)
        self._fork.record(caller)
        self._fork.wait(stream)
        torch.cuda.set_stream(stream)
        try:
            work()
        finally:
            torch.cuda.set_stream(caller)
        event = torch.cuda.Event()
        event.record(stream)
        self.last_event = event
        # The default argument keeps the operands alive.
        return lambda _operands=work: event.wait(torch_compat.current_stream(self._device))  # type: ignore[misc]

    def all_gather(self, key: int, out: Tensor, part: Tensor) -> Finish:
        return self._run(lambda: distributed_compat.all_gather_single(_flat(out), _flat(part), group=self._group))

    def reduce_scatter(self, key: int, out: Tensor, full: Tensor, comm_dtype: torch.dtype | None, add: bool) -> Finish:
        out = _flat(out)
        full = _flat(full)
        if not add:
            return self._run(self._prepare_reduce_scatter(out, full, comm_dtype))
        shard = full.narrow(0, self._group.rank() * out.numel(), out.numel())
        scatter = self._prepare_reduce_scatter(shard, full, comm_dtype)

        def work() -> None:
            scatter()
            out.add_(shard)

        return self._run(work)

    def _prepare_reduce_scatter(
        self, out: Tensor, full: Tensor, comm_dtype: torch.dtype | None
    ) -> Callable[[], object]:
        """Allocate the scratch buffers of a reduce-scatter, and return the function that launches it."""
        if comm_dtype is None:
            return lambda: distributed_compat.reduce_scatter_single(out, full, group=self._group)
        # NCCL would add in `comm_dtype` too, so the parts go through an all-to-all and are added here.
        sent = torch.empty_like(full, dtype=comm_dtype)
        received = torch.empty_like(full, dtype=comm_dtype)

        def work() -> None:
            dist.all_to_all_single(received, sent.copy_(full), group=self._group)
            torch.sum(received.view(self._size, -1), 0, dtype=out.dtype, out=out)

        return work

    def all_reduce(self, key: int, tensor: Tensor, op: str, comm_dtype: torch.dtype | None) -> Finish:
        if comm_dtype is None:
            kind = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
            return self._run(lambda: dist.all_reduce(tensor, kind, group=self._group))
        flat = tensor.view(-1)
        shard = flat.view(self._size, -1)[self._group.rank()]
        scatter = self._prepare_reduce_scatter(shard, flat, comm_dtype)

        def work() -> None:
            scatter()
            distributed_compat.all_gather_single(flat, shard, group=self._group)

        return self._run(work)

    def broadcast(self, key: int, tensor: Tensor, src: int) -> Finish:
        return self._run(lambda: dist.broadcast(tensor, group=self._group, group_src=src))

    def all_to_all(
        self,
        key: int,
        outs: Sequence[Tensor],
        parts: Sequence[Tensor],
        output_splits: Sequence[int],
        input_splits: Sequence[int],
    ) -> Finish:
        def work() -> None:
            for out, part in zip(outs, parts, strict=True):
                dist.all_to_all_single(out, part, list(output_splits), list(input_splits), group=self._group)

        return self._run(work)

    @cached_property
    def _global_ranks(self) -> list[int]:
        """Cache the group's global ranks. Given a rank in the group, torch would search them for each transfer."""
        return dist.get_process_group_ranks(self._group)

    def send_recv(self, key: int, sends: Transfers, receives: Transfers) -> Finish:
        ops = [
            dist.P2POp(verb, tensor, self._global_ranks[peer], self._group)
            for verb, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in transfers
            if tensor.numel()
        ]
        if not ops:
            return self._run(lambda: None)
        if self.stream is None:  # As on a GPU, a send doesn't block the host.
            works = dist.batch_isend_irecv(ops)
            return lambda _operands=ops: _wait_all(works)  # type: ignore[misc]
        return self._run(lambda: _wait_all(dist.batch_isend_irecv(ops)))


def _wait_all(works: Sequence[dist.Work]) -> None:
    for work in works:
        work.wait()
