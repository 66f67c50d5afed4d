"""How a model is spread over ranks. Imports no torch, so the command line can use it."""

import math
from dataclasses import dataclass

from gradloom.core.errors import UsageError

OFFLOAD_ON_CPU = "On a CPU, offload saves no memory. It only makes its copies, for checking."


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Which state is sharded, and over which ranks.

    Rank order, innermost first: `tp`, `cp`, weight shards, data shards, replicas, `pp`. Each `ep` consecutive ranks
    hold all of a stage's experts between them.
    """

    zero: int = 1
    """0 replicates everything, 1 shards optimizer state, 2 also gradients, 3 also weights."""
    replicas: int = 1
    """Whole copies of the sharded state (hybrid sharding)."""
    tp: int = 1
    """Tensor-parallel ranks."""
    sequence_parallel: bool = False
    """Split the activations between tensor-parallel layers along the sequence."""
    cp: int = 1
    """Context-parallel ranks, over which each sample's tokens are cut. `zero` shards over them too."""
    ep: int = 1
    """Ranks over which each layer's experts are spread. They are among the other ranks, and add none."""
    pp: int = 1
    """Pipeline stages, each of which holds some of the blocks."""
    weight_shards: int = 1
    """Ranks over which each large weight is sharded by itself (GTP). Needs `zero` 0 or 1."""

    def __post_init__(self) -> None:
        if type(self.zero) is not int or self.zero not in range(4):
            raise UsageError(f"zero must be 0, 1, 2 or 3, not {self.zero!r}.")
        for name in ("replicas", "tp", "cp", "ep", "pp", "weight_shards"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if self.sequence_parallel and self.tp == 1:
            raise UsageError("sequence_parallel splits activations over tensor-parallel ranks: set tp to 2 or more.")
        if self.weight_shards > 1 and self.zero > 1:
            raise UsageError(
                f"weight_shards={self.weight_shards} works with zero 0 or 1, not zero={self.zero}. "
                "Use one of the two ways to shard weights."
            )

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes along which ranks read different samples."""
        return ("weight", "shard", "replica")

    @property
    def loss_axes(self) -> tuple[str, ...]:
        """The axes along which gradients add up. Along those that aren't `batch_axes`, the ranks have the same loss,
        and its gradient is the mean of theirs."""
        return ("cp", *self.batch_axes)

    @property
    def gathers_weights(self) -> bool:
        """Whether weights are whole only while they are used."""
        return self.zero == 3 or self.weight_shards > 1

    @property
    def splits_gradients(self) -> bool:
        """Whether gradients are reduced in every micro-batch."""
        return self.zero > 1 or self.weight_shards > 1

    def data_size(self, world_size: int) -> int:
        """How many different batches a job of `world_size` ranks reads."""
        return world_size // (self.tp * self.cp * self.pp)

    @property
    def least_ranks(self) -> int:
        """A job has a multiple of this many."""
        return math.lcm(self._fixed_ranks, self.ep * self.pp)

    @property
    def _fixed_ranks(self) -> int:
        return self.tp * self.cp * self.weight_shards * self.replicas * self.pp

    def data_shards(self, world_size: int) -> int:
        """The ranks that read different batches and over which `zero` shards, in a job of `world_size` ranks."""
        fixed, cp, pp = self._fixed_ranks, f" x cp={self.cp}" * (self.cp > 1), f" x pp={self.pp}" * (self.pp > 1)
        if world_size < 1 or world_size % fixed:
            raise UsageError(
                f"tp={self.tp}{cp} x weight_shards={self.weight_shards} x replicas={self.replicas}{pp} needs a "
                f"multiple of {fixed} ranks, but the job has {world_size}."
            )
        if world_size % (least := self.ep * self.pp):
            raise UsageError(f"ep={self.ep}{pp} needs a multiple of {least} ranks, but the job has {world_size}.")
        return world_size // fixed


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """Which tensor-parallel transfers hide behind which GEMMs."""

    split_ag: bool = True
    """Pipeline a ring all-gather with the GEMM (column forward, row backward)."""
    split_rs: bool = True
    """Pipeline the GEMM with its reduce-scatter (row forward)."""
    bulk_dgrad: bool = True
    """Gather the saved input behind the dgrad GEMM (column backward)."""
    bulk_wgrad: bool = True
    """Reduce dgrad behind the wgrad GEMM (column backward)."""
    atomic_gemm_ag: bool = False
    """Replace `split_ag` with one GEMM launch that waits for each chunk."""
    atomic_gemm_rs: bool = False
    """Replace `split_rs` with one GEMM launch that signals each chunk."""
