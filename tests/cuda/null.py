"""Asking the null driver what it has seen, and being one rank of a job whose other ranks exist only in it."""

import ctypes
from collections import Counter
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_void_p
from dataclasses import replace
from functools import partialmethod
from unittest.mock import patch

import torch
import torch.distributed as dist

from gradloom.comm.group import HostGroup
from gradloom.comm.mesh import Mesh
from gradloom.comm.network import environment
from gradloom.core.param_records import record_of
from gradloom.optim.matrices.owners import Holding
from gradloom.optim.matrices.update import MatrixUpdate
from gradloom.sharding.placement import locate

library = ctypes.CDLL(None)
LOADED = hasattr(library, "null_touch")
if LOADED:
    library.null_take_counts.restype = library.null_take_faults.restype = library.null_trace.restype = c_char_p
    library.null_note.argtypes = library.null_fault.argtypes = [c_char_p]
    library.null_touch.argtypes = [c_void_p, c_void_p, c_size_t, c_bool, c_char_p]
    library.null_spend.argtypes = library.null_read_peer.argtypes = [c_void_p, c_double]
    library.null_waited.argtypes, library.null_waited.restype = [c_void_p], c_double

_LAUNCHES = ("kernel", "triton kernel", "gemm", "memset", "copy", "copy in", "copy out")


def _tally(lines):
    pairs = (line.partition(" ") for line in lines.decode().splitlines())
    return Counter({what: int(times) for times, _, what in pairs})


def take_faults():
    """What the driver has found wrong since the last call. A process that exits with some unread fails."""
    return _tally(library.null_take_faults())


@contextmanager
def counting():
    """Yields a Counter that at the end has the block's launches, host syncs, collectives and so on."""
    counts = Counter()
    library.null_take_counts()
    yield counts
    counts.update(_tally(library.null_take_counts()))
    counts["launches"] = sum(counts[kind] for kind in _LAUNCHES)


@contextmanager
def tracing():
    """Yields a list that at the end has the block's events in order, each as a list of words."""
    events = []
    library.null_trace(True)
    try:
        yield events
    finally:
        events += map(str.split, library.null_trace(False).decode().splitlines())


def devices_with_a_context():
    return {index for index in range(torch.cuda.device_count()) if library.null_contexts() >> index & 1}


@contextmanager
def first_rank_of(size, nodes=1, rank=0, **options):
    """A default NCCL group of `size` ranks. On the host, its other ranks say whatever this one says.

    With several `nodes`, an engine's groups that leave the first use the link between nodes. With `rank`, this is
    the first rank of a later stage.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.object(Mesh, "_new_native", partialmethod(_placed, Mesh._new_native, size // nodes)))
        stack.enter_context(patch.object(Mesh, "_connect", lambda mesh: None))
        stack.enter_context(patch.object(HostGroup, "_all_reduce_object", _echo))
        store = _WITH_FIRST_RANKS if rank else dist.HashStore()
        # Since torch 2.15, a group without a device_id takes its device from this variable.
        with environment({"LOCAL_RANK": str(torch.cuda.current_device())}):
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size, **options)
        stack.callback(dist.destroy_process_group)
        yield


@contextmanager
def peers_hold_the_rest():
    """Echoed, a rank's boxes of a matrix would be everyone's. In here the peers tell their own."""
    with patch.object(MatrixUpdate, "_learn_holders", _work_out_holders):
        yield


def _work_out_holders(update, entries):
    mesh = update._mesh
    for name, entry in entries.items():
        unit = record_of(entry.param).scopes.unit_of[id(entry.param)]
        bucket, member, found = unit.bucket, unit.members[id(entry.param)], {}
        for rank in range(mesh.size):
            places = (mesh.grid.index(axes, rank) for axes in (unit.plan.axes, bucket.plan.shard_axes))
            span = locate(bucket.plan, bucket.units.index(unit), member, entry.param.numel(), *places)[:2]
            cuts = tuple(_cut_of(cut, mesh.grid.index((cut.axis,), rank)) for cut in entry.spec.axis_shards)
            spec = replace(
                entry.spec, span=span, axis_shards=cuts, primary=not mesh.grid.index(bucket.plan.replica_axes, rank)
            )
            stored = torch.empty(span[1] - span[0], device="meta")
            found[rank] = Holding(*([piece.box for piece in of(stored)] for of in (spec.pieces, spec.owned)))
        update._holders[name] = {rank: holding for rank, holding in found.items() if holding.held}


def _cut_of(first, rank):
    """If the cut is even."""
    strips = (replace(x, full=x.full + rank // x.copies * x.length) for x in first.slicing.strips)
    return first._replace(rank=rank, slicing=replace(first.slicing, strips=tuple(strips)))


class _StoreOfLaterRank(dist.Store):
    """Whatever this rank asks for is there: a group's first rank would have left NCCL's id."""

    def get(self, key):
        return bytes(128)

    def check(self, keys):
        return False

    def set(self, key, value):
        pass

    def wait(self, keys, timeout=None):
        pass

    def clone(self):
        return self


_WITH_FIRST_RANKS = _StoreOfLaterRank()


def _placed(mesh, new_native, per_node, mine, partition, collectives):
    ranks = partition[0] if collectives else [rank - mine[0] // per_node * per_node for rank in mine]
    library.null_between_nodes(sum(rank < per_node for rank in ranks) * (max(ranks) >= per_node))
    try:
        return new_native(mesh, mine, partition, collectives)
    finally:
        library.null_between_nodes(0)


def _echo(group, value, merge):
    merged = value
    for _ in range(group.size - 1):
        merged = merge(merged, value)
    return merged
