"""Send and receive between the CPU ranks of one Linux machine, through shared memory.

Over loopback, gloo costs a handshake and several thread switches for each message, which per-weight sharding can't
hide. Here a sender copies its payload into memory that both ranks map and says where on a socket. The receiver copies
it out when it waits. Another thread takes part only when a socket is full.
"""

import ctypes
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import time
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

MAX_RANKS = 16

_HEADER = struct.Struct("qqq")
"""A tag, a size, and the payload's offset in the sender's memory."""
_INLINE, _TAKEN = -1, -2
_INLINE_BYTES = 2048
_KEPT_BYTES = 32 << 20
_FILE_BYTES = 1 << 44


class _Memory:
    """A sparse file without a name, which one rank fills and another reads."""

    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self._map: mmap.mmap | None = None
        self._base = self._size = 0
        self._in_use: dict[int, int] = {}

    def __del__(self) -> None:
        self._file.close()

    def address(self, offset: int, size: int) -> int:
        if offset + size > self._size:
            self._map = mmap.mmap(self._file.fileno(), 2 * (offset + size))
            self._base, self._size = ctypes.addressof(ctypes.c_char.from_buffer(self._map)), len(self._map)
        return self._base + offset

    def reserve(self, size: int) -> int:
        offset, size = 0, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        for start in sorted(self._in_use):
            if start - offset >= size:
                break
            offset = start + self._in_use[start]
        self._in_use[offset] = size
        return offset

    def release(self, offset: int) -> None:
        size = self._in_use.pop(offset)
        if self._map is not None and offset + size > _KEPT_BYTES:
            self._map.madvise(mmap.MADV_REMOVE, offset, size)


class _Peer:
    def __init__(self, connection: socket.socket, outgoing: int, incoming: int) -> None:
        self._socket, self._outgoing, self._incoming = connection, _Memory(outgoing), _Memory(incoming)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._arrived: dict[int, deque[bytes]] = defaultdict(deque)
        self._closed = False
        self._writer = ThreadPoolExecutor(1, "gradloom backlog")
        self._backlog: Future[None] | None = None

    def __del__(self) -> None:
        self._socket.close()

    def send(self, tensor: Tensor, tag: int) -> None:
        size = tensor.nbytes
        if size <= _INLINE_BYTES:
            return self._write(_HEADER.pack(tag, size, _INLINE) + ctypes.string_at(tensor.data_ptr(), size))
        self._read(0)
        offset = self._outgoing.reserve(size)
        ctypes.memmove(self._outgoing.address(offset, size), tensor.data_ptr(), size)
        self._write(_HEADER.pack(tag, size, offset))

    def receive(self, tensor: Tensor, tag: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while tag not in self._arrived:
            left = deadline - time.monotonic()
            if self._closed or left <= 0:
                raise RuntimeError("The connection was closed." if self._closed else "A receive timed out.")
            self._read(min(left, 3600))
        message = self._arrived[tag].popleft()
        if not self._arrived[tag]:
            del self._arrived[tag]
        _, size, offset = _HEADER.unpack_from(message)
        if size != tensor.nbytes:
            raise RuntimeError(f"The connection brought {size} bytes where {tensor.nbytes} were expected.")
        if offset == _INLINE:
            ctypes.memmove(tensor.data_ptr(), message[_HEADER.size :], size)
        else:
            ctypes.memmove(tensor.data_ptr(), self._incoming.address(offset, size), size)
            self._write(_HEADER.pack(_TAKEN, size, offset))

    def _write(self, message: bytes) -> None:
        # A peer that is gone shows at the next receive.
        with suppress(ConnectionError):
            if self._backlog is None or self._backlog.done():
                with suppress(BlockingIOError):
                    self._socket.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                    return
            # The socket is full. Waiting here could deadlock with a peer that waits for us somewhere else.
            self._backlog = self._writer.submit(self._write_late, message)

    def _write_late(self, message: bytes) -> None:
        try:
            self._socket.send(message, socket.MSG_NOSIGNAL)
        except OSError:
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, seconds: float) -> None:
        """Take in all messages, waiting this long for the first."""
        while not self._closed and self._poll.poll(1000 * seconds):
            seconds = 0
            try:
                message = self._socket.recv(_HEADER.size + _INLINE_BYTES)
            except ConnectionResetError:  # The peer left something unread. What it sent is still to come.
                continue
            self._closed = not message
            if message:
                tag, _, offset = _HEADER.unpack_from(message)
                if tag == _TAKEN:
                    self._outgoing.release(offset)
                else:
                    self._arrived[tag].append(message)


class _Receive:
    def __init__(self, peer: _Peer, tensor: Tensor, tag: int) -> None:
        self._peer, self._tensor, self._tag = peer, tensor, tag

    def wait(self, timeout: timedelta) -> None:
        self._peer.receive(self._tensor, self._tag, timeout.total_seconds())


class Local:
    """Has the `send` and `recv` of a gloo process group, but a send is done when it returns. For one thread."""

    def __init__(self, peers: dict[int, _Peer]) -> None:
        self._peers = peers

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> None:
        self._peers[peer].send(_on_host(tensors), tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> _Receive:
        return _Receive(self._peers[peer], _on_host(tensors), tag)


def _on_host(tensors: list[Tensor]) -> Tensor:
    (tensor,) = tensors
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"CPU ranks exchange contiguous CPU tensors, not one on {tensor.device}.")
    return tensor


def connect(store: dist.Store, rank: int, size: int, timeout: float) -> Local | None:
    """Collective. None on all ranks unless all can reach each other, as one user's processes on one machine."""
    if size > MAX_RANKS:
        return None
    with ExitStack() as stack:
        name, reached, peers = "", "", {}
        with suppress(OSError):
            if sys.platform == "linux":
                listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                listener.bind(f"\0gradloom-{secrets.token_hex(16)}")
                listener.listen()
                name = listener.getsockname()[1:].decode()
        if all(names := _gather(store, "name", rank, size, name)):
            with suppress(OSError):
                peers, reached = {other: _call(names[other], rank, timeout) for other in range(rank)}, "yes"
        if not all(_gather(store, "reached", rank, size, reached)):
            return None
        listener.settimeout(timeout)
        while len(peers) < size - 1:
            connection = listener.accept()[0]
            if _is_same_user(connection):
                number, (incoming, outgoing), *_ = socket.recv_fds(connection, 16, 2, socket.MSG_CMSG_CLOEXEC)
                peers[int(number)] = _Peer(_bounded(connection, timeout), outgoing, incoming)
            else:
                connection.close()
    return Local(peers)


def _gather(store: dist.Store, key: str, rank: int, size: int, value: str) -> list[str]:
    store.set(f"{key}{rank}", f":{value}")
    return [store.get(f"{key}{other}").decode()[1:] for other in range(size)]


def _call(name: str, rank: int, timeout: float) -> _Peer:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0{name}")
        if not _is_same_user(connection):
            raise PermissionError
        files = [os.memfd_create("gradloom") for _ in range(2)]
        for file in files:
            os.ftruncate(file, _FILE_BYTES)
        socket.send_fds(connection, [str(rank).encode()], files)
        return _Peer(_bounded(connection.dup(), timeout), *files)


def _is_same_user(connection: socket.socket) -> bool:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] == os.geteuid()


def _bounded(connection: socket.socket, timeout: float) -> socket.socket:
    """So that the backlog for a stalled peer doesn't keep the process from exiting."""
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(min(timeout, 1e9)), 0))
    return connection
