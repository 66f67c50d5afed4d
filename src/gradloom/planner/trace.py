"""Runs the model's own forward on the meta device, for one sample, and notes what backward would keep.

Only the first block, and the next of each kind, really run. Each tensor is noted with the layers that it comes from,
so one trace serves every layout: `Trace.kept` works out what tensor parallelism, recompute and compile leave of it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from gradloom.attention.documents import ScoreOptions
from gradloom.core import torch_compat
from gradloom.core.overrides import overridden
from gradloom.core.trees import tensors_in
from gradloom.expert_parallel.local import activation
from gradloom.grads.stacks import adapt_stacks
from gradloom.loss.batch import Tokens
from gradloom.loss.masks import attending
from gradloom.model.experts import MoELayer, find_expert_stacks, projections, route_tokens
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_norm, is_weight_layer
from gradloom.model.patches import Patches, ours
from gradloom.model.token_parts import token_parts

_GEMMS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution")


@dataclass(eq=False)
class TracedMemory:
    """The memory of one tensor and its views."""

    nbytes: int
    block: str | None
    """Where it was made."""
    after: frozenset[str] = frozenset()
    """The nearest linear layers from which it was computed."""
    roots: tuple["TracedMemory", ...] = ()
    """What cheap operations alone compute it from. Empty if it must itself be kept."""
    costly: bool = False
    """A GEMM or attention made it."""


class Heads(NamedTuple):
    """The numbers of query and key heads of one attention, and the sizes of its key and value heads."""

    queries: int
    keys: int
    width: int
    value_width: int


class GemmShape(NamedTuple):
    """One sample's GEMM in forward. `groups` matrices, such as experts, share its rows."""

    rows: float
    inputs: float
    outputs: float
    groups: int = 1

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.inputs * self.outputs


@dataclass
class Section:
    """What one block does, standing for `count` like it. Everything outside the blocks is one more section."""

    count: int = 1
    inputs: list[TracedMemory] = field(default_factory=list)
    saved: dict[TracedMemory, None] = field(default_factory=dict)
    saved_with_tiles: dict[TracedMemory, None] = field(default_factory=dict)
    """What is saved outside of the parts that can run in tiles, and those parts' inputs."""
    operands: dict[TracedMemory, set[str | None]] = field(default_factory=dict)
    """What its GEMMs and attention read, and the layers that do."""
    results: list[TracedMemory] = field(default_factory=list)
    """What they write."""
    gemms: list[tuple[str | None, GemmShape]] = field(default_factory=list)
    """In forward's order, each with its layer."""
    attention_flops: float = 0.0
    attentions: list[Heads] = field(default_factory=list)


@dataclass(frozen=True)
class TpShares:
    """The share of each column layer's output that a tensor-parallel rank holds, and its share of a block's tokens."""

    columns: Mapping[str, float]
    sequence: float = 1.0

    def bytes_of(self, value: TracedMemory, in_block: bool) -> float:
        shares = [self.columns[name] for name in value.after if name in self.columns]
        return value.nbytes * (max(shares) if shares else self.sequence if in_block else 1.0)


@dataclass(frozen=True)
class KeptBytes:
    """Bytes for each sample of a micro-batch."""

    forward: float
    """Kept from forward until backward."""
    rebuilt: float
    """What recomputing one block adds."""
    largest: float
    """The largest tensor in a block, as a measure of backward's temporaries."""
    inputs: float
    """The blocks' inputs."""
    in_tiles: float = 0.0
    """What tiles take out of `rebuilt`, and hold for one tile at a time."""


