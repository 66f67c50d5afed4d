"""Tries a plan on a small model: threads stand in for ranks, and their gradients must be those of the uncut model."""

import copy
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

from gradloom.attention.miniature import VOCABULARY
from gradloom.comm.group import Group
from gradloom.core.errors import RankError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import Slicing
from gradloom.core.trees import tensors_in
from gradloom.model.patches import Patches
from gradloom.tensor_parallel import cuts
from gradloom.tensor_parallel.dropout import RngTracker
from gradloom.tensor_parallel.graph_check import GraphCheck
from gradloom.tensor_parallel.install import Forward, Installation
from gradloom.tensor_parallel.layers import Context
from gradloom.tensor_parallel.links import Link
from gradloom.tensor_parallel.resolved import build_plan
from gradloom.tensor_parallel.schedules import NO_OVERLAP, OverlapSchedule
from gradloom.tensor_parallel.structure import Layer
from gradloom.tensor_parallel.styles import Style

# An odd number of tokens, so that the last rank's are padded, and no size that a model is likely to have.
_ROWS, _LENGTH = 3, 7
# Even in fp64, models compute their norms and softmaxes in fp32.
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 2e-3}
_MOST_IN_FP64 = 30_000_000


class Trial:
    """Raises whatever the model does if it can't run."""

    def __init__(self, model: Any, ranks: int, spread_experts: bool) -> None:
        self._ranks, self._spread = ranks, spread_experts
        vocabulary = min(VOCABULARY, getattr(model.get_input_embeddings(), "num_embeddings", VOCABULARY))
        self._ids = torch.randint(1, max(vocabulary - 1, 2), (_ROWS, _LENGTH))
        self._mask = (torch.arange(_LENGTH) < _LENGTH - torch.arange(_ROWS)[:, None]).long()
        self.called: set[str] = set()
        """The modules that ran. Nothing is known of the others."""
        try:
            small = sum(param.numel() for param in model.parameters()) <= _MOST_IN_FP64
            self._run_whole(model.double() if small else model)
        except RuntimeError:
            self._run_whole(model.float())

    def _run_whole(self, model: nn.Module) -> None:
        self._model, model = model, _copy(model)  # A model may keep state from one call to the next.
        before = list(model.modules())
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._note, name)))
            loss = self._loss(model)
        if before != list(model.modules()):
            raise ValueError("it replaces its own modules as it runs")
        loss.backward()
        self._expected = {name: _gradient(param) for name, param in model.named_parameters() if param.requires_grad}
        if not 0 < _norm(self._expected) < torch.inf:
            raise ValueError("its gradient is zero, or not finite")

    def _note(self, name: str, *_: Any) -> None:
        self.called.add(name)

    def _loss(self, model: Any) -> Tensor:
        """One that depends on all that the model returns, such as its routers' logits."""
        more = {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
        result = model(input_ids=self._ids, attention_mask=self._mask, use_cache=False, **more)
        generator = torch.Generator().manual_seed(0)
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        return torch.stack([(x.double() * torch.randn(x.shape, generator=generator)).sum() for x in outputs]).sum()

    def failure(self, styles: Mapping[str, Style], sequence_parallel: bool) -> str | None:
        """Why this plan is wrong. None if it is right."""
        mail: list[list[SimpleQueue[Any]]] = [[SimpleQueue() for _ in range(self._ranks)] for _ in range(self._ranks)]
        comparison = _Comparison(self._expected)
        with ThreadPoolExecutor(self._ranks) as pool:
            groups = [_Threads(mail, rank) for rank in range(self._ranks)]
            runs = [pool.submit(self._run_rank, group, styles, sequence_parallel, comparison) for group in groups]
        if errors := [error for run in runs if (error := run.exception()) is not None]:
            error = min(errors, key=lambda error: isinstance(error, RankError))
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return next((f"the gradient of {name} differs" for name in comparison.wrong()), None)

    def _run_rank(
        self, group: "_Threads", styles: Mapping[str, Style], sequence_parallel: bool, comparison: "_Comparison"
    ) -> None:
        try:
            model = _copy(self._model)
            plan = build_plan(
                model, styles, group.size, group.rank, sequence_parallel=sequence_parallel, spread_experts=self._spread
            )
            if any(plan.styles[name] is not style for name, style in styles.items() if style is Style.MIXTURE):
                raise ValueError("its experts can't be cut")
            context = Context(_NoDraws(), sharded_weights=False)
            check = GraphCheck(model, plan, context)
            installation = Installation(plan, context, partial(_schedule, Link(cast(Group, group))), Patches())
            installation.install(model, partial(_entry, installation))
            spread = [param for experts in plan.experts if experts.spread for param in experts.module.parameters()]
            slicings = plan.slicings | {param: cuts.partial(param.shape, group.size) for param in spread}
            for param, cut in slicings.items():
                param.data = cuts.local_part(param.data, cut)
            loss = self._loss(model)
            check.run(loss, ())
            waiting = {name: param for name, param in model.named_parameters() if param.requires_grad}

            def hand_in(name: str, param: Tensor) -> None:
                comparison.add(name, _gradient(param), slicings.get(waiting.pop(name)))
                param.grad = None  # Or there would be a copy of each whole one for each rank.

            for name, param in waiting.items():
                param.register_post_accumulate_grad_hook(partial(hand_in, name))
            loss.backward()
            for name, param in list(waiting.items()):
                hand_in(name, param)
        finally:
            group.leave()


class _Comparison:
    def __init__(self, expected: dict[str, Tensor]) -> None:
        self._expected, self._floor, self._lock = expected, 1e-3 * _norm(expected), threading.Lock()
        self._sums: dict[str, Tensor] = {}
        self._wrong: list[str] = []

    def add(self, name: str, gradient: Tensor, cut: Slicing | None) -> None:
        """One rank's. Without a `cut` it must be the whole gradient."""
        with self._lock:
            if cut is None:
                self._wrong += [] if self._is_right(name, gradient) else [name]
                return
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(self._expected[name])
            for strip in cut.strips:
                mine = torch.atleast_1d(gradient).narrow(cut.dim, strip.local, strip.length)
                torch.atleast_1d(self._sums[name]).narrow(cut.dim, strip.whole, strip.length).add_(mine)

    def wrong(self) -> list[str]:
        return self._wrong + [name for name, total in self._sums.items() if not self._is_right(name, total)]

    def _is_right(self, name: str, gradient: Tensor) -> bool:
        expected = self._expected[name]
        return float((gradient - expected).norm()) <= _TOLERANCE[expected.dtype] * (
            float(expected.norm()) + self._floor
        )


def _norm(gradients: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))


