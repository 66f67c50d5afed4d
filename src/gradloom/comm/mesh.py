"""The device mesh: an engine's rank along each axis, and its process groups."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial

import torch
import torch.distributed as dist

from gradloom.comm.group import ALL_PAIRS, Group, HostGroup, SimulatedHostGroup, neighbours
from gradloom.comm.host_link import HostLink
from gradloom.comm.network import gloo_address
from gradloom.comm.start import default_group, own_store, pick_device, watchdog_for
from gradloom.comm.transport import Connection, NcclTransport, P2PTransport, Transport
from gradloom.comm.watchdog import DIVERGED, Watchdog
from gradloom.core import distributed_compat
from gradloom.core.axes import ALL, STAGE, Axes, Grid
from gradloom.core.config import Layout
from gradloom.core.errors import RankError

_Ranks = tuple[int, ...]
_Digests = dict[tuple[str, int], int | None]


def runs_ahead(device: torch.device) -> bool:
    """Return whether the host only queues work for this device, and so runs ahead of it.

    Ranks then use the back end's own collectives, and avoid messages between the hosts where they can.
    """
    return device.type == "cuda"


class Mesh:
    """The groups of one engine. Making a mesh is collective.

    It opens its own connections, so its collectives can't interleave with those of another engine or of the user.
    """

    def __init__(
        self,
        layout: Layout,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        timeout: float = 600.0,
    ) -> None:
        parent = group or default_group(device, timeout)
        self._parent = parent
        self.layout = layout
        self.timeout = timeout
        self.rank = parent.rank() if parent else 0
        self.size = parent.size() if parent else 1
        backend = str(dist.get_backend(parent)) if parent else "none"
        self.simulated = "fake" in backend
        self.device = pick_device(device, backend)
        self.runs_ahead = runs_ahead(self.device)
        self.grid = Grid(layout, self.size)
        self.data_rank = self.index(layout.batch_axes)
        self.data_size = self.grid.ways(layout.batch_axes)
        self.stage = self.grid.stage(self.rank)
        self.stages = self.size // self.grid.ways(STAGE)
        """The number of sets of ranks that hold different modules."""
        self.counts_loss = self.grid.is_first_in_stage(layout.batch_axes, self.rank)
        """Whether this rank adds its loss to the totals. Of the ranks that compute the same loss, only one does."""
        self.loss_copies = self.grid.ways(layout.loss_axes) // self.data_size
        """How many times each micro-batch's loss occurs in the reduced gradient: once for each `cp` rank."""
        self._store: dist.Store | None = None
        if parent is None or self.size == 1 or self.simulated:
            self.watchdog = Watchdog(None, self.rank, self.size, timeout, self.device)
        else:
            self.watchdog = watchdog_for(parent, timeout, self.device)
            self._store = self.watchdog.within("the other ranks to start", partial(own_store, parent, self.device))
        self._in_graph = False
        self._groups: dict[tuple[Axes, str], Group] = {}
        self._pairs: set[Group] = set()
        self._process_groups: dict[tuple[_Ranks, str], dist.ProcessGroup | None] = {}
        self.streams: list[torch.cuda.Stream] = []
        """The communication streams."""
        # Host messages get their own sockets, so that they don't queue behind tensors.
        self._control = self._connect()
        self._payload = None
        if self._store is not None and self._control is not None and not self.runs_ahead:
            store = dist.PrefixStore("payload", self._store)
            self._payload = Connection(store, self.rank, self.size, self.watchdog, all_pairs=True)
        self._host_groups: dict[tuple[Axes, str], HostGroup] = {}
        self.host = self.host_group(ALL)
        self.world = self.group(ALL)

    def index(self, axes: Axes) -> int:
        """Return this rank's index in its group along `axes`."""
        return self.grid.index(axes, self.rank)

    @property
    def capturing(self) -> bool:
        """True while the engine or the user captures a CUDA graph, so that work is recorded and not run."""
        return self._in_graph or (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    @contextmanager
    def in_graph(self) -> Iterator[None]:
        self._in_graph = True
        try:
            yield
        finally:
            self._in_graph = False

    def group(self, axes: Axes, purpose: str = "") -> Group:
        """Return the group along `axes`, for device tensors. The first request for it is collective over all ranks.

        Each `purpose` has its own communicator and stream, so collectives with different purposes can overlap.
        """
        if (axes, purpose) not in self._groups:
            self._add_group(axes, purpose, self.grid.peers(axes, self.rank), self.grid.groups(axes), collectives=True)
        return self._groups[axes, purpose]

    def pair(self, axes: Axes, purpose: str, pairs: Sequence[tuple[int, int]]) -> Group:
        """Make a group for sends and receives between this rank and one other. This is collective over all ranks.

        `pairs` are disjoint pairs of indices along `axes`. A rank that is in none of them is alone in its group.
        """
        partition = [(peers[min(pair)], peers[max(pair)]) for peers in self.grid.groups(axes) for pair in pairs]
        ranks = next((ranks for ranks in partition if self.rank in ranks), (self.rank,))
        group = self._add_group(axes, purpose, ranks, partition, collectives=False)
        self._pairs.add(group)
        return group

    def _add_group(
        self, axes: Axes, purpose: str, ranks: _Ranks, partition: Sequence[_Ranks], collectives: bool
    ) -> Group:
        """Make this rank's group, `ranks`. `partition` lists all the groups that the mesh makes in the same call."""
        name = " ".join((*axes, purpose)).strip()
        index = ranks.index(self.rank)
        process_group = None
        if len(partition[0]) > 1 and self._payload is None:
            if (ranks, purpose) not in self._process_groups:
                make = partial(self._new_native, ranks, partition, collectives)
                self._process_groups[ranks, purpose] = self.watchdog.within(f"the {name} ranks to connect", make)
            process_group = self._process_groups[ranks, purpose] if len(ranks) > 1 else None
        transport: Transport
        if process_group:
            transport = NcclTransport(process_group, self.new_stream())
        else:
            transport = P2PTransport(self._payload, ranks, index, self.watchdog.patience)
        self._groups[axes, purpose] = Group(name, ranks, index, transport, self.watchdog, process_group)
        return self._groups[axes, purpose]

    def new_stream(self) -> torch.cuda.Stream | None:
        """Return a new high-priority stream for communication, or None on a CPU."""
        if self.device.type != "cuda":
            return None
        self.streams.append(torch.cuda.Stream(self.device, priority=-1))
        return self.streams[-1]

    @cached_property
    def host_link(self) -> HostLink:
        return HostLink(self.device)

    def uses(self, group: dist.ProcessGroup) -> bool:
        return group is self._parent or any(group is process_group for process_group in self._process_groups.values())

    def host_group(self, axes: Axes, purpose: str = "") -> HostGroup:
        """Return the group along `axes`, for Python values. The first request for it is collective over its ranks.

        Groups with different purposes may be used from different threads.
        """
        if (axes, purpose) not in self._host_groups:
            ranks = self.grid.peers(axes, self.rank)
            index = self.index(axes)
            control = self._control
            if control is not None:  # Connect now, so that training and saving don't depend on the store.
                control.reach(ranks[peer] for peer in neighbours(index, len(ranks)))
            transport = P2PTransport(control, ranks, index, self.watchdog.patience)
            group_class = SimulatedHostGroup if self.simulated else HostGroup
            name = " ".join(("host", *axes, purpose))
            store = None if control is None else control.store
            self._host_groups[axes, purpose] = group_class(name, ranks, index, transport, self.watchdog, store)
        return self._host_groups[axes, purpose]

    def _collective_groups(self) -> list[Group]:
        return [group for group in self._groups.values() if group not in self._pairs]

    def digests(self) -> dict[tuple[str, int], int]:
        """Return the running hash of each of this rank's groups, by the group's name and first rank."""
        return {(group.name, group.ranks[0]): group.digest for group in self._collective_groups() if group.size > 1}

    def balance(self) -> int:
        """Return a number whose sum over all ranks is 0 if the members of every group have the same running hash.

        A group's first rank contributes its hash times -(size - 1), and each other member contributes its hash once.
        Unequal hashes cancel only by a 64-bit coincidence. So one sum checks all groups, however many there are.
        """
        if self.simulated:
            return 0
        total = 0
        for group in self._collective_groups():
            text = f"{group.name} {group.ranks[0]} {group.digest}".encode()
            factor = 1 - group.size if group.rank == 0 else 1
            total += factor * int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
        return total

    def mark(self) -> None:
        for group in self._groups.values():
            group.mark()

    def rewind(self) -> None:
        """Forget the collectives since `mark`, which were captured in a graph that will never run."""
        for group in self._groups.values():
            group.rewind()

    def check_digests(self) -> None:
        """Raise if the ranks of some group ran different collectives. This is collective, and sends every group's
        hash."""

        def merge(left: _Digests, right: _Digests) -> _Digests:
            clashes = {key: None for key, digest in right.items() if left.get(key, digest) != digest}
            return left | right | clashes

        digests = self.host.combine(_Digests(self.digests()), merge, "a diagnosis")
        if clash := next((key for key, digest in digests.items() if digest is None), None):
            raise self.divergence(*clash)

    def divergence(self, name: str, first_rank: int) -> RankError:
        """Return an error that names the first collective on which a group's ranks differed. This is collective."""
        group = next((g for g in self._groups.values() if (g.name, g.ranks[0]) == (name, first_rank)), None)
        own_log = None if group is None else {number: f"the {kind} of {tag}" for number, kind, tag in group.history}
        gathered = self.host.all_gather_object(own_log, "a diagnosis")
        logs = {rank: log for rank, log in enumerate(gathered) if log is not None}
        # Histories are bounded, so the comparison starts at the oldest entry that every rank still has.
        first = max(min(log, default=1) for log in logs.values())
        last = max(max(log, default=0) for log in logs.values())
        for number in range(first, last + 1):
            lowest_rank = {log.get(number, "nothing more"): rank for rank, log in reversed(logs.items())}
            if len(lowest_rank) > 1:
                where = ", while ".join(f"rank {rank} ran {what}" for what, rank in reversed(lowest_rank.items()))
                return RankError(f"The ranks' collectives differed: {where}. {DIVERGED}")
        return RankError(f"The collectives of the {name} ranks differed in size. {DIVERGED}")

    def close(self) -> None:
        """Free the sockets, threads and communicators, even if a collective in flight fails."""
        try:
            for group in self._groups.values():
                for handle in list(group.in_flight):
                    handle.wait()
            if dist.is_initialized():
                for process_group in filter(None, self._process_groups.values()):
                    dist.destroy_process_group(process_group)
            self._process_groups.clear()
            for group in self._groups.values():
                group.close()
        finally:
            for connection in filter(None, (self._control, self._payload)):
                connection.close()

    def disconnect(self) -> None:
        """At a rank's exit, close its sockets once the others have its part of the last update."""
        with suppress(RuntimeError):
            for group in () if self.runs_ahead else self._groups.values():
                for handle in [handle for handle in group.in_flight if handle.kind == "all_gather"]:
                    handle.wait()
        for connection in filter(None, (self._control, self._payload)):
            connection.close()

    @property
    def has_peers(self) -> bool:
        """Whether there are other ranks, and they are real processes."""
        return self._control is not None

    def own_address(self) -> str:
        """Return the address at which the other ranks reach this one."""
        assert self._store is not None
        return gloo_address(self._store)

    def _connect(self) -> Connection | None:
        if self._store is None:
            return None
        return Connection(self._store, self.rank, self.size, self.watchdog, all_pairs=self.size <= ALL_PAIRS)

    def _new_native(self, own: _Ranks, partition: Sequence[_Ranks], collectives: bool) -> dist.ProcessGroup | None:
        """Make the torch groups of a partition, and return this rank's. With `collectives`, also warm it up.

        All the groups connect at the same time. Splitting them off the world would need every rank for each in turn.
        """
        global_ranks = dist.get_process_group_ranks(self._parent)
        # If the mesh covers only part of the job, the other ranks don't call `new_group`. torch then names a group by
        # how many its ranks already have, so a rank that is alone in its group must make one too.
        is_subset = len(global_ranks) < dist.get_world_size()
        on_nccl = self.device.type == "cuda" and not self.simulated
        backend = "nccl" if on_nccl else "gloo"
        groups = {}
        with distributed_compat.without_splitting():
            for ranks in [own] if is_subset else partition:
                groups[ranks] = dist.new_group(
                    [global_ranks[rank] for rank in ranks],
                    # Our own watchdog must fire first, because its message is better.
                    timeout=timedelta(seconds=2 * self.timeout + 60),
                    backend="fake" if self.simulated else backend,
                    use_local_synchronization=is_subset,
                    device_id=self.device if on_nccl and len(ranks) > 1 else None,
                )
        if collectives:
            _warm_up(groups[own], self.device)
        return groups.get(own)


def _warm_up(group: dist.ProcessGroup, device: torch.device) -> None:
    """Run each kind of collective once, while the watchdog can still report a rank that doesn't come.

    NCCL connects for each algorithm when it first uses it, and blocks the host until all ranks have come. A first large
    tensor may pick another algorithm, and block again.
    """
    full = torch.zeros(group.size(), device=device)
    shard = full.new_zeros(1)
    dist.all_reduce(full, group=group)
    distributed_compat.all_gather_single(full, shard, group=group)
    distributed_compat.reduce_scatter_single(shard, full, group=group)
