"""In what order a model uses its parts.

Both answers here come from watching a copy of the model run. Both are only guesses at what the model itself will do:
a wrong one ends in an error or costs overlap, and never gives another result.

- A pipeline must know which modules run before the blocks, among them and after them. A forward of the probe model
  shows that. For a model that has no probe model, and for what that forward doesn't use, the source is read instead.
- Expert parallelism must know when an MoE layer runs its shared experts. A meta-device copy of the layer shows it.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.core.trees import tensors_in
from gradloom.model.blocks import has_state, repeated_blocks, with_neighbours
from gradloom.model.copies import meta_copy
from gradloom.model.experts import MoELayer
from gradloom.model.families import DECODERS, family_class
from gradloom.model.layers import find_decoder, is_callable, is_pretrained, language_model
from gradloom.model.names import ancestors, join, within
from gradloom.model.patches import foreign_forward
from gradloom.model.probe_model import build_probe_model, probe_key
from gradloom.model.sandbox import in_sandbox

AFTER_BLOCKS = "gradloom_after_blocks"
"""Marks a module that a loss runs after the blocks, with the embeddings and the head, as it does MTP's depths."""

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
_Position = tuple[int, int]
"""A line and a column in the source."""


class Side(Enum):
    BEFORE = auto()
    AMONG = auto()
    AFTER = auto()


class BesideBlocks(NamedTuple):
    """A module with state, or a single parameter, that is outside of all blocks."""

    name: str
    holder: nn.Module | nn.Parameter
    sides: set[Side]


def beside_blocks(model: nn.Module, blocks: Collection[str]) -> list[BesideBlocks]:
    """Return all that holds state outside of these blocks, and where it is used."""
    lm = language_model(model)
    traced = _traced_uses(lm)
    names_in_lm = {module: name for name, module in lm.named_modules()}
    declared = _declared_sides(model, lm)
    block_modules = set(map(model.get_submodule, blocks))
    leading = {name for block in blocks for name in ancestors(block)}
    result = []
    for prefix in sorted({"", *leading.difference(blocks)}):
        parent = model.get_submodule(prefix)
        children = dict(parent.named_children())
        inner = {name for name in children if join(prefix, name) in leading}
        sides = _sides_in_source(parent, inner)
        if parent in names_in_lm and not foreign_forward(parent):
            sides |= _sides_in_trace(traced.get((names_in_lm[parent], type(parent)), []), inner)
        for name, param in parent.named_parameters(recurse=False):
            result.append(BesideBlocks(join(prefix, name), param, sides.get(name, {Side.BEFORE, Side.AFTER})))
        for name, child in children.items():
            if name not in inner and child not in block_modules and has_state(child):
                known = sides.get(name, set()).union(*(declared.get(module, ()) for module in child.modules()))
                result.append(BesideBlocks(join(prefix, name), child, known or _guess_sides(child)))
    return result


def _declared_sides(model: nn.Module, lm: Any) -> dict[nn.Module, set[Side]]:
    declared = {module: {Side.AFTER} for module in model.modules() if getattr(module, AFTER_BLOCKS, False)}
    if find_decoder(lm) is not None:
        declared[lm.get_input_embeddings()] = {Side.BEFORE, Side.AFTER} if declared else {Side.BEFORE}
        declared[lm.get_output_embeddings()] = {Side.AFTER}
    return declared


def _guess_sides(module: nn.Module) -> set[Side]:
    """An embedding or a tower reads the input. Anything else goes to both ends."""
    reads_input = any(isinstance(inner, nn.Embedding) for inner in module.modules()) or repeated_blocks(module)
    return {Side.BEFORE} if reads_input else {Side.BEFORE, Side.AFTER}


def _side(position: Any, start: Any, end: Any) -> Side:
    if position < start:
        return Side.BEFORE
    return Side.AFTER if position > end else Side.AMONG


# Watching a copy run


@dataclass
class _Use:
    """A call of a module, or an operation on a parameter."""

    name: str
    caller: str
    """The innermost module that was running."""
    is_call: bool = False
    args: tuple[Any, ...] = ()
    result: Any = None


class _Tracer(TorchFunctionMode):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.uses: list[_Use] = []
        self._root = root
        self._running = [_Use("", "")]
        self._parameter_names = defaultdict(list)
        for name, param in root.named_parameters(remove_duplicate=False):
            self._parameter_names[id(param)].append(name)

    def trace(self, run: Callable[[], object]) -> list[_Use]:
        with ExitStack() as hooks:
            for name, module in list(self._root.named_modules())[1:]:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                hooks.enter_context(module.register_forward_hook(self._after, always_call=True))
            with torch.no_grad(), self:
                run()
        return self.uses

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._running.append(_Use(name, self._running[-1].name, True, args))
        self.uses.append(self._running[-1])

    def _after(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        self._running.pop().result = result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):  # It read more than metadata.
            caller = self._running[-1].name
            names = (name for x in tensors_in((args, kwargs)) for name in self._parameter_names.get(id(x), ()))
            self.uses += (_Use(name, caller) for name in names if within(name, caller))  # A tied one has other names.
        return result


