"""The network interface on which a rank listens.

Unless its variable names one, gloo listens on the address of the host's name. In a container that is often loopback,
which no other node can reach. In a job on one machine, it lets the whole network reach the ranks.
"""

import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch.distributed as dist

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_SIOCGIFADDR = 0x8915


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside a block, for the settings that torch, gloo and NCCL take in no other way."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def loopback_only() -> AbstractContextManager[None]:
    """Keep gloo and NCCL on loopback. Wrap all the work of ranks that are known to be on one machine in this."""
    return environment({GLOO_INTERFACE: _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK})


def gloo_interface(store: dist.Store) -> AbstractContextManager[None]:
    """Make a gloo group that starts in this block listen on the interface that leads to the job's store.

    An interface that the user has named is left as it is.
    """
    store = root_of(store)
    if os.environ.get(GLOO_INTERFACE) or sys.platform != "linux" or not isinstance(store, dist.TCPStore):
        return environment({})
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    world_size = os.environ.get("WORLD_SIZE")
    one_node = None if local_size is None or world_size is None else local_size == world_size
    name = _choose_interface(store.host, one_node)
    return environment({GLOO_INTERFACE: name} if name else {})


def machine_identity() -> str:
    """Return a text that is equal in two processes only if they can reach each other on loopback."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)


def gloo_address(store: dist.Store) -> str:
    """Return the address on which this rank's gloo groups listen."""
    with gloo_interface(store):
        name = os.environ.get(GLOO_INTERFACE, "").partition(",")[0]
    packed = [address for address, interface in _interfaces_by_address().items() if interface == name] if name else []
    addresses = [address for address in map(ipaddress.ip_address, packed) if not address.is_link_local]
    return str(addresses[0]) if addresses else socket.gethostbyname(socket.gethostname())


def root_of(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


@cache
def _choose_interface(store_host: str, one_node: bool | None) -> str | None:
    """Return an interface's name, or None to leave the choice to gloo. `one_node` is None if it isn't known."""
    if one_node:
        return _LOOPBACK
    if name := _interface_towards(store_host):
        return name
    # On the store's own node, its name may resolve to loopback while the other nodes use a real address.
    is_named = store_host not in ("localhost", "127.0.0.1", "::1")
    if one_node is False and is_named:
        return _interface_towards(socket.gethostname()) or _default_interface()
    return None


def _interface_towards(host: str) -> str | None:
    """Return the interface on the route to `host`, or None if that is loopback or there is no route."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as route:
                route.connect(address)  # This only looks up the route: a datagram socket sends nothing to connect.
                own = ipaddress.ip_address(route.getsockname()[0].partition("%")[0])
                if not own.is_loopback:
                    return _interfaces_by_address().get(own.packed)
    return None


def _interfaces_by_address() -> dict[bytes, str]:
    import fcntl

    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                names[fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]] = name
    return names | {bytes.fromhex(fields[0]): fields[-1] for fields in _kernel_table("if_inet6")}


def _default_interface() -> str | None:
    return next((name for name, destination, *_ in _kernel_table("route") if destination == "00000000"), None)


def _kernel_table(name: str) -> list[list[str]]:
    try:
        return [line.split() for line in Path("/proc/net", name).read_text().splitlines()]
    except OSError:
        return []
