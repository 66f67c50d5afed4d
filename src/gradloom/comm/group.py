"""Groups of ranks. Every collective of an engine goes through here."""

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

T = TypeVar("T")

ALL_PAIRS = 4
"""Groups up to this size save the tree's second leg: each rank tells every other."""
_GATHER_IN_TREE = 16
_FRAME, _MESSAGE = 512, 8192
_STORED_BYTES = 4 << 20  # A TCPStore refuses values over 8 MiB.

_Runs = list[tuple[bytes, int]]


class Handle:
    """A collective in flight. Leave its tensors alone until `wait`, which may be called any number of times."""

    __slots__ = ("_after", "_finish", "_followers", "_group", "event", "kind", "nbytes", "tag")

    def __init__(self, group: "Group", kind: str, tag: str, nbytes: int) -> None:
        self._group = group
        self.kind, self.tag, self.nbytes = kind, tag, nbytes
        self.event: torch.cuda.Event | None = None
        """On a GPU, its end."""
        self._finish: Finish | None = None
        self._after: Handle | None = None
        self._followers: list[Callable[[], None]] = []

    def start(self, start: Callable[[], Finish], after: "Handle | None" = None) -> None:
        """With `after`, only once that has been waited for. Waiting for this one then waits for both."""
        if after is not None and after in after._group.in_flight:
            self._after = after
            after._followers.append(partial(self.start, start))
            return
        try:
            self._finish = start()
        except RuntimeError as error:
            raise self._group.failure(f"the {self.kind} of {self.tag}", error) from error

    def wait(self) -> None:
        """On a GPU this makes the current stream wait, not the host."""
        after, self._after = self._after, None
        if after is not None:
            after.wait()
        finish, self._finish = self._finish, None
        if finish is not None:
            try:
                self._group._watchdog.timed(finish)
            except RuntimeError as error:
                raise self._group.failure(f"the {self.kind} of {self.tag}", error) from error
            finally:
                self._group.in_flight.pop(self, None)
            while self._followers:
                self._followers.pop(0)()


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise GradloomError(CLOSED)


class Group:
    """Ranks that launch the same collectives in the same order. `tag` names a collective in errors.

    A reduction may come `after` another group's collective, whose result it reads, without holding up the caller.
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
        self.name, self.ranks, self.rank, self.size = name, tuple(ranks), rank, len(ranks)
        self.process_group = process_group
        """The torch group behind the back end's own collectives. Groups that use send and receive have none."""
        self.digest = zlib.crc32(f"{name}{self.ranks[0]}".encode())
        """A hash of all collectives launched so far."""
        self.history: deque[tuple[int, str, str]] = deque(maxlen=2048)
        self.launched = 0
        self._mark = self.digest, 0
        # Also keeps alive the buffers of collectives that an exception left without a waiter.
        self.in_flight: dict[Handle, None] = {}
        self._transport, self._watchdog = transport, watchdog

    def all_reduce(
        self,
        tensor: Tensor,
        tag: str,
        op: str = "sum",
        comm_dtype: torch.dtype | None = None,
        after: Handle | None = None,
    ) -> Handle:
        """With `comm_dtype`, the number of elements must be a multiple of the group's size."""
        return self._launch(
            "all_reduce", tag, [tensor], _bytes(tensor, comm_dtype), tensor, op, comm_dtype, after=after
        )

    def all_gather(self, out: Tensor, part: Tensor, tag: str) -> Handle:
        return self._launch("all_gather", tag, [out, part], out.nbytes, out, part)

    def reduce_scatter(
        self,
        out: Tensor,
        whole: Tensor,
        tag: str,
        comm_dtype: torch.dtype | None = None,
        add: bool = False,
        after: Handle | None = None,
    ) -> Handle:
        """With `add` the result is added to `out`, and `whole` may be spoilt."""
        return self._launch(
            "reduce_scatter", tag, [out, whole], _bytes(whole, comm_dtype), out, whole, comm_dtype, add, after=after
        )

    def broadcast(self, tensor: Tensor, tag: str, src: int = 0) -> Handle:
        return self._launch("broadcast", tag, [tensor], tensor.nbytes, tensor, src)

    def exchange(self, sends: Transfers, receives: Transfers, tag: str, even: bool = True) -> Handle:
        """Point-to-point transfers, up to an all-to-all. All ranks of the group call this, perhaps with none. If it is
        `even` they all send as many bytes, which is then checked."""
        tensors = [tensor for tensor, _ in (*sends, *receives)]
        return self._launch("exchange", tag, tensors, even * sum(tensor.nbytes for tensor, _ in sends), sends, receives)

    def all_to_all(
        self, outs: Sequence[Tensor], parts: Sequence[Tensor], coming: Sequence[int], leaving: Sequence[int], tag: str
    ) -> Handle:
        """`leaving` rows of each of `parts` go to each rank in turn, and `coming` rows of `outs` come from each."""
        return self._launch("all_to_all", tag, [*outs, *parts], 0, outs, parts, coming, leaving)

    def mark(self) -> None:
        self._mark = self.digest, self.launched

    def rewind(self) -> None:
        self.digest, self.launched = self._mark
        self.in_flight.clear()

    def close(self) -> None:
        """Lets go of the torch group, which keeps its sockets for as long as anything refers to it."""
        if self.process_group is not None:
            self.process_group, self._transport = None, cast(Transport, _Closed())

    def _launch(
        self, kind: str, tag: str, tensors: list[Tensor], nbytes: int, *args: Any, after: Handle | None = None
    ) -> Handle:
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"The {kind} of {tag} needs contiguous tensors.")
        self.digest = zlib.crc32(f"{kind}{tag}{nbytes}".encode(), self.digest)
        self.launched += 1
        self.history.append((self.launched, kind, tag))
        handle, transport = Handle(self, kind, tag, nbytes), self._transport
        start = partial(self._start, self.digest, kind, tag, nbytes, args)
        if isinstance(transport, NcclTransport):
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
        """The error to raise for one that the back end raised."""
        return self._watchdog.failure(what, error)


