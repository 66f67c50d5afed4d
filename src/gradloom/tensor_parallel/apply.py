"""Applies a plan to a model. Classes, names and parameters stay as they are; the engine cuts the parameters."""

import functools
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.probe import find_decoder
from gradloom.comm.device_errors import DeviceErrorFlags
from gradloom.comm.mesh import Mesh
from gradloom.comm.same_data import SameData
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import Cut, Slicing, Strip
from gradloom.kernels import atomic_gemm
from gradloom.model.blocks import repeated_blocks
from gradloom.model.layers import language_model
from gradloom.model.patches import Patches
from gradloom.tensor_parallel import links
from gradloom.tensor_parallel.atomic import Atomic
from gradloom.tensor_parallel.cuts import TP
from gradloom.tensor_parallel.dropout import GRAPH_BLOCKER, RngTracker, has_dropout
from gradloom.tensor_parallel.functions import Column
from gradloom.tensor_parallel.graph_check import TOKENS, UNSEEN, WHOLE, GraphCheck, mark
from gradloom.tensor_parallel.install import Installation, families
from gradloom.tensor_parallel.layers import Context
from gradloom.tensor_parallel.placement import Locator, Placement, Side
from gradloom.tensor_parallel.plan import resolve
from gradloom.tensor_parallel.resolved import Plan
from gradloom.tensor_parallel.schedules import NO_OVERLAP, OverlapSchedule
from gradloom.tensor_parallel.sequence import may_edit_between_blocks
from gradloom.tensor_parallel.structure import Layer
from gradloom.tensor_parallel.styles import Style
from gradloom.tensor_parallel.switches import OverlapArgument, Switches

_MOSTLY = 0.5


def apply(
    model: nn.Module,
    mesh: Mesh,
    fast: FastPaths,
    patches: Patches,
    *,
    plan: Mapping[str, str] | None = None,
    overlap: OverlapArgument = None,
    spread_experts: bool = False,
) -> "TensorParallel | None":
    """Make `model` run on its share of each cut layer. Collective. If it raises, the model is unchanged.

    With `spread_experts`, as under `ep`, the experts aren't cut. Each rank hands them other tokens, and the caller sums
    their gradients over the ranks.
    """
    layout = mesh.layout
    if layout.tp == 1:
        return None
    resolved = resolve(
        model,
        layout.tp,
        mesh.index(TP),
        sequence_parallel=layout.sequence_parallel,
        plan=plan,
        spread_experts=spread_experts,
    )
    _agree(resolved, mesh)
    if plan is None and mesh.rank == 0:
        _warn_of_whole_weights(model, resolved)
    switches = Switches(overlap, [name for name, _ in model.named_modules()], [x.name for x in resolved.layers()])
    for param in resolved.slicings:
        _detach_from_old_graphs(param)
    return TensorParallel(model, mesh, resolved, switches, fast, patches)


def _detach_from_old_graphs(param: nn.Parameter) -> None:
    """Make autograd forget the parameter's AccumulateGrad node, which expects gradients of the unsharded shape.

    The node survives if a result of an earlier forward does, as in RecurrentGemma's layers. torch drops it when the
    parameter's dtype changes.
    """
    if param.requires_grad:
        data = param.data
        param.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
        param.data = data


def cut_of(param: nn.Parameter, mesh: Mesh, parallel: "TensorParallel | None") -> Cut:
    slicing = parallel.plan.slicings.get(param) if parallel else None
    return Cut(TP[0], mesh.index(TP), slicing or Slicing.replicated(tuple(param.shape), mesh.layout.tp))


def _warn_of_whole_weights(model: nn.Module, plan: Plan) -> None:
    decoder = find_decoder(language_model(model))
    inside = {param for block in repeated_blocks(decoder or model).values() for param in block.parameters()}
    sizes = {name: param.numel() for name, param in model.named_parameters() if param in inside}
    whole = {name: sizes[name] for name, param in model.named_parameters() if param in inside and plan.is_whole(param)}
    if sum(whole.values()) > _MOSTLY * sum(sizes.values()):
        warnings.warn(
            f"Tensor parallelism leaves {sum(whole.values()) / sum(sizes.values()):.0%} of the blocks' weights whole "
            f"on every rank, such as {max(whole, key=whole.__getitem__)}. zero=3 shards them over the data ranks.",
            stacklevel=1,
        )


