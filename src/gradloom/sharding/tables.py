"""Embedding tables that are too large to gather, such as Qwen4's n-gram table of 20 billion parameters.

The ranks that would gather a table each keep a range of its rows instead. A lookup sends each index to the rank that
has its row, and gets the row back. Backward sends the indices again, with the rows' gradients. So nothing is kept from
one exchange to the next, and a rank that has no lookup of its own can serve the others' with no indices.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axes import Axes, param_axes
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.config import Layout
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.spec import AxisShard, Slicing
from gradloom.core.trees import stray_use
from gradloom.grads.fuse import embedding_gradient
from gradloom.grads.grouped import start_reading
from gradloom.grads.ledger import gradient_sink
from gradloom.model.info import ModelInfo
from gradloom.model.patches import Patches, has_own_forward
from gradloom.model.roles import annotated
from gradloom.model.sandbox import isolated
from gradloom.sharding.schedule import Schedule

LARGEST_GATHERED = 1 << 32
"""In elements."""


def table_axes(layout: Layout) -> Axes:
    """Returns the axes over which a table would be gathered."""
    axes = param_axes(layout, in_unit=True, trainable=True)
    return axes.unit if axes.transient else ()


def find_tables(info: ModelInfo) -> dict[str, nn.Embedding]:
    """Returns the tables that are looked up on their shards. Raises if the user has named one that can't be."""
    tables = {}
    for name, module in info.model.named_modules():
        is_large = isinstance(module, nn.Embedding) and module.weight.numel() > LARGEST_GATHERED
        if (marked := annotated(module, "tables")) or (marked is None and is_large):
            reason = _why_gathered(module, info)
            if reason is None:
                assert isinstance(module, nn.Embedding)
                tables[name] = module
            elif marked:
                raise UsageError(f"{name} can't be looked up on its shards, since {reason}. Leave it out of tables=.")
    return tables


def _why_gathered(module: Any, info: ModelInfo) -> str | None:
    if type(module).forward is not nn.Embedding.forward or has_own_forward(module):
        return "it has another forward than nn.Embedding's"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "it has max_norm or scale_grad_by_freq"
    if sum(param is module.weight for _, param in info.model.named_parameters(remove_duplicate=False)) > 1:
        return "its weight is tied"
    if info.embedding is not None and module in info.embedding.modules():
        return "it is the model's token embedding"
    return None


class LookupRequest(NamedTuple):
    """A rank's request for one exchange. It goes ahead of those of expert parallelism."""

    urgency: tuple[int, int]
    table: int
    is_backward: bool
    trains: bool
    """Whether this backward adds to the table's gradient."""


_URGENCY = (9, 0)


class _Routes(NamedTuple):
    """Where one exchange's indices go."""

    order: Tensor
    """The indices' positions, sorted by the rank that has their rows."""
    input_splits: list[int]
    output_splits: list[int]
    rows: Tensor
    """The local rows that all ranks have asked this one for."""


