"""An engine's place among the ranks, and its groups."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial

import torch
import torch.distributed as dist

from gradloom.comm.connection import Connection
from gradloom.comm.group import ALL_PAIRS, Group, HostGroup, SimulatedHostGroup, neighbours
from gradloom.comm.host_link import HostLink
from gradloom.comm.start import default_group, own_store, pick_device, watchdog_for
from gradloom.comm.transport import NcclTransport, P2PTransport
from gradloom.comm.watchdog import DIVERGED, Watchdog
from gradloom.core import torch_compat
from gradloom.core.axes import ALL, Axes, Grid
from gradloom.core.config import Layout
from gradloom.core.errors import RankError

_Ranks = tuple[int, ...]
_Digests = dict[tuple[str, int], int | None]


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues the device's work. Ranks then use the back end's own collectives, and spare the
    host its rounds of messages where they can."""
    return device.type == "cuda"


class Mesh:
    """Making one is collective. It has its own connections, so it gets in the way of no other, nor of the user."""

    def __init__(
        self,
        layout: Layout,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._parent = parent = group or default_group(device, timeout)
        self.layout, self.timeout = layout, timeout
        self.rank, self.size = (parent.rank(), parent.size()) if parent else (0, 1)
        backend = str(dist.get_backend(parent)) if parent else "none"
        self.simulated = "fake" in backend
        self.device = pick_device(device, backend)
        self.runs_ahead = runs_ahead(self.device)
        self.grid = Grid(layout, self.size)
        self.data_rank, self.data_size = self.index(layout.batch_axes), self.grid.ways(layout.batch_axes)
        self.stage = self.grid.stage(self.rank)
        self.counts_loss = self.grid.is_first_in_stage(layout.batch_axes, self.rank)
        """Ranks that have the same loss count it once."""
        self.loss_copies = self.grid.ways(layout.loss_axes) // self.data_size
        """How often each loss is in the summed gradient."""
        self._store: dist.Store | None = None
        if parent is None or self.size == 1 or self.simulated:
            self.watchdog = Watchdog(None, self.rank, self.size, timeout, self.device)
        else:
            self.watchdog = watchdog_for(parent, timeout, self.device)
            self._store = self.watchdog.within("the other ranks to start", partial(own_store, parent, self.device))
        self._in_graph = False
        self._groups: dict[tuple[Axes, str], Group] = {}
        self._pairs: set[Group] = set()
        self._native: dict[tuple[_Ranks, str], dist.ProcessGroup | None] = {}
        self.streams: list[torch.cuda.Stream] = []
        """Those of its groups, which run beside the caller's."""
        # Messages get their own sockets, so that they don't queue behind payloads.
        self._control = self._connect()
        self._payload = None
        if self._store is not None and self._control is not None and not self.runs_ahead:
            store = dist.PrefixStore("payload", self._store)
            self._payload = Connection(store, self.rank, self.size, self.watchdog, everyone=True)
        self._host_groups: dict[tuple[Axes, str], HostGroup] = {}
        self.host, self.world = self.host_group(ALL), self.group(ALL)

    def index(self, axes: Axes) -> int:
        return self.grid.index(axes, self.rank)

    @property
    def capturing(self) -> bool:
        """Whether work is being recorded into a CUDA graph, by the engine or by the user, and not run."""
        return self._in_graph or (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    @contextmanager
    def in_graph(self) -> Iterator[None]:
        self._in_graph = True
        try:
            yield
        finally:
            self._in_graph = False

    def group(self, axes: Axes, purpose: str = "") -> Group:
        """The group along `axes`, for device tensors. Collectives with another `purpose` may run beside its own.

        The first request for a group is collective over all ranks.
        """
        if (axes, purpose) not in self._groups:
            self._add_group(axes, purpose, self.grid.peers(axes, self.rank), self.grid.groups(axes), collectives=True)
        return self._groups[axes, purpose]

    def pair(self, axes: Axes, purpose: str, pairs: Sequence[tuple[int, int]]) -> Group:
        """A group for sends and receives between this rank and one other. `pairs` are disjoint pairs of places along
        `axes`, and a rank that is in none of them is alone in its group. Collective over all ranks."""
        partition = [(peers[min(pair)], peers[max(pair)]) for peers in self.grid.groups(axes) for pair in pairs]
        ranks = next((ranks for ranks in partition if self.rank in ranks), (self.rank,))
        group = self._add_group(axes, purpose, ranks, partition, collectives=False)
        self._pairs.add(group)
        return group

    def _add_group(
        self, axes: Axes, purpose: str, ranks: _Ranks, partition: Sequence[_Ranks], collectives: bool
    ) -> Group:
        name, index, native = " ".join((*axes, purpose)).strip(), ranks.index(self.rank), None
        if len(partition[0]) > 1 and self._payload is None:
            if (ranks, purpose) not in self._native:
                make = partial(self._new_native, ranks, partition, collectives)
                self._native[ranks, purpose] = self.watchdog.within(f"the {name} ranks to connect", make)
            native = self._native[ranks, purpose] if len(ranks) > 1 else None
        transport = (
            NcclTransport(native, self.new_stream())
            if native
            else P2PTransport(self._payload, ranks, index, self.watchdog.patience)
        )
        self._groups[axes, purpose] = Group(name, ranks, index, transport, self.watchdog, native)
        return self._groups[axes, purpose]

    def new_stream(self) -> torch.cuda.Stream | None:
        """For transfers, which go ahead of the computation that they hide behind. None on a CPU."""
        if self.device.type != "cuda":
            return None
        self.streams.append(torch.cuda.Stream(self.device, priority=-1))
        return self.streams[-1]

    @cached_property
    def host_link(self) -> HostLink:
        return HostLink(self.device)

    def uses(self, group: dist.ProcessGroup) -> bool:
        return group is self._parent or any(group is native for native in self._native.values())

    def host_group(self, axes: Axes, purpose: str = "") -> HostGroup:
        """The group along `axes`, for Python values. Another thread may use one with another `purpose`.

        The first request for a group is collective over its ranks.
        """
        if (axes, purpose) not in self._host_groups:
            ranks, index, control = self.grid.peers(axes, self.rank), self.index(axes), self._control
            if control is not None:  # Now, so that training and saving don't depend on the store.
                control.reach(ranks[peer] for peer in neighbours(index, len(ranks)))
            transport = P2PTransport(control, ranks, index, self.watchdog.patience)
            kind, name = SimulatedHostGroup if self.simulated else HostGroup, " ".join(("host", *axes, purpose))
            store = None if control is None else control.store
            self._host_groups[axes, purpose] = kind(name, ranks, index, transport, self.watchdog, store)
        return self._host_groups[axes, purpose]

    def _in_step(self) -> list[Group]:
        return [group for group in self._groups.values() if group not in self._pairs]

    def digests(self) -> dict[tuple[str, int], int]:
        """A hash of each of this rank's groups' collectives so far."""
        return {(group.name, group.ranks[0]): group.digest for group in self._in_step() if group.size > 1}

    def balance(self) -> int:
        """`digests` in one number. All ranks' add up to 0 if each group's are the same, and otherwise all but never."""
        total = 0
        for group in () if self.simulated else self._in_step():
            text = f"{group.name} {group.ranks[0]} {group.digest}".encode()
            share = 1 if group.rank else 1 - group.size
            total += share * int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
        return total

    def mark(self) -> None:
        for group in self._groups.values():
            group.mark()

    def rewind(self) -> None:
        """Forget the collectives since `mark`, which were captured in a graph that will never run."""
        for group in self._groups.values():
            group.rewind()

    def check_digests(self) -> None:
        """Raise if some group's ranks ran different collectives. Collective, and costs bytes for every group."""

        def merge(a: _Digests, b: _Digests) -> _Digests:
            return a | b | {key: None for key, digest in b.items() if a.get(key, digest) != digest}

        digests = self.host.combine(_Digests(self.digests()), merge, "a diagnosis")
        if clash := next((key for key, digest in digests.items() if digest is None), None):
            raise self.divergence(*clash)

    def divergence(self, name: str, first_rank: int) -> RankError:
        """Name the first collective on which a group's ranks differed. Collective."""
        mine = [g for g in self._groups.values() if (g.name, g.ranks[0]) == (name, first_rank)]
        log = {number: f"the {kind} of {tag}" for number, kind, tag in mine[0].history} if mine else None
        logs = {r: log for r, log in enumerate(self.host.all_gather_object(log, "a diagnosis")) if log is not None}
        start = max(min(log, default=1) for log in logs.values())
        for number in range(start, max(max(log, default=0) for log in logs.values()) + 1):
            ran = {log.get(number, "nothing more"): rank for rank, log in reversed(logs.items())}
            if len(ran) > 1:
                where = ", while ".join(f"rank {rank} ran {what}" for what, rank in reversed(ran.items()))
                return RankError(f"The ranks' collectives differed: {where}. {DIVERGED}")
        return RankError(f"The collectives of the {name} ranks differed in size. {DIVERGED}")

    def close(self) -> None:
        """Frees the sockets, threads and communicators, even if a transfer in flight fails."""
        try:
            for group in self._groups.values():
                for handle in list(group.in_flight):
                    handle.wait()
            if dist.is_initialized():
                for native in filter(None, self._native.values()):
                    dist.destroy_process_group(native)
            self._native.clear()
            for group in self._groups.values():
                group.close()
        finally:
            for connection in filter(None, (self._control, self._payload)):
                connection.close()

    def _connect(self) -> Connection | None:
        if self._store is None:
            return None
        return Connection(self._store, self.rank, self.size, self.watchdog, everyone=self.size <= ALL_PAIRS)

    def _new_native(self, mine: _Ranks, partition: Sequence[_Ranks], collectives: bool) -> dist.ProcessGroup | None:
        """All groups of the partition connect at once. To split them off the world would take all ranks for each."""
        members = dist.get_process_group_ranks(self._parent)
        # Within a part of the job, the other ranks aren't here to join in. torch then names a group by how many its
        # ranks already have, so a rank that is alone needs one too.
        in_part = len(members) < dist.get_world_size()
        on_nccl = self.device.type == "cuda" and not self.simulated
        with torch_compat.without_splitting():
            made = {
                ranks: dist.new_group(
                    [members[rank] for rank in ranks],
                    # Later than our own watchdog, whose message is better.
                    timeout=timedelta(seconds=2 * self.timeout + 60),
                    backend="nccl" if on_nccl else "fake" if self.simulated else "gloo",
                    use_local_synchronization=in_part,
                    device_id=self.device if on_nccl and len(ranks) > 1 else None,
                )
                for ranks in ([mine] if in_part else partition)
            }
        if collectives:
            _open(made[mine], self.device)
        return made.get(mine)


def _open(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL connects for each algorithm when it first uses it, and holds the host until all ranks have come. These
    collectives do that for small tensors, under the watchdog. A first large one may pick another, and wait again."""
    whole = torch.zeros(group.size(), device=device)
    part = whole.new_zeros(1)
    dist.all_reduce(whole, group=group)
    torch_compat.all_gather_single(whole, part, group=group)
    torch_compat.reduce_scatter_single(part, whole, group=group)
