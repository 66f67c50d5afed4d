"""Groups of ranks. Every collective of an engine goes through one.

A `Group` moves tensors, and keeps a running hash of its collectives by which ranks can tell that they have diverged. A
`HostGroup` moves small Python objects between the hosts.
"""

import hashlib
import pickle
import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradloom.comm.transport import CLOSED, Finish, NcclTransport, Transfers, Transport
from gradloom.comm.watchdog import Watchdog
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.spec import ceil_div

T = TypeVar("T")

ALL_PAIRS = 4
"""In a host group up to this size, each rank sends to every other. That takes one hop, where a tree takes several."""
_GATHER_IN_TREE = 16
# A receiver must post a buffer before it knows a value's size. So a value's first message has a fixed size and starts
# with the length, and a second message carries whatever didn't fit.
_FRAME = 512
_MESSAGE = 8192  # The same size for `send` and `receive`, whose values are larger.
_LENGTH_BYTES = 8
_STORED_BYTES = 4 << 20  # A TCPStore refuses values over 8 MiB.

_Tagged = tuple[dict[str, int], Any]
"""The tags of some ranks, each with the lowest rank that gave it, and those ranks' merged value."""
_Runs = list[tuple[bytes, int]]
"""A run-length encoding of the ranks' pickled values."""


class Handle:
    """A collective in flight. Leave its tensors alone until `wait`, which may be called any number of times."""

    __slots__ = ("_after", "_dependents", "_finish", "_group", "event", "kind", "nbytes", "tag")

    def __init__(self, group: "Group", kind: str, tag: str, nbytes: int) -> None:
        self._group = group
        self.kind = kind
        self.tag = tag
        self.nbytes = nbytes
        self.event: torch.cuda.Event | None = None
        """On a GPU, the event that is recorded after the collective."""
        self._finish: Finish | None = None
        self._after: Handle | None = None
        self._dependents: list[Callable[[], None]] = []

    def start(self, start: Callable[[], Finish], after: "Handle | None" = None) -> None:
        """Launch the collective, or with `after`, defer the launch until that handle has been waited for."""
        if after is not None and after in after._group.in_flight:
            self._after = after
            after._dependents.append(partial(self.start, start))
            return
        try:
            self._finish = start()
        except RuntimeError as error:
            raise self._group.failure(f"the {self.kind} of {self.tag}", error) from error

    def wait(self) -> None:
        """Wait for the collective, and for any that it comes after. On a GPU only the current stream waits."""
        after = self._after
        if after is not None:
            self._after = None
            after.wait()  # This launches the deferred collective.
        finish = self._finish
        if finish is None:
            return
        self._finish = None
        try:
            self._group._watchdog.timed(finish)
        except RuntimeError as error:
            raise self._group.failure(f"the {self.kind} of {self.tag}", error) from error
        finally:
            self._group.in_flight.pop(self, None)
        while self._dependents:
            self._dependents.pop(0)()


class _ClosedTransport:
    def __getattr__(self, name: str) -> NoReturn:
        raise GradloomError(CLOSED)


