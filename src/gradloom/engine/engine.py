"""The Engine: what `parallelize` returns.

It is the public face of its parts, and checks that each call may be made now. The `Sharder` has the weights, the `Step`
has the gradient, the `PassRunner` runs micro-batches, and the `Checkpointer` reads and writes the state.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn

from gradloom.checkpoint.state import Originals
from gradloom.comm.full_tensors import FullTensors
from gradloom.comm.mesh import Mesh
from gradloom.context_parallel.apply import ContextParallel
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.param_records import record_of
from gradloom.core.param_state import ParamState
from gradloom.core.spec import ParamSpec
from gradloom.engine.block_runner import BlockRunner
from gradloom.engine.buffers import BufferBroadcast
from gradloom.engine.checkpointer import Checkpointer, Path
from gradloom.engine.cuda_graph.graphs import Graphs
from gradloom.engine.determinism import Determinism
from gradloom.engine.dry_runs import DryRuns
from gradloom.engine.metadata import checked_barrier
from gradloom.engine.options import Options
from gradloom.engine.passes import PassRunner, run_backward
from gradloom.engine.plain_loop import PlainLoop
from gradloom.engine.protect import check_unchanged
from gradloom.engine.replicas import check_replicas
from gradloom.engine.state_dicts import StateDicts
from gradloom.engine.step import Step
from gradloom.engine.totals import LossFn, Number, StepResult, split_result
from gradloom.engine.tuning.choices import Tuning
from gradloom.engine.tuning.trials import Trials
from gradloom.expert_parallel.apply import ExpertParallel
from gradloom.expert_parallel.balancing import Balancing
from gradloom.fp8.apply import Fp8
from gradloom.model.patches import Patches
from gradloom.model.towers import has_media, has_towers
from gradloom.model.using import using
from gradloom.optim.adoption import adopt, build, unwrapped
from gradloom.optim.grad_view import Phase
from gradloom.optim.optimizer import ShardedOptimizer, only_updates, updater_of
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding.sharder import Sharder
from gradloom.skipping.apply import Skipping
from gradloom.tensor_parallel.apply import TensorParallel

if TYPE_CHECKING:
    from gradloom.checkpoint.save import SaveHandle

T = TypeVar("T")
Optimizers = torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer] | None


class Engine:
    """Trains one model on all ranks. Made by `parallelize`. Unless it says otherwise, a method is collective."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        options: Options,
        sharder: Sharder,
        *,
        fast: FastPaths,
        dtype: torch.dtype,
        blocks: dict[str, nn.Module],
        runner: BlockRunner,
        tensor_parallel: TensorParallel | None,
        context_parallel: ContextParallel | None,
        expert_parallel: ExpertParallel | None,
        tables: AxisRuntime | None,
        pipeline: Pipeline | None,
        balancing: Balancing | None,
        skipping: Skipping | None,
        fp8: Fp8 | None,
        state_names: Sequence[str],
        originals: Originals,
        patches: Patches,
        can_merge: bool,
    ) -> None:
        self.model = model
        self.mesh = mesh
        self.options = options
        self.fast = fast
        self.dtype = dtype
        self.layout = mesh.layout
        self.device = mesh.device
        self.rank = mesh.rank
        self.world_size = mesh.size
        self.data_rank = mesh.data_rank
        self.data_size = mesh.data_size
        self.blocks = blocks
        self.tensor_parallel = tensor_parallel
        self.context_parallel = context_parallel
        self.pipeline = pipeline
        self.balancing = balancing
        self.skipping = skipping
        self.fp8 = fp8
        self.state_dicts = StateDicts(model, sharder, originals, patches, pipeline)
        self.patches = patches
        self.entries: list[ParamState] = sharder.entries
        self._entry_of = {id(entry.param): entry for entry in self.entries}
        self._sharder = sharder
        self._runner = runner
        self._closed = False

        buffers = BufferBroadcast(model, mesh) if options.broadcast_buffers and mesh.data_size > 1 else None
        axes = (tensor_parallel, context_parallel, expert_parallel, tables, pipeline, buffers)
        self._step = Step(sharder, mesh, [axis for axis in axes if axis], balancing)
        self.observers = self._step.observers
        determinism = Determinism(options.deterministic)
        determinism.attach(model, patches)
        self._passes = PassRunner(model, sharder, self._step, determinism, pipeline, skipping, fp8)

        self._dry_runs = DryRuns(model, mesh, sharder, self._step, dtype, fp8 is not None)
        checked = self._dry_runs if options.is_open("cuda_graph") else None

        def host_state() -> Hashable:
            return fast.switches(), fp8.ready_casts() if fp8 else None

        graphs = partial(Graphs, model, mesh, sharder, self._step, options, checked, host_state, skipping)
        self._graphs = graphs() if options.may("cuda_graph") else None
        self._tuning = Tuning(options, fast, mesh, dtype, runner, self._graphs, can_merge)
        self._checkpointer = Checkpointer(
            model,
            sharder,
            self._step,
            self._tuning,
            dtype=dtype,
            state_names=state_names,
            originals=originals,
            pipeline=pipeline,
            balancing=balancing,
        )

        for entry in self.entries:
            record_of(entry.param).engine = self
        trainable = [entry.param for entry in self.entries if entry.trainable]
        self._plain = PlainLoop(self._step, trainable, self._plain_pass, self._adopt)
        patches.set(model, "zero_grad", self.zero_grad)
        self._has_towers = has_towers(model)
        if not hasattr(model, "no_sync"):
            patches.set(model, "no_sync", self.no_sync)

    @staticmethod
    def of(owned: nn.Module | Tensor) -> "Engine | None":
        """The engine that has this parameter or module, if any. Not collective."""
        params = owned.parameters() if isinstance(owned, nn.Module) else [owned]
        return next((engine for param in params if (engine := record_of(param).engine) is not None), None)

    def check_same(self, name: str, value: Any) -> None:
        """Raise unless the ranks that share a `data_rank` hold the same tensors in `value`."""
        for axis in self._step.axes:
            axis.check_same(name, value)

    def wait_for_ranks(self) -> None:
        """Serve the other ranks' gathers until all have come here. Ranks that may have run different modules call this
        between a forward and a collective that is not this engine's."""
        if not self._closed and (self.layout.gathers_weights or self.layout.ep > 1):
            self._sharder.schedule.drain()

    def spec(self, param: Tensor) -> ParamSpec:
        return self._entry_of[id(param)].spec

    # Steps

    def backward(
        self, loss: Tensor, *, count: Number = 1, last: bool = True, retain_graph: bool = False
    ) -> StepResult | None:
        """One micro-batch of a hand-written loop. Pass `last=False` on all but the final one, which has the result."""
        return backward(loss, [self], count=count, last=last, retain_graph=retain_graph)[0]

    def no_sync(self) -> AbstractContextManager[None]:
        """Say that another `loss.backward()` will follow those inside, so that they need no reduction. Local."""
        return self._plain.no_sync()

    @contextmanager
    def _plain_pass(self, last: bool) -> Iterator[None]:
        with self._own_loop("loss.backward()", last, plain=True), self._passes.determinism:
            yield

    @contextmanager
    def _own_loop(self, call: str, last: bool, plain: bool = False) -> Iterator[None]:
        """Surrounds the backward of a micro-batch whose forward the user has run."""
        if self.pipeline is not None:
            raise GradloomError(f"Under pp the engine orders the passes, so {call} can't work. Use forward_backward.")
        self._check_can_start(plain)
        try:
            if self.tuned is None:
                _warn_untuned(f"in {call}, which has no loss function to try")
            if self.options.cuda_graph is True and plain:
                warnings.warn(f"cuda_graph captures only engine.forward_backward, and not {call}.", stacklevel=1)
            if self._has_towers:  # Here the engine can't see a batch's images before its forward.
                self._sharder.negotiator.never_stop()
            self._sharder.negotiator.announce(1, last)
            yield
        finally:
            self._step.grads.after_passes()

    def forward_backward(self, loss_fn: LossFn, microbatches: Iterable[Any], *, last: bool = True) -> Any:
        """Run a step's micro-batches, moved to the device. Returns a `StepResult`, or None with `last=False`.

        `loss_fn(model, batch)` returns a loss, `(loss_sum, count)` or `(loss_sum, count, {name: (sum, count)})`.
        """
        batches = _listed(microbatches)
        self._check_can_start()
        if self._tuning.pending and not self._step.is_open:
            if self._is_observed:
                _warn_untuned("inside gradloom.capture or engine.eager()")
            else:
                self.tune(loss_fn, batches)
        try:
            return self._run_step(loss_fn, batches, last)
        finally:
            self._step.grads.after_passes()

    @property
    def _is_observed(self) -> bool:
        return bool(self.observers) or self._runner.eager

    def _run_step(self, loss_fn: LossFn, batches: Sequence[Any], last: bool = True) -> StepResult | None:
        if self._has_towers and has_media(batches):
            self._sharder.negotiator.may_differ = True
        is_entire_step = last and not (self._step.is_open or self._step.starts_from_grad)
        if self._graphs is not None and self.fast.cuda_graph and is_entire_step and not self._is_observed:
            return self._graphs.run(loss_fn, batches, self._passes.train)
        self._sharder.negotiator.announce(len(batches), last)
        self._passes.train(loss_fn, batches, last)
        return self._step.close() if last else None

    def _check_can_start(self, plain: bool = False) -> None:
        if self._closed:
            raise GradloomError("This engine has been closed.")
        if not (plain or torch.is_grad_enabled()):
            raise GradloomError("A backward pass needs gradients enabled. To only compute losses, use engine.evaluate.")
        self._step.prepare(plain)
        if not self._step.is_open:
            check_unchanged(self.model, self.entries)

    def tune(self, loss_fn: LossFn, microbatches: Iterable[Any], *, report: Callable[[str], object] = print) -> None:
        """Make the choices that `tune=True` asked for, unless they are made, by trials on the first micro-batch.

        The first `forward_backward` calls this. Rank 0 passes the choices to `report`, as text.
        """
        if not self.options.tune:
            raise UsageError("engine.tune needs an engine that was made with parallelize(..., tune=True).")
        if not self._tuning.pending:
            return
        if self._step.is_open or self._is_observed:
            raise GradloomError("Call engine.tune between steps, and outside of gradloom.capture and engine.eager().")
        self._check_can_start()
        trials = Trials(
            model=self.model,
            mesh=self.mesh,
            step=self._step,
            fast=self.fast,
            dry_runs=self._dry_runs,
            passes=self._passes.train,
            run_step=self._run_step,
            loss_fn=loss_fn,
            batches=_listed(microbatches)[:1],
        )
        self._tuning.run(trials, report)

    @property
    def tuned(self) -> dict[str, bool] | None:
        """Whether tuning turned on each fast path that was left to it. None until it has run. Not collective."""
        return self._tuning.chosen

    def evaluate(self, loss_fn: LossFn, microbatches: Iterable[Any]) -> StepResult:
        """The global loss and metrics without gradients, in the model's current mode. Ranks may have different numbers
        of micro-batches, or none."""
        return self._passes.evaluate(loss_fn, _checked(microbatches))

    # Optimizers and the closed gradient

    def optimizer(
        self,
        cls: type[torch.optim.Optimizer],
        params: Iterable[Any] | None = None,
        *,
        elementwise: bool = False,
        **kwargs: Any,
    ) -> torch.optim.Optimizer:
        """An instance of `cls` that updates this rank's masters. `params`: the model's parameters, or groups of them.

        `elementwise=True` promises that an optimizer we don't know treats each element by itself.
        """
        if isinstance(params, Tensor | set):
            raise UsageError(f"Give the optimizer its parameters in a list, not a {type(params).__name__}.")
        chosen = list(self.model.parameters() if params is None else params)
        optimizer = build(cls, chosen, kwargs, self._sharder, self._step, self.fast, elementwise)
        self._step.optimizers.add(optimizer)
        return optimizer

    def step(self, *optimizers: torch.optim.Optimizer) -> None:
        """Step each, and only then gather the new weights. Optimizers that share a bucket would each gather it."""
        with ExitStack() as stack:
            if all(map(only_updates, optimizers)):
                stack.enter_context(self._sharder.server.changing())
                stack.enter_context(self._sharder.delaying_weight_gathers())
            for optimizer in optimizers:
                optimizer.step()

    def _adopt(self, optimizer: torch.optim.Optimizer) -> ShardedOptimizer:
        adopted = adopt(optimizer, self._sharder, self._step, self.fast)
        self._step.optimizers.add(adopted)
        return adopted

    def own_optimizers(self, optimizers: Optimizers) -> Optimizers:
        """Returns the optimizers inside any wrappers, such as accelerate's. One that hasn't stepped is adopted now."""
        if isinstance(optimizers, Mapping):
            return {name: cast(torch.optim.Optimizer, self.own_optimizers(one)) for name, one in optimizers.items()}
        if not isinstance(optimizers, torch.optim.Optimizer):
            return optimizers
        innermost = unwrapped(optimizers)
        if not isinstance(innermost, ShardedOptimizer) and self._plain.owns(innermost):
            return self._adopt(innermost)
        return innermost

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the global gradient, and return its norm before clipping."""
        gradient = self._step.grads.gradient("clip_grad_norm_")
        if gradient is None:
            raise GradloomError("There is no gradient to clip. Call clip_grad_norm_ between backward and zero_grad().")
        return gradient.clip(max_norm, norm_type)

    def skip_step(self, when: Tensor | bool = True) -> None:
        """Have every optimizer skip the closed step. `when` must be the same on all ranks, and may be on the device."""
        gradient = self._step.grads.gradient("skip_step")
        if gradient is None:
            raise GradloomError("There is no step to skip. Call skip_step between backward and optimizer.step().")
        gradient.veto(when.to(self.device).reshape(()).bool() if isinstance(when, Tensor) else bool(when))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the step's gradient, as `model.zero_grad()` does. Collective only in the middle of a step."""
        self._step.grads.clear(self.entries, set_to_none)

    @property
    def step_open(self) -> bool:
        """Whether a step has begun and its last backward has not yet run."""
        return self._step.is_open

    @property
    def count(self) -> Tensor | None:
        """The closed step's global count."""
        latest = self._step.latest
        return latest.count if latest is not None and self._step.phase is Phase.CLOSED else None

    @property
    def step_skipped(self) -> Tensor:
        """Whether the latest step's loss or gradient is not finite, or `skip_step` says so. All ranks then skip it."""
        latest = self._step.latest
        return latest.skipped if latest is not None else torch.zeros((), dtype=torch.bool, device=self.device)

    @property
    def nonfinite_index(self) -> Tensor:
        """The index in `entries` of the latest step's first non-finite gradient, or -1. Stays on the device."""
        latest = self._step.latest
        return latest.nonfinite_index if latest is not None else torch.full((), -1, device=self.device)

    @property
    def expert_load(self) -> dict[str, Tensor]:
        """For each layer of experts, the tokens that each got in the latest step, over all ranks. Stays on the
        device."""
        latest = self._step.latest
        return self.balancing.load(latest.tally) if self.balancing is not None and latest is not None else {}

    def skipped_share(self) -> float:
        """The share of this rank's training tokens that `unpad` and `share_prefixes` have skipped since the last call
        of this method. Not collective."""
        return 0.0 if self.skipping is None else self.skipping.take_skipped_share()

    @contextmanager
    def fp8_statistics(self) -> Iterator[dict[str, Tensor]]:
        """Around a step's passes, which run uncompiled. Afterwards the dict has, for each FP8 layer's input, gradient
        and weight, the share of values that underflow and that saturate. They stay on the device."""
        if self.fp8 is None:
            raise UsageError("engine.fp8_statistics needs an engine that was made with parallelize(..., fp8=True).")
        with self.eager(), self.fp8.statistics() as statistics:
            yield statistics

    def first_nonfinite(self) -> str | None:
        """The first parameter whose gradient in the latest step is not finite. Not collective; waits for the device."""
        index = int(self.nonfinite_index)
        return self.entries[index].spec.name if index >= 0 else None

    def traceless(self, loss_fn: LossFn | None = None) -> AbstractContextManager[object]:
        """Restores afterwards the buffers, module attributes, random state and `loss_fn`'s state that steps change."""
        return self._dry_runs.traceless(loss_fn)

    def eager(self) -> AbstractContextManager[None]:
        """Run without compiled blocks and CUDA graphs."""
        return self._runner.running(eager=True)

    @property
    def compiled_blocks(self) -> dict[str, nn.Module]:
        return (self.blocks or {"": self.model}) if self._runner.compiling else {}

    # Reading gradients and weights

    def has_gradient(self, entry: ParamState) -> bool:
        return self._step.latest is not None and entry in self._step.latest.used

    def iter_gradients(self, *, rank0_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`full_gradients`, a few tensors at a time. Every rank must run it to its end."""
        gradient = self._step.grads.gradient("Reading gradients")
        if gradient is not None:
            checked_barrier(self._sharder, "full_gradients")
            scale = 1 if gradient.scale is None else gradient.scale
            used = [entry for entry in self.entries if entry in gradient.used]
            for entry, full in FullTensors(used, self.mesh, lambda entry: entry.grad * scale).each(rank0_only):
                yield entry.spec.name, full

    def full_gradients(self, *, rank0_only: bool = False) -> dict[str, Tensor]:
        """Returns full CPU gradients, normalised and clipped so far. A parameter without one is absent."""
        return dict(self.iter_gradients(rank0_only=rank0_only))

    def iter_state_dict(self, *, rank0_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`full_state_dict`, a few tensors at a time. Every rank must run it to its end."""
        return self._checkpointer.iter_state_dict(rank0_only)

    def full_state_dict(self, *, rank0_only: bool = False) -> dict[str, Tensor]:
        """Returns full CPU weights at master precision, and rank 0's buffers and extra state, under their own names."""
        return self._checkpointer.full_state_dict(rank0_only)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Unshards all weights, except along `tp`, `ep` and `pp`.

        Use it for `generate()`, inspection, or the same change on every rank. Inside, data ranks need not run alike.
        """
        checked_barrier(self._sharder, "engine.gathered()")
        with self._sharder.unshard_all():
            yield

    @property
    def weights_are_whole(self) -> bool:
        """Whether all weights are unsharded, except along `tp` and `ep`. Not collective."""
        return self._sharder.all_unsharded

    def using(self, *params: Tensor) -> AbstractContextManager[object]:
        """Gather these weights once for a `with` block that uses them outside their modules."""
        return using(*params)

    def check_replicas(self) -> int:
        """Raise RankError, with their names, if ranks' copies of weights differ. Returns how many parameters have
        copies. It waits for the device."""
        checked_barrier(self._sharder, "engine.check_replicas()")
        self._sharder.synchronize()
        return check_replicas(self._sharder, self.mesh)

    def working_time(self) -> AbstractContextManager[Callable[[], float]]:
        """Yields a function for afterwards: the seconds that this rank worked in the block, and didn't wait for others.
        That function waits for the device. Not collective."""
        return self.mesh.watchdog.working_time()

    def memory(self) -> dict[str, int]:
        """Bytes in this rank's buffers, by kind; for the transient kinds, the peak. Not collective."""
        sizes = self._sharder.memory() | {"optimizer": 0, "fp8": self.fp8.nbytes if self.fp8 else 0}
        for optimizer in self._step.optimizers:
            for master, entry in updater_of(optimizer).masters.entries.items():
                state = optimizer.state.get(master, {}).values()
                sizes["host" if entry.offloaded else "optimizer"] += sum(
                    v.nbytes for v in state if isinstance(v, Tensor)
                )
        return sizes

    # Small Python values, on the host

    def all_reduce_object(self, value: T, combine: Callable[[T, T], T], tag: str = "all_reduce_object") -> T:
        """Fold the ranks' values in rank order. It never waits for the device. `tag` names the call in errors."""
        return self.mesh.host.combine(value, combine, tag)

    def broadcast_object(self, value: T, tag: str = "broadcast_object") -> T:
        """Rank 0's value."""
        return cast(T, self.mesh.host.broadcast_object(value if self.rank == 0 else None, tag))

    # Checkpoints

    def save(
        self,
        path: Path,
        optimizer: Optimizers = None,
        extra: Any = None,
        *,
        background: bool = False,
        keep: int | None = None,
        tokenizer: Any = None,
        store_frozen: bool = False,
    ) -> "SaveHandle | None":
        """Write a checkpoint that loads under any layout. Returns once it is durable, or with `background` a handle.

        `keep` prunes older checkpoints to that many. `tokenizer` is stored for `gradloom export`. With
        `store_frozen`, the checkpoint also holds the frozen weights that it could leave in their source.
        """
        return self._checkpointer.save(
            path, self.own_optimizers(optimizer), extra, background, keep, tokenizer, store_frozen
        )

    def load(self, path: Path, optimizer: Optimizers = None) -> Any:
        """Load a checkpoint in place, and return its `extra`."""
        extra = self._checkpointer.load(path, self.own_optimizers(optimizer))
        self._runner.eager_once.clear()  # A run that resumes must compute the bits of one that never stopped.
        return extra

    def export(self, path: Path, **options: Any) -> None:
        """Write a Hugging Face folder. See docs/checkpoints.md for the options."""
        self._checkpointer.export(path, **options)

    def iter_export(
        self,
        dtype: torch.dtype | None = None,
        *,
        lora: Literal["merged", "adapter"] = "merged",
        exclude: Collection[str] = (),
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield on every rank's device the tensors that `export` would write. Every rank must run it to its end."""
        return iter(self._checkpointer.stream(dtype, lora, exclude))

    def weight_source(self, dtype: torch.dtype | None = None, *, exclude: Collection[str] = ()) -> Any:
        """`iter_export` as a `WeightSource`, for vLLM's weight transfer."""
        from gradloom.hf.export.stream import vllm_source

        return vllm_source(partial(self._checkpointer.stream, dtype, "merged", exclude))

    def check_export(self, **options: Any) -> None:
        """Raise now if `export` would refuse this model."""
        self._checkpointer.check_export(**options)

    def stop_serving(self) -> None:
        """Close the port from which other ranks read this one's shards, in a program that takes no state dict."""
        self._sharder.server.close(at_once=True)

    def close(self) -> None:
        """Wait for a background save and for transfers in flight, and free the engine's graphs and communicators.

        A model whose weights are all unsharded is then a plain model again.
        """
        if not self._closed:
            self._closed = True
            if self._graphs is not None:
                self._graphs.forget()
            try:
                self._checkpointer.close()
            finally:
                try:
                    self._sharder.synchronize()
                finally:
                    self._sharder.server.close()
                    self.mesh.close()
            if not self._step.is_open and self._sharder.return_to_pytorch():
                self._step.grads.return_to_pytorch()
                self._plain.close()
                self.patches.undo()


def backward(
    loss: Tensor, engines: Iterable[Engine], *, count: Number = 1, last: bool = True, retain_graph: bool = False
) -> list[StepResult | None]:
    """`Engine.backward` for a loss that crosses several engines. Returns each one's result."""
    named = [engines] if isinstance(engines, Engine) else list(dict.fromkeys(engines))
    if not named:
        raise UsageError("gradloom.backward needs at least one engine.")
    loss, count, metrics = split_result((loss, count))
    with ExitStack() as stack:
        for engine in named:
            stack.enter_context(engine._own_loop("engine.backward", last))
        run_backward([engine._passes for engine in named], loss, count, metrics, last, retain_graph)
        return [engine._step.close() if last else None for engine in named]


def _warn_untuned(where: str) -> None:
    remedy = "Call engine.tune(loss_fn, microbatches) before the first step."
    warnings.warn(f"tune=True can't make its choices {where}, so this step runs untuned. {remedy}", stacklevel=3)


def _checked(microbatches: Iterable[Any]) -> Iterable[Any]:
    if isinstance(microbatches, Tensor | Mapping):
        raise UsageError(f"Pass a list of micro-batches, not a {type(microbatches).__name__}: for just one, [batch].")
    return microbatches


def _listed(microbatches: Iterable[Any]) -> list[Any]:
    return list(_checked(microbatches))
