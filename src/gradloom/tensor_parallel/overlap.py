"""The GEMMs and transfers of column and row layers, in the order that `tp_overlap` asks for.

Activations here are matrices of tokens by features. A token shard has ceil(tokens / tp) rows, so the last ranks'
shards end in padding. No GEMM reads the padding, and its gradient is zero.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradloom.comm.links import Link
from gradloom.core.config import Overlap
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.ranges import named_range
from gradloom.core.spec import ceil_div
from gradloom.grads.linear import Gemm
from gradloom.kernels.atomic_gemm import AtomicGemm
from gradloom.model.names import matching, within

NO_OVERLAP = Overlap(split_ag=False, split_rs=False, bulk_dgrad=False, bulk_wgrad=False)
OverlapArgument = Overlap | bool | Mapping[str, Overlap | bool | None] | None


class OverlapSettings:
    """Reads `tp_overlap`: one setting for the whole model, or one for each pattern of module names."""

    def __init__(self, argument: OverlapArgument, modules: Sequence[str], layers: Sequence[str]) -> None:
        self._rules: dict[str, list[tuple[tuple[int, int], str, Overlap]]] = {layer: [] for layer in layers}
        if not isinstance(argument, Mapping):
            self._default = _read(argument, "tp_overlap")
            return
        self._default = _read(argument.get("*"), "tp_overlap['*']")
        for pattern in (pattern for pattern in argument if pattern != "*"):
            overlap = _read(argument[pattern], f"tp_overlap[{pattern!r}]")
            names = matching(str(pattern), modules)
            matches = [(name, layer) for name in names for layer in layers if within(layer, name)]
            if not matches:
                raise UsageError(
                    f"tp_overlap names {pattern!r}, which is not a sharded layer and holds none. The first sharded "
                    f"layers are: {', '.join(layers[:8])}."
                )
            for name, layer in matches:
                priority = name.count("."), -pattern.count("*")
                self._rules[layer].append((priority, pattern, overlap))

    def of(self, layers: Sequence[str]) -> Overlap:
        """Return the setting of layers that share their transfers. The deepest pattern wins, then the most exact."""
        rules = sorted((rule for layer in layers for rule in self._rules[layer]), key=lambda rule: rule[0])
        if not rules:
            return self._default
        priority, pattern, overlap = rules[-1]
        for other_priority, other_pattern, other in rules:
            if other_priority == priority and other != overlap:
                raise UsageError(
                    f"tp_overlap's {other_pattern!r} and {pattern!r} give different switches to "
                    f"{' and '.join(layers)}, which share one transfer. Keep one of the two."
                )
        return overlap


def _read(setting: object, where: str) -> Overlap:
    if setting is None or isinstance(setting, bool):
        return Overlap() if setting else NO_OVERLAP
    if not isinstance(setting, Overlap):
        raise UsageError(f"{where} must be a gradloom.Overlap, True, False or None, not {setting!r}.")
    return setting


class Matrix(NamedTuple):
    """A weight of [outputs, inputs], with the GEMMs that take it."""

    gemm: Gemm
    values: Tensor

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        return self.gemm.forward(x, self.values, out=out)

    def dgrad(self, dy: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        return self.gemm.dgrad(dy, self.values, out, add)


@dataclass(frozen=True, kw_only=True)
class OverlapSchedule:
    """How one layer, or the sibling layers that share an input, compute and communicate."""

    name: str
    switches: Overlap
    fast: FastPaths
    link: Link
    atomic: AtomicGemm | None = None

    @property
    def overlap(self) -> Overlap:
        return self.switches if self.fast.tp_overlap else NO_OVERLAP

    def gather_matmul(
        self, shard: Tensor, matrices: Sequence[Matrix], tokens: int, backward: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """All-gather a token shard. Return all tokens, and each layer's output for them, or in `backward` its dgrad."""
        group = self.link.group
        tag = f"{self.name} {'output gradient' if backward else 'input'}"
        rows = len(shard)
        gathered = shard.new_empty(group.size, *shard.shape)
        full = gathered.flatten(0, 1)[:tokens]
        outs = [shard.new_empty(tokens, matrix.shape[int(backward)]) for matrix in matrices]

        def multiply(chunk: slice) -> None:
            for matrix, out in zip(matrices, outs, strict=True):
                (matrix.dgrad if backward else matrix.forward)(full[chunk], out[chunk])

        with named_range(tag):
            if not matrices or not (self.overlap.split_ag or self.overlap.atomic_gemm_ag):
                group.all_gather(gathered, shard.contiguous(), tag).wait()
                multiply(slice(None))
                return full, outs
            gathered[group.rank].copy_(shard)
            if self.overlap.atomic_gemm_ag and self.atomic is not None and self.atomic.takes(shard):
                weights = [matrix.values if backward else matrix.values.t() for matrix in matrices]
                self.atomic.gather_matmul(gathered, weights, outs, tag)
            else:
                for index in self.link.gather(gathered, tag):
                    multiply(slice(index * rows, (index + 1) * rows))
        return full, outs

    def matmul_scatter(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Compute a row layer's partial output, and reduce-scatter it into token shards."""
        group = self.link.group
        tag = f"{self.name} output"
        rows = ceil_div(len(x), group.size)
        width = matrix.shape[0]
        pipelined = self.overlap.split_rs or self.overlap.atomic_gemm_rs
        parts = self.link.outbox((group.size, rows, width), x) if pipelined else x.new_empty(group.size, rows, width)
        full = _without_padding(parts, len(x))

        def multiply(index: int) -> None:
            chunk = slice(index * rows, (index + 1) * rows)
            matrix.forward(x[chunk], full[chunk])

        with named_range(tag):
            if not pipelined:
                matrix.forward(x, full)
                out = x.new_empty(rows, width)
                group.reduce_scatter(out, parts, tag).wait()
                return out
            arrived = x.new_empty(group.size if group.size > 2 else 1, rows, width)
            if self.overlap.atomic_gemm_rs and self.atomic is not None and self.atomic.takes(x):
                self.atomic.matmul_scatter(x, matrix.values.t(), parts, arrived, tag)
            else:
                self.link.scatter(parts, arrived, multiply, tag)
            if group.size == 2:
                return arrived[0] + parts[group.rank]
            # One sum accumulates in fp32 and rounds once.
            arrived[-1].copy_(parts[group.rank])
            return arrived.sum(0, dtype=x.dtype)

    def column_backward(
        self,
        x: Tensor | None,
        dgrads: Sequence[tuple[Tensor, Matrix]],
        wgrads: Callable[[Tensor], None],
        tokens: int,
        reduction: str,
    ) -> Tensor | None:
        """Return the input's gradient: the sum of the `dgrads`' products, after the collective named by `reduction`.

        `x` is the saved input, or None if no weight trains. `wgrads` runs the wgrad GEMMs on all its tokens.
        """
        group = self.link.group
        sharded = reduction == "reduce_scatter"
        gathering = reducing = dx = None
        # 1. Gather the saved input, behind the dgrad GEMMs.
        if x is not None and sharded:
            gathered = x.new_empty(group.size, *x.shape)
            gathering = group.all_gather(gathered, x.contiguous(), f"{self.name} saved input")
            x = gathered.flatten(0, 1)[:tokens]
            if not self.overlap.bulk_dgrad:
                gathering.wait()
        # 2. Run those GEMMs, and reduce their sum behind the wgrad GEMMs.
        if dgrads:
            first_dy, first_matrix = dgrads[0]
            chunks = group.size if sharded else 1
            parts = first_dy.new_empty(chunks, ceil_div(tokens, chunks), first_matrix.shape[1])
            dx = _without_padding(parts, tokens)
            for index, (dy, matrix) in enumerate(dgrads):
                matrix.dgrad(dy, dx, add=index > 0)
            if sharded:
                dx = parts.new_empty(parts.shape[1:])
                reducing = group.reduce_scatter(dx, parts, f"{self.name} input gradient")
            elif reduction == "all_reduce":
                reducing = group.all_reduce(dx, f"{self.name} input gradient")
            if reducing is not None and not self.overlap.bulk_wgrad:
                reducing.wait()
        # 3. Run the wgrad GEMMs.
        if gathering is not None:
            gathering.wait()
        if x is not None:
            wgrads(x)
        if reducing is not None:
            reducing.wait()
        return dx


def _without_padding(parts: Tensor, tokens: int) -> Tensor:
    """Zero the padding at the end of `parts`, and return the rest as one matrix."""
    flat = parts.flatten(0, 1)
    if tokens < len(flat):
        flat[tokens:].zero_()
    return flat[:tokens]
