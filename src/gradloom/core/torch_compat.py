"""Calls into torch's private or version-dependent interfaces, by subject.

Those of the compiler are in `compiler_compat.py`, those of torch.distributed in `distributed_compat.py`, and the
attention operators in `attention/torch_ops.py`.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from gradloom.core.compiler_compat import untraced

F = TypeVar("F", bound=Callable[..., Any])


_CPU_HAS_ONE_SCALE = torch.__version__ < "2.13"


# Tensors and their memory

version: Callable[[Tensor], int] = attrgetter("_version")
"""Returns a tensor's version counter, which goes up with each in-place change that autograd sees."""


def any_version(tensor: Tensor) -> int:
    """Return the version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else version(tensor)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def storage_id(tensor: Tensor) -> int:
    try:
        return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    except RuntimeError:  # Sparse tensors have none.
        return 0


def storage_users(tensor: Tensor) -> int:
    """Return the storage's reference count, which goes up by one for each live view of it."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def wrapper_tensor(cls: type, like: Tensor) -> Any:
    """Make an instance of a subclass with `__torch_dispatch__`, which has a shape and no memory."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)


def map_instances(kind: type, fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to each instance of `kind` in nested containers."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(kind, fn, tree)


# Overriding operations

no_torch_function: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass


no_function_modes: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def dispatch_mode(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Within it, `handler(op, args, kwargs)` runs in place of each operator, below autograd."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            """Compiled code stays compiled, and shows only the operators that it calls."""
            return True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(func, args, kwargs or {})

    return Mode()


def no_dispatch_modes() -> AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def in_functorch() -> bool:
    """Return whether a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active()


# Modules and their hooks

BATCH_NORMS = nn.modules.batchnorm._NormBase


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """Return the parameter that the module itself registers as `name`, bypassing properties and parametrizations."""
    return module._parameters.get(name)


def has_state_dict_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._state_dict_hooks.values()


LOADER = "_load_from_state_dict"
"""The method through which a module loads its own tensors."""


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts in which a module keeps its own parameters and its buffers."""
    return module._parameters, module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def registered_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """List `named_children`, but with a child that is registered twice under both of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def convert_buffers(module: nn.Module, check: Callable[..., None], fn: Any, recurse: bool = True) -> nn.Module:
    """Replace `module._apply`, which `.to()` and the like call. It passes `fn` to `check`, and skips own parameters."""
    check(fn)
    own = module._parameters
    module._parameters = {}
    try:
        return type(module)._apply(module, fn, recurse)
    finally:
        module._parameters = own


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def input_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def output_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks, global ones included, that see this module's output or its gradient."""
    shared = nn.modules.module
    tables = (
        module._forward_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        shared._global_forward_hooks,
        shared._global_backward_hooks,
        shared._global_backward_pre_hooks,
    )
    return [getattr(hook, "hook", hook) for table in tables for hook in table.values()]


def global_forward_hooks() -> list[Callable[..., Any]]:
    shared = nn.modules.module
    return [*shared._global_forward_pre_hooks.values(), *shared._global_forward_hooks.values()]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or output_hooks(module))


def has_own_hooks(module: nn.Module) -> bool:
    """Return `has_hooks`, in a form that the compiler can trace. It never traces a module under global hooks."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def run_hook_first(handle: Any) -> None:
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)


def run_hook_last(handle: Any) -> bool:
    """Move a hook behind all others of its kind, and return whether it was there already."""
    hooks = handle.hooks_dict_ref()
    was_last = next(reversed(hooks)) == handle.id
    hooks[handle.id] = hooks.pop(handle.id)
    return was_last


# Backward passes

graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
"""Returns the id of the running backward pass, or -1 outside of one. A nested backward has an id of its own."""


def keeps_graph() -> bool:
    """Return whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def gradient_destination(param: Tensor) -> Literal["none", "accumulated", "returned"]:
    """Say what the running backward pass does with this leaf's gradient. "returned" means `torch.autograd.grad`."""
    with no_torch_function(), torch.enable_grad():
        if graph_task_id() == -1 or not param.requires_grad:
            return "none"
        node = torch.autograd.graph.get_gradient_edge(param).node
    try:
        return "accumulated" if torch._C._will_engine_execute_node(node) else "none"
    except RuntimeError:  # torch refuses to answer for exactly the leaves whose gradients it returns.
        return "returned"


