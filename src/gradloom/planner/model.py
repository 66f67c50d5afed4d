"""What one rank of a data stream holds of a model, computes, and sends to its peers."""

import math
from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

import torch
from torch import nn

from gradloom.context_parallel import chunks, route
from gradloom.core.config import Layout
from gradloom.expert_parallel import apply as experts
from gradloom.fp8 import choice
from gradloom.hf.loading import ModelSource, empty_model
from gradloom.hf.lora import add_lora
from gradloom.kernels import cross_entropy
from gradloom.loss.chunks import ChunkedHead
from gradloom.model.dtypes import compute_dtypes
from gradloom.model.experts import MoELayer, find_moe_layers
from gradloom.model.formulas import is_swiglu
from gradloom.model.layers import is_weight_layer, language_model, output_head
from gradloom.model.names import within
from gradloom.pipeline.stages import PipelinePlan
from gradloom.planner.config import PlanConfig
from gradloom.planner.state import Traffic, Use, Uses, sent
from gradloom.planner.tp_traffic import block_traffic
from gradloom.planner.trace import Cuts, Heads, Kept, Trace
from gradloom.sharding.owners import describe
from gradloom.sharding.placement import Param
from gradloom.tensor_parallel.plan import resolve
from gradloom.tensor_parallel.styles import COLUMNS, EMBEDDINGS, Style
from gradloom.train.build import DTYPES


def meta_model(source: ModelSource, config: PlanConfig) -> nn.Module:
    """The model as the engine would compute with it, without memory."""
    model = empty_model(source)
    if config.lora_rank:
        model = add_lora(
            model, base=source.name, rank=config.lora_rank, alpha=1.0, dropout=0.0, targets=config.lora_targets
        )
    for param, dtype in compute_dtypes(model, DTYPES[config.dtype]).items():
        param.data = torch.empty_like(param, dtype=dtype)
    return model


def fp8_layers(model: nn.Module, config: PlanConfig) -> list[choice.LayerSet]:
    dtypes = {param: param.dtype for param in model.parameters()}
    return [] if config.fp8 == "none" else choice.choose(model, dtypes, DTYPES[config.dtype], (), ())


def keeping_no_input(model: nn.Module, config: PlanConfig, fp8: Sequence[choice.LayerSet]) -> set[str]:
    """The compiler computes tensorwise FP8's casts again from further back, and the SwiGLU kernel its result."""
    names = {name for layers in fp8 for name in layers if config.fp8 == "tensorwise"}
    by_class: dict[type, bool] = {}
    for name, module in model.named_modules() if config.kernels and not config.lora_rank else ():
        if type(module) not in by_class:
            by_class[type(module)] = is_swiglu(module)
        if by_class[type(module)]:
            names.add(f"{name}.down_proj")
    return names