class Trace:
    def __init__(self, model: nn.Module, seq_len: int, document_len: int | None = None) -> None:
        """`document_len` changes only the count of attention's FLOPs."""
        self.info = info = ModelInfo.of(model)
        route_tokens(info.moe_layers, Patches())  # For good, since the model is the planner's own.
        adapt_stacks(find_expert_stacks(model), Patches())
        self.seq_len = seq_len
        self.derived: dict[Any, Any] = {}
        """What has been worked out for the model, and serves several layouts."""
        self.top_k = 0
        """How many experts a token has, in an MoE model."""
        with ExitStack() as stack:
            for layer in info.moe_layers:
                hook = ours(partial(self._note_choices, layer))
                stack.enter_context(layer.called.register_forward_pre_hook(hook, with_kwargs=True))
            self.sections = _trace(info, seq_len, document_len)

    def _note_choices(self, layer: MoELayer, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.top_k = max(self.top_k, layer.arguments(args, kwargs)[1].shape[-1])

    def kept(self, shares: TpShares, recompute: str, compiled: bool, keep_no_input: set[str]) -> KeptBytes:
        """Returns what a rank with these `shares` keeps of one sample. Only compiled code can use `keep_no_input`."""
        shared = dict.fromkeys(self.sections[None].saved)
        forward = rebuilt = largest = inputs = 0.0
        for name, section in self.sections.items():
            if name is None:
                continue
            needed = _after_fusion(section, keep_no_input) if compiled else list(section.saved)
            own = [value for value in needed if value.block == name or value in section.inputs]
            shared.update((value, None) for value in needed if value not in own)
            stay = {"none": own, "selective": section.inputs + section.results, "full": section.inputs}[recompute]
            forward += section.count * sum(shares.bytes_of(value, True) for value in stay)
            inputs += section.count * sum(shares.bytes_of(value, True) for value in section.inputs)
            rebuilt = max(rebuilt, sum(shares.bytes_of(value, True) for value in own if value not in stay))
            largest = max([largest, *(shares.bytes_of(value, True) for value in own)])
        return KeptBytes(forward + sum(shares.bytes_of(value, False) for value in shared), rebuilt, largest, inputs)

    def kept_with_tiles(self) -> KeptBytes:
        """Returns the same for blocks that are recomputed, uncompiled and in tiles."""
        plain = self.kept(TpShares({}), "full", compiled=False, keep_no_input=set())
        outside = self.sections[None]
        forward = plain.forward - sum(value.nbytes for value in outside.saved.keys() - outside.saved_with_tiles.keys())
        forward += sum(value.nbytes for value in outside.saved_with_tiles.keys() - outside.saved.keys())
        rebuilt = largest = 0
        for name, section in self.sections.items():
            if name is not None:
                sizes = [value.nbytes for value in section.saved_with_tiles if value.block == name]
                rebuilt = max(rebuilt, sum(sizes))
                largest = max([largest, *sizes])
        return KeptBytes(forward, rebuilt, largest, plain.inputs, plain.rebuilt - rebuilt + 2 * plain.largest)


def _after_fusion(section: Section, keep_no_input: set[str]) -> list[TracedMemory]:
    """A compiled block keeps the operands of its GEMMs, and recomputes other cheap results from their roots."""
    operands = {value for value, layers in section.operands.items() if not layers <= keep_no_input}
    groups = ((value,) if value in operands else value.roots or (value,) for value in section.saved)
    return list(dict.fromkeys(value for group in groups for value in group))


class _TraceRecorder:
    def __init__(self, model: nn.Module, document_len: int | None) -> None:
        self._document_len = document_len
        self.sections: dict[str | None, Section] = {None: Section()}
        self.block: str | None = None
        self.layer: str | None = None
        self.in_token_part = False
        self._weights = {torch_compat.storage_id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._values: dict[int, tuple[TracedMemory, Tensor]] = {}  # Holding the tensor keeps its storage's id in use.

    def pairs(self, length: int, window: float = 0) -> float:
        """Returns the number of pairs of a query and a key that it sees."""
        document = min(self._document_len or length, length)
        reach = min(window or document, document)
        return reach * (document - reach / 2) * length / document

    def values(self, things: Any) -> list[TracedMemory]:
        entries = (self._values.get(torch_compat.storage_id(tensor)) for tensor in tensors_in(things))
        return list(dict.fromkeys(entry[0] for entry in entries if entry))

    def save(self, tensor: Tensor) -> Tensor:
        self.sections[self.block].saved.update(dict.fromkeys(self.values(tensor)))
        if not self.in_token_part:
            self.save_with_tiles(tensor)
        return torch.empty(0)  # No backward will ask for it.

    def save_with_tiles(self, things: Any) -> None:
        self.sections[self.block].saved_with_tiles.update(dict.fromkeys(self.values(things)))

    def note(self, tensor: Tensor, sources: list[TracedMemory], costly: bool = False, fusible: bool = True) -> None:
        key = torch_compat.storage_id(tensor)
        if key in self._values or key in self._weights:
            return
        value = TracedMemory(tensor.untyped_storage().nbytes(), self.block, costly=costly)
        local = [source for source in sources if source.block == self.block]
        by_layer = costly and self.layer is not None
        value.after = frozenset([self.layer or ""]) if by_layer else frozenset().union(*(s.after for s in local))
        if fusible and not costly:
            roots = (root for s in sources for root in ((s.roots if s in local else ()) or (s,)))
            value.roots = tuple(dict.fromkeys(roots))
        if costly:
            self.sections[self.block].results.append(value)
            for source in sources:
                self.sections[self.block].operands.setdefault(source, set()).add(self.layer)
        self._values[key] = value, tensor

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name == "_grouped_mm":  # On the meta device it takes only bf16.
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)
        if name in _GEMMS:
            self.sections[self.block].gemms.append((self.layer, _shape(name, args, result)))
        if attends := name == "document_attention":
            length = args[0].shape[1]
            width = args[0].shape[-1] + args[2].shape[-1]
            pairs = self.pairs(length, ScoreOptions(*args[-1]).window)
            self.sections[self.block].attention_flops += 2 * args[0].shape[2] * pairs * width
            heads = Heads(args[0].shape[2], args[1].shape[2], args[1].shape[3], args[2].shape[3])
            self.sections[self.block].attentions.append(heads)
        if not name.startswith("new_empty"):
            sources = self.values([args, kwargs])
            for tensor in tensors_in(result):
                self.note(tensor, sources, attends or name in _GEMMS, fusible=name != "native_dropout")
        return result


def _shape(name: str, args: Any, result: Tensor) -> GemmShape:
    if name == "convolution":
        return GemmShape(result.numel() / result.shape[1], args[1][0].numel(), result.shape[1])
    groups = len(args[1]) if name == "_grouped_mm" and args[1].ndim == 3 else 1
    return GemmShape(result.shape[:-1].numel(), args[1 if "add" in name else 0].shape[-1], result.shape[-1], groups)


class _TracedAttention(torch.autograd.Function):
    """Keeps what a GPU's fused attention keeps. The meta device would choose the kernel that keeps all scores."""

    @staticmethod
    def forward(ctx: Any, recorder: _TraceRecorder, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        batch, heads, length, _ = query.shape
        out = query.new_empty(batch, length, heads, value.shape[-1])
        log_sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        for tensor in (out, log_sums):
            recorder.note(tensor, recorder.values([query, key, value]), costly=True)
        if mask is not None and mask.dtype == torch.bool:
            mask = mask.to(query.dtype)  # Each call makes its own.
        ctx.save_for_backward(query, key, value, out, log_sums, mask)
        pairs = heads * (recorder.pairs(length) if mask is None else length * key.shape[-2])
        recorder.sections[recorder.block].attention_flops += 2 * pairs * (query.shape[-1] + value.shape[-1])
        recorder.sections[recorder.block].attentions.append(Heads(heads, key.shape[1], key.shape[3], value.shape[3]))
        return out.transpose(1, 2)


class _TracedGroupedGemm(torch.autograd.Function):
    """Keeps only its input, as the engine's does, which gathers the rows again in backward."""

    @staticmethod
    def forward(ctx: Any, recorder: _TraceRecorder, x: Tensor, weight: Tensor, rows: int, transposed: bool) -> Tensor:
        out = x.new_empty(rows, weight.shape[2 if transposed else 1])
        recorder.note(out, recorder.values(x), costly=True)
        shape = GemmShape(rows, weight.shape[1 if transposed else 2], out.shape[1], groups=len(weight))
        recorder.sections[recorder.block].gemms.append((recorder.layer, shape))
        ctx.save_for_backward(x)
        return out


def _experts_forward(recorder: _TraceRecorder, layer: MoELayer, *args: Any, **kwargs: Any) -> Tensor:
    """As `LocalExperts`, whose counts the meta device can't give."""
    experts = layer.experts
    x, index, weights = layer.arguments(args, kwargs)
    up, down = (getattr(experts, name) for name in projections(experts))
    recorder.layer = layer.name
    inner = _TracedGroupedGemm.apply(recorder, x, up, index.numel(), experts.is_transposed)
    active = activation(experts, inner, None, weights.reshape(-1, 1))
    out = _TracedGroupedGemm.apply(recorder, active, down, index.numel(), experts.is_transposed)
    recorder.layer = None
    return out[: len(x)].clone()


class _AsOnGpu(TorchFunctionMode):
    def __init__(self, recorder: _TraceRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            arguments = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            return _TracedAttention.apply(
                self._recorder, arguments["query"], arguments["key"], arguments["value"], arguments.get("attn_mask")
            )
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func in (Tensor.__bool__, Tensor.item) and args[0].is_meta:
            # Models ask such things as "is nothing padded?" and "is this one unbroken sequence?".
            return True if args[0].dtype == torch.bool or func is Tensor.__bool__ else 0
        return func(*args, **kwargs)


def _trace(info: ModelInfo, seq_len: int, document_len: int | None) -> dict[str | None, Section]:
    lm = info.language_model
    recorder = _TraceRecorder(info.model, document_len)
    tokens = Tokens.read({"input_ids": torch.zeros(1, seq_len, dtype=torch.long, device="meta")})
    with ExitStack() as stack:
        stack.enter_context(_watching(info, recorder))
        stack.enter_context(attending(info.model, lm, tokens))
        for mode in (
            torch.enable_grad(),
            saved_tensors_hooks(recorder.save, lambda nothing: nothing),
            _AsOnGpu(recorder),
        ):
            stack.enter_context(mode)
        with torch_compat.dispatch_mode(recorder.run):
            lm.get_decoder()(tokens.input_ids, use_cache=False)
    return recorder.sections


@contextmanager
def _watching(info: ModelInfo, recorder: _TraceRecorder) -> Iterator[None]:
    """Tell the recorder which block and layer is running, and stand in for the blocks like one that has run."""
    seen: dict[Any, tuple[Section, Any]] = {}

    def block_forward(name: str, block: nn.Module, inner: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            shapes = [tuple(tensor.shape) for tensor in (*block.parameters(), *tensors_in([args, kwargs]))]
            kind = (type(block), len(recorder.sections) == 1, *shapes)
            if kind in seen:
                section, result = seen[kind]
                section.count += 1
                return _fresh(result)
            hidden = tensors_in([args, kwargs])[0]
            section = recorder.sections[name] = Section(inputs=recorder.values(hidden))
            recorder.block = name
            with ExitStack() as stack:
                watch_layers(stack, name, block)
                seen[kind] = section, (result := inner(*args, **kwargs))
            recorder.block = None
            return result

        return forward

    def layer_forward(name: str, inner: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            recorder.layer = name
            result = inner(*args, **kwargs)
            recorder.layer = None
            return result

        return forward

    def part_forward(inner: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            recorder.save_with_tiles([args, kwargs])
            with overridden(recorder, "in_token_part", True):
                return inner(*args, **kwargs)

        return forward

    def watch_layers(stack: ExitStack, prefix: str, parent: nn.Module) -> None:
        parts = token_parts(parent, info.moe_layers, experts_are_local=True)
        modules = dict(parent.named_modules(prefix=prefix))
        for name, module in modules.items():
            if is_weight_layer(module):
                stack.enter_context(overridden(module, "forward", layer_forward(name, module.forward)))
        for layer in info.moe_layers:
            if layer.name in modules and layer.unknown_forward() is None:
                stack.enter_context(overridden(layer.called, "forward", partial(_experts_forward, recorder, layer)))
        for part in parts:
            stack.enter_context(overridden(part.module, "forward", part_forward(part.module.forward)))

    with ExitStack() as stack:
        watch_layers(stack, "", nn.ModuleList(filter(is_norm, info.language_model.get_decoder().children())))
        in_blocks = {module for block in info.blocks.values() for module in block.modules()}
        for name, module in info.model.named_modules():
            if name in info.blocks:
                stack.enter_context(overridden(module, "forward", ours(block_forward(name, module, module.forward))))
            elif module not in in_blocks and is_weight_layer(module):
                stack.enter_context(overridden(module, "forward", layer_forward(name, module.forward)))
        yield


def _fresh(result: Any) -> Any:
    """A skipped block's result, in memory of its own."""
    if isinstance(result, Tensor):
        return result.clone()
    return type(result)(map(_fresh, result)) if type(result) in (tuple, list) else result