class Group:
    """Ranks that launch the same collectives in the same order.

    Every collective is asynchronous and returns a `Handle`. Its `tag` names it in errors. A reduction that reads the
    result of another group's collective takes that handle as `after`, so the caller needn't wait in between.
    `comm/transport.py` explains `comm_dtype`.
    """

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        rank: int,
        transport: Transport,
        watchdog: Watchdog,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.name = name
        self.ranks = tuple(ranks)
        """The members' ranks in the mesh."""
        self.rank = rank
        """This rank's index in `ranks`."""
        self.size = len(ranks)
        self.process_group = process_group
        """The torch group behind the back end's own collectives. Groups that use send and receive have none."""
        self.digest = zlib.crc32(f"{name}{self.ranks[0]}".encode())
        """A hash of all collectives launched so far."""
        self.history: deque[tuple[int, str, str]] = deque(maxlen=2048)
        self.launched = 0
        self._mark = self.digest, 0
        # This also keeps alive the buffers of collectives that an exception left without a waiter.
        self.in_flight: dict[Handle, None] = {}
        self._transport = transport
        self._watchdog = watchdog

    def all_reduce(
        self,
        tensor: Tensor,
        tag: str,
        op: str = "sum",
        comm_dtype: torch.dtype | None = None,
        after: Handle | None = None,
    ) -> Handle:
        """Reduce `tensor` in place. With `comm_dtype`, its size must be a multiple of the group's."""
        nbytes = _wire_bytes(tensor, comm_dtype)
        return self._launch("all_reduce", tag, [tensor], nbytes, tensor, op, comm_dtype, after=after)

    def all_gather(self, out: Tensor, part: Tensor, tag: str) -> Handle:
        return self._launch("all_gather", tag, [out, part], out.nbytes, out, part)

    def reduce_scatter(
        self,
        out: Tensor,
        full: Tensor,
        tag: str,
        comm_dtype: torch.dtype | None = None,
        add: bool = False,
        after: Handle | None = None,
    ) -> Handle:
        """Write this rank's shard of the sum to `out`. With `add` it is added to `out`, and `full` may be
        overwritten."""
        nbytes = _wire_bytes(full, comm_dtype)
        return self._launch("reduce_scatter", tag, [out, full], nbytes, out, full, comm_dtype, add, after=after)

    def broadcast(self, tensor: Tensor, tag: str, src: int = 0) -> Handle:
        return self._launch("broadcast", tag, [tensor], tensor.nbytes, tensor, src)

    def send_recv(self, sends: Transfers, receives: Transfers, tag: str, even: bool = True) -> Handle:
        """Launch a batch of sends and receives. Every rank of the group must call this, even with none.

        `even` says that all ranks send the same number of bytes. That number then goes into the hash, and so is
        checked.
        """
        tensors = [tensor for tensor, _ in (*sends, *receives)]
        nbytes = sum(tensor.nbytes for tensor, _ in sends) if even else 0
        return self._launch("send_recv", tag, tensors, nbytes, sends, receives)

    def all_to_all(
        self,
        outs: Sequence[Tensor],
        parts: Sequence[Tensor],
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        tag: str,
    ) -> Handle:
        """Run `all_to_all_single` from each of `parts` to the matching one of `outs`, all with the same splits."""
        return self._launch("all_to_all", tag, [*outs, *parts], 0, outs, parts, output_splits, input_splits)

    def mark(self) -> None:
        """Remember the running hash, for `rewind`."""
        self._mark = self.digest, self.launched

    def rewind(self) -> None:
        """Forget the collectives since `mark`."""
        self.digest, self.launched = self._mark
        self.in_flight.clear()

    def close(self) -> None:
        """Drop the torch group, which keeps its sockets for as long as anything refers to it."""
        if self.process_group is not None:
            self.process_group = None
            self._transport = cast(Transport, _ClosedTransport())

    def _launch(
        self, kind: str, tag: str, tensors: list[Tensor], nbytes: int, *args: Any, after: Handle | None = None
    ) -> Handle:
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"The {kind} of {tag} needs contiguous tensors.")
        self.digest = zlib.crc32(f"{kind}{tag}{nbytes}".encode(), self.digest)
        self.launched += 1
        self.history.append((self.launched, kind, tag))
        handle = Handle(self, kind, tag, nbytes)
        transport = self._transport
        start = partial(self._start, self.digest, kind, tag, nbytes, args)
        if isinstance(transport, NcclTransport):
            # Streams order the two collectives, so this one can be launched at once.
            if after is not None and after.event is not None:
                after.event.wait(transport.stream)
            handle.start(start)
            handle.event = transport.last_event
        else:
            handle.start(start, after)
        self.in_flight[handle] = None
        if handle.event is not None:
            self._watchdog.watch(handle.event, f"the {kind} of {tag}")
        return handle

    def _start(self, key: int, kind: str, tag: str, nbytes: int, args: tuple[Any, ...]) -> Finish:
        return getattr(self._transport, kind)(key, *args)

    def failure(self, what: str, error: RuntimeError) -> RuntimeError:
        """Return the error to raise in place of the back end's `error`."""
        return self._watchdog.failure(what, error)


def tree(rank: int, size: int) -> tuple[list[int], list[int]]:
    """Return a rank's parents (none for rank 0, else one) and its children, in a binomial tree.

    A rank's subtree is the range of ranks that starts with it and is as long as its lowest set bit.
    """
    subtree_size = rank & -rank if rank else size
    parents = [rank - subtree_size] if rank else []
    distances = (1 << bit for bit in range(size.bit_length()))
    children = [rank + distance for distance in distances if distance < subtree_size and rank + distance < size]
    return parents, children


