"""A stand-in for CUDA graphs on a CPU, with the same rules.

Capture records operations and collectives with the memory that they use. Replay runs them again on that memory, and
runs no Python of the engine or the model. Reading a value on the host is an error.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from gradloom.comm.group import Group
from gradloom.engine.cuda_graph import graphs
from gradloom.grads.grouped import Groups
from gradloom.sharding import unit

HOST_READS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default}


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in HOST_READS:
            raise RuntimeError("called a synchronizing operation")
        return func(*args, **(kwargs or {}))


def _memory(value):
    """An alias that stays with the memory, as a kernel's pointer does, and that the engine can't see."""
    if not isinstance(value, torch.Tensor):
        return value
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        whole = value.untyped_storage()
        borrowed = torch._C._construct_storage_from_data_pointer(whole.data_ptr(), whole.device, whole.nbytes())
        return torch.empty(0, dtype=value.dtype).set_(borrowed, value.storage_offset(), value.shape, value.stride())


def _same_memory(a, b):
    with torch._C.DisableTorchFunction():
        return a.untyped_storage()._cdata == b.untyped_storage()._cdata


class _Tape(NoHostReads):
    def __init__(self):
        super().__init__()
        self.steps, self.own, self.outside = [], {}, {}

    def note(self, value, user):
        for tensor in (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)):
            with torch._C.DisableTorchFunction():
                storage = tensor.untyped_storage()
            if storage._cdata not in self.own:
                self.outside[storage._cdata] = torch.multiprocessing.reductions.StorageWeakRef(storage), user
        return tree_map(_memory, value)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "gradloom":
            # A graph holds the kernels that an opaque op launches, not its Python.
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "profiler" or (func.is_view and _same_memory(tree_leaves(result)[0], args[0])):
            return result
        call = self.note((args, kwargs or {}), func)
        fresh = [] if func._schema.is_mutable else [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        for tensor in fresh:
            if tensor.untyped_storage()._cdata not in self.outside:
                self.own[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        targets = [_memory(tensor) for tensor in fresh]

        def again():
            values = [t for t in tree_leaves(func(*call[0], **call[1])) if isinstance(t, torch.Tensor)]
            for target, value in zip(targets, values, strict=False):
                target.copy_(value)

        self.steps.append(again)
        return result


def _read_on_host(*_):
    """`tolist` is no operator, so the tape would keep the experts' numbers of tokens. A GPU's capture fails."""
    raise RuntimeError("called a synchronizing operation")


class TapeRecorder:
    def __init__(self):
        self.captures = self.replays = 0

    def warming_up(self):
        return nullcontext()

    def gate(self):
        return SimpleNamespace(wait=lambda: None, opening=nullcontext)

    def capture(self, fn):
        tape, start = _Tape(), Group._start

        def record(group, key, kind, tag, nbytes, args):
            operands, finish = tape.note(args, tag), []
            tape.steps.append(lambda: finish.append(getattr(group._transport, kind)(key, *operands)))
            return lambda: tape.steps.append(lambda: finish.pop()())

        def write_later(*tensors):
            # Other operations also run while they are recorded, but this one would keep a gather's garbage.
            tape.steps.append(partial(torch.Tensor.copy_, *tape.note(tensors, "a write-back")))

        with (
            torch.random.fork_rng(),
            patch.object(Group, "_start", record),
            patch.object(unit, "write_back", write_later),
            patch.object(Groups, "sizes", _read_on_host),
            tape,
        ):
            result = fn()
        assert Group._start is start
        self.captures += 1

        def replay():
            freed = [user for ref, user in tape.outside.values() if ref.expired()]
            assert not freed, f"The graph refers to freed memory in {freed}."
            self.replays += 1
            with torch.no_grad():
                for step in tape.steps:
                    step()

        return replay, result


@contextmanager
def taped():
    """Use the stand-in on a CPU, and real graphs on a GPU. Yields an object that counts captures and replays."""
    recorder, make = TapeRecorder(), graphs.make_recorder

    def make_recorder(mesh, forget):
        if (real := make(mesh, forget)) is None:
            return recorder
        real_capture = real.capture

        def capture(fn):
            replay, result = real_capture(fn)
            recorder.captures += 1
            return lambda: (setattr(recorder, "replays", recorder.replays + 1), replay()), result

        real.capture = capture
        return real

    with patch.object(graphs, "make_recorder", make_recorder):
        yield recorder
