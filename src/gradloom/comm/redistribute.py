"""Resharding: moving boxes (rectangular regions) of tensors from the ranks that have them to those that need them.

Every rank knows its peers' source and target boxes. So a sender and a receiver each work out the same overlaps, in the
same order, and only the data has to travel.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.comm.transport import Finish
from gradloom.core.boxes import Box

Parts = Mapping[str, Sequence[tuple[Box, Tensor]]]
"""For each tensor's name, some of its boxes, each with the memory that holds it on this rank."""
_BoxesByName = Mapping[str, Sequence[Box]]
Boxes = Sequence[_BoxesByName] | Mapping[int, _BoxesByName]
"""Each rank's boxes. A mapping may leave out the ranks that this one neither sends to nor receives from."""


def boxes_of(parts: Parts) -> dict[str, list[Box]]:
    return {name: [box for box, _ in pieces] for name, pieces in parts.items() if pieces}


def start_redistribute(
    group: Group,
    sources: Parts,
    source_boxes: Boxes,
    targets: Parts,
    target_boxes: Boxes,
    device: torch.device,
    tag: str,
) -> Finish:
    """Start to fill `targets` from the ranks' `sources`, in one batch of sends and receives. This is collective.

    No element may be in the sources of two ranks. Every rank names the same tensors in `sources`, in the same order.
    The returned function completes it.
    """
    sends = []
    receives = []
    final_copies: list[tuple[Tensor, Tensor]] = []
    source_boxes = _by_rank(source_boxes)
    target_boxes = _by_rank(target_boxes)
    for peer in sorted(source_boxes.keys() | target_boxes.keys()):
        outgoing = [
            tensor[overlap.within(box)]
            for name, parts in sources.items()
            for box, tensor in parts
            for peer_box in target_boxes.get(peer, {}).get(name, ())
            if (overlap := box.overlap(peer_box)).numel
        ]
        incoming = [
            tensor[overlap.within(box)]
            for name in sources
            for peer_box in source_boxes.get(peer, {}).get(name, ())
            for box, tensor in targets.get(name, ())
            if (overlap := box.overlap(peer_box)).numel
        ]
        if peer == group.rank:
            final_copies += zip(incoming, outgoing, strict=True)
            continue
        sends += [(part.to(device).contiguous(), peer) for part in outgoing]
        for target in incoming:
            buffer = target
            if not target.is_contiguous() or target.device != device:
                buffer = torch.empty(target.shape, dtype=target.dtype, device=device)
                final_copies.append((target, buffer))
            receives.append((buffer, peer))
    handle = group.send_recv(_as_bytes(sends), _as_bytes(receives), tag, even=False) if group.size > 1 else None

    def finish() -> None:
        if handle is not None:
            handle.wait()
        for target, part in final_copies:
            target.copy_(part)

    return finish


def _by_rank(boxes: Boxes) -> Mapping[int, _BoxesByName]:
    return boxes if isinstance(boxes, Mapping) else dict(enumerate(boxes))


def _as_bytes(transfers: list[tuple[Tensor, int]]) -> list[tuple[Tensor, int]]:
    # A tensor of one element is contiguous with any stride, but only a stride of 1 can be viewed as bytes.
    return [(tensor.view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8), peer) for tensor, peer in transfers]