def tree(rank: int, size: int) -> tuple[list[int], list[int]]:
    """A rank's parent, unless it is the first, and its children."""
    reach = rank & -rank or size
    steps = (1 << i for i in range(size.bit_length()))
    return [rank - reach] * (rank > 0), [rank + step for step in steps if step < reach and rank + step < size]


def neighbours(rank: int, size: int) -> list[int]:
    """The ranks that one exchanges messages with."""
    if size <= ALL_PAIRS:
        return [peer for peer in range(size) if peer != rank]
    parents, children = tree(rank, size)
    return parents + children


class HostGroup(Group):
    """A group for CPU tensors and small Python objects. It never waits for the device.

    Values go up and down a binomial tree, so a rank talks to at most log2(size) others. Its bytes grow no faster as
    long as merged values stay small: what only the first rank needs of everyone goes through `gather`.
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
        self._store, self._round = store, 0
        self._messages = Counter[tuple[int, int]]()

    def combine(self, value: T, merge: Callable[[T, T], T], tag: str, detail: str | None = None) -> T:
        """Fold all ranks' values in rank order, and return the result on all. Raises if their tags differ.

        `detail` says what this rank waits for, should the others not come.
        """
        if self.size == 1:
            return value

        def checked(a: tuple[dict[str, int], Any], b: tuple[dict[str, int], Any]) -> tuple[dict[str, int], Any]:
            tags = b[0] | a[0]
            return tags, merge(a[1], b[1]) if len(tags) == 1 else None

        self._round += 1
        try:
            tags, result = self._fold(({tag: self.ranks[self.rank]}, value), checked)
        except RuntimeError as error:
            raise self.failure(detail or tag, error) from error
        if len(tags) > 1:
            where = "; ".join(f"rank {rank} is at {name}" for name, rank in sorted(tags.items(), key=lambda x: x[1]))
            raise RankError(f"The ranks are out of step: {where}. Every rank must make the same collective calls.")
        return result

    def all_gather_object(self, value: T, tag: str) -> list[T]:
        """Neighbours' equal values travel once."""
        if self.size == 1:
            return [value]
        runs = self.combine([(pickle.dumps(value), 1)], _join_runs, tag)
        return [pickle.loads(data) for data, count in runs for _ in range(count)]

    def gather(self, value: T, tag: str) -> list[T]:
        """All ranks' values on the first, and none on the others.

        In a large group they go through the job's store. In the tree, the rank in the middle would carry half of them.
        """
        store = self._store
        if store is None or self.size <= _GATHER_IN_TREE:
            return self.all_gather_object(value, tag) * (self.rank == 0)
        data, prefix = pickle.dumps(value), f"{self.name}{self.ranks[0]}:{self._round}"
        count = self.combine(-(-len(data) // _STORED_BYTES), max, tag)

        def keys(rank: int) -> list[str]:
            return [f"{prefix}/{rank}/{part}" for part in range(count)]

        def leave() -> None:
            for part, key in enumerate(keys(self.rank)):
                # A store takes no empty value.
                store.set(key, b"." + data[part * _STORED_BYTES : (part + 1) * _STORED_BYTES])  # type: ignore[arg-type]

        def collect() -> list[bytes]:
            found = [b"".join(store.get(key)[1:] for key in keys(rank)) for rank in range(1, self.size)]
            for key in (key for rank in range(1, self.size) for key in keys(rank)):
                store.delete_key(key)
            return found

        if self.rank:
            self._watchdog.within(tag, leave)
        self.barrier(tag)
        return [] if self.rank else [value, *map(pickle.loads, self._watchdog.within(tag, collect))]

    def send(self, value: object, peer: int, tag: str) -> Finish:
        """To one rank, which gets this rank's values in order. Returns at once, with the function that waits."""
        key, sent = self._next_key(self.rank, peer), _framed(value, _MESSAGE)
        handle = Handle(self, "message", tag, sent.numel())
        handle.start(partial(self._transport.exchange, key, [(sent[:_MESSAGE], peer), (sent[_MESSAGE:], peer)], []))
        return handle.wait

    def receive(self, peer: int) -> Callable[[str], Any]:
        """Start on that rank's next value, which must come. Returns the function that waits for it, given a tag."""
        key, frame = self._next_key(peer, self.rank), bytearray(_MESSAGE)
        handle = Handle(self, "message", f"rank {self.ranks[peer]}", _MESSAGE)
        handle.start(partial(self._transport.exchange, key, [], [(torch.frombuffer(frame, dtype=torch.uint8), peer)]))

        def value(tag: str) -> Any:
            handle.tag = f"{tag} from {handle.tag}"
            handle.wait()
            if tail := bytearray(max(0, int.from_bytes(frame[:8], "little") + 8 - _MESSAGE)):
                rest = torch.frombuffer(tail, dtype=torch.uint8)
                handle.start(partial(self._transport.exchange, key + 1, [], [(rest, peer)]))
                handle.wait()
            return pickle.loads(frame[8:] + tail)

        return value

    def _next_key(self, source: int, target: int) -> int:
        self._messages[source, target] += 1
        return zlib.crc32(f"{self.name}{self.ranks[0]}:{source}>{target}:{self._messages[source, target]}".encode())

    def barrier(self, tag: str) -> None:
        self.combine(None, lambda a, b: None, tag)

    def _fold(self, value: T, merge: Callable[[T, T], T]) -> T:
        if self.size <= ALL_PAIRS:
            peers = neighbours(self.rank, self.size)
            values = self._swap(value, peers, peers, 0)
            values.insert(self.rank, value)
            return reduce(merge, values)
        parents, children = tree(self.rank, self.size)
        value = reduce(merge, self._swap(None, [], children, 0), value)
        if parents:
            self._swap(value, parents, [], 0)
            (value,) = self._swap(None, [], parents, 1)
        self._swap(value, children, [], 1)
        return value

    def _swap(self, value: object, to: list[int], sources: list[int], leg: int) -> list[Any]:
        # Frames have one size and a tag that only counts, so that ranks that disagree still hear each other.
        key = zlib.crc32(f"{self.name}{self.ranks[0]}:{self._round}:{leg}".encode())
        sent = _framed(value, _FRAME)
        frames = [bytearray(_FRAME) for _ in sources]
        self._move(key, sent[:_FRAME], to, frames, sources)
        tails = [bytearray(max(0, int.from_bytes(frame[:8], "little") + 8 - _FRAME)) for frame in frames]
        if len(sent) > _FRAME or any(tails):
            self._move(key + 1, sent[_FRAME:], to, tails, sources)
        return [pickle.loads(frame[8:] + tail) for frame, tail in zip(frames, tails, strict=True)]

    def _move(self, key: int, sent: Tensor, to: list[int], into: list[bytearray], sources: list[int]) -> None:
        receives = [(torch.frombuffer(raw, dtype=torch.uint8), p) for raw, p in zip(into, sources, strict=True) if raw]
        self._watchdog.timed(self._transport.exchange(key, [(sent, peer) for peer in to], receives))


class SimulatedHostGroup(HostGroup):
    """On torch's fake process group there are no peers: they are taken to say what this rank says."""

    def _fold(self, value: T, merge: Callable[[T, T], T]) -> T:
        return reduce(merge, [value] * self.size)


def _framed(value: object, least: int) -> Tensor:
    data = pickle.dumps(value)
    message = bytearray((len(data).to_bytes(8, "little") + data).ljust(least, b"\0"))
    return torch.frombuffer(message, dtype=torch.uint8)


def _join_runs(a: _Runs, b: _Runs) -> _Runs:
    return [*a[:-1], (b[0][0], a[-1][1] + b[0][1]), *b[1:]] if a[-1][0] == b[0][0] else a + b


def _bytes(tensor: Tensor, comm_dtype: torch.dtype | None) -> int:
    return tensor.numel() * (comm_dtype or tensor.dtype).itemsize
