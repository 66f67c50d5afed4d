"""Moving boxes of tensors from the ranks that hold them to the ranks that want them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.comm.transport import Finish
from gradloom.core.boxes import Box

Parts = Mapping[str, Sequence[tuple[Box, Tensor]]]
"""For each tensor's name, some of its boxes, each with the memory that holds it on this rank."""
_OfRank = Mapping[str, Sequence[Box]]
Boxes = Sequence[_OfRank] | Mapping[int, _OfRank]
"""Those boxes, for every rank, or by rank for at least those that this one deals with."""


def boxes_of(parts: Parts) -> dict[str, list[Box]]:
    return {name: [box for box, _ in found] for name, found in parts.items() if found}


def redistribute(
    group: Group, sources: Parts, held: Boxes, targets: Parts, wanted: Boxes, device: torch.device, tag: str
) -> None:
    """Fill `targets` from the ranks' `sources`, in one exchange. No element may be held twice. Collective.

    Every rank names the same tensors in `sources`, in the same order.
    """
    start_redistribute(group, sources, held, targets, wanted, device, tag)()


def start_redistribute(
    group: Group, sources: Parts, held: Boxes, targets: Parts, wanted: Boxes, device: torch.device, tag: str
) -> Finish:
    """The same, but `targets` are filled only once the result has been called."""
    sends, receives = [], []
    arrivals: list[tuple[Tensor, Tensor]] = []
    held, wanted = (boxes if isinstance(boxes, Mapping) else dict(enumerate(boxes)) for boxes in (held, wanted))
    for peer in sorted(held.keys() | wanted.keys()):
        leaving = [
            tensor[shared.within(box)]
            for name, parts in sources.items()
            for box, tensor in parts
            for theirs in wanted.get(peer, {}).get(name, ())
            if (shared := box.overlap(theirs)).numel
        ]
        places = [
            tensor[shared.within(box)]
            for name in sources
            for theirs in held.get(peer, {}).get(name, ())
            for box, tensor in targets.get(name, ())
            if (shared := box.overlap(theirs)).numel
        ]
        if peer == group.rank:
            arrivals += zip(places, leaving, strict=True)
            continue
        sends += [(part.to(device).contiguous(), peer) for part in leaving]
        for place in places:
            direct = place.is_contiguous() and place.device == device
            receives.append((place if direct else torch.empty(place.shape, dtype=place.dtype, device=device), peer))
            arrivals += [] if direct else [(place, receives[-1][0])]
    handle = group.exchange(_as_bytes(sends), _as_bytes(receives), tag, even=False) if group.size > 1 else None

    def finish() -> None:
        if handle is not None:
            handle.wait()
        for place, part in arrivals:
            place.copy_(part)

    return finish


def _as_bytes(transfers: list[tuple[Tensor, int]]) -> list[tuple[Tensor, int]]:
    return [(tensor.view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8), peer) for tensor, peer in transfers]