class RankModel:
    """Rank 0's part, which is never smaller than another's. Raises UsageError if the model can't be cut that way."""

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        tp: int,
        sequence_parallel: bool,
        cp: int = 1,
        ep: int = 1,
        fp8: Sequence[choice.LayerSet] = (),
    ) -> None:
        self.model, self.trace, self.tp, self.sequence_parallel, self.cp = model, trace, tp, sequence_parallel, cp
        self.tokens = 2 * chunks.chunk_length(trace.seq_len, cp) if cp > 1 else trace.seq_len
        """Its share of a sample."""
        cut = partial(resolve, model, tp, 0, sequence_parallel=sequence_parallel, plan=None, experts_by_token=ep > 1)
        self.plan = cut() if tp > 1 else None
        self._slicings = self.plan.slicings if self.plan else {}
        self._ep, self._mixture = ep, find_moe_layers(model)
        self._spread = experts.slicings(self._mixture, ep, 0) if ep > 1 else {}
        cuts = self._slicings | self._spread
        self.shapes = {param: cut.local_shape(tuple(param.shape)) for param, cut in cuts.items()}
        self._pairs = [(r, pair) for r in self.plan.regions for pair in r.pairs] if self.plan else []
        self._layers = [layer for _, pair in self._pairs for layer in (*pair.columns, *pair.rows)]
        self._head = cast(nn.Linear, output_head(language_model(model)))
        weight = cast(nn.Parameter, self._head.weight)
        self._vocabulary, self._hidden = self.shapes.get(weight, tuple(weight.shape))
        self._itemsize = self._head.weight.element_size()
        self._params: dict[Any, list[Param]] = {}
        self.fp8 = {name: layer for layers in fp8 for name, layer in layers.items()}
        self._narrow = choice.gathered_in_fp8(model, list(fp8)) if fp8 else set()

    def params(self, layout: Layout, staged: PipelinePlan | None = None) -> list[Param]:
        key = layout.weight_shards > 1, staged and (staged.schedule.name, staged.schedule.stages)
        if key not in self._params:
            stages_of = staged.stages_of if staged else lambda param: (0,)
            self._params[key] = describe(
                self.model,
                layout,
                self.shapes,
                {},
                None,
                (),
                dict.fromkeys(self._spread, ("ep",)),
                stages_of,
                self._narrow,
            )
        return self._params[key]

    @cached_property
    def fp8_indices(self) -> frozenset[int]:
        weights = {layer.weight for layer in self.fp8.values()}
        return frozenset(i for i, param in enumerate(self.model.parameters()) if param in weights)

    @cached_property
    def cuts(self) -> Cuts:
        cut = [x for x in self._layers if x.style in COLUMNS and x.style is not Style.GATHERED_COLUMN]
        columns = {x.name: x.slicing.size / x.total for x in cut} | self._experts_shares
        return Cuts(columns, 1 / self.tp if self.sequence_parallel else 1.0)

    @cache  # noqa: B019 - a plan keeps these anyway
    def uses(self, by_weight: bool, recomputes: bool) -> Uses:
        index = {param: i for i, param in enumerate(self.model.parameters())}
        blocks = self.trace.blocks.values()
        inside = {param for block in blocks for param in block.parameters()}
        if not by_weight:
            root = tuple(i for param, i in index.items() if param not in inside)
            calls = [tuple(index[param] for param in block.parameters()) for block in blocks]
            # A block's frozen and trainable weights are two units, which backward reads in turns.
            runs = (groupby(reversed([*block.parameters()]), attrgetter("requires_grad")) for block in reversed(blocks))
            turns = calls[::-1] if recomputes else [(index[next(run)],) for found in runs for _, run in found]
            return Uses([root, *calls, root], [root, *turns], held=root)

        # Tensor parallelism computes sibling column layers, such as q, k and v, at the call of the first.
        siblings = {pair.columns[0].module: [x.module for x in pair.columns] for _, pair in self._pairs}
        later = {layer for layers in siblings.values() for layer in layers[1:]}

        def order(module: nn.Module) -> list[Use]:
            layers = [layer for layer in module.modules() if is_weight_layer(layer) and layer not in later]
            return [tuple(index[one.weight] for one in siblings.get(layer, [layer])) for layer in layers]

        # The loss has the head's gradients from forward, and an embedding's backward reads no weight.
        orders = map(order, reversed(blocks))
        return Uses(order(self.model), [use for found in orders for use in found * recomputes + found[::-1]])

    def kept(self, recompute: str, compiled: bool, frugal: set[str]) -> Kept:
        """Layers that are `frugal` keep no input when they are compiled, unless `tp` cuts them."""
        kept = self.trace.kept(self.cuts, recompute, compiled, set() if self.plan else frugal)
        share = self.tokens / self.trace.seq_len
        forward, rebuilt = kept.forward * share, kept.rebuilt * share
        if recompute == "selective" and self.sequence_parallel:
            # The gathered input is one of the results of the column layers' operation.
            forward += sum(pair.columns[0].width for _, pair in self._pairs) * self.tokens * self._itemsize
        # An exchange of heads keeps a second copy of attention's output, and any copies of scarce keys and values.
        copies = [
            (x.queries * x.value_width + max(self.cp - x.keys, 0) * (x.width + x.value_width)) * self._itemsize
            for x in self._attentions
            if route.exchanges_heads(x.queries, x.keys, self.cp)
        ]
        arrived = [self._ep * self._reach(layer) * layer.width * self._itemsize / self.tp for layer in self._mixture]
        for more in (copies, arrived * (self._ep > 1)):
            if recompute == "full":
                rebuilt += self.tokens * max(more, default=0)
            else:
                forward += self.tokens * sum(more)
        return Kept(forward, rebuilt, kept.largest * share, kept.inputs * share)

    @cached_property
    def _attentions(self) -> list[Heads]:
        """Those that cross the context-parallel ranks, with this tensor-parallel rank's heads."""
        found = (x for section in self.trace.sections.values() for x in section.attentions * section.count)
        return [x._replace(queries=-(-x.queries // self.tp), keys=-(-x.keys // self.tp)) for x in found if self.cp > 1]

    @cached_property
    def flops(self) -> dict[str, float]:
        """For one sample: the blocks' GEMMs in forward and those of them in FP8, the weight gradients' GEMMs, attention
        in forward, and the head."""
        shares = {layer.name: layer.slicing.size / layer.total for layer in self._layers} | self._experts_shares
        modules: dict[Any, Any] = dict(self.model.named_modules())
        totals = {"forward": 0.0, "fp8": 0.0, "weights": 0.0, "attention": 0.0}
        for section in self.trace.sections.values():
            totals["attention"] += section.count * section.attention_flops / self.tp
            for name, flops in section.gemm_flops.items():
                mine = section.count * flops * shares.get(name or "", 1.0)
                totals["forward"] += mine
                totals["fp8"] += mine * (name in self.fp8)
                totals["weights"] += mine * next((modules[name] if name else self._head).parameters()).requires_grad
        passes = 2 + self._head.weight.requires_grad
        totals["head"] = passes * 2.0 * self.trace.seq_len * self._vocabulary * self._hidden
        return {name: flops / self.cp for name, flops in totals.items()}

    @property
    def _experts_shares(self) -> dict[str, float]:
        return {each.name: each.share for each in self.plan.experts} if self.plan else {}

    def _reach(self, layer: MoELayer) -> float:
        """The share of a rank's tokens that go to one `ep` rank, if routing is even."""
        missed = math.comb(layer.count - layer.count // self._ep, self.trace.top_k)
        return 1 - missed / math.comb(layer.count, self.trace.top_k)

    @property
    def model_flops(self) -> float:
        """For one sample, without recompute. As in the trainer's MFU, attention counts as if it weren't causal."""
        flops = self.flops
        return 2 * flops["forward"] + flops["weights"] + flops["head"] + 2 * 3 * flops["attention"]

    @property
    def active_parameters(self) -> int:
        idle = (
            sum(param.numel() for param in layer.experts.parameters())
            * max(0, layer.count - self.trace.top_k)
            // layer.count
            for layer in self._mixture
        )
        return sum(param.numel() for param in self.model.parameters()) - sum(idle)

    @cached_property
    def trainable_elements(self) -> int:
        return sum(math.prod(self.shapes.get(p, p.shape)) for p in self.model.parameters() if p.requires_grad)

    @property
    def hidden_bytes(self) -> float:
        """Of one sample, between two blocks."""
        return self.tokens * self._hidden * self._itemsize / (self.tp if self.sequence_parallel else 1)

    @property
    def head_gradient_bytes(self) -> int:
        return 4 * self._vocabulary * self._hidden * self._head.weight.requires_grad

    @cache  # noqa: B019
    def loss_bytes(self, tokens: int, fused: bool) -> tuple[int, int]:
        """What the loss keeps for backward besides the head's gradient, and the logits that it holds meanwhile."""
        kept = tokens * self._hidden * self._itemsize
        rows = self._chunk_tokens(tokens, fused)
        # Unfused, narrow logits get an fp32 copy, and a log-sum-exp that is taken by itself makes another.
        apart = self.tp > 1 or bool(getattr(self.model.config.get_text_config(), "final_logit_softcapping", None))  # type: ignore[union-attr,operator]
        copies = 0 if fused else (self._itemsize < 4) + apart
        return kept, rows * self._vocabulary * (self._itemsize + 4 * copies)

    def _chunk_tokens(self, tokens: int, fused: bool) -> int:
        head = nn.Linear(1, self._vocabulary, bias=False, device="meta") if self.tp > 1 else self._head
        kernel = cross_entropy.TRITON if fused else cross_entropy.REFERENCE  # Fused kernels take larger chunks.
        chunked = ChunkedHead(module=head, dtype=self._head.weight.dtype, rows=slice(None), kernel=kernel)
        return chunked.chunk_size(tokens, torch.device("cuda"))

    @cached_property
    def _transfers(self) -> dict[str, tuple[float, int]]:
        """For each part of a micro-batch: the features of a token that are gathered or scattered, and the calls.

        An all-reduce counts as both.
        """
        found: dict[str, list[tuple[int, int]]] = {"forward": [], "backward": [], "ends": []}
        assert self.plan is not None
        for part, widths in zip(("forward", "backward"), block_traffic(self.plan), strict=True):
            found[part] += [(width, 1) for width in widths]
        if self.sequence_parallel:
            found["ends"] += [(self._hidden, 1)] * sum(block.first + block.last for block in self.plan.blocks)
        for layer in (x for x in self.plan.standalone if not any(within(x.name, b.name) for b in self.plan.blocks)):
            found["ends"].append((2 * layer.width, 1))
            if layer.style not in EMBEDDINGS:  # The loss gathers two fp32 statistics from each rank.
                found["ends"].append((2 * self.tp * 4 // self._itemsize, 1))
        return {part: (sum(width for width, _ in items), len(items)) for part, items in found.items()}

    @cache  # noqa: B019
    def traffic(self, tokens: int, recompute: str) -> list[Traffic]:
        """A micro-batch's."""
        return [
            *self._tp_traffic(tokens, recompute),
            *self._cp_traffic(tokens, recompute),
            *self._ep_traffic(tokens, recompute),
        ]

    def _ep_traffic(self, tokens: int, recompute: str) -> list[Traffic]:
        """A token goes to each other rank that has any of its experts."""
        if self._ep == 1:
            return []
        moves = 4 if recompute == "none" else 6
        features = sum(layer.width * (self._ep - 1) * self._reach(layer) for layer in self._mixture)
        nbytes = moves * features * tokens / self.tp * self._itemsize
        return [Traffic(experts.EP, nbytes, (moves + 1) * len(self._mixture), "micro-batch")]

    def _cp_traffic(self, tokens: int, recompute: str) -> list[Traffic]:
        features, again = 0.0, recompute != "none"
        for x in self._attentions:
            # Forward makes half of an exchange's transfers, and a third of a gather's.
            if route.exchanges_heads(x.queries, x.keys, self.cp):
                moved = route.moved_by_heads(x.queries, x.keys, self.cp) * (1 + again / 2)
            else:
                moved = route.moved_by_keys(x.keys, self.cp) * (1 + again / 3)
            features += moved * (x.width + x.value_width) / 2
        calls = 4 * len(self._attentions)
        return [Traffic(chunks.CP, features * tokens * self._itemsize, calls, "micro-batch")] if calls else []

    def _tp_traffic(self, tokens: int, recompute: str) -> list[Traffic]:
        """Selective recompute keeps the results of the transfers."""
        if self.plan is None:
            return []
        parts = [
            self._transfers[part] for part in ("forward", "backward", "ends", *["forward"] * (recompute == "full"))
        ]
        nbytes = sum(width for width, _ in parts) * tokens * self._itemsize
        return [Traffic(("tp",), sent(nbytes, self.tp), sum(calls for _, calls in parts), "micro-batch")]

    @cached_property
    def partial_elements(self) -> int:
        """Elements whose gradient is summed over tensor-parallel ranks once a step: norms, copies of KV heads."""
        total = 0
        for param, cut in self._slicings.items():
            row = math.prod(self.shapes[param]) // max(cut.size, 1)
            copied = [strip for strip in cut.strips if strip.partial and strip.copies > 1 and param.requires_grad]
            total += sum(strip.length * row * (self.tp // strip.copies) for strip in copied)
        return total