class _ChildUse(NamedTuple):
    """A use of a module's child or parameter, or of anything inside that child."""

    name: str
    is_call: bool
    is_direct: bool
    """Whether it came from the code of that module or of one around it, and not from inside a child."""


def _traced_uses(lm: Any) -> dict[tuple[str, type], list[_ChildUse]]:
    """For each module of the probe model, by its name and class: the uses of its children and parameters, in order."""

    def probe() -> dict[tuple[str, type], list[_ChildUse]]:
        try:
            small = build_probe_model(lm, "eager")
            tokens = torch.randint(3, 32, (2, 8))
            labels = {"labels": tokens} if "labels" in inspect.signature(small.forward).parameters else {}
            uses = _Tracer(small).trace(lambda: small(input_ids=tokens, use_cache=False, **labels))
        except Exception:  # A probe model can fail to build or to run in any way.
            return {}
        classes = {name: type(module) for name, module in small.named_modules()}
        by_parent = defaultdict(list)
        for use in uses:
            for name in ancestors(use.name)[:-1]:
                parent, _, child = name.rpartition(".")
                by_parent[parent, classes[parent]].append(_ChildUse(child, use.is_call, within(parent, use.caller)))
        return dict(by_parent)

    return in_sandbox(probe, ("call order", probe_key(lm))) if is_pretrained(lm) else {}


def _sides_in_trace(uses: Sequence[_ChildUse], inner: Collection[str]) -> dict[str, set[Side]]:
    """`inner` are the children that are blocks, or lead to some."""
    among = [index for index, use in enumerate(uses) if use.name in inner and use.is_call]
    sides = defaultdict(set)
    for index, use in enumerate(uses):
        if among and use.is_direct:
            sides[use.name].add(_side(index, among[0], among[-1]))
    return sides


def feeding_later_blocks(decoder: Any) -> frozenset[nn.Module]:
    """Return the decoder's children whose results reach a later block without passing through the first, as Gemma 4's
    per-layer embeddings do."""

    def probe() -> frozenset[str]:
        try:
            return _feeding_later_blocks(build_probe_model(decoder, "eager"))
        except Exception:  # A probe model can fail to build or to run in any way.
            return frozenset()

    if decoder is None or family_class(decoder) in DECODERS:
        return frozenset()
    names = in_sandbox(probe, ("feeding later blocks", probe_key(decoder)))
    return frozenset(child for name, child in decoder.named_children() if name in names)


