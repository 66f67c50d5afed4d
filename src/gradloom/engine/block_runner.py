"""Running each block recomputed, compiled, or both. Hooks on a block stay outside of either."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradloom.attention.documents import ScoreOptions
from gradloom.attention.function import document_attention
from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.fast_paths import FastPaths
from gradloom.engine.offloaded_inputs import OffloadedInputs
from gradloom.engine.options import Options
from gradloom.engine.recompute import EditDetector, OutsideState, Recomputation, Scope
from gradloom.engine.tiles import BlockTiles
from gradloom.fp8.apply import with_placeholders
from gradloom.grads.grouped import grouped_matmul
from gradloom.grads.ledger import Sink, gradient_sink
from gradloom.grads.linear import fused_of, merged_linear
from gradloom.model.experts import find_experts
from gradloom.model.families import loops_over_images
from gradloom.model.patches import Patches, is_ours
from gradloom.model.running import runs_uncompiled
from gradloom.recurrent.function import cp_recurrence, recurrence


class BlockRunner:
    """Wraps the forwards of one engine's blocks, and decides at each call how it runs."""

    def __init__(self, options: Options, fast: FastPaths, more_kept_ops: Sequence[object], mesh: Mesh) -> None:
        self.eager = False
        """Set while blocks must run uncompiled."""
        self.eager_once: set[nn.Module] = set()
        """The blocks whose next training call runs uncompiled, so that a check can read its autograd graph."""
        self.recomputing = False
        """Set while all blocks must be recomputed."""
        self._options = options
        self._fast = fast
        self._offloaded = OffloadedInputs(mesh.host_link) if options.recompute == "offload" else None
        self._dropped: WeakKeyDictionary[Any, set[nn.Module]] = WeakKeyDictionary()
        self._checkpoint: dict[str, Any] = {"use_reentrant": False}
        if options.may("compile"):
            compiler_compat.prefer_older_graphs()
        if options.recompute == "selective":
            self._checkpoint |= torch_compat.selective_checkpoint_options(
                partial(_keeps, {*_costly_ops(), *more_kept_ops})
            )

    @contextmanager
    def running(self, *, eager: bool = False, recomputing: bool = False) -> Iterator[None]:
        """Within it, blocks run uncompiled or are recomputed, whatever the options say."""
        before = self.eager, self.recomputing
        self.eager |= eager
        self.recomputing |= recomputing
        try:
            yield
        finally:
            self.eager, self.recomputing = before

    @property
    def compiling(self) -> bool:
        return self._fast.compile and not self.eager

    @property
    def _traces_checkpoints(self) -> bool:
        # The compiler recomputes attention with random generators of its own, which a capture doesn't know.
        return not self._fast.cuda_graph or self._options.recompute == "selective"

    def wrap(
        self,
        name: str,
        block: nn.Module,
        scope: Scope,
        patches: Patches,
        *,
        traceable: bool,
        recomputed: bool,
        tiles: BlockTiles | None,
    ) -> None:
        """Replaces a block's forward. With `traceable`, its call and its recomputation can be one compiled graph.

        A compiled block is recomputed in one of two ways. Where it can, the compiler traces the checkpoint too, and
        plans the recomputation inside its graph. Otherwise an eager checkpoint runs the compiled forward twice. A
        call that needs `tiles` runs uncompiled.
        """
        plain = block.forward
        options = self._options
        has_state = next(block.buffers(), None) is not None or bool(find_experts(block))
        has_state = has_state or any(map(runs_uncompiled, block.modules()))
        can_trace_checkpoint = recomputed and traceable and not has_state and self._offloaded is None
        if recomputed and options.recompute == "selective" and options.compile and not can_trace_checkpoint:
            warnings.warn("Compiled blocks with buffers, experts or inner units are recomputed in full.", stacklevel=1)

        may_compile = options.may("compile") and not loops_over_images(block)

        def maybe_compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
            return with_placeholders(block, torch.compile(fn)) if may_compile else fn

        compiled = maybe_compiled(plain)
        compiled_checkpoint = maybe_compiled(partial(_checkpointed, plain, self._checkpoint))
        fused = [(m, gradient_sink(m.weight)) for m in block.modules() if fused_of(m)]  # type: ignore[arg-type]
        hooks = [table for inner in block.modules() if inner is not block for table in torch_compat.hook_tables(inner)]
        edits = EditDetector(block)
        outside = OutsideState(block)

        @wraps(plain)
        def forward(*args: Any, **kwargs: Any) -> Any:
            recomputes = recomputed or self.recomputing
            is_wrapped = self._fast.compile or recomputes
            call = self._without_cache(name, block, args, kwargs) if is_wrapped else None
            if call is None:
                return plain(*args, **kwargs)
            args, kwargs = call
            compiles = may_compile and self.compiling and _may_compile(fused, hooks)
            if block in self.eager_once and torch.is_grad_enabled():
                self.eager_once.remove(block)
                compiles = False
            fn = compiled if compiles else plain
            if not (recomputes and torch.is_grad_enabled()):
                return fn(*args, **kwargs)
            if tiles is not None and (count := tiles.count(args, kwargs)):
                compiles = False
                fn = tiles.tiled(block, plain, count)
            if compiles and can_trace_checkpoint and self._traces_checkpoints:
                # Hugging Face blocks set a context variable, for which the whole block would run uncompiled.
                with compiler_compat.side_effects_once(), edits.refusing(name, compiled=True):
                    return compiled_checkpoint(args, kwargs)
            settings = {"use_reentrant": False} if compiles else self._checkpoint
            selective = options.recompute == "selective" and not compiles
            positional_fn, inputs = _by_position(fn, args, kwargs)
            run = Recomputation(
                positional_fn, name, block, scope, edits, outside, compiled=compiles, selective=selective
            )
            with self._offloaded.saving(inputs) if self._offloaded is not None else nullcontext():
                return checkpoint(run, *inputs, **settings)

        patches.forward(block, compiler_compat.never_compiled(forward, recursive=False))

    def _without_cache(
        self, name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Returns the call without the empty key-value cache that Hugging Face models make even in training.

        Recomputing would fill it twice, and it would need a compiled graph for each layer. If the cache is really
        wanted, this returns None.
        """
        cache = next((value for value in (*args, *kwargs.values()) if hasattr(type(value), "get_seq_length")), None)
        if cache is None:
            return args, kwargs
        if cache not in self._dropped:
            if not (torch.is_grad_enabled() and block.training):
                return None
            if cache.get_seq_length():
                warnings.warn("Blocks that are given a filled cache run without recompute and compile.", stacklevel=1)
                return None
        if block in (seen := self._dropped.setdefault(cache, set())):
            raise GradloomError(
                f"{name} got the same key-value cache twice, but in training, recompute and compile leave it empty. "
                "Pass use_cache=False, or turn them off."
            )
        seen.add(block)
        return tuple(None if v is cache else v for v in args), {k: None if v is cache else v for k, v in kwargs.items()}


def _may_compile(fused: Sequence[tuple[nn.Module, Sink]], hooks: Sequence[dict[int, Any]]) -> bool:
    """A compiled graph would miss a hook that the block it was traced on lacked, and a weight that was swapped."""
    if any(hooks) and not all(is_ours(hook) for table in hooks for hook in table.values()):
        warnings.warn("Blocks whose inner modules have hooks run uncompiled.", stacklevel=1)
        return False
    return all(torch_compat.own_parameter(m, "weight") is sink.param and not sink.hooked for m, sink in fused)


def _by_position(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """Returns the same call with all its tensors passed by position, since a checkpoint saves only those."""
    count = len(args)
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    without_tensors = kwargs | dict.fromkeys(names)

    def positional_fn(*inputs: Any) -> Any:
        return fn(*inputs[:count], **without_tensors | dict(zip(names, inputs[count:], strict=True)))

    return positional_fn, [*args, *(kwargs[name] for name in names)]


def _checkpointed(fn: Callable[..., Any], settings: dict[str, Any], args: Any, kwargs: Any) -> Any:
    return checkpoint(fn, *args, **settings, **kwargs)


def _keeps(costly_ops: set[object], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention with dropout is recomputed. Skipping its random draw would change every later mask of the block."""
    if op not in costly_ops:
        return False
    arguments = torch_compat.named_arguments(op, args, kwargs)
    if "documents" in arguments:  # One of gradloom's attention operators.
        return not ScoreOptions(*arguments["scoring"]).dropout
    return not arguments.get("dropout_p")


def _costly_ops() -> list[Any]:
    """Returns the operators whose outputs selective recompute keeps."""
    attention = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    names = ("mm", "addmm", *(f"_scaled_dot_product_{kind}" for kind in attention))
    return [
        merged_linear,
        grouped_matmul,
        document_attention,
        recurrence,
        cp_recurrence,
        *(getattr(torch.ops.aten, name).default for name in names),
    ]
