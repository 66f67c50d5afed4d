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

from gradloom.attention.documents import Scores
from gradloom.attention.function import document_attention
from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.fast_paths import FastPaths
from gradloom.engine.offloaded_inputs import OffloadedInputs
from gradloom.engine.options import Options
from gradloom.engine.recompute import EditDetector, Recomputation, Scope
from gradloom.fp8.apply import with_stand_ins
from gradloom.grads.grouped import grouped_matmul
from gradloom.grads.ledger import Sink, gradient_sink
from gradloom.grads.linear import fused_of, merged_linear
from gradloom.model.experts import find_experts
from gradloom.model.patches import Patches, is_ours


class BlockRunner:
    def __init__(self, options: Options, fast: FastPaths, more_kept_ops: Sequence[object], mesh: Mesh) -> None:
        self.eager = False
        """Set while blocks must run uncompiled."""
        self.recomputing = bool(options.recompute)
        self._options, self._fast = options, fast
        self._offloaded = OffloadedInputs(mesh.host_link) if options.recompute == "offload" else None
        self._dropped: WeakKeyDictionary[Any, set[nn.Module]] = WeakKeyDictionary()
        self._checkpoint: dict[str, Any] = {"use_reentrant": False}
        if options.recompute == "selective":
            self._checkpoint |= torch_compat.selective_checkpoint_options(
                partial(_keeps, {*_costly_ops(), *more_kept_ops})
            )

    @contextmanager
    def running(self, *, eager: bool = False, recomputing: bool = False) -> Iterator[None]:
        """Whatever the options say."""
        before = self.eager, self.recomputing
        self.eager, self.recomputing = self.eager or eager, self.recomputing or recomputing
        try:
            yield
        finally:
            self.eager, self.recomputing = before

    @property
    def compiling(self) -> bool:
        return self._fast.compile and not self.eager

    @property
    def _recomputes_inside(self) -> bool:
        # The compiler recomputes attention with random generators of its own, which a capture doesn't know.
        return not self._fast.cuda_graph or self._options.recompute == "selective"

    def wrap(self, name: str, block: nn.Module, scope: Scope, patches: Patches, *, traceable: bool) -> None:
        """`traceable` says that the block's whole call, recomputation included, can be one compiled graph."""
        plain, options = block.forward, self._options
        inside = bool(options.recompute) and traceable and next(block.buffers(), None) is None
        inside = inside and not find_experts(block) and self._offloaded is None
        if options.recompute == "selective" and options.compile and not inside:
            warnings.warn("Compiled blocks with buffers, experts or inner units are recomputed in full.", stacklevel=1)
        compiled = with_stand_ins(block, torch.compile(plain)) if options.may("compile") else plain
        whole = partial(_checkpointed, plain, self._checkpoint)
        recomputing = with_stand_ins(block, torch.compile(whole)) if options.may("compile") else whole
        fused = [(m, gradient_sink(m.weight)) for m in block.modules() if fused_of(m)]  # type: ignore[arg-type]

        hooks = [table for inner in block.modules() if inner is not block for table in torch_compat.hook_tables(inner)]
        edits = EditDetector(block)

        @wraps(plain)
        def forward(*args: Any, **kwargs: Any) -> Any:
            training = torch.is_grad_enabled()
            wrapped = self._fast.compile or self.recomputing
            call = self._without_cache(name, block, args, kwargs) if wrapped else None
            if call is None:
                return plain(*args, **kwargs)
            args, kwargs = call
            compile_ = self.compiling and _may_compile(fused, hooks)
            fn = compiled if compile_ else plain
            if not (training and self.recomputing):
                return fn(*args, **kwargs)
            if compile_ and inside and self._recomputes_inside:
                # Hugging Face blocks set a context variable, for which the whole block would run uncompiled.
                with compiler_compat.side_effects_once(), edits.refusing(name, compiled=True):
                    return recomputing(args, kwargs)
            settings = {"use_reentrant": False} if compile_ else self._checkpoint
            flat, given = _by_position(fn, args, kwargs)
            selective = options.recompute == "selective" and not compile_
            recomputation = Recomputation(flat, name, block, scope, edits, compiled=compile_, selective=selective)
            with self._offloaded.saving(given) if self._offloaded is not None else nullcontext():
                return checkpoint(recomputation, *given, **settings)

        patches.forward(block, compiler_compat.never_compiled(forward, recursive=False))

    def _without_cache(
        self, name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The call without the empty key-value cache that Hugging Face models make even in training, or None if the
        cache is wanted. Recomputing would fill it twice, and it would need a compiled graph for each layer."""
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
    """The same call with its tensors by position, as only those are a checkpoint's to save."""
    count, names = len(args), [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    rest = kwargs | dict.fromkeys(names)

    def flat(*given: Any) -> Any:
        return fn(*given[:count], **rest | dict(zip(names, given[count:], strict=True)))

    return flat, [*args, *(kwargs[name] for name in names)]


def _checkpointed(fn: Callable[..., Any], settings: dict[str, Any], args: Any, kwargs: Any) -> Any:
    return checkpoint(fn, *args, **settings, **kwargs)


def _keeps(costly_ops: set[object], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention with dropout is recomputed. Skipping its random draw would change every later mask of the block."""
    if op not in costly_ops:
        return False
    arguments = torch_compat.named_arguments(op, args, kwargs)
    return not (Scores(*arguments["how"]).dropout if "how" in arguments else arguments.get("dropout_p"))


def _costly_ops() -> list[Any]:
    """What selective recompute keeps the outputs of."""
    attention = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    names = ("mm", "addmm", *(f"_scaled_dot_product_{kind}" for kind in attention))
    return [
        merged_linear,
        grouped_matmul,
        document_attention,
        *(getattr(torch.ops.aten, name).default for name in names),
    ]
