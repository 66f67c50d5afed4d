"""What each kernel reads, writes and computes. The driver sees only a launch, so this listens a level above it:
to torch's operators, to Inductor's generated kernels, and to gradloom's own."""

import functools
import math
import re
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import HigherOrderOperator
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from gradloom.attention import flex
from gradloom.kernels.adamw import AdamWPass
from gradloom.recurrent import function as recurrence


class Use(NamedTuple):
    address: int
    extent: int
    """Bytes from the first element to the last."""
    moved: int
    writes: bool


class Kernel(NamedTuple):
    name: str
    kind: str
    """"gemm", "fp8", "fp8 rowwise", "operator", "triton", "fla", or one of `ATTENTION`."""
    uses: list[Use]
    flops: float = 0.0


ATTENTION = ("cudnn", "flash 2", "efficient", "flex")
_LAUNCH_NOTHING = re.compile(r"(new_)?empty|_unsafe_view|record_stream|set_|resize_|_local_scalar|is_pinned|sym_")
_OVERWRITE_FIRST = re.compile(r"(_foreach_)?(copy_|zero_|fill_)|\w+_like|new_")
_INDEXED = re.compile(r"embedding$|gather|index_select|index$|index_add_|scatter_|index_put_|nll_loss_forward")
# The arguments that gradloom's kernels write. They read all others.
_WRITTEN = {
    "cross_entropy": ("logits", "stats"),
    "rms_norm_forward": ("y",),
    "rms_norm_backward": ("dx", "partial_dw"),
    "dequantize": ("out",),
    "grouped_wgrad": ("out",),
    "swiglu_forward": ("y",),
    "swiglu_backward": ("both", "y"),
}


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _uses(value, writes, most=math.inf):
    """`most` bounds the elements of each tensor that are really moved."""
    found = []
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(value):
            if tensor.is_cuda and (count := tensor.numel()):
                span, size = count, tensor.itemsize
                if not tensor.is_contiguous():
                    span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
                found.append(Use(tensor.data_ptr(), span * size, min(span, count, most) * size, writes))
    return found


class _Signature(NamedTuple):
    name: str
    arguments: list[str]
    written: set[str]
    unread: set[str]
    indexed: bool


@functools.cache
def _signature(func):
    """None for an operator that launches nothing."""
    if func.namespace not in ("aten", "fsdp") or func.is_view or _LAUNCH_NOTHING.match(func.__name__):
        return None
    name, schema = func.overloadpacket.__name__, func._schema.arguments
    written = {a.name for a in schema if a.alias_info and a.alias_info.is_write} - {"grads"}  # Fused Adam's aren't.
    unread = {a.name for a in schema if a.is_out} | ({schema[0].name} if _OVERWRITE_FIRST.match(name) else set())
    return _Signature(name, [a.name for a in schema], written, unread, bool(_INDEXED.match(name)))


@functools.cache
def _is_composite(func):
    return func.namespace == "aten" and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd")


def _operator(signature, args, kwargs, result):
    name, arguments, written, unread, indexed = signature
    given = dict(zip(arguments, args, strict=False)) | kwargs
    if name == "addmm" and given.get("beta") == 0:
        unread = unread | {"self"}
    most = max(tensor.numel() for tensor in _tensors(args[1:] if written else result)) if indexed else math.inf
    uses = _uses([value for key, value in given.items() if key not in unread], False, most)
    uses += _uses([given.get(key) for key in written] if written else result, True, most)
    if name in ("mm", "addmm", "bmm", "_grouped_mm"):
        a, b = args[name == "addmm" :][:2]
        return Kernel(name, "gemm", uses, 2 * a.numel() * b.shape[-1])
    if name == "_scaled_mm":
        return Kernel(
            name, "fp8 rowwise" if args[2].numel() > 1 else "fp8", uses, 2 * args[0].numel() * args[1].shape[1]
        )
    if "attention" in name:
        # Dense flash attention is the driver's stand-in for cuDNN, which torch would choose on a real H100.
        kind = "efficient" if "efficient" in name else "cudnn" if given["query"].ndim == 4 else "flash 2"
        return Kernel(name, kind, uses, _attention_flops(given["query"], _seen(given), "backward" in name))
    return Kernel(name, "operator", uses)


def _attention_flops(query, seen, backward):
    """Backward repeats the scores' GEMM, so it has five to forward's two."""
    return (5 if backward else 2) * 2 * query.numel() * seen


def _seen(given):
    """How many keys a query sees, on average."""
    if "max_q" not in given or given["query"].ndim == 4:
        return given["key"].shape[2] * (0.5 if given.get("is_causal") else 1)
    window = given.get("window_size_left", -1) + 1
    if len(given["query"]) < len(given["key"]):
        return min(given["max_k"] - given["max_q"] / 2, window or math.inf)
    return min(_seen_in_documents(len(given["key"]), len(given["cum_seq_k"]) - 1, given["max_k"]), window or math.inf)


