"""Activation offload: keeping each recomputed block's input on the host, from its forward until its backward.

In forward, a block's input is copied to the host while the block runs, and its device memory is released when the next
block starts. In backward, each block prefetches the input of the block before it. Only one copy in each direction is in
flight at a time, which bounds the memory on the device.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.host_link import HostLink
from gradloom.comm.transport import Finish
from gradloom.core import torch_compat


class _OffloadedInput:
    def __init__(self, tensor: Tensor, host: Tensor, previous: "Callable[[], _OffloadedInput | None]") -> None:
        self.tensor: Tensor | None = tensor.detach()
        """The device tensor, until the next block starts, and again once backward has fetched it."""
        self.version: int | None = torch_compat.version(tensor)
        """The original tensor's version counter, or None once that tensor has been released."""
        self.host = host
        self.previous = previous
        """A weak reference to the previous block's input, which backward needs next."""
        self.changed = False

    def check(self) -> None:
        """Record whether the original tensor has been changed in place, as autograd would."""
        if self.tensor is not None and self.version is not None:
            self.changed |= torch_compat.version(self.tensor) != self.version

    def release(self) -> None:
        self.tensor = None
        self.version = None


class OffloadedInputs:
    """The saved-tensor hooks that offload blocks' inputs, and the copies that they have in flight."""

    def __init__(self, link: HostLink) -> None:
        self._link = link
        self._latest: Callable[[], _OffloadedInput | None] = lambda: None
        self._offload_in_flight: Finish | None = None
        self._fetch_in_flight: Finish | None = None

    @contextmanager
    def saving(self, inputs: list[Any]) -> Iterator[None]:
        """Wrap an activation checkpoint, which saves only its `inputs`. The first activation among them is
        offloaded."""
        hidden = next((x for x in inputs if type(x) is Tensor and x.is_floating_point() and _owns_memory(x)), None)
        hidden_id = id(hidden)
        outer = torch_compat.saved_tensor_hooks()
        del hidden, inputs  # Autograd keeps the hooks alive, and they must not keep these.

        def pack(tensor: Tensor) -> tuple[Callable[[Any], Tensor], Any]:
            """Return the function that unpacks this tensor, and its argument."""
            if id(tensor) == hidden_id:
                return self._restore, self._offload(tensor)
            if outer is not None:
                outer_pack, outer_unpack = outer
                return outer_unpack, outer_pack(tensor)
            return _unchanged, (tensor.detach(), torch_compat.version(tensor))

        with torch_compat.internal_saved_tensor_hooks(pack, _unpack, outer):
            yield

    def _wait_for_copies(self) -> None:
        in_flight = (self._offload_in_flight, self._fetch_in_flight)
        self._offload_in_flight = None
        self._fetch_in_flight = None
        for finish in filter(None, in_flight):
            finish()

    def _offload(self, tensor: Tensor) -> _OffloadedInput:
        self._wait_for_copies()
        if (last := self._latest()) is not None:
            last.check()
            last.release()
        with torch_compat.no_dispatch_modes():
            host = self._link.empty((tensor.numel(),), tensor.dtype).as_strided(tensor.shape, _dense_strides(tensor))
        saved = _OffloadedInput(tensor, host, self._latest)
        self._offload_in_flight = self._link.store([(host, tensor.detach())])
        self._latest = weakref.ref(saved)
        return saved

    def _fetch(self, saved: _OffloadedInput | None) -> None:
        if saved is not None and saved.tensor is None:
            saved.tensor = torch.empty_like(saved.host, device=self._link.device)
            self._fetch_in_flight = self._link.fetch([(saved.tensor, saved.host)])

    def _restore(self, saved: _OffloadedInput) -> Tensor:
        self._wait_for_copies()
        self._fetch(saved)  # This does nothing if the input was prefetched.
        self._wait_for_copies()
        saved.check()
        if saved.changed:
            raise RuntimeError(_MODIFIED)
        tensor = saved.tensor
        saved.release()
        self._fetch(saved.previous())
        assert tensor is not None
        return tensor


_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a block's input"
)


def _unpack(packed: tuple[Callable[[Any], Tensor], Any]) -> Tensor:
    unpack, saved = packed
    return unpack(saved)


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    tensor, version = saved
    if torch_compat.version(tensor) != version:
        raise RuntimeError(_MODIFIED)
    return tensor


def _owns_memory(tensor: Tensor) -> bool:
    """Return whether the tensor covers its storage exactly, unlike a slice of a weight or an expanded mask."""
    return tensor.layout == torch.strided and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return strides in the tensor's own order. With another layout, recomputation might choose other kernels."""
    return torch.empty_like(tensor, device="meta").stride()