def _copy(model: nn.Module) -> nn.Module:
    """It shares the weights' memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()})


def _gradient(param: Tensor) -> Tensor:
    return torch.zeros_like(param) if param.grad is None else param.grad


def _schedule(link: Link, name: str, like: Sequence[Layer], sums: bool) -> OverlapSchedule:
    return OverlapSchedule(name=name, switches=NO_OVERLAP, fast=FastPaths(), link=link, sums=sums)


def _entry(installation: Installation, module: nn.Module) -> Forward:
    forward = module.forward

    def entered(*args: Any, **kwargs: Any) -> Any:
        with installation.stacks.running():
            return installation.stacks.finish(forward(*args, **kwargs))

    return entered


class _NoDraws(RngTracker):
    """The model is in evaluation mode, and threads have no generators of their own."""

    def __init__(self) -> None:
        self.switching, self.own = None, False

    def use(self, own: bool) -> None:
        pass


class _Threads:
    """The collectives that the layers need of a `Group`. Each is over when it returns."""

    def __init__(self, mail: list[list[SimpleQueue[Any]]], rank: int) -> None:
        self._mail, self.rank, self.size = mail, rank, len(mail)

    def _everyones(self, tensor: Tensor, tag: str) -> Tensor:
        for box in self._mail[self.rank]:
            box.put((tag, tensor.clone()))
        letters = [boxes[self.rank].get() for boxes in self._mail]
        if any(letter is None or letter[0] != tag for letter in letters):
            raise RankError(f"Not all ranks took part in the transfer of {tag}.")
        return torch.stack([letter[1] for letter in letters])

    def leave(self) -> None:
        """So that no other thread waits for this one."""
        for box in self._mail[self.rank]:
            box.put(None)

    def all_reduce(self, tensor: Tensor, tag: str) -> "_Threads":
        tensor.copy_(self._everyones(tensor, tag).sum(0))
        return self

    def all_gather(self, out: Tensor, part: Tensor, tag: str) -> "_Threads":
        out.copy_(self._everyones(part, tag).view(out.shape))
        return self

    def reduce_scatter(self, out: Tensor, whole: Tensor, tag: str) -> "_Threads":
        out.copy_(self._everyones(whole, tag).sum(0).view(self.size, *out.shape)[self.rank])
        return self

    def wait(self) -> None:
        pass
