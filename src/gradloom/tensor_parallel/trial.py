"""Tries styles on a small model: threads stand in for ranks, and their gradients must be the unsharded model's."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.core.errors import RankError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import Slicing
from gradloom.core.trees import tensors_in
from gradloom.model.patches import Patches
from gradloom.model.probe_model import VOCABULARY
from gradloom.tensor_parallel.build import build_plan
from gradloom.tensor_parallel.collectives import ForwardState
from gradloom.tensor_parallel.dropout import RngTracker
from gradloom.tensor_parallel.graph_check import GraphCheck
from gradloom.tensor_parallel.inspection import copy_sharing_weights
from gradloom.tensor_parallel.install import Installation
from gradloom.tensor_parallel.links import Link
from gradloom.tensor_parallel.overlap import NO_OVERLAP, OverlapSchedule
from gradloom.tensor_parallel.placements import local_shard, partial_slicing
from gradloom.tensor_parallel.structure import PlanOptions, ShardedLayer
from gradloom.tensor_parallel.styles import Style, Styles

# The number of tokens is odd, so that the last rank's are padded. Neither size is one that a model is likely to have.
_SEQUENCES = 3
_LENGTH = 7
# Even in fp64, models compute their norms and softmaxes in fp32.
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 2e-3}
_MOST_IN_FP64 = 30_000_000


class Trial:
    """Making one runs the unsharded model, and raises whatever that raises."""

    def __init__(self, model: Any, ranks: int, experts_by_token: bool) -> None:
        self._ranks = ranks
        self._experts_by_token = experts_by_token
        vocabulary = min(VOCABULARY, getattr(model.get_input_embeddings(), "num_embeddings", VOCABULARY))
        self._ids = torch.randint(1, max(vocabulary - 1, 2), (_SEQUENCES, _LENGTH))
        self._mask = (torch.arange(_LENGTH) < _LENGTH - torch.arange(_SEQUENCES)[:, None]).long()
        self.called: set[str] = set()
        """The names of the modules that ran. Nothing is known of the others."""
        is_small = sum(param.numel() for param in model.parameters()) <= _MOST_IN_FP64
        try:
            self._run_unsharded(model.double() if is_small else model)
        except RuntimeError:
            self._run_unsharded(model.float())

    def _run_unsharded(self, model: nn.Module) -> None:
        self._model = model
        model = copy_sharing_weights(model)  # A model may keep state from one call to the next.
        before = list(model.modules())
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._note_call, name)))
            loss = self._loss(model)
        if before != list(model.modules()):
            raise ValueError("it replaces its own modules as it runs")
        loss.backward()
        self._expected = {name: _gradient(param) for name, param in model.named_parameters() if param.requires_grad}
        if not 0 < _norm(self._expected) < torch.inf:
            raise ValueError("its gradient is zero, or not finite")

    def _note_call(self, name: str, *_: Any) -> None:
        self.called.add(name)

    def _loss(self, model: Any) -> Tensor:
        """Return a loss that depends on all of the model's results, such as its routers' logits."""
        more = {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
        result = model(input_ids=self._ids, attention_mask=self._mask, use_cache=False, **more)
        generator = torch.Generator().manual_seed(0)
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        return torch.stack([(x.double() * torch.randn(x.shape, generator=generator)).sum() for x in outputs]).sum()

    def failure(self, styles: Styles, sequence_parallel: bool) -> str | None:
        """Return why these styles are wrong, or None if they are right."""
        ranks = range(self._ranks)
        options = PlanOptions(self._ranks, sequence_parallel, self._experts_by_token)
        queues: list[list[SimpleQueue[Any]]] = [[SimpleQueue() for _ in ranks] for _ in ranks]
        gradients = _GradientSums(self._expected)
        with ThreadPoolExecutor(self._ranks) as pool:
            runs = [pool.submit(self._run_rank, _ThreadGroup(queues, r), styles, options, gradients) for r in ranks]
        if errors := [error for run in runs if (error := run.exception()) is not None]:
            cause = min(errors, key=lambda error: isinstance(error, RankError))
            return f"{type(cause).__name__}: {' '.join(str(cause).split())[:200]}"
        return next((f"the gradient of {name} differs" for name in gradients.wrong()), None)

    def _run_rank(self, threads: "_ThreadGroup", styles: Styles, options: PlanOptions, sums: "_GradientSums") -> None:
        group = cast(Group, threads)

        def schedule_of(name: str, layers: Sequence[ShardedLayer]) -> OverlapSchedule:
            return OverlapSchedule(name=name, switches=NO_OVERLAP, fast=FastPaths(), link=Link(group))

        def hand_in(name: str, param: Tensor) -> None:
            sums.add(name, _gradient(param), slicings.get(waiting.pop(name)))
            param.grad = None  # Otherwise each rank would keep a copy of every replicated gradient.

        try:
            model = copy_sharing_weights(self._model)
            plan = build_plan(model, styles, options, group.rank)
            if any(plan.styles[name] is not style for name, style in styles.items() if style is Style.MOE):
                raise ValueError("its experts can't be sharded")
            state = ForwardState(group, _NoDraws())
            check = GraphCheck(model, plan, state)
            Installation(model, plan, state, schedule_of, Patches())
            by_token = [param for experts in plan.experts if experts.by_token for param in experts.module.parameters()]
            slicings = plan.slicings | {param: partial_slicing(param.shape, group.size) for param in by_token}
            for param, slicing in slicings.items():
                param.data = local_shard(param.data, slicing)
            loss = self._loss(model)
            check.run(loss, ())
            waiting = {name: param for name, param in model.named_parameters() if param.requires_grad}
            for name, param in waiting.items():
                param.register_post_accumulate_grad_hook(partial(hand_in, name))
            loss.backward()
            for name, param in list(waiting.items()):
                hand_in(name, param)
        finally:
            threads.leave()


class _GradientSums:
    """Puts the ranks' gradients together, and compares them with the expected ones."""

    def __init__(self, expected: dict[str, Tensor]) -> None:
        self._expected = expected
        self._floor = 1e-3 * _norm(expected)
        self._lock = threading.Lock()
        self._sums: dict[str, Tensor] = {}
        self._wrong: list[str] = []

    def add(self, name: str, gradient: Tensor, slicing: Slicing | None) -> None:
        """Add one rank's gradient. Without a `slicing`, it must be the full gradient by itself."""
        with self._lock:
            if slicing is None:
                if not self._is_right(name, gradient):
                    self._wrong.append(name)
                return
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(self._expected[name])
            for strip in slicing.strips:
                local = torch.atleast_1d(gradient).narrow(slicing.dim, strip.local, strip.length)
                torch.atleast_1d(self._sums[name]).narrow(slicing.dim, strip.whole, strip.length).add_(local)

    def wrong(self) -> list[str]:
        return self._wrong + [name for name, total in self._sums.items() if not self._is_right(name, total)]

    def _is_right(self, name: str, gradient: Tensor) -> bool:
        expected = self._expected[name]
        limit = _TOLERANCE[expected.dtype] * (float(expected.norm()) + self._floor)
        return float((gradient - expected).norm()) <= limit