def _agree(plan: Plan, mesh: Mesh) -> None:
    """Each rank has derived the plan by itself."""
    styles = sorted((name, style.value) for name, style in plan.styles.items())
    digests = mesh.host.all_gather_object(zlib.crc32(repr(styles).encode()), "the tensor-parallel plan")
    if len(set(digests)) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise RankError(
            f"Ranks 0 and {other} have different tensor-parallel plans. Give all ranks the same tp_plan, and the same "
            "version of transformers."
        )


class TensorParallel(AxisRuntime):
    """A model's tensor parallelism, as `engine.tensor_parallel`."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        plan: Plan,
        switches: Switches,
        fast: FastPaths,
        patches: Patches,
    ) -> None:
        self.plan, self.group, self.host = plan, mesh.group(TP), mesh.host_group(TP)
        self._mesh, self._switches, self._fast = mesh, switches, fast
        self._errors, self._rng = DeviceErrorFlags(mesh.device), RngTracker(mesh, self._has_dropout)
        self._context = Context(self._rng, sharded_weights=mesh.layout.weight_shards > 1)
        self._same_data, self._locator = SameData(mesh, TP, self._errors), Locator(model, plan)
        self._graph_check = GraphCheck(model, plan, self._context)
        self._model, self._random = model, has_dropout(model)
        self._connect()
        installation = Installation(plan, self._context, self._schedule, patches)
        self._stacks, self._columns = installation.stacks, installation.columns
        installation.install(model, self._entry)

    def vocabulary(self, head: nn.Module) -> Strip | None:
        """The rows of the vocabulary that this rank's head holds before its padding. None if it is not cut so."""
        for layer in self.plan.alone:
            if layer.module is head and layer.style is Style.GATHERED_COLUMN and layer.dim == 0:
                return layer.cut.strips[0] if layer.cut.strips else Strip(local=0, whole=layer.total, length=0)
        return None

    @property
    def can_merge(self) -> bool:
        return any(column.family is not None and column.family.can_merge for column in self._columns.values())

    def fed_by_heads(self) -> set[nn.Module]:
        """Layers on whole inputs, of whose output's gradient a rank has only its own heads' term where they aren't
        cut."""
        found = {column.module for region in self.plan.regions for pair in region.pairs for column in pair.columns}
        for region in (region for region in self.plan.regions if region.latent):
            widths = {row.other for pair in region.pairs for row in pair.rows}
            found |= {x for x in region.module.modules() if isinstance(x, nn.Linear) and x.in_features in widths}
        return found

    def graph_blocker(self) -> str | None:
        return GRAPH_BLOCKER if self._rng.drew or self._has_dropout() else None

    def _has_dropout(self) -> bool:
        return self._random and self._model.training

    def before_step(self) -> None:
        """Raise for a fault that the GPU has found. Never waits for it."""
        self.after_passes()
        self._errors.check()

    def after_passes(self) -> None:
        """Have the GPU compare the data that `check_same` and the model's calls have noted. Collective."""
        self._same_data.compare_on_device()

    def check_same(self, name: str, value: Any) -> None:
        """Raise unless all tensor-parallel ranks hold the same tensors in `value`. Collective."""
        self._same_data.check(name, value, None)

    def before_backward(self, loss: Tensor) -> None:
        """Raise if a cut tensor reaches `loss` around its layers, or the ranks' losses differ. Collective."""
        self._graph_check.run(loss, self._rng.private_draws)
        self.check_same("the loss", loss)

    def split_of(self, tensor: Tensor) -> tuple[int, ...] | None:
        """For an activation that goes to another stage: its whole leading shape, if this rank has only some tokens."""
        return self._stacks.tokens_of(tensor)

    def leaves(self, root: Tensor, split: tuple[int, ...] | None) -> None:
        """Backward will start from `root`, in that activation's place."""
        mark(root, self._context, "the next stage", WHOLE if split is None else TOKENS, [WHOLE])

    def arrived(self, tensor: Tensor, split: tuple[int, ...] | None) -> None:
        self._stacks.adopt(tensor, split)
        mark(tensor, self._context, "the stage before", UNSEEN, [WHOLE if split is None else TOKENS])

    def locate(self, module: nn.Module, side: Side, tensor: Tensor) -> Placement | None:
        """How the gradient of a module's input or output merges into the whole one. Call it from a forward hook."""
        tokens = self._context.tokens or self._stacks.tokens_of(tensor)
        return self._locator.locate(module, side, tensor, tokens, self.is_column(module))

    def locate_value(self, module: nn.Module, side: Side, tensor: Tensor) -> Placement | None:
        """The same for the activation itself."""
        return self._locator.locate_value(module, side, tensor, self._context.tokens or self._stacks.tokens_of(tensor))

    def is_column(self, module: nn.Module) -> bool:
        """Whether the layer may share an autograd node with its siblings, so that `watch_input` is needed."""
        return module in self._columns

    def watch_input(self, module: nn.Module, output: Tensor, callback: Callable[[Tensor], None]) -> None:
        """Have backward pass `callback` this rank's part of what the call that gave `output` sends to its input."""
        node: Any = output.grad_fn
        index = output.output_nr
        while node is not None and torch_compat.node_function(node) is not Column:
            node, index = node.next_functions[0] if node.next_functions else (None, 0)
        if node is not None:
            if node.site.modules[index] is not module:
                raise GradloomError("watch_input needs the output that this column layer itself returned.")
            node.taps.append((index, callback))

    def _connect(self) -> None:
        """Choose the link, and say once what was asked for and can't be done."""
        plan, mesh = self.plan, self._mesh
        settings = [
            (plan.splits_sequence(region), self._switches.of([layer.name for layer in layers]))
            for region in plan.regions
            for pair in region.pairs
            for layers in (*families(region, pair), *([row] for row in pair.rows))
        ]
        for layer in plan.alone:
            self._switches.of([layer.name])
        atomic = [split for split, overlap in settings if overlap.atomic_gemm_ag or overlap.atomic_gemm_rs]
        pipelined = any(atomic) or any(split and (overlap.split_ag or overlap.split_rs) for split, overlap in settings)
        self._link = links.connect(mesh) if pipelined else links.Link(mesh.group(TP))
        self._atomic = None
        if atomic and not any(atomic):
            self._say("atomic_gemm_ag and atomic_gemm_rs do nothing without sequence_parallel.")
        elif atomic and (reason := atomic_gemm.unavailable(mesh.device)):
            self._say(f"The atomic GEMM can't run here ({reason}), so its split form is used instead.")
        elif atomic and mesh.device.type == "cuda" and not isinstance(self._link, links.SymmetricLink):
            # Its programs fill the GPU while they wait, and NCCL's kernels may then find no room to run.
            self._say("The atomic GEMM needs symmetric memory, which these ranks lack, so its split form is used.")
        elif atomic:
            self._atomic = Atomic(self._link, self._errors, mesh)
            if self._fast.cuda_graph:
                self._say("The atomic GEMM can't run in a CUDA graph, so graphs hold its split form.")
        if plan.sequence_parallel and not plan.blocks:
            self._say(
                "sequence_parallel splits nothing, because no cut layer is in a ModuleList or Sequential of blocks."
            )
        elif mesh.layout.sequence_parallel and not plan.sequence_parallel:
            self._say(
                f"sequence_parallel splits nothing, because {plan.blocks[0].name} and the blocks like it need all "
                "tokens. Their layers are still cut."
            )

    def _say(self, text: str) -> None:
        if self._mesh.rank == 0:
            warnings.warn(text, stacklevel=1)

    def _schedule(self, name: str, like: Sequence[Layer], sums: bool) -> OverlapSchedule:
        return OverlapSchedule(
            name=name,
            switches=self._switches.of([layer.name for layer in like]) if like else NO_OVERLAP,
            fast=self._fast,
            link=self._link,
            atomic=self._atomic,
            sums=sums,
        )

    def _entry(self, module: nn.Module) -> Callable[..., Any]:
        """Wrap the forward of the model, or of a part of it that calls blocks."""
        forward = module.forward

        def entered(*args: Any, **kwargs: Any) -> Any:
            inputs = {"input": args, **kwargs}
            stack = self._enter(inputs)
            try:
                with self._stacks.running(self.plan.sequence_parallel and may_edit_between_blocks(module, inputs)):
                    result = forward(*args, **kwargs)
                    return self._stacks.finish(result) if self.plan.sequence_parallel else result
            finally:
                self._leave(stack)

        return functools.wraps(forward)(compiler_compat.never_compiled(entered, recursive=False))

    @compiler_compat.never_compiled
    def _enter(self, inputs: dict[str, Any]) -> ExitStack:
        rng = self._rng
        if rng.depth or self._mesh.capturing:
            seeds = rng.seeds()
            if not rng.depth:
                self._same_data.check("input", inputs, None)
        else:
            wanted = self._same_data.on_host or rng.may_draw
            seeds = rng.agreed(self._same_data.check("input", inputs, rng.seeds() if wanted else None))
        stack = ExitStack()
        stack.enter_context(self._rng.shared(seeds))
        return stack

    @compiler_compat.never_compiled
    def _leave(self, stack: ExitStack) -> None:
        stack.close()
