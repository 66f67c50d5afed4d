"""Every call into torch.compile's private or version-dependent interfaces."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(fn: F, recursive: bool = True) -> F:
    """Wrap `fn` in `torch.compiler.disable`, without importing the compiler until such a function first runs."""
    # torch sets attributes on `fn`, which a bound method can't take.
    target = update_wrapper(partial(fn), fn) if isinstance(fn, MethodType) else fn
    # The lazy form caches its wrapper on `fn`. That cycle would keep all that a closure holds until a collection.
    disable: Any = torch._dynamo.disable if "torch._dynamo" in sys.modules else torch._disable_dynamo
    return disable(target, recursive)


def side_effects_once() -> AbstractContextManager[Any]:
    """Let the compiler trace a checkpoint whose function has Python side effects. They happen in forward only."""
    from torch._dynamo import config

    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def compiled_for_any_input(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `fn` with dynamic shapes and a higher recompile limit.

    Dtypes, square shapes, offsets and autograd's state each need a graph, and torch stops compiling after 8.
    """
    return higher_recompile_limit()(torch.compile(fn, dynamic=True))


def compiled_with_constants(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `fn` with every number, and every size that isn't marked dynamic, as a constant of its kernels."""
    return higher_recompile_limit()(torch.compile(fn, dynamic=False, fullgraph=True))


@cache
def mend_custom_functions() -> None:
    """Before torch 2.13, the compiler zeroes the gradients of an autograd function whose result is also one of its
    intermediates, as after an in-place operation. This has it drop such intermediates, as later versions do."""
    if torch.__version__ >= "2.13":
        return
    from torch._dynamo.variables import higher_order_ops

    speculate = higher_order_ops.speculate_subgraph_with_auto_output_flattening

    def without_aliases(*args: Any, **kwargs: Any) -> Any:
        if args[4:5] == ("autograd.Function",) and kwargs.get("allow_side_effects"):
            kwargs["filter_aliased_intermediates"] = True
        return speculate(*args, **kwargs)

    higher_order_ops.speculate_subgraph_with_auto_output_flattening = without_aliases


_library = torch.library.Library("gradloom", "FRAGMENT")


def opaque_op(name: str, ordered: bool = False, random: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Define an op that torch.compile doesn't look into. An `ordered` one is kept, and kept in program order, even if
    it returns nothing. A `random` one is recomputed with the random state that it first had.

    Call it only with gradients off, and put a device tensor first: Inductor leaves the device and enters it again
    around an op that starts with a CPU tensor.
    """

    def define(fn: Callable[..., Any]) -> Any:
        from torch._library.effects import EffectType

        tags = (torch.Tag.nondeterministic_seeded,) if random else ()
        _library.define(name + torch.library.infer_schema(fn, mutates_args=()), tags=tags)
        _library.impl(name, untraced(fn), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        if ordered:
            _library._register_effectful_op(f"gradloom::{name}", EffectType.ORDERED)
        op = getattr(torch.ops.gradloom, name).default
        dispatched = op._op

        @untraced
        def call(*args: Any, **kwargs: Any) -> Any:
            # A round trip through the dispatcher costs host time, and only tracers and dispatch modes need it.
            direct = args and type(args[0]) is Tensor and not (args[0].is_meta or torch._C._len_torch_dispatch_stack())
            if direct and not torch._C._are_functorch_transforms_active():
                return fn(*args, **kwargs)
            return dispatched(*args, **kwargs)

        op._op = call
        return op

    return define


def untraced(fn: F) -> F:
    """Have the compiler skip `fn` and its callees, without a wrapper's cost. No traced code may call `fn`."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


ordered_op = partial(opaque_op, ordered=True)


def prefer_older_graphs() -> None:
    """Have a compiled function run the oldest of its graphs that fits, and not the latest used.

    A recomputation then runs the graph that its forward did, even if a more general one has been compiled since.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def mark_dynamic(tensor: Tensor, *dims: int) -> None:
    """Have one compiled graph serve any size along these dimensions."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compiler_is_off() -> bool:
    """Return whether the user has turned torch.compile off, so that it would run its functions eagerly."""
    from torch._dynamo import config, eval_frame

    return config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1" or eval_frame._stance.stance == "force_eager"


def is_tracing() -> bool:
    """Whether the compiler is at work on this thread. Unlike `is_compiling`, this is for code that it isn't tracing."""
    return torch._guards.CompileContext.try_get() is not None


def higher_recompile_limit() -> Any:
    """Return a context, or decorator, that raises the recompile limit from torch's 8 to 64."""
    from torch._dynamo import config

    return config.patch(recompile_limit=64)


def forget_compiled_code() -> None:
    """Clear Dynamo's caches, so that earlier engines' graphs don't count towards a function's recompile limit.

    The process's other compiled functions are traced again when they are next called.
    """
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def wrapped_name(module: nn.Module) -> str | None:
    """Return the attribute in which a torch.compile or activation-checkpoint wrapper keeps the real module."""
    return next((name for name in ("_orig_mod", "_checkpoint_wrapped_module") if name in module._modules), None)


def compiles_children(module: nn.Module) -> bool:
    """Return whether this is the wrapper that `torch.compile(module)` returns."""
    return "_orig_mod" in module._modules


def compiles_own_call(module: nn.Module) -> bool:
    """Return whether `module.compile()` was called, which compiles the module's hooks too."""
    return module._compiled_call_impl is not None


def call_attribute(module: nn.Module) -> str:
    """Return the name of the method that `module(...)` delegates to, which runs the hooks and the forward."""
    return "_compiled_call_impl" if compiles_own_call(module) else "_call_impl"


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    return getattr(module, call_attribute(module))


def is_compiled(module: nn.Module) -> bool:
    """Return whether torch.compile traces this module's call: as a wrapper, in place, or through its forward."""
    forward = vars(module).get("forward")
    wrapped = hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)
    return wrapped or compiles_children(module) or compiles_own_call(module)


COMPILER_WRAPPERS = ("torch._compile", "torch._dynamo.eval_frame")
"""The modules whose wrappers only say whether the function inside them is compiled."""
