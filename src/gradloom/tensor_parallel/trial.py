"""Tries a plan on a small model: threads stand in for ranks, and their gradients must be those of the uncut model."""

import copy
from collections.abc import Callable, Mapping, Sequence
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
from gradloom.modules.patches import Patches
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

Gradients = dict[str, tuple[Tensor, Slicing | None]]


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
            self._run_whole(model.double())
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
        self._expected = {name: _gradient(param) for name, param in model.named_parameters()}
        self._floor = 1e-3 * float(torch.stack([grad.norm() for grad in self._expected.values()]).norm())
        if not 0 < self._floor < torch.inf:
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
        with ThreadPoolExecutor(self._ranks) as pool:
            groups = [_Threads(mail, rank) for rank in range(self._ranks)]
            runs = [pool.submit(self._run_rank, group, styles, sequence_parallel) for group in groups]
        if errors := [error for run in runs if (error := run.exception()) is not None]:
            error = min(errors, key=lambda error: isinstance(error, RankError))
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        found = [run.result() for run in runs]
        wrong = (name for name in self._expected if not self._is_right(name, [each[name] for each in found]))
        return next((f"the gradient of {name} differs" for name in wrong), None)

    def _run_rank(self, group: "_Threads", styles: Mapping[str, Style], sequence_parallel: bool) -> Gradients:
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
            loss.backward()
            return {name: (_gradient(param), slicings.get(param)) for name, param in model.named_parameters()}
        finally:
            group.leave()

    def _is_right(self, name: str, parts: Sequence[tuple[Tensor, Slicing | None]]) -> bool:
        expected = self._expected[name]
        wholes = [gradient for gradient, cut in parts if cut is None]
        if not wholes:
            wholes = [torch.zeros_like(expected)]
            for gradient, cut in parts:
                assert cut is not None
                for strip in cut.strips:
                    mine = torch.atleast_1d(gradient).narrow(cut.dim, strip.local, strip.length)
                    torch.atleast_1d(wholes[0]).narrow(cut.dim, strip.whole, strip.length).add_(mine)
        limit = _TOLERANCE.get(expected.dtype, 0.0) * (float(expected.norm()) + self._floor)
        return all(float((whole - expected).norm()) <= limit for whole in wholes)


def _copy(model: nn.Module) -> nn.Module:
    """It shares the weights' memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()})


def _gradient(param: nn.Parameter) -> Tensor:
    return torch.zeros_like(param) if param.grad is None else param.grad


def _schedule(link: Link, name: str, like: Sequence[Layer], sums: bool) -> OverlapSchedule:
    return OverlapSchedule(name=name, switches=NO_OVERLAP, fast=FastPaths(), link=link, sums=sums)


def _entry(installation: Installation, forward: Forward) -> Callable[..., Any]:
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
