"""What the ranks tell each other on the host, at the end of a step and before a collective outside of one."""

from dataclasses import dataclass, field
from typing import Any

from gradloom.comm.mesh import Mesh
from gradloom.sharding.sharder import Sharder


@dataclass(frozen=True, kw_only=True)
class StepMetadata:
    """What the ranks tell each other once a step, on the host."""

    unused: frozenset[int] = frozenset()
    """The indices of the trainable parameters that got no gradient."""
    names: frozenset[str] = frozenset()
    """The names of the metrics."""
    unit_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each pipeline stage, the order in which its first rank's units got their gradients."""
    balance: int
    """See `Mesh.balance`."""
    disagreed: bool = False
    detached: bool = False
    """Whether some loss had a count, and yet no graph."""
    abandoned: frozenset[bool] = frozenset()
    optimizer_steps: frozenset[int] = frozenset()
    """In a plain loop, how often each rank has called `optimizer.step()`."""

    def merge(self, other: "StepMetadata") -> "StepMetadata":
        return StepMetadata(
            unused=self.unused & other.unused,
            names=self.names | other.names,
            unit_orders=self.unit_orders | other.unit_orders,
            balance=self.balance + other.balance,
            disagreed=self.disagreed or other.disagreed,
            detached=self.detached or other.detached,
            abandoned=self.abandoned | other.abandoned,
            optimizer_steps=self.optimizer_steps | other.optimizer_steps,
        )


def exchange_metadata(mesh: Mesh, tag: str, **fields: Any) -> StepMetadata:
    """Merges the ranks' `fields`, and raises unless all ranks have launched the same collectives."""
    metadata = mesh.host.combine(StepMetadata(balance=mesh.balance(), **fields), StepMetadata.merge, tag)
    if metadata.balance:
        mesh.check_digests()
    return metadata


def checked_barrier(sharder: Sharder, tag: str, **fields: Any) -> StepMetadata:
    """Serves slower ranks' gathers until all are here, and then does as `exchange_metadata`."""
    sharder.schedule.drain()
    return exchange_metadata(sharder.mesh, tag, **fields)