def neighbours(rank: int, size: int) -> list[int]:
    """Return the ranks that `rank` exchanges messages with in a host group."""
    if size <= ALL_PAIRS:
        return [peer for peer in range(size) if peer != rank]
    parents, children = tree(rank, size)
    return parents + children


class HostGroup(Group):
    """A group for CPU tensors and small Python objects. It never waits for the device.

    Values are reduced up a binomial tree and broadcast down it, so a rank talks to at most log2(size) others. Its
    traffic also grows as log2(size), provided that merged values stay small. Use `gather` for values that only rank 0
    needs.
    """

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        rank: int,
        transport: Transport,
        watchdog: Watchdog,
        store: dist.Store | None = None,
    ) -> None:
        super().__init__(name, ranks, rank, transport, watchdog)
        self._store = store
        self._round = 0
        self._messages = Counter[tuple[int, int]]()

    def combine(self, value: T, merge: Callable[[T, T], T], tag: str, detail: str | None = None) -> T:
        """All-reduce a Python value with `merge`, in rank order. Raise if the ranks' tags differ.

        `detail` replaces `tag` in the error that is raised if the other ranks never come.
        """
        if self.size == 1:
            return value

        def merge_tagged(left: _Tagged, right: _Tagged) -> _Tagged:
            left_tags, left_value = left
            right_tags, right_value = right
            tags = right_tags | left_tags
            return tags, merge(left_value, right_value) if len(tags) == 1 else None

        self._round += 1
        try:
            tags, result = self._all_reduce_object(({tag: self.ranks[self.rank]}, value), merge_tagged)
        except RuntimeError as error:
            raise self.failure(detail or tag, error) from error
        if len(tags) > 1:
            where = "; ".join(f"rank {rank} is at {name}" for name, rank in sorted(tags.items(), key=lambda x: x[1]))
            raise RankError(f"The ranks are out of step: {where}. Every rank must make the same collective calls.")
        return result

    def all_gather_object(self, value: T, tag: str) -> list[T]:
        """Return every rank's value. Equal values of consecutive ranks are sent only once."""
        if self.size == 1:
            return [value]
        runs = self.combine([(pickle.dumps(value), 1)], _join_runs, tag)
        return [pickle.loads(data) for data, count in runs for _ in range(count)]

    def broadcast_object(self, value: T, tag: str) -> T:
        """Return the first rank's value. The others' travel too, so pass None for a large one there."""
        return self.combine(value, lambda first, _: first, tag)

    def first_to_differ(self, text: str, tag: str) -> int | None:
        """Return the first rank whose text isn't rank 0's, or None if all agree. Only digests are sent."""
        digests = self.all_gather_object(hashlib.sha256(text.encode()).digest(), tag)
        return next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)

    def gather(self, value: T, tag: str) -> list[T]:
        """Return every rank's value on rank 0, and an empty list elsewhere.

        A large group passes them through the job's store, because in the tree one rank would forward half of them.
        """
        store = self._store
        if store is None or self.size <= _GATHER_IN_TREE:
            values = self.all_gather_object(value, tag)
            return values if self.rank == 0 else []
        data = pickle.dumps(value)
        prefix = f"{self.name}{self.ranks[0]}:{self._round}"
        num_parts = self.combine(ceil_div(len(data), _STORED_BYTES), max, tag)

        def keys(rank: int) -> list[str]:
            return [f"{prefix}/{rank}/{part}" for part in range(num_parts)]

        def write() -> None:
            for part, key in enumerate(keys(self.rank)):
                # A store takes no empty value, hence the dot.
                store.set(key, b"." + data[part * _STORED_BYTES : (part + 1) * _STORED_BYTES])  # type: ignore[arg-type]

        def read_and_delete() -> list[bytes]:
            pickles = [b"".join(store.get(key)[1:] for key in keys(rank)) for rank in range(1, self.size)]
            for rank in range(1, self.size):
                for key in keys(rank):
                    store.delete_key(key)
            return pickles

        if self.rank != 0:
            self._watchdog.within(tag, write)
            self.barrier(tag)
            return []
        self.barrier(tag)
        return [value, *map(pickle.loads, self._watchdog.within(tag, read_and_delete))]

    def send(self, value: object, peer: int, tag: str) -> Finish:
        """Start sending a value, and return the function that waits. `peer` gets this rank's values in order."""
        key = self._next_key(self.rank, peer)
        message = _encode(value, _MESSAGE)
        sends = [(message[:_MESSAGE], peer), (message[_MESSAGE:], peer)]
        handle = Handle(self, "message", tag, message.numel())
        handle.start(partial(self._transport.send_recv, key, sends, []))
        return handle.wait

    def receive(self, peer: int) -> Callable[[str], Any]:
        """Start receiving the next value that `peer` sends. Return a function that takes a tag and waits for it."""
        key = self._next_key(peer, self.rank)
        frame = bytearray(_MESSAGE)
        handle = Handle(self, "message", f"rank {self.ranks[peer]}", _MESSAGE)
        handle.start(partial(self._transport.send_recv, key, [], [(_as_tensor(frame), peer)]))

        def wait(tag: str) -> Any:
            handle.tag = f"{tag} from {handle.tag}"
            handle.wait()
            tail = _tail_buffer(frame)
            if tail:
                handle.start(partial(self._transport.send_recv, key + 1, [], [(_as_tensor(tail), peer)]))
                handle.wait()
            return _decode(frame, tail)

        return wait

    def _next_key(self, source: int, target: int) -> int:
        self._messages[source, target] += 1
        return zlib.crc32(f"{self.name}{self.ranks[0]}:{source}>{target}:{self._messages[source, target]}".encode())

    def barrier(self, tag: str) -> None:
        self.combine(None, lambda a, b: None, tag)

    def _all_reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        if self.size <= ALL_PAIRS:
            peers = neighbours(self.rank, self.size)
            values = self._swap(value, peers, peers, 0)
            values.insert(self.rank, value)
            return reduce(merge, values)
        parents, children = tree(self.rank, self.size)
        # Leg 0 reduces up the tree, and leg 1 broadcasts down it.
        value = reduce(merge, self._swap(None, [], children, 0), value)
        if parents:
            self._swap(value, parents, [], 0)
            (value,) = self._swap(None, [], parents, 1)
        self._swap(value, children, [], 1)
        return value

    def _swap(self, value: object, targets: list[int], sources: list[int], leg: int) -> list[Any]:
        """Send `value` to each of `targets`, and return the value of each of `sources`."""
        # The key depends only on the round, not on the caller's tag, so that ranks that disagree still hear each other.
        key = zlib.crc32(f"{self.name}{self.ranks[0]}:{self._round}:{leg}".encode())
        message = _encode(value, _FRAME)
        frames = [bytearray(_FRAME) for _ in sources]
        self._send_and_receive(key, message[:_FRAME], targets, frames, sources)
        tails = [_tail_buffer(frame) for frame in frames]
        if len(message) > _FRAME or any(tails):
            self._send_and_receive(key + 1, message[_FRAME:], targets, tails, sources)
        return [_decode(frame, tail) for frame, tail in zip(frames, tails, strict=True)]

    def _send_and_receive(
        self, key: int, message: Tensor, targets: list[int], buffers: list[bytearray], sources: list[int]
    ) -> None:
        sends = [(message, peer) for peer in targets]
        receives = [(_as_tensor(buffer), peer) for buffer, peer in zip(buffers, sources, strict=True) if buffer]
        self._watchdog.timed(self._transport.send_recv(key, sends, receives))


