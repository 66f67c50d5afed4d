"""Having the reference send each token to the experts that the engine chose.

Rounding decides a near tie between two experts, and a token that goes elsewhere changes every gradient. So the
reference's routers are made to pick the engine's choices, with their own scores. What they would have picked is kept,
and is compared with the engine's choices in place of what they did pick. A choice that is no near tie isn't followed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.audit.capture.activations import by_expert
from gradloom.audit.dump.gradients import Gradients
from gradloom.audit.dump.names import ROUTING, activation_name, is_routing
from gradloom.core import torch_compat
from gradloom.model.experts import MoELayer, find_moe_layers
from gradloom.model.forced_choices import forcing


class Routing(NamedTuple):
    choices: Mapping[str, Tensor]
    """The experts that the engine chose in each layer, for all micro-batches, as a dump has them."""
    near: float
    """Scores are nearly tied if they are within this share of the range of their token's."""


def choices_of(step: Gradients) -> dict[str, Tensor]:
    return {saved.name: saved.read() != 0 for saved in step.saved if is_routing(saved.name) and saved.read}


class RoutingReplay:
    """Makes one model follow a routing for one step."""

    def __init__(self, model: nn.Module, routing: Routing) -> None:
        layers = find_moe_layers(model) if routing.choices else []
        blocks = Counter(layer.block for layer in layers)
        self._routers = [_RouterReplay(layer, routing) for layer in layers if blocks[layer.block] == 1]

    @contextmanager
    def microbatch(self) -> Iterator[None]:
        with ExitStack() as stack:
            for router in self._routers:
                router.calls.clear()
                block = router.layer.block
                # These nest inside the hooks that replay a batch's routed_experts.
                stack.enter_context(block.register_forward_pre_hook(router.before))
                stack.enter_context(block.register_forward_hook(router.after, prepend=True, always_call=True))
            yield

    def with_own_choices(self, step: Gradients) -> Gradients:
        own = {name: torch.cat(parts) for router in self._routers for name, parts in router.own.items()}
        saved = [
            replace(tensor, read=own[tensor.name].float)
            if tensor.name in own and own[tensor.name].shape == tensor.shape
            else tensor
            for tensor in step.saved
        ]
        return replace(step, saved=saved)


class _RouterReplay:
    """While an MoE layer runs, this answers each `topk` among its experts, or among groups of them."""

    def __init__(self, layer: MoELayer, routing: Routing) -> None:
        self.layer = layer
        self._choices = routing.choices
        self._near = routing.near
        self.own: dict[str, list[Tensor]] = defaultdict(list)
        self.calls: list[tuple[str, int]] = []
        """The layer's calls in this micro-batch, each with the index of its first token. Recompute pops them."""
        self._call: tuple[str, int] | None = None
        self._latest: Tensor | None = None
        self._running = ExitStack()

    def before(self, *_: Any) -> None:
        self._call = self._latest = None
        if torch_compat.graph_task_id() != -1:
            self._call = self.calls.pop() if self.calls else None
        elif torch.is_grad_enabled() or torch_compat.in_function_forward():
            name = activation_name(self.layer.name, ROUTING, len(self.calls) + 1)
            self._call = name, sum(map(len, self.own.get(name, ())))
            self.calls.append(self._call)
        self._running.enter_context(forcing(self.layer.block, self._choose))

    def after(self, *_: Any) -> None:
        self._running.close()
        if self._call is not None and self._latest is not None and torch_compat.graph_task_id() == -1:
            self.own[self._call[0]].append(self._latest)

    def _choose(self, scores: Tensor, own: Tensor) -> Tensor | None:
        if self._call is None or self._call[0] not in self._choices:
            return None
        name, start = self._call
        count = self.layer.count
        k = own.shape[-1]
        rows = scores.shape[:-1].numel()
        width = scores.shape[-1]
        chosen = self._choices[name][start : start + rows].to(scores.device)
        if len(chosen) != rows or k == width:
            return None
        if width >= count:
            wanted = torch.nn.functional.pad(chosen, (0, width - count))
        elif scores.ndim == 2 and count % width == 0:  # Some routers first choose among groups of experts.
            wanted = chosen.view(rows, width, -1).any(2)
        else:
            return None
        if (wanted.sum(1) > k).any():
            return None
        own = own.reshape(rows, k)
        index, loses = _following(scores.reshape(rows, width), own, wanted, self._near)
        if width >= count:
            own_choices = by_expert(own, torch.ones_like(own, dtype=torch.bool), count)
            self._latest = torch.where(loses, own_choices, chosen).cpu()
        return index


def _following(scores: Tensor, own: Tensor, wanted: Tensor, near: float) -> tuple[Tensor, Tensor]:
    """The choices to make, best first, and for each token whether those `wanted` score less than its `own`."""
    index = scores.masked_fill(wanted, torch.inf).topk(own.shape[1]).indices
    values, order = scores.gather(1, index).sort(dim=1, descending=True)
    loss = (scores.gather(1, own).sort(dim=1, descending=True).values - values).amax(1, keepdim=True)
    spread = scores.amax(1, keepdim=True) - scores.nan_to_num(neginf=torch.inf).amin(1, keepdim=True)
    return torch.where(loss > near * spread, own, index.gather(1, order)), loss > 0
