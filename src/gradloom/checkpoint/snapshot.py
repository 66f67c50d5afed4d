"""A copy of a rank's state in host memory, which a background save writes while training goes on."""

from dataclasses import replace

import torch
from torch import Tensor

from gradloom.checkpoint.contents import SaveItem

# A power of two, because the pinned allocator rounds up to one.
_SLAB_BYTES = 512 << 20
_ALIGNMENT = 64


class HostSnapshot:
    """Keeps its memory between saves: mapping and pinning it takes longer than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[Tensor] = []

    def take(self, items: list[SaveItem]) -> list[SaveItem]:
        """The same items with their tensors copied. The previous snapshot's memory is reused."""
        tensors = [part for item in items for _, part in item.parts if isinstance(part, Tensor)]
        copies = self._room_for(tensors)
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        if self._device.type == "cuda":
            # Waiting in the writer's thread instead would break a CUDA graph capture that began meanwhile.
            torch.cuda.current_stream(self._device).synchronize()
        fresh = iter(copies)
        return [
            replace(item, parts=[(box, next(fresh) if isinstance(part, Tensor) else part) for box, part in item.parts])
            for item in items
        ]

    def _room_for(self, tensors: list[Tensor]) -> list[Tensor]:
        places, sizes = [], [0]
        for tensor in tensors:
            if sizes[-1] + tensor.nbytes > _SLAB_BYTES:
                sizes.append(0)
            places.append((len(sizes) - 1, sizes[-1]))
            sizes[-1] += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if sizes != [len(slab) for slab in self._slabs]:
            self._slabs = []
            pinned = self._device.type == "cuda"
            self._slabs = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for size in sizes]
        arrays = [slab.numpy() for slab in self._slabs]
        # Through numpy each copy gets a storage of its own, and torch.save writes whole storages.
        return [
            torch.from_numpy(arrays[slab][at : at + tensor.nbytes]).view(tensor.dtype).view(tensor.shape)
            for tensor, (slab, at) in zip(tensors, places, strict=True)
        ]