def _feeding_later_blocks(small: nn.Module) -> frozenset[str]:
    """Walk autograd's graph back from the blocks' arguments, as far as the first module's result."""
    blocks = with_neighbours(small, set(repeated_blocks(small).values()))
    children = {name: child for name, child in small.named_children() if has_state(child) and is_callable(child)}
    made_by: dict[Any, str] = {}
    arguments: list[list[Any]] = []

    def after(name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        # What a block leaves in its arguments is its result too.
        results = tensors_in([result, args, kwargs] if name in blocks else result)
        given = arguments[-1] if name in blocks else ()
        made_by.update({x.grad_fn: name for x in results if x.grad_fn not in given})

    for block in blocks.values():
        block.register_forward_pre_hook(
            lambda _, *call: arguments.append([x.grad_fn for x in tensors_in(call)]), with_kwargs=True
        )
    for name, module in (blocks | children).items():
        module.register_forward_hook(partial(after, name), with_kwargs=True)
    small(input_ids=torch.randint(3, 32, (2, 8)), use_cache=False)
    nodes = list({node for later in arguments[1:] for node in later} - {None})
    seen = {*nodes, None}
    for node in nodes:
        sources = () if node in made_by else {source for source, _ in node.next_functions} - seen
        nodes += sources
        seen.update(sources)
    return frozenset(made_by[node] for node in nodes if made_by.get(node) in children)


class SharedLast(NamedTuple):
    """The layer runs its shared experts after the routed ones."""

    source: Literal["block", "experts"]
    """The shared experts get the same tensor as this module."""


class SharedFirst(NamedTuple):
    """The layer runs its shared experts, its router and its routed experts in that order, all on one tensor."""

    index_at: int
    weights_at: int
    """These are the positions of the experts' last two arguments in the router's result."""


def shared_experts_order(layer: MoELayer) -> SharedFirst | SharedLast | None:
    """Return when a layer runs its shared experts, or None if that isn't plain. Call it before the model is patched."""
    if layer.shared is None or layer.router is None or any(map(foreign_forward, layer.block.modules())):
        return None
    if layer.is_dense:
        return SharedLast("experts")
    names: dict[Any, str] = {module: name for name, module in layer.block.named_modules()}
    roles = {names[layer.shared]: "shared", names[layer.router]: "router", names[layer.called]: "experts"}

    def probe() -> tuple[Tensor, list[_Use]]:
        block = meta_copy(layer.block, hooks=False).float()
        for module in (layer.shared, layer.called):  # The meta device can't tell which experts are chosen.
            block.get_submodule(names[module]).forward = lambda hidden, *_: torch.empty_like(hidden)
        x = torch.empty(2, 3, layer.width, device="meta")
        return x, [use for use in _Tracer(block).trace(partial(block.forward, x)) if use.name in roles]

    try:
        x, uses = in_sandbox(probe)
    except Exception:  # Whatever it can't do here, its shared experts then run where the model calls them.
        return None
    calls = {roles[use.name]: use for use in uses}
    if len(uses) != 3 or len(calls) != 3 or len(calls["shared"].args) != 1 or len(calls["experts"].args) != 3:
        return None
    (shared_input,) = calls["shared"].args
    hidden, index, weights = calls["experts"].args
    if uses[-1] is calls["shared"]:
        if shared_input is x:
            return SharedLast("block")
        return SharedLast("experts") if shared_input is hidden else None
    router = calls["router"]
    same_input = shared_input is hidden and len(router.args) == 1 and router.args[0] is hidden
    if uses[0] is not calls["shared"] or not same_input or not isinstance(router.result, tuple):
        return None
    positions = [at for choice in (index, weights) for at, value in enumerate(router.result) if value is choice]
    return SharedFirst(*positions) if len(positions) == 2 else None


# Reading the code


def calls_loss_function(lm: nn.Module) -> bool:
    """Return whether the model's forward may hand its logits and unshifted labels to transformers' `loss_function`.

    This reads the code, since a traced forward can't show a branch that it doesn't take. A wrong "no" would drop the
    terms that the model adds to its loss.
    """
    if not isinstance(getattr(type(lm), "loss_function", None), property):
        return False
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in type(lm).__mro__ if "forward" in vars(cls)]
    return "labels" in inspect.signature(forwards[0]).parameters and any(
        "loss_function" in forward.__code__.co_names for forward in forwards if inspect.isfunction(forward)
    )


def _sides_in_source(module: nn.Module, inner: Collection[str]) -> dict[str, set[Side]]:
    """`inner` are the children that are blocks, or lead to some. All of a loop around one counts as among them."""
    kind: type = type(module)
    if type(module).forward is nn.Sequential.forward:
        names = [name for name, _ in module.named_children()]
        first = next(index for index, name in enumerate(names) if name in inner)
        return {name: {Side.BEFORE if index < first else Side.AFTER} for index, name in enumerate(names)}
    uses, loops = _uses_in_source(kind, "forward")
    of_blocks = [position for name in inner for position in uses.get(name, ())]
    last_uses = [max(uses[name]) for name in inner if name in uses]
    if not last_uses:
        return {}
    around = [(start, end) for start, end in loops if any(start <= position <= end for position in of_blocks)]
    start, end = max(around, key=lambda loop: loop[1]) if around else (min(last_uses), max(last_uses))
    start = min(start, *last_uses)
    return {name: {_side(position, start, end) for position in positions} for name, positions in uses.items()}


@cache
def _uses_in_source(kind: type, method: str) -> tuple[dict[str, list[_Position]], list[tuple[_Position, _Position]]]:
    """Return where a method, or a method that it calls, uses each attribute, and where its loops start and end."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(getattr(kind, method)))))
    except (OSError, TypeError, SyntaxError):
        return {}, []
    uses = defaultdict(list)
    for name, position in _attributes_of_self(tree, None):
        is_helper = method == "forward" != name and inspect.isfunction(inspect.getattr_static(kind, name, None))
        for used in _uses_in_source(kind, name)[0] if is_helper else [name]:
            uses[used].append(position)
    loops = [((node.lineno, node.col_offset), _end(node)) for node in ast.walk(tree) if isinstance(node, _LOOPS)]
    return dict(uses), loops


def _attributes_of_self(node: ast.AST, call_end: _Position | None) -> Iterator[tuple[str, _Position]]:
    """A module acts where its call ends, which is after its arguments."""
    if isinstance(node, ast.Attribute) and node.attr in ("dtype", "device", "shape"):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        yield node.attr, call_end or _end(node)
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.Call):
            yield from _attributes_of_self(child, _end(node) if child is node.func else None)
        else:
            yield from _attributes_of_self(child, call_end)


def _end(node: ast.stmt | ast.expr) -> _Position:
    return node.end_lineno or 0, node.end_col_offset or 0