def gradient_hooks(tensor: Tensor) -> tuple[int, int]:
    """Count the tensor's gradient hooks and its post-accumulate hooks. Call this under `no_torch_function`."""
    return len(tensor._backward_hooks or ()), len(tensor._post_accumulate_grad_hooks or ())


def drop_gradient_hooks(tensor: Tensor) -> None:
    if tensor._backward_hooks:
        tensor._backward_hooks.clear()


def forget_accumulator(param: nn.Parameter) -> None:
    """Make autograd forget the parameter's AccumulateGrad node, which expects gradients of the old shape.

    The node survives if a result of an earlier forward does, as in RecurrentGemma's layers. torch drops it when the
    parameter's dtype changes.
    """
    if param.requires_grad:
        data = param.data
        param.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
        param.data = data


def around_backward(context: Callable[[Sequence[Any], Sequence[Any], bool], AbstractContextManager[object]]) -> None:
    """From now on, each `backward()` runs inside `context(roots, inputs, create_graph)`. `autograd.grad` doesn't.

    A hook inside autograd would not do: it can't see the roots or a failure, nor the end of a pass around its own.
    """
    run = torch.autograd._engine_run_backward

    @untraced
    def wrapped(roots: Any, seeds: Any, keep: bool, create_graph: bool, inputs: Any, *more: Any, **flags: Any) -> Any:
        with context(roots, inputs, create_graph) if flags.get("accumulate_grad") else nullcontext():
            return run(roots, seeds, keep, create_graph, inputs, *more, **flags)

    torch.autograd._engine_run_backward = wrapped  # type: ignore[assignment]


def lean_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its checks for torch.func, which cost as much as a small GEMM."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_function_forward() -> bool:
    """Return whether gradients are off only because the forward of a custom autograd function is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def fresh_autograd() -> Iterator[None]:
    """Within it, autograd and the compiler work as at the top of a script, also inside an op or a backward pass."""
    from torch.utils._python_dispatch import _disable_current_modes

    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        for key in (keys.ADInplaceOrView, keys.AutogradFunctionality, keys.AutogradOther, keys.Python):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        if saved_tensor_hooks() is not None:  # Those of a checkpoint, say, must not see what is saved in here.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield


# The nodes of autograd's graph


def autograd_clock() -> int:
    """Return the sequence number that goes up with each autograd node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def node_time(node: Any) -> int:
    """Return the `autograd_clock` at which a node was made."""
    return node._sequence_nr()


def running_node() -> Any:
    """Return the autograd node that this thread is running, or None."""
    return torch._C._current_autograd_node()


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the backward that this thread is running ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_function(node: Any) -> type | None:
    """The custom autograd function that made a node."""
    return getattr(node, "_forward_cls", None)


def node_dims(node: Any) -> tuple[list[int], tuple[int, ...], tuple[int, ...]]:
    """The dimensions along which a node's op acted, and the shapes of its input (if kept, else output) and output."""
    dims: list[int] = []
    for name in ("_saved_dim", "_saved_dims", "_saved_dim0", "_saved_dim1"):
        saved = getattr(node, name, None)
        dims += [saved] if isinstance(saved, int) else saved or []
    output = tuple(node._input_metadata[0].shape)
    shape = tuple(getattr(node, "_saved_self_sym_sizes", output))
    # Negative dimensions come back as unsigned 64-bit numbers.
    return [(dim - (1 << 64) if dim >> 62 > 0 else dim) % max(len(shape), 1) for dim in dims], shape, output


