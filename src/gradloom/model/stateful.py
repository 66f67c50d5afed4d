"""Finding the layers of a probe model that mix tokens outside of attention.

The model runs once on tokens in order, and once on the same tokens shuffled, with only attention and the known
recurrences told of their true order. A layer that gets the same inputs in both runs, and gives other outputs, mixes
tokens by itself. The innermost such layer is set to run on each document, and the search goes on until none is left.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.function import Route
from gradloom.core import torch_compat
from gradloom.core.trees import tensors_in
from gradloom.model.blocks import repeated_blocks, with_neighbours
from gradloom.model.experts import find_routers
from gradloom.model.families import has_temperature
from gradloom.model.recurrences import has_sparse_attention, homes_of
from gradloom.model.sequences import SequenceLayers


class Shuffled(Route):
    """The route for tokens that come in this `order`. It counts its uses."""

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.order = order
        self.attentions = 0
        self.recurrences = 0

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, options: ScoreOptions
    ) -> Tensor:
        self.attentions += 1
        with torch_compat.no_function_modes():
            q, k, v = map(self.all_tokens, (q, k, v))
            return self.own_tokens(super().attend(q, k, v, sinks, documents, options))

    def all_tokens(self, shard: Tensor) -> Tensor:
        return shard[:, self.order.argsort()]

    def own_tokens(self, full: Tensor) -> Tensor:
        return full[:, self.order]

    def to_heads(self, tensors: list[Tensor]) -> list[Tensor]:
        self.recurrences += 1
        return [self.all_tokens(x) for x in tensors]

    def to_tokens(self, tensors: list[Tensor]) -> list[Tensor]:
        return [self.own_tokens(x) for x in tensors]


@dataclass
class _FirstCall:
    """A module's first call. Of its tensors, only those that have a value for each token are kept."""

    inputs: list[Tensor]
    attentions: int
    recurrences: int
    """These two count the uses of the route during the call."""
    outputs: list[Tensor] = field(default_factory=list)


@contextmanager
def _recording(model: nn.Module, shape: tuple[int, ...], route: Shuffled) -> Iterator[dict[nn.Module, _FirstCall]]:
    """Yield the modules' calls in the order in which they end, so that a module comes after those inside it."""
    begun: dict[nn.Module, _FirstCall] = {}
    ended: dict[nn.Module, _FirstCall] = {}

    def by_token(value: Any) -> list[Tensor]:
        return [x.clone() for x in tensors_in(value) if x.shape[:2] == shape and (x.ndim > 2 or x.dtype.itemsize > 1)]

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        begun.setdefault(module, _FirstCall(by_token((args, kwargs))[:1], -route.attentions, -route.recurrences))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if module not in ended:
            call = ended[module] = begun[module]
            call.attentions += route.attentions
            call.recurrences += route.recurrences
            call.outputs = by_token(output)

    with ExitStack() as hooks:
        for module in list(model.modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield ended


def find_sequence_layers(
    model: nn.Module,
    shape: tuple[int, ...],
    route: Shuffled,
    in_order: Callable[[], Tensor],
    shuffled: Callable[[SequenceLayers], Tensor],
    same: Callable[[Tensor, Tensor], bool],
) -> SequenceLayers | str:
    """Return the layers with which the shuffled run gives the right result, or else the first module that is wrong."""
    with _recording(model, shape, route) as expected:
        result = in_order()
    classes = frozenset(map(type, model.modules()))
    homes = homes_of(classes)
    layers = SequenceLayers(
        homes=homes,
        # Until the first run has shown which they are, any class stands for the layers with known recurrences.
        recurrent=classes if homes else frozenset(),
        indexers=_indexers(expected) if has_sparse_attention(homes) else frozenset(),
        scaled_by_index=frozenset(type(module) for module in model.modules() if has_temperature(module)),
    )
    names = {module: name for name, module in model.named_modules()}
    blocks = with_neighbours(model, set(repeated_blocks(model).values())).values()
    inside_blocks = {module for block in blocks for module in block.modules() if module is not block}
    agree = partial(_agree, route, same)
    while True:
        with _recording(model, shape, route) as actual:
            is_right = agree([shuffled(layers)], [result])
        recurrent = _innermost([module for module, call in actual.items() if call.recurrences])
        calls = ((module, call, expected[module]) for module, call in actual.items() if module in expected)
        mixers = (
            module
            for module, call, own in calls
            if call.inputs and agree(call.inputs, own.inputs) and not agree(call.outputs[:1], own.outputs[:1])
            if call.outputs and own.outputs and type(module) not in layers.indexers
        )
        mixer = next(mixers, None)
        # A layer that runs once for each document can't hold attention, or a router that counts tokens.
        can_split = mixer in inside_blocks and not actual[mixer].attentions and not find_routers(mixer)
        if can_split and type(mixer) not in layers.per_document:
            layers = replace(layers, per_document=layers.per_document | {type(mixer)})
        elif is_right:
            return replace(layers, recurrent=recurrent)
        else:
            return "" if mixer is None else f"{names[mixer]} (a {type(mixer).__name__})"


def _agree(route: Shuffled, same: Callable[[Tensor, Tensor], bool], ours: list[Tensor], own: list[Tensor]) -> bool:
    pairs = [(a, route.own_tokens(b)) for a, b in zip(ours, own, strict=False) if a.shape == b.shape]
    return len(pairs) == len(own) and all(same(a, b) if a.is_floating_point() else a.equal(b) for a, b in pairs)


def _indexers(calls: dict[nn.Module, _FirstCall]) -> frozenset[type]:
    """An indexer returns a list of integers for each token, and nothing else."""
    modules = [module for module, call in calls.items() if len(call.outputs) == 1 and call.outputs[0].ndim == 3]
    return _innermost([module for module in modules if not calls[module].outputs[0].is_floating_point()])


def _innermost(modules: list[nn.Module]) -> frozenset[type]:
    outer = {module for module in modules if not set(modules).isdisjoint(list(module.modules())[1:])}
    return frozenset(type(module) for module in modules if module not in outer)
