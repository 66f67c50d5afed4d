"""Applies a plan to a model. Classes, names and parameters stay as they are: the engine shards the parameters."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from gradloom.comm import links
from gradloom.comm.device_errors import DeviceErrorFlags
from gradloom.comm.mesh import Mesh
from gradloom.comm.same_data import SameData
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axis_runtime import AS_COMPUTED, AxisRuntime
from gradloom.core.errors import RankError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import AxisShard, Slicing, Strip
from gradloom.kernels import atomic_gemm
from gradloom.model.info import ModelInfo
from gradloom.model.layers import has_dropout
from gradloom.model.patches import Patches
from gradloom.tensor_parallel.collectives import SharedState
from gradloom.tensor_parallel.dropout import GRAPH_BLOCKER, RngTracker
from gradloom.tensor_parallel.graph_check import GraphCheck
from gradloom.tensor_parallel.install import Installation, column_groups
from gradloom.tensor_parallel.linear import watch_column_input
from gradloom.tensor_parallel.overlap import OverlapArgument, OverlapSchedule, OverlapSettings
from gradloom.tensor_parallel.placements import REPLICATE, SHARD_TOKENS, TP, ModulePlacement, Placement, Replicate
from gradloom.tensor_parallel.plan import resolve
from gradloom.tensor_parallel.structure import ShardedLayer, TpPlan
from gradloom.tensor_parallel.styles import Style


def apply(
    info: ModelInfo,
    mesh: Mesh,
    fast: FastPaths,
    patches: Patches,
    *,
    plan: Mapping[str, str] | None = None,
    overlap: OverlapArgument = None,
    experts_by_token: bool = False,
) -> "TensorParallel | None":
    """Make the model run on its shard of each layer. Collective. `PlanOptions` explains `experts_by_token`."""
    tp = mesh.layout.tp
    if tp == 1:
        return None
    sequence_parallel = mesh.layout.sequence_parallel
    resolved = resolve(
        info, tp, mesh.index(TP), sequence_parallel=sequence_parallel, plan=plan, experts_by_token=experts_by_token
    )
    _check_same_plan(resolved, mesh)
    if plan is None and mesh.rank == 0:
        _warn_if_mostly_replicated(info, resolved)
    names = [name for name, _ in info.model.named_modules()]
    settings = OverlapSettings(overlap, names, [layer.name for layer in resolved.layers()])
    for param in resolved.slicings:
        torch_compat.forget_accumulator(param)
    return TensorParallel(info.model, mesh, resolved, settings, fast, patches)


def axis_shard(param: nn.Parameter, mesh: Mesh, parallel: "TensorParallel | None") -> AxisShard:
    slicing = parallel.plan.slicings.get(param) if parallel else None
    return AxisShard(TP[0], mesh.index(TP), slicing or Slicing.replicated(tuple(param.shape), mesh.layout.tp))


def _check_same_plan(plan: TpPlan, mesh: Mesh) -> None:
    """Each rank has derived the plan by itself."""
    styles = sorted((name, style.value) for name, style in plan.styles.items())
    if (other := mesh.host.first_to_differ(repr(styles), "the tensor-parallel plan")) is not None:
        raise RankError(
            f"Ranks 0 and {other} have different tensor-parallel plans. Give all ranks the same tp_plan, and the same "
            "version of transformers."
        )


def _warn_if_mostly_replicated(info: ModelInfo, plan: TpPlan) -> None:
    inside = {param for block in info.decoder_blocks.values() for param in block.parameters()}
    params = {name: param for name, param in info.model.named_parameters() if param in inside}
    replicated = {name: p.numel() for name, p in params.items() if isinstance(plan.parameters[p], Replicate)}
    share = sum(replicated.values()) / max(sum(param.numel() for param in inside), 1)
    if share > 0.5:
        warnings.warn(
            f"Tensor parallelism leaves {share:.0%} of the blocks' weights replicated, such as "
            f"{max(replicated, key=replicated.__getitem__)}. zero=3 shards them over the data ranks.",
            stacklevel=1,
        )


def _placement(sharding: Any) -> Placement | None:
    if sharding == AS_COMPUTED:
        return None
    return REPLICATE if sharding is None else SHARD_TOKENS


class TensorParallel(AxisRuntime):
    """A model's tensor parallelism, as `engine.tensor_parallel`."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, plan: TpPlan, settings: OverlapSettings, fast: FastPaths, patches: Patches
    ) -> None:
        self.plan = plan
        self.group = mesh.group(TP)
        self.host = mesh.host_group(TP)
        self._mesh = mesh
        self._errors = DeviceErrorFlags(mesh.device)
        self._same_data = SameData(mesh, TP, self._errors)
        random = has_dropout(model)
        self._expects_draws = lambda: random and model.training
        self._rng = RngTracker(mesh, self._expects_draws)
        self._state = SharedState(self.group, self._rng, gathers_weights=mesh.layout.weight_shards > 1)
        self._graph_check = GraphCheck(model, plan, self._state)
        link, atomic = self._connect(settings, fast)

        def schedule_of(name: str, layers: Sequence[ShardedLayer]) -> OverlapSchedule:
            switches = settings.of([layer.name for layer in layers])
            return OverlapSchedule(name=name or "the model", switches=switches, fast=fast, link=link, atomic=atomic)

        installation = Installation(model, plan, self._state, schedule_of, patches)
        self._sequence = installation.sequence
        self._groups = installation.groups
        for module in installation.callers:
            patches.forward(module, self._with_same_data_and_seed(module.forward))
        if plan.sequence_parallel and not plan.blocks:
            self._warn("sequence_parallel shards nothing, since no sharded layer is in a ModuleList or Sequential.")
        elif mesh.layout.sequence_parallel and not plan.sequence_parallel:
            self._warn(
                f"sequence_parallel shards nothing, because {plan.blocks[0].name} and the blocks like it need all "
                "tokens. Their layers are still sharded."
            )

    def _connect(self, settings: OverlapSettings, fast: FastPaths) -> tuple[links.Link, atomic_gemm.AtomicGemm | None]:
        """Choose the link and the atomic GEMM, and warn of what was asked for and can't be done."""
        mesh = self._mesh
        wants_atomic = has_atomic_use = pipelined = False
        for layer in self.plan.standalone:
            settings.of([layer.name])  # This raises for a conflict, before the model changes.
        for region in self.plan.regions:
            scatters = region.inner_output == SHARD_TOKENS
            for layers in column_groups(region) + [[row] for pair in region.pairs for row in pair.rows]:
                overlap = settings.of([layer.name for layer in layers])
                is_atomic = overlap.atomic_gemm_ag or overlap.atomic_gemm_rs
                wants_atomic |= is_atomic
                has_atomic_use |= scatters and is_atomic
                pipelined |= scatters and (is_atomic or overlap.split_ag or overlap.split_rs)
        link = links.connect(mesh, TP) if pipelined else links.Link(self.group)
        if not wants_atomic:
            return link, None
        if not has_atomic_use:
            self._warn("atomic_gemm_ag and atomic_gemm_rs do nothing without sequence_parallel.")
        elif reason := atomic_gemm.unavailable(mesh.device):
            self._warn(f"The atomic GEMM can't run here ({reason}), so its split form is used instead.")
        elif mesh.device.type == "cuda" and not isinstance(link, links.SymmetricLink):
            # Its programs fill the GPU while they wait, and NCCL's kernels may then find no room to run.
            self._warn("The atomic GEMM needs symmetric memory, which these ranks lack, so its split form is used.")
        else:
            if fast.cuda_graph:
                self._warn("The atomic GEMM can't run in a CUDA graph, so graphs hold its split form.")
            return link, atomic_gemm.AtomicGemm(link, self._errors, mesh)
        return link, None

    def _warn(self, text: str) -> None:
        if self._mesh.rank == 0:
            warnings.warn(text, stacklevel=1)

    def _with_same_data_and_seed(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            stack = self._enter({"input": args, **kwargs})
            try:
                return inner(*args, **kwargs)
            finally:
                self._leave(stack)

        return functools.wraps(inner)(compiler_compat.never_compiled(forward, recursive=False))

    @compiler_compat.never_compiled
    def _enter(self, inputs: dict[str, Any]) -> ExitStack:
        """The outermost call compares the ranks' inputs, and agrees on their random seeds in the same message."""
        rng = self._rng
        if rng.depth or self._mesh.capturing:
            seeds = rng.seeds()
            if not rng.depth:
                self._same_data.check("input", inputs, None)
        else:
            proposed = rng.seeds() if self._same_data.on_host or rng.may_draw else None
            seeds = rng.agreed(self._same_data.check("input", inputs, proposed))
        stack = ExitStack()
        stack.enter_context(rng.shared(seeds))
        return stack

    @compiler_compat.never_compiled
    def _leave(self, stack: ExitStack) -> None:
        stack.close()

    def graph_blocker(self) -> str | None:
        return GRAPH_BLOCKER if self._rng.drew or self._expects_draws() else None

    def before_step(self) -> None:
        """Raise for a fault that the GPU has found. This never waits for the GPU."""
        self.after_passes()
        self._errors.check()

    def after_passes(self) -> None:
        """Have the GPU compare the data that `check_same` and the model's calls have noted. Collective."""
        self._same_data.compare_on_device()

    def check_same(self, name: str, value: Any) -> None:
        """Raise unless all tensor-parallel ranks hold the same tensors in `value`. Collective."""
        self._same_data.check(name, value, None)

    def before_backward(self, loss: Tensor) -> None:
        """Raise if a tensor reaches `loss` with the wrong placement, or the ranks' losses differ. Collective."""
        self._graph_check.run(loss, self._rng.private_draws)
        self.check_same("the loss", loss)

    @property
    def can_merge(self) -> bool:
        return any(group.can_merge for group in self._groups.values())

    def placement_of(self, module: nn.Module) -> ModulePlacement:
        return self.plan.modules.get(module, ModulePlacement(None, None))

    def vocabulary(self, head: nn.Module) -> Strip | None:
        """Return the rows that this rank's head holds before its padding. None if it isn't sharded by vocabulary."""
        for layer in self.plan.standalone:
            if layer.module is head and layer.style is Style.GATHERED_COLUMN and layer.dim_of(head) == 0:
                return layer.slicing.strips[0] if layer.slicing.strips else Strip(local=0, full=layer.total, length=0)
        return None

    def has_replicated_input(self, layer: nn.Module) -> bool:
        """A layer that reads a region's input has a replicated one. In latent attention, its width tells that."""
        latent = (region for region in self.plan.regions if region.is_latent and layer in region.module.modules())
        widths = {row.width for region in latent for pair in region.pairs for row in pair.rows}
        return layer in self._groups or getattr(layer, "in_features", None) in widths

    def sharding_of(self, activation: Tensor) -> tuple[int, ...] | None:
        """Return the unsharded leading shape of a hidden state that is sharded by tokens, and otherwise None."""
        return self._sequence.tokens_of(activation)

    def on_send(self, root: Tensor, sharding: Any) -> None:
        self._sequence.site.mark(root, _placement(sharding), REPLICATE)

    def on_receive(self, activation: Tensor, sharding: Any) -> None:
        if sharding != AS_COMPUTED:
            self._sequence.continue_with(activation, sharding)
        self._sequence.site.mark(activation, None, _placement(sharding))

    @property
    def block_tokens(self) -> tuple[int, ...] | None:
        """The unsharded leading shape of the running block's input, while that is sharded by tokens."""
        return self._state.tokens

    def is_column(self, module: nn.Module) -> bool:
        """Whether the layer may share an autograd node with its siblings, so that `watch_input` is needed."""
        return module in self._groups

    watch_input = staticmethod(watch_column_input)
