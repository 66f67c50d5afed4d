"""Keeping each recomputed block's input on the host, from its forward until just before its backward."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.host_link import HostLink
from gradloom.comm.transport import Finish
from gradloom.core import torch_compat


class _Saved:
    def __init__(self, tensor: Tensor, host: Tensor, before: "Callable[[], _Saved | None]") -> None:
        self.tensor: Tensor | None = tensor.detach()
        """On the device, until the next block starts, and again in backward."""
        self.version: int | None = torch_compat.version(tensor)
        """None once it has been let go of."""
        self.host, self.before, self.changed = host, before, False

    def check(self) -> None:
        if self.tensor is not None and self.version is not None:
            self.changed |= torch_compat.version(self.tensor) != self.version


class OffloadedInputs:
    """One copy leaves at a time, and one comes. Waiting for each before the next bounds the memory on the device."""

    def __init__(self, link: HostLink) -> None:
        self._link = link
        self._latest: Callable[[], _Saved | None] = lambda: None
        self._leaving: Finish | None = None
        self._coming: Finish | None = None

    @contextmanager
    def saving(self, inputs: list[Any]) -> Iterator[None]:
        """Around a checkpoint, which saves only its arguments. The first of those that is an activation leaves."""
        hidden = next((x for x in inputs if type(x) is Tensor and x.is_floating_point() and _owns_memory(x)), None)
        chosen, outer = id(hidden), torch_compat.saved_tensor_hooks()
        del hidden, inputs  # Autograd keeps the hooks.

        def pack(tensor: Tensor) -> tuple[Callable[[Any], Tensor], Any]:
            if id(tensor) == chosen:
                return self._bring_back, self._send(tensor)
            if outer is not None:
                return outer[1], outer[0](tensor)
            return _unchanged, (tensor.detach(), torch_compat.version(tensor))

        with torch_compat.unseen_hooks(pack, lambda packed: packed[0](packed[1]), outer):
            yield

    def _settle(self) -> None:
        (leaving, self._leaving), (coming, self._coming) = (self._leaving, None), (self._coming, None)
        for finish in filter(None, (leaving, coming)):
            finish()

    def _send(self, tensor: Tensor) -> _Saved:
        self._settle()
        if (last := self._latest()) is not None:
            last.check()
            last.tensor = last.version = None
        with torch_compat.no_dispatch_modes():
            host = self._link.empty((tensor.numel(),), tensor.dtype).as_strided(tensor.shape, _dense_strides(tensor))
        saved = _Saved(tensor, host, self._latest)
        self._latest, self._leaving = weakref.ref(saved), self._link.store([(host, tensor.detach())])
        return saved

    def _fetch(self, saved: _Saved | None) -> None:
        if saved is not None and saved.tensor is None:
            saved.tensor = torch.empty_like(saved.host, device=self._link.device)
            self._coming = self._link.fetch([(saved.tensor, saved.host)])

    def _bring_back(self, saved: _Saved) -> Tensor:
        self._settle()
        self._fetch(saved)
        self._settle()
        saved.check()
        if saved.changed:
            raise RuntimeError(_MODIFIED)
        tensor, saved.tensor, saved.version = saved.tensor, None, None
        self._fetch(saved.before())
        assert tensor is not None
        return tensor


_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a block's input"
)


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    if torch_compat.version(saved[0]) != saved[1]:
        raise RuntimeError(_MODIFIED)
    return saved[0]


def _owns_memory(tensor: Tensor) -> bool:
    """Unlike a slice of a weight, or an expanded mask."""
    return tensor.layout == torch.strided and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The block must see the same layout again, or it might choose other kernels."""
    return torch.empty_like(tensor, device="meta").stride()
