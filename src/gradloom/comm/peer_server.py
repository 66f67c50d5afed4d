"""A server on each rank, through which one rank can ask the others for data while they do something else.

Collectives need every rank's main thread. This needs none but the caller's: each rank answers from one background
thread, over sockets of its own, so it also works during a barrier and after `destroy_process_group`.

Only the job's ranks are answered. They share a random key, and both ends of a connection prove that they have it before
anything else is read. A job on one machine listens on loopback. Messages are JSON and raw bytes, and never pickles.

A rank that has finished goes on answering until all have:

1. Each rank but 0 notes that it has left, and waits for rank 0 to release it.
2. Rank 0 waits until each of them has left or died, and then releases all.
"""

import asyncio
import atexit
import hmac
import json
import os
import secrets
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from gradloom.comm.mesh import Mesh
from gradloom.comm.network import machine_identity

T = TypeVar("T")
Address = tuple[str, int]

_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 60.0
_running: "set[PeerServer]" = set()


class Channel:
    """One end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._loop = asyncio.get_running_loop()

    async def send_bytes(self, data: bytes | memoryview) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def receive_into(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := await self._loop.sock_recv_into(self._socket, buffer)):
                raise ConnectionResetError("it closed the connection")
            buffer = buffer[count:]

    async def _receive_bytes(self, count: int) -> bytes:
        buffer = bytearray(count)
        await self.receive_into(memoryview(buffer))
        return bytes(buffer)

    async def send(self, message: Any) -> None:
        text = json.dumps(message).encode()
        await self.send_bytes(len(text).to_bytes(8) + text)

    async def receive(self) -> Any:
        return json.loads(await self._receive_bytes(int.from_bytes(await self._receive_bytes(8))))

    async def authenticate(self, key: bytes, *, is_server: bool) -> None:
        """Each end signs the other's nonce together with its own role, so that a proof can't be reflected."""
        own_role, other_role = (b"server", b"client") if is_server else (b"client", b"server")
        nonce = secrets.token_bytes(_NONCE_BYTES)
        await self.send_bytes(nonce)
        proof = hmac.digest(key, own_role + await self._receive_bytes(_NONCE_BYTES), "sha256")
        if not is_server:
            await self.send_bytes(proof)
        if not hmac.compare_digest(
            await self._receive_bytes(len(proof)), hmac.digest(key, other_role + nonce, "sha256")
        ):
            raise ConnectionRefusedError("it doesn't have this job's key")
        if is_server:
            await self.send_bytes(proof)


def introduce(mesh: Mesh, listen: Callable[[str], Address]) -> tuple[Address, bytes]:
    """Has each rank listen. Returns rank 0's address and the key, which never pass through the job's store."""
    one_machine = mesh.host.first_to_differ(machine_identity(), "the ranks' machines") is None
    address = listen("127.0.0.1" if one_machine or not mesh.has_peers else mesh.own_address())
    first: Any = (address, secrets.token_bytes(32)) if mesh.rank == 0 else None
    return mesh.host.broadcast_object(first, "the ranks' key") or (address, b"")  # A simulated rank gets None.


class PeerServer:
    """Passes each request of another rank to `answer`. Making one is collective."""

    def __init__(self, mesh: Mesh, answer: Callable[[Channel, Any], Awaitable[None]]) -> None:
        self._rank = mesh.rank
        self._size = mesh.size
        self._answer = answer
        self._pid = os.getpid()
        self.before_exit: Callable[[], None] = lambda: None
        first_address, self._key = introduce(mesh, self._listen)
        self._addresses: dict[int, Address] = {0: first_address}
        """Each rank tells rank 0 its address. Another rank asks for them when it first needs one."""
        self._knows_all = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._has_left = asyncio.Event()
        self._is_released = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="gradloom serve", daemon=True)
        self._thread.start()
        _running.add(self)

    def _listen(self, host: str) -> Address:
        self._listener = socket.create_server((host, 0), family=_family(host), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self.address = (host, self._listener.getsockname()[1])
        return self.address

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` on the server's thread, and waits for it."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    @asynccontextmanager
    async def request(self, rank: int, kind: str, message: Any = None) -> AsyncIterator[Channel]:
        """Sends a request to a rank, and yields the channel on which it answers."""
        if rank not in self._addresses:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._learn_addresses()
        host, port = self._addresses[rank]
        with socket.socket(_family(host)) as connection:
            channel = Channel(connection)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._loop.sock_connect(connection, (host, port))
                await channel.authenticate(self._key, is_server=False)
            await channel.send([kind, message])
            yield channel

    async def _learn_addresses(self) -> None:
        if self._rank == 0:
            await self._knows_all.wait()
            return
        async with self.request(0, "addresses") as channel:
            self._addresses = dict(await channel.receive())

    def leave(self, wait: float | None = 0.0) -> None:
        """Says that this rank will ask for nothing more. The server ends once all ranks have."""
        self._signal(self._has_left)
        if threading.current_thread() is not self._thread:  # The garbage collector may call this on any thread.
            self._thread.join(wait)

    def stop(self) -> None:
        """Ends the server now."""
        self._signal(self._is_released)
        self._thread.join()

    def _signal(self, event: asyncio.Event) -> None:
        if os.getpid() == self._pid:
            with suppress(RuntimeError):  # The server has ended.
                self._loop.call_soon_threadsafe(event.set)

    def _run(self) -> None:
        try:
            with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            _running.discard(self)

    async def _serve(self) -> None:
        tasks = {asyncio.create_task(self._join_and_leave())}

        def accept() -> None:
            with suppress(OSError):
                task = asyncio.create_task(self._handle(self._listener.accept()[0]))
                tasks.add(task)
                task.add_done_callback(tasks.discard)

        self._loop.add_reader(self._listener, accept)
        await self._is_released.wait()
        self._loop.remove_reader(self._listener)

    async def _handle(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            channel = Channel(connection)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await channel.authenticate(self._key, is_server=True)
            kind, message = await channel.receive()
            if kind == "joined":
                self._addresses[message[0]] = message[1]
                if len(self._addresses) == self._size:
                    self._knows_all.set()
            elif kind == "addresses":
                await self._knows_all.wait()
                await channel.send(list(self._addresses.items()))
            elif kind == "left":
                await self._has_left.wait()
            elif kind == "released":
                await self._is_released.wait()
            else:
                await self._answer(channel, message)

    async def _join_and_leave(self) -> None:
        with suppress(OSError):  # A rank that can't be reached is reported when it is read.
            if self._rank == 0:
                # In Python 3.11, `wait_for` drops a cancellation that comes with its result, and `stop` would hang.
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    await self._knows_all.wait()
            else:
                async with self.request(0, "joined", [self._rank, self.address]):
                    pass
        await self._has_left.wait()
        awaited = [(0, "released")] if self._rank else [(rank, "left") for rank in self._addresses if rank]
        for rank, kind in awaited:
            with suppress(OSError):  # The answer is the end of the connection, which a rank's death gives too.
                async with self.request(rank, kind) as channel:
                    await channel.receive()
        self._is_released.set()


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@atexit.register
def _serve_until_all_have_left() -> None:
    """A process that ends with an exception doesn't wait, so that its launcher can end the job."""
    if hasattr(sys, "last_value"):
        return
    servers = [server for server in list(_running) if server._pid == os.getpid()]
    for server in servers:
        server.before_exit()
        server.leave()
    for server in servers:
        server.leave(wait=None)