class SimulatedHostGroup(HostGroup):
    """A host group on torch's fake process group, which has no peers. They are assumed to send what this rank sends."""

    def _all_reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        return reduce(merge, [value] * self.size)


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _encode(value: object, frame_size: int) -> Tensor:
    """Pickle a value behind its length, and pad it to at least one frame."""
    data = pickle.dumps(value)
    return _as_tensor(bytearray((len(data).to_bytes(_LENGTH_BYTES, "little") + data).ljust(frame_size, b"\0")))


def _tail_buffer(frame: bytearray) -> bytearray:
    """Return a buffer for the part of a value that didn't fit in its frame."""
    size = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "little")
    return bytearray(max(0, size - len(frame)))


def _decode(frame: bytearray, tail: bytearray) -> Any:
    return pickle.loads(frame[_LENGTH_BYTES:] + tail)


def _join_runs(left: _Runs, right: _Runs) -> _Runs:
    last_value, last_count = left[-1]
    first_value, first_count = right[0]
    if last_value != first_value:
        return left + right
    return [*left[:-1], (first_value, last_count + first_count), *right[1:]]


def _wire_bytes(tensor: Tensor, comm_dtype: torch.dtype | None) -> int:
    return tensor.numel() * (comm_dtype or tensor.dtype).itemsize