# Saved tensors and checkpointing


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Return the innermost active (pack, unpack) pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def internal_saved_tensor_hooks(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], outer: object = None
) -> torch.autograd.graph.saved_tensors_hooks:
    """Make saved-tensor hooks that selective checkpointing ignores in favour of the `outer` pair.

    Since torch 2.16 it refuses to run inside any other hooks, unless its caller says whether they should see what it
    saves.
    """
    marked = partial(pack)
    vars(marked).update(getattr(pack, "__dict__", {}), _checkpoint_internal=True, _user_hooks=outer)
    return torch.autograd.graph.saved_tensors_hooks(marked, unpack)


def selective_checkpoint_options(keeps: Callable[[Any, Any, Any], bool]) -> dict[str, Any]:
    """Return options that make `checkpoint` save the result of each call for which `keeps(op, args, kwargs)` is true.

    Those results bypass the user's saved-tensor hooks, under every version of torch.
    """
    options: dict[str, Any] = {"context_fn": partial(_selective_contexts, keeps)}
    if "respect_saved_tensors_hooks" in inspect.signature(checkpoint.checkpoint).parameters:
        options["respect_saved_tensors_hooks"] = False
    return options


class _CachedIfKept(checkpoint._CachedTorchDispatchMode):
    """The dispatch mode for recomputation. torch's own refuses any operator that forward didn't run, even unsaved."""

    keeps: Callable[[Any, Any, Any], bool]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.keeps(func, args, kwargs or {}):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def _selective_contexts(keeps: Callable[[Any, Any, Any], bool]) -> tuple[Any, Any]:
    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        policies = checkpoint.CheckpointPolicy
        return policies.MUST_SAVE if keeps(op, args, kwargs) else policies.PREFER_RECOMPUTE

    forward, recompute = checkpoint.create_selective_checkpoint_contexts(policy)
    recompute.__class__ = _CachedIfKept
    recompute.keeps = keeps
    return forward, recompute


# Optimizers


@contextmanager
def skipping(optimizer: torch.optim.Optimizer, skip: Tensor) -> Iterator[None]:
    """Have torch's fused Adam skip its step if `skip` is true on the device."""
    vars(optimizer)["found_inf"] = skip.float()
    try:
        yield
    finally:
        del vars(optimizer)["found_inf"]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """Return every hook that runs around this optimizer's step, global ones included."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    tables = (
        vars(optimizer).get("_optimizer_step_pre_hooks", {}),
        vars(optimizer).get("_optimizer_step_post_hooks", {}),
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def add_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Makes the `step` of an optimizer's class run the step hooks, as torch's constructor does."""
    optimizer._patch_step_function()


def without_step_hooks(step: F) -> F:
    """Remove the wrapper that torch puts around each optimizer class's `step` to run the step hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[attr-defined]


# Devices and GEMMs

_streams: dict[tuple[int, int, int], torch.cuda.Stream] = {}


def current_stream(device_index: int) -> torch.cuda.Stream:
    """Return `torch.cuda.current_stream`, without making a new object each time."""
    key = torch._C._cuda_getCurrentStream(device_index)
    if key not in _streams:
        _streams[key] = torch.cuda.current_stream(device_index)
    return _streams[key]


def end_failed_capture(device: torch.device, pool: Any) -> None:
    """Do the clean-up that `CUDAGraph.capture_end` may skip when CUDA has invalidated the capture."""
    if torch.__version__ >= "2.14":  # The graph does it as it dies, and aborts the process if that is done already.
        return
    with suppress(RuntimeError):  # torch 2.13 has seen to this half.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


def spin_device(cycles: int) -> None:
    """Keep the current CUDA stream busy."""
    if torch.cuda.is_initialized():
        torch.cuda._sleep(cycles)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Check a value without making the host wait. On a GPU, a failure is a device-side assertion."""
    torch._assert_async(condition, message)


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


@cache
def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """Return an NVIDIA GPU's compute capability, and (0, 0) for any other device. ROCm's numbers mean other things."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def gemms_use_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, fast: bool, out: Tensor | None
) -> Tensor:
    if _CPU_HAS_ONE_SCALE and a.is_cpu and scale_a.ndim:
        product = (a.float() @ b.float()).mul_(scale_a).mul_(scale_b)
        return product.to(dtype) if out is None else out.copy_(product)
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype, use_fast_accum=fast, out=out)