class ShardedTable:
    def __init__(
        self, name: str, module: nn.Embedding, index: int, mesh: Mesh, meet: Callable[[LookupRequest], None]
    ) -> None:
        self.name = name
        self.module = module
        self._index = index
        self._meet = meet
        self._group = mesh.group(table_axes(mesh.layout), "tables")
        self.slicing = Slicing.even(module.num_embeddings, self._group.size, self._group.rank)

    def forward(self, input: Tensor) -> Tensor:
        return _Lookup.apply(self, input, self.module.weight)

    def look_up(self, indices: Tensor) -> Tensor:
        """Returns the rows of these flat indices. Collective; waits for the device."""
        self._meet(LookupRequest(_URGENCY, self._index, is_backward=False, trains=False))
        routes = self._routes(indices)
        rows = self.module.weight.index_select(0, routes.rows)
        returned = self._all_to_all(rows, routes.input_splits, routes.output_splits, "rows")
        return torch.empty_like(returned).index_copy_(0, routes.order, returned)

    def send_gradients(self, indices: Tensor, gradients: Tensor, trains: bool) -> tuple[Tensor, Tensor]:
        """Returns the local rows that any rank has used, and their gradients. Collective; waits for the device."""
        self._meet(LookupRequest(_URGENCY, self._index, is_backward=True, trains=trains))
        routes = self._routes(indices)
        if self.module.padding_idx is not None:
            gradients = gradients.masked_fill((indices == self.module.padding_idx)[:, None], 0)
        sent = gradients.index_select(0, routes.order)
        return routes.rows, self._all_to_all(sent, routes.output_splits, routes.input_splits, "gradients")

    def serve(self, request: LookupRequest) -> None:
        weight = self.module.weight
        with isolated(weight.device):
            indices = torch.empty(0, dtype=torch.int64, device=weight.device)
            if not request.is_backward:
                self.look_up(indices)
                return
            rows, gradients = self.send_gradients(indices, weight.new_empty(0, weight.shape[1]), request.trains)
            if request.trains:
                gradient_sink(weight).add_rows(rows, gradients)

    def _routes(self, indices: Tensor) -> _Routes:
        group = self._group
        ranks = group.size
        # An index outside of the table counts for a rank after the last, so that all ranks learn of it.
        is_valid = (indices >= 0) & (indices < self.module.num_embeddings)
        owners = torch.where(is_valid, indices // self.slicing.size, ranks)
        own_counts = indices.new_zeros(ranks + 1).index_add_(0, owners, torch.ones_like(owners))
        counts = own_counts.new_empty(ranks, ranks + 1)
        group.all_gather(counts, own_counts, f"the numbers of lookups in {self.name}").wait()
        values = start_reading(torch.cat([own_counts[:-1], counts[:, group.rank], counts[:, -1].sum(0, True)]))()
        if values[-1]:
            raise GradloomError(f"{self.name} has {self.module.num_embeddings} rows, and got an index outside of them.")
        input_splits = values[:ranks]
        output_splits = values[ranks:-1]
        sent_to_others = sum(input_splits) - input_splits[group.rank]
        input_splits[group.rank] = output_splits[group.rank] = len(indices) - sent_to_others
        order = owners.argsort(stable=True)
        local = (indices % self.slicing.size).index_select(0, order)
        rows = self._all_to_all(local[:, None], output_splits, input_splits, "indices")
        return _Routes(order, input_splits, output_splits, rows.flatten())

    def _all_to_all(self, sent: Tensor, output_splits: list[int], input_splits: list[int], what: str) -> Tensor:
        received = sent.new_empty(sum(output_splits), sent.shape[1])
        self._group.all_to_all([received], [sent], output_splits, input_splits, f"the {what} of {self.name}").wait()
        return received


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: ShardedTable, indices: Tensor, weight: Tensor) -> Tensor:
        ctx.table = table
        ctx.save_for_backward(indices)
        # Selective recompute counts operators, and a recomputation may serve other requests than its forward did.
        with torch_compat.no_dispatch_modes():
            return table.look_up(indices.flatten().long()).view(*indices.shape, weight.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        table: ShardedTable = ctx.table
        if torch.is_grad_enabled():
            raise GradloomError(f"{table.name} is looked up on its shards, which has no second derivative.")
        weight = table.module.weight
        indices = ctx.saved_tensors[0].flatten().long()
        trains = torch_compat.gradient_destination(weight) == "accumulated"
        rows, gradients = table.send_gradients(indices, dy.reshape(len(indices), weight.shape[1]), trains)
        return None, None, embedding_gradient(gradient_sink(weight), weight.shape, rows, gradients)


class ShardedTables(AxisRuntime):
    """A model's sharded tables. Making this is collective."""

    def __init__(self, modules: Mapping[str, nn.Embedding], mesh: Mesh, patches: Patches) -> None:
        self.axes = table_axes(mesh.layout)
        self._schedule: Schedule | None = None
        self._tables = [
            ShardedTable(name, module, index, mesh, self._meet) for index, (name, module) in enumerate(modules.items())
        ]
        rank = mesh.index(self.axes)
        self.axis_shards: dict[Any, AxisShard] = {
            table.module.weight: AxisShard(self.axes[-1], rank, table.slicing) for table in self._tables
        }
        self._names = {id(table.module.weight): table.name for table in self._tables}
        for table in self._tables:
            patches.forward(table.module, compiler_compat.never_compiled(table.forward))

    def connect(self, schedule: Schedule) -> None:
        self._schedule = schedule
        schedule.serve_with(LookupRequest, lambda request: self._tables[request.table].serve(request))

    def _meet(self, request: LookupRequest) -> None:
        assert self._schedule is not None
        self._schedule.meet(request)

    def graph_blocker(self) -> str | None:
        return f"{self._tables[0].name} is looked up on its shards, for which the host reads the device"

    def before_backward(self, loss: Tensor) -> None:
        """Raise if a table reaches `loss` other than through a lookup."""
        if name := stray_use(loss, self._names, [_Lookup]):
            raise GradloomError(
                f"The weight of {name} is used outside its own layer, but each rank has only some of its rows. "
                "To have it gathered, call gradloom.annotate(model, tables=[])."
            )