def _seen_in_documents(tokens, documents, longest):
    """The offsets are on the device. So all documents but the longest are taken to have exponential lengths, in which a
    query sees as many keys as the mean length."""
    rest = max(tokens - longest, 0)
    return (longest**2 / 2 + rest * min(rest / max(documents - 1, 1), longest / 2)) / tokens


def _flex(args, backward):
    """Only its arithmetic. Its generated kernels report their own bytes."""
    (q, k), (documents, how) = args[backward:][:2], args[-2:]
    known = documents.known
    seen = _seen_in_documents(documents.ids.numel(), known.documents, known.longest or k.shape[1])
    return Kernel("flex attention", "flex", [], _attention_flops(q, min(seen, how.window or math.inf), backward))


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listen):
        super().__init__()
        self._listen = listen

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if isinstance(func, HigherOrderOperator):  # Inductor wraps attention in one, to recompute its dropout.
            with self:
                return args[0](*args[1:], **{key: value for key, value in kwargs.items() if key != "rng_state"})
        if func.namespace in ("gradloom", "torch_attn"):  # Opaque ops, whose kernels are launched inside.
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if _is_composite(func):  # Such as `linear`, inside one of those.
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if (signature := _signature(func)) and (kernel := _operator(signature, args, kwargs, result)).uses:
            self._listen(kernel)
        return result


@functools.cache
def _accesses(source, name):
    """How often a generated kernel loads from an argument, and how often it stores to it."""
    return [len(re.findall(rf"tl\.{verb}\({name}\b", source)) for verb in ("load", "(?:store|atomic_add)")]


def _generated(tuner, args, _):
    names = [name for name, kind in tuner.triton_meta["signature"].items() if kind != "constexpr"]
    given = dict(zip(names, args, strict=False))
    points = math.prod(value for name, value in given.items() if name.endswith("numel")) or math.inf
    uses = []
    for name, value in given.items():
        for writes, times in enumerate(_accesses(tuner.fn.src, name)):
            # An argument may be a whole buffer, of which the kernel takes a few columns.
            if times:
                uses += _uses(value, writes, times * points if points > 1 else math.inf)
    return Kernel(tuner.inductor_meta["kernel_name"], "triton", uses)


def _is_flas(function):
    return function.fn.__module__.startswith("fla.")


@contextmanager
def fla_without_its_compiler():
    """Yields the names of flash-linear-attention's kernels that are launched. Compiling them takes minutes."""
    names, run = set(), JITFunction.run

    def note(self, *args, **kwargs):
        if not _is_flas(self):
            return run(self, *args, **kwargs)
        names.add(self.fn.__name__)

    with patch.object(JITFunction, "run", note):
        yield names


def _triton(function, args, kwargs):
    name = function.fn.__name__
    if _is_flas(function):  # Each argument is charged once. Which of them are written is not known.
        return Kernel(name, "fla", _uses([*args, *kwargs.values()], False))
    if name not in _WRITTEN:  # AdamW is given addresses, and the atomic GEMM orders itself by counters.
        return Kernel(name, "triton", [])
    given = dict(zip(function.arg_names, args, strict=False))
    if name == "dequantize":  # Its scales lie among its words.
        del given["scales"]
    read = [value for key, value in given.items() if key not in _WRITTEN[name]]
    # Cross-entropy goes over its logits twice, and they are too large for the cache.
    read += [given["logits"]] * 2 if "logits" in given else []
    uses = _uses(read, False) + _uses([given[key] for key in _WRITTEN[name]], True)
    if name == "grouped_wgrad":  # Charged as if it always added.
        return Kernel(name, "gemm", uses + _uses(given["out"], False), 2 * given["a"].numel() * given["width"])
    return Kernel(name, "triton", uses)


def _adamw(slots):
    state = [(slot.master, slot.exp_avg, slot.exp_avg_sq) for slot in slots]
    read, written = [state, [(slot.grad, slot.weight) for slot in slots]], [state, [slot.weight for slot in slots]]
    return Kernel("adamw", "triton", _uses(read, False) + _uses(written, True))


@contextmanager
def each_kernel(listen):
    """Calls `listen(kernel)` as each is launched, on the thread and stream that launch it."""

    def hooked(owner, method, describe):
        original = getattr(owner, method)

        def run(self, *args, **kwargs):
            result = original(self, *args, **kwargs)
            listen(describe(self, args, kwargs))
            return result

        return patch.object(owner, method, run)

    @contextmanager
    def still_listening(fresh_autograd=recurrence.fresh_autograd):
        with fresh_autograd(), _Operators(listen):
            yield

    with ExitStack() as stack:
        stack.enter_context(patch.object(recurrence, "fresh_autograd", still_listening))
        stack.enter_context(hooked(CachingAutotuner, "run", _generated))
        stack.enter_context(hooked(JITFunction, "run", _triton))
        stack.enter_context(hooked(AdamWPass, "__call__", lambda _, args, __: _adamw(args[0])))
        stack.enter_context(hooked(flex, "forward", lambda first, args, _: _flex((first, *args), False)))
        stack.enter_context(hooked(flex, "backward", lambda first, args, _: _flex((first, *args), True)))
        stack.enter_context(_Operators(listen))
        yield