def _norm(gradients: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))


def _gradient(param: Tensor) -> Tensor:
    return torch.zeros_like(param) if param.grad is None else param.grad


class _NoDraws(RngTracker):
    """The model is in evaluation mode, and threads have no generators of their own."""

    def __init__(self) -> None:
        self.switching = None
        self.own = False

    def use(self, own: bool) -> None:
        pass


class _ThreadGroup:
    """The collectives of a `Group`, between threads. Each is complete when it returns."""

    def __init__(self, queues: list[list[SimpleQueue[Any]]], rank: int) -> None:
        """`queues[a][b]` carries messages from rank a to rank b."""
        self._queues = queues
        self.rank = rank
        self.size = len(queues)

    def _exchange(self, tensor: Tensor, tag: str) -> Tensor:
        for queue in self._queues[self.rank]:
            queue.put((tag, tensor.clone()))
        messages = [queues[self.rank].get() for queues in self._queues]
        if any(message is None or message[0] != tag for message in messages):
            raise RankError(f"Not all ranks took part in the transfer of {tag}.")
        return torch.stack([message[1] for message in messages])

    def leave(self) -> None:
        """Keep the other threads from waiting for this one."""
        for queue in self._queues[self.rank]:
            queue.put(None)

    def all_reduce(self, tensor: Tensor, tag: str) -> "_ThreadGroup":
        tensor.copy_(self._exchange(tensor, tag).sum(0))
        return self

    def all_gather(self, out: Tensor, shard: Tensor, tag: str) -> "_ThreadGroup":
        out.copy_(self._exchange(shard, tag).view(out.shape))
        return self

    def reduce_scatter(self, out: Tensor, full: Tensor, tag: str) -> "_ThreadGroup":
        out.copy_(self._exchange(full, tag).sum(0).view(self.size, *out.shape)[self.rank])
        return self

    def wait(self) -> None:
        pass
