"""Comparing the copies of weights that several ranks hold, which a fault of memory or of a link can drive apart."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradloom.comm.all_ranks import AllRanks
from gradloom.comm.mesh import Mesh
from gradloom.core.boxes import Box
from gradloom.core.errors import RankError, name_ranks
from gradloom.sharding.sharder import Sharder

Key = tuple[str, str, Box]
"""A parameter's name, "weight" or "master", and a part of it."""

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_AT_ONCE = 1 << 24
_MOST_NAMED = 8


def check_replicas(sharder: Sharder, mesh: Mesh) -> int:
    """Raise on all ranks if any copies differ in a bit. Returns how many parameters have copies."""
    parts = dict(_held(sharder))
    sums = torch.stack([checksum_of(part).to(mesh.device) for part in parts.values()]).tolist() if parts else []
    everyone = mesh.host.gather(dict(zip(parts, sums, strict=True)), "the weights' checksums")
    copied, differing = AllRanks(group=mesh.host, task="").first("the weights' checksums", lambda: _compare(everyone))
    if differing:
        raise RankError(differing)
    return copied


def _held(sharder: Sharder) -> Iterator[tuple[Key, Tensor]]:
    for entry in sharder.entries:
        spec = entry.spec
        for piece in spec.pieces(entry.master):
            yield (spec.name, "master", piece.box), piece.tensor
        if sharder.is_unsharded(entry):
            for piece in replace(spec, span=(0, entry.param.numel())).pieces(entry.param):
                yield (spec.name, "weight", piece.box), piece.tensor


def checksum_of(tensor: Tensor) -> Tensor:
    bits = torch.atleast_1d(tensor).view(_BITS[tensor.element_size()])
    rows = max(1, _ELEMENTS_AT_ONCE * len(bits) // max(1, bits.numel()))
    return torch.stack([part.sum(dtype=torch.int64) for part in bits.split(rows)]).sum()


def _compare(everyone: list[dict[Key, int]]) -> tuple[int, str | None]:
    holders: dict[Key, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, sums in enumerate(everyone):
        for key, checksum in sums.items():
            holders[key][checksum].append(rank)
    copied = {key[0] for key, by_sum in holders.items() if sum(map(len, by_sum.values())) > 1}
    differing = {key[0]: sorted(by_sum.values(), key=len) for key, by_sum in holders.items() if len(by_sum) > 1}
    descriptions = [
        f"{name}, on {name_ranks(sets[0])} against {name_ranks(sets[-1])}" for name, sets in differing.items()
    ]
    if not descriptions:
        return len(copied), None
    more = f"; and {len(descriptions) - _MOST_NAMED} more" if len(descriptions) > _MOST_NAMED else ""
    return len(copied), (
        f"Copies of a weight differ: {'; '.join(descriptions[:_MOST_NAMED])}{more}. Either some ranks changed it and "
        "others didn't, or hardware is at fault. Go back to a checkpoint from before the last check that passed."
    )
