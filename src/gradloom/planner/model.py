"""What one rank holds of a model under tensor, context and expert parallelism, what it computes, and what it sends.

The shards come from the same functions that the engine's axes use, and the activations and FLOPs from the `Trace`. Data
parallelism and pipeline stages don't change these figures, so many layouts share one `RankModel`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from gradloom.context_parallel import chunks, route
from gradloom.core.axes import Axes, Grid
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.core.packing import Packing
from gradloom.core.spec import AxisShard, ParamSpec, Slicing
from gradloom.expert_parallel import apply as experts
from gradloom.fp8 import choice
from gradloom.hf.adapters.merging import Merger
from gradloom.hf.formats import declared_codec
from gradloom.hf.loading import ModelSource, empty_model
from gradloom.hf.lora import add_lora
from gradloom.hf.quantised import check_format
from gradloom.hf.quantization.apply import candidates, packed_spec
from gradloom.hf.quantization.encode import nf4_codec
from gradloom.kernels import cross_entropy
from gradloom.loss.chunks import ChunkedHead
from gradloom.model.dtypes import DTYPES, compute_dtypes
from gradloom.model.experts import MoELayer
from gradloom.model.families import SWIGLU_OUTPUT, caps_logits
from gradloom.model.formulas import is_swiglu
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_weight_layer
from gradloom.model.names import within
from gradloom.pipeline.stages import PipelinePlan
from gradloom.planner.config import PlanConfig
from gradloom.planner.state import Traffic, WeightUse, WeightUses, sent
from gradloom.planner.tp_traffic import block_traffic
from gradloom.planner.trace import GemmShape, Heads, KeptBytes, TpShares, Trace
from gradloom.sharding.owners import describe, with_weights_on_host
from gradloom.sharding.placement import Param
from gradloom.sharding.tables import find_tables, table_axes
from gradloom.tensor_parallel.plan import resolve
from gradloom.tensor_parallel.structure import TpPlan
from gradloom.tensor_parallel.styles import COLUMNS, EMBEDDINGS, Style


def meta_model(source: ModelSource, config: PlanConfig) -> nn.Module:
    """The model as the engine would compute with it, without memory."""
    source = replace(source, build=replace(source.build, train_towers=config.train_towers))
    model = empty_model(source)
    if config.lora_rank:
        model = add_lora(
            model,
            base=source.name,
            rank=config.lora_rank,
            alpha=1.0,
            dropout=0.0,
            targets=config.lora_targets,
            adapt_towers=config.train_towers,
        )
    return in_compute_dtype(model, config)


def in_compute_dtype(model: nn.Module, config: PlanConfig) -> nn.Module:
    for param, dtype in compute_dtypes(model, DTYPES[config.dtype]).items():
        param.data = torch.empty_like(param, dtype=dtype)
    return model


def packed_weights(source: ModelSource, info: ModelInfo, config: PlanConfig) -> dict[nn.Parameter, Packing]:
    """Returns the frozen weights that would stay quantised, as far as the source's config tells."""
    check_format(source.name, source.quantization or {})
    merger = Merger(info.model)
    names = {param: merger.plain_name(name) or name for name, param in info.model.named_parameters()}
    stored_dtype = source.config.dtype or torch.bfloat16
    packed = {}
    for param, candidate in candidates(info).items() if source.quantization or config.quantize else ():
        codec = declared_codec(source.quantization or {}, names[param], candidate.is_experts)
        if codec := codec or (nf4_codec(stored_dtype) if config.quantize else None):
            packed[param] = Packing(codec=codec, shape=tuple(param.shape), transposed=candidate.transposed)
    if packed and config.fp8 != "none":
        raise UsageError("--fp8 does not work with frozen weights that stay quantised. Leave it out.")
    return packed


def fp8_layers(model: nn.Module, config: PlanConfig) -> list[choice.LayerSet]:
    dtypes = {param: param.dtype for param in model.parameters()}
    return [] if config.fp8 == "none" else choice.choose(model, dtypes, DTYPES[config.dtype], (), ())


def layers_keeping_no_input(model: nn.Module, config: PlanConfig, fp8: Sequence[choice.LayerSet]) -> set[str]:
    """Returns the layers whose input backward computes again: tensorwise FP8's cast, or the SwiGLU kernel's result."""
    names = {name for layers in fp8 for name in layers if config.fp8 == "tensorwise"}
    if config.kernels and not config.lora_rank:
        example_of = {type(module): module for module in model.modules()}
        swiglus = {kind for kind, module in example_of.items() if is_swiglu(module)}
        names |= {f"{name}.{SWIGLU_OUTPUT}" for name, module in model.named_modules() if type(module) in swiglus}
    return names


class RankGemm(NamedTuple):
    """A GEMM of a rank's blocks, for one sample, which runs in so many `blocks`."""

    shape: GemmShape
    blocks: int
    trains: bool
    fp8: bool


def _tp_plan(trace: Trace, tp: int, sequence_parallel: bool, experts_by_token: bool) -> TpPlan:
    key = tp, sequence_parallel, experts_by_token
    if key not in trace.derived:
        options: dict[str, Any] = {"sequence_parallel": sequence_parallel, "experts_by_token": experts_by_token}
        try:
            trace.derived[key] = resolve(trace.info, tp, 0, plan=None, **options)
        except UsageError as error:
            trace.derived[key] = error
    if isinstance(trace.derived[key], UsageError):
        raise trace.derived[key]
    return trace.derived[key]


class RankModel:
    """Rank 0's part, which is never smaller than another's. Raises UsageError if the model can't be sharded so."""

    def __init__(
        self,
        trace: Trace,
        tp: int = 1,
        sequence_parallel: bool = False,
        cp: int = 1,
        ep: int = 1,
        fp8: Sequence[choice.LayerSet] = (),
        packed: Mapping[nn.Parameter, Packing] | None = None,
    ) -> None:
        self.trace = trace
        self.model = model = trace.info.model
        self.tp = tp
        self.sequence_parallel = sequence_parallel
        self.cp = cp
        self.ep = ep
        self.tokens = 2 * chunks.chunk_length(trace.seq_len, cp) if cp > 1 else trace.seq_len
        """This rank's share of a sample."""
        self.tp_plan = _tp_plan(trace, tp, sequence_parallel, ep > 1) if tp > 1 else None
        self._moe_layers = trace.info.moe_layers
        self._tp_slicings = self.tp_plan.slicings if self.tp_plan else {}
        self._ep_slicings = experts.slicings(self._moe_layers, ep, 0) if ep > 1 else {}
        slicings = self._tp_slicings | self._ep_slicings
        self._local_shapes = {param: slicing.local_shape(tuple(param.shape)) for param, slicing in slicings.items()}
        if "tables" not in trace.derived:
            trace.derived["tables"] = [cast(nn.Parameter, table.weight) for table in find_tables(trace.info).values()]
        tables = trace.derived["tables"]
        self._tables = [table for table in tables if self._local_shapes.get(table, table.shape) == table.shape]
        self._packed = packed or {}
        decoded = [math.prod(self._local_shapes.get(param, param.shape)) * param.itemsize for param in self._packed]
        self.largest_decoded = max(decoded, default=0)
        """The bytes of the largest weight that is decoded for its GEMM."""
        for param, packing in self._packed.items():
            shard = AxisShard("", 0, slicings.get(param) or Slicing.replicated(packing.shape, 1))
            spec = ParamSpec(names=("",), shape=packing.shape, axis_shards=(shard,))
            self._local_shapes[param] = packed_spec(spec, packing)[0].local_shape
        self.decoding_bytes = sum(decoded) + sum(math.prod(self._local_shapes[param]) for param in self._packed)
        """What decoding every packed weight once reads and writes."""
        self._pairs = [pair for region in self.tp_plan.regions for pair in region.pairs] if self.tp_plan else []
        """Each group of column-parallel layers, with the row-parallel layers that follow it."""
        self._head = cast(nn.Linear, trace.info.head)
        weight = cast(nn.Parameter, self._head.weight)
        self._vocabulary, self._hidden = self._local_shapes.get(weight, tuple(weight.shape))
        self._itemsize = weight.element_size()
        self._params: dict[Any, list[Param]] = {}
        self.fp8 = {name: layer for layers in fp8 for name, layer in layers.items()}
        self._gathered_in_fp8 = choice.gathered_in_fp8(model, list(fp8)) if fp8 else set()

    # Parameters

    def params(self, grid: Grid, pipeline: PipelinePlan | None, offload_weights: bool) -> list[Param]:
        """Describes the parameters as the engine's placement takes them."""
        layout = grid.layout
        over = table_axes(layout) if self._tables else ()
        stages = pipeline and (pipeline.schedule.name, pipeline.schedule.stages)
        key = layout.weight_shards > 1, stages, over, grid.ways(over), offload_weights
        if key not in self._params:
            axes: dict[nn.Parameter, Axes] = dict.fromkeys(self._ep_slicings, ("ep",))
            shapes = dict(self._local_shapes)
            for table in self._tables if grid.ways(over) > 1 else ():
                axes[table] = over
                shapes[table] = Slicing.even(len(table), grid.ways(over), 0).local_shape(tuple(table.shape))
            params = [
                replace(described, numel=math.prod(shapes[param]), sharded_by=axes.get(param, ()))
                if param in shapes
                else described
                for param, described in self._unsharded_params(layout, pipeline).items()
            ]
            self._params[key] = with_weights_on_host(params) if offload_weights else params
        return self._params[key]

    def _unsharded_params(self, layout: Layout, pipeline: PipelinePlan | None) -> dict[nn.Parameter, Param]:
        derived = self.trace.derived
        key = "params", layout.weight_shards > 1, bool(self._packed)
        if key not in derived:
            dtypes = dict.fromkeys(self._packed, torch.uint8)
            described = describe(self.model, layout, {}, dtypes, quantized=self._gathered_in_fp8)
            derived[key] = dict(zip(self.model.parameters(), described, strict=True))
        if pipeline is None:
            return derived[key]
        staged = key, pipeline.schedule.name, pipeline.schedule.stages
        if staged not in derived:
            derived[staged] = {param: replace(p, stages=pipeline.stages_of(param)) for param, p in derived[key].items()}
        return derived[staged]

    @cached_property
    def block_bytes(self) -> Counter[tuple[bool, bool]]:
        """The bytes of the blocks' weights before data parallelism and a pipeline, by whether `ep` shards them and
        whether they are trained. Tables that are looked up on their shards are left out."""
        totals = Counter[tuple[bool, bool]]()
        in_blocks = {param for block in self.trace.info.blocks.values() for param in block.parameters()}
        for param in in_blocks - set(self._tables):
            itemsize = 1 if param in self._packed else param.itemsize
            nbytes = math.prod(self._local_shapes.get(param, param.shape)) * itemsize
            totals[param in self._ep_slicings, param.requires_grad] += nbytes
        return totals

    @cached_property
    def fp8_indices(self) -> frozenset[int]:
        weights = {layer.weight for layer in self.fp8.values()}
        return frozenset(i for i, param in enumerate(self.model.parameters()) if param in weights)

    @property
    def active_parameters(self) -> int:
        """The full model's parameters, without the experts that a token doesn't choose."""
        active = sum(param.numel() for param in self.model.parameters())
        for layer in self._moe_layers:
            idle_experts = max(0, layer.count - self.trace.top_k)
            active -= sum(param.numel() for param in layer.experts.parameters()) * idle_experts // layer.count
        return active

    @cached_property
    def trainable_elements(self) -> int:
        params = self._unsharded_params(Layout(), None)
        return sum(math.prod(self._local_shapes.get(p, p.shape)) for p in params if p.requires_grad)

    @cached_property
    def partial_elements(self) -> int:
        """Elements whose gradient is summed over tensor-parallel ranks once a step: norms, copies of KV heads."""
        total = 0
        for param, slicing in self._tp_slicings.items():
            row = math.prod(self._local_shapes[param]) // max(slicing.size, 1)
            copied = [strip for strip in slicing.strips if strip.partial and strip.copies > 1 and param.requires_grad]
            total += sum(strip.length * row * (self.tp // strip.copies) for strip in copied)
        return total

    def uses(self, by_weight: bool, recomputes: bool) -> WeightUses:
        """Returns the order in which a micro-batch needs the weights, if each block is a unit or each weight is."""
        key = "uses", by_weight and self.tp, recomputes
        if key not in self.trace.derived:
            self.trace.derived[key] = self._uses(by_weight, recomputes)
        return self.trace.derived[key]

    def _uses(self, by_weight: bool, recomputes: bool) -> WeightUses:
        index = {param: i for i, param in enumerate(self.model.parameters())}
        blocks = list(self.trace.info.blocks.values())
        backward: list[WeightUse] = []
        if not by_weight:
            in_blocks = {param for block in blocks for param in block.parameters()}
            root = tuple(i for param, i in index.items() if param not in in_blocks)
            calls = [tuple(index[param] for param in block.parameters()) for block in blocks]
            if recomputes:
                backward = calls[::-1]
            else:  # A block's frozen and trainable weights are two units, which backward reads in turns.
                for block in reversed(blocks):
                    runs = groupby(reversed([*block.parameters()]), attrgetter("requires_grad"))
                    backward += [(index[next(run)],) for _, run in runs]
            return WeightUses([root, *calls, root], [root, *backward], held=root)
        # Tensor parallelism computes sibling column layers, such as q, k and v, at the call of the first.
        siblings = {pair.columns[0].module: [column.module for column in pair.columns] for pair in self._pairs}
        later = {layer for layers in siblings.values() for layer in layers[1:]}

        def forward_order(module: nn.Module) -> list[WeightUse]:
            layers = [layer for layer in module.modules() if is_weight_layer(layer) and layer not in later]
            return [tuple(index[sibling.weight] for sibling in siblings.get(layer, [layer])) for layer in layers]

        # The loss has the head's gradients from forward, and an embedding's backward reads no weight.
        for forward in map(forward_order, reversed(blocks)):
            if recomputes:
                backward += forward
            backward += reversed(forward)
        return WeightUses(forward_order(self.model), backward)

    # Activations

    def kept(self, recompute: str, compiled: bool, keep_no_input: set[str], tiles: bool = False) -> KeptBytes:
        """Returns one sample's activations. Under `tp`, even the layers in `keep_no_input` keep theirs."""
        shares = TpShares(self._tp_shares(columns_only=True), 1 / self.tp if self.sequence_parallel else 1.0)
        if tiles:
            kept = self.trace.kept_with_tiles()
        else:
            kept = self.trace.kept(shares, recompute, compiled, set() if self.tp_plan else keep_no_input)
        cp_share = self.tokens / self.trace.seq_len
        forward = kept.forward * cp_share
        rebuilt = kept.rebuilt * cp_share
        if recompute == "selective" and self.sequence_parallel:
            # The gathered input is one of the results of the column layers' operation.
            forward += sum(pair.columns[0].width for pair in self._pairs) * self.tokens * self._itemsize
        # An exchange of heads keeps a second copy of attention's output, and any copies of scarce keys and values.
        cp_features = [
            heads.queries * heads.value_width + max(self.cp - heads.keys, 0) * (heads.width + heads.value_width)
            for heads in self._cp_attentions
            if route.exchanges_heads(heads.queries, heads.keys, self.cp)
        ]
        # The experts keep the tokens that were dispatched to them.
        ep_features = [
            self.ep * self._reach(layer) * layer.width / self.tp for layer in self._moe_layers if self.ep > 1
        ]
        for features_by_layer in (cp_features, ep_features):
            if recompute == "full":
                rebuilt += self.tokens * self._itemsize * max(features_by_layer, default=0)
            else:
                forward += self.tokens * self._itemsize * sum(features_by_layer)
        return KeptBytes(forward, rebuilt, kept.largest * cp_share, kept.inputs * cp_share, kept.in_tiles * cp_share)

    @cache  # noqa: B019 - a plan keeps these anyway
    def _tp_shares(self, *, columns_only: bool) -> dict[str, float]:
        """Returns this rank's share of each sharded layer and of each MoE layer's experts, by name."""
        layers = [layer for pair in self._pairs for layer in (*pair.columns, *pair.rows)]
        if columns_only:  # Only their outputs are sharded.
            layers = [layer for layer in layers if layer.style in COLUMNS and layer.style is not Style.GATHERED_COLUMN]
        shares = {layer.name: layer.slicing.size / layer.total for layer in layers}
        return shares | {stack.name: stack.share for stack in (self.tp_plan.experts if self.tp_plan else ())}

    @cached_property
    def _cp_attentions(self) -> list[Heads]:
        """The attentions that cross the context-parallel ranks, with this tensor-parallel rank's heads."""
        if self.cp == 1:
            return []
        return [
            heads._replace(queries=math.ceil(heads.queries / self.tp), keys=math.ceil(heads.keys / self.tp))
            for section in self.trace.sections.values()
            for heads in section.attentions * section.count
        ]

    @cache  # noqa: B019
    def _reach(self, layer: MoELayer) -> float:
        """Returns the share of a rank's tokens that go to one `ep` rank, if routing is even."""
        missed = math.comb(layer.count - layer.count // self.ep, self.trace.top_k)
        return 1 - missed / math.comb(layer.count, self.trace.top_k)

    @property
    def hidden_bytes(self) -> float:
        """The size of one sample's hidden states between two blocks."""
        return self.tokens * self._hidden * self._itemsize / (self.tp if self.sequence_parallel else 1)

    @property
    def head_gradient_bytes(self) -> int:
        return 4 * self._vocabulary * self._hidden if self._head.weight.requires_grad else 0

    @cache  # noqa: B019
    def loss_bytes(self, tokens: int, fused: bool) -> tuple[int, int]:
        """Returns what the loss keeps for backward besides the head's gradient, and the size of a chunk of logits."""
        head = nn.Linear(1, self._vocabulary, bias=False, device="meta") if self.tp > 1 else self._head
        kernel = cross_entropy.TRITON if fused else cross_entropy.REFERENCE  # Fused kernels take larger chunks.
        chunked = ChunkedHead(module=head, dtype=self._head.weight.dtype, rows=slice(None), kernel=kernel)
        logit_bytes = self._itemsize
        if not fused and self._itemsize < 4:  # The logits get an fp32 copy.
            logit_bytes += 4
        if not fused and (self.tp > 1 or caps_logits(self.model.config)):  # A separate log-sum-exp makes another.
            logit_bytes += 4
        logits = chunked.chunk_size(tokens, torch.device("cuda")) * self._vocabulary
        return tokens * self._hidden * self._itemsize, logits * logit_bytes

    # Compute

    @cached_property
    def gemms(self) -> list[RankGemm]:
        """The blocks' GEMMs in this rank's shapes. Layers that share an input, such as q, k and v, count as one."""
        shares = self._tp_shares(columns_only=False)
        columns = self._tp_shares(columns_only=True)
        expert_widths = {layer.name: layer.width for layer in self._moe_layers}
        merged: dict[Any, RankGemm] = {}
        for section in self.trace.sections.values():
            for position, (name, shape) in enumerate(section.gemms):
                share = shares.get(name or "", 1.0)
                rows, inputs, outputs, groups = shape._replace(rows=shape.rows / self.cp)
                if name in expert_widths and self.ep > 1:  # Then tensor-parallel ranks share out the tokens.
                    rows /= self.tp
                    groups = math.ceil(groups / self.ep)
                elif inputs == expert_widths[name] if name in expert_widths else name in columns:
                    outputs *= share
                else:
                    inputs *= share
                trains = next((self.model.get_submodule(name) if name else self._head).parameters()).requires_grad
                siblings = position if name is None or name in expert_widths else name.rpartition(".")[0]
                key = id(section), siblings, rows, inputs, trains, name in self.fp8
                outputs += merged[key].shape.outputs if key in merged else 0
                merged[key] = RankGemm(
                    GemmShape(rows, inputs, outputs, groups), section.count, trains, name in self.fp8
                )
        return list(merged.values())

    @property
    def head_gemm(self) -> RankGemm:
        shape = GemmShape(self.trace.seq_len / self.cp, self._hidden, self._vocabulary)
        return RankGemm(shape, 1, self._head.weight.requires_grad, fp8=False)

    @cached_property
    def flops(self) -> dict[str, float]:
        """One sample's FLOPs, by kind.

        "forward" is the blocks' GEMMs in forward, and "fp8" the part of those in FP8. "weights" is the GEMMs for their
        weights' gradients, "attention" is attention in forward, and "head" is all passes of the head.
        """
        attention = sum(section.count * section.attention_flops for section in self.trace.sections.values())
        return {
            "forward": sum(gemm.blocks * gemm.shape.flops for gemm in self.gemms),
            "fp8": sum(gemm.blocks * gemm.shape.flops for gemm in self.gemms if gemm.fp8),
            "weights": sum(gemm.blocks * gemm.shape.flops for gemm in self.gemms if gemm.trains),
            "attention": attention / (self.tp * self.cp),
            "head": (3 if self.head_gemm.trains else 2) * self.head_gemm.shape.flops,
        }

    @property
    def model_flops(self) -> float:
        """One sample's FLOPs without recompute. As in the trainer's MFU, attention counts as if it weren't causal."""
        flops = self.flops
        return 2 * flops["forward"] + flops["weights"] + flops["head"] + 2 * 3 * flops["attention"]

    # Traffic

    @cache  # noqa: B019
    def traffic(self, tokens: int, recompute: str) -> list[Traffic]:
        """Returns what this rank sends in one micro-batch."""
        traffic = []
        if self.tp > 1:
            traffic.append(self._tp_traffic(tokens, recompute))
        if self._cp_attentions:
            traffic.append(self._cp_traffic(tokens, recompute))
        if self.ep > 1:
            traffic.append(self._ep_traffic(tokens, recompute))
        return traffic

    @cached_property
    def _tp_collectives(self) -> tuple[list[int], list[int]]:
        """The features of a token that each collective moves: those of the blocks' forward, and all others."""
        plan = self.tp_plan
        assert plan is not None
        forward, others = block_traffic(plan)
        if self.sequence_parallel:  # The sequence is scattered before the blocks, and gathered after them.
            others += [self._hidden] * sum(block.first + block.last for block in plan.blocks)
        for layer in plan.standalone:
            if not any(within(layer.name, block.name) for block in plan.blocks):
                others.append(2 * layer.width)  # The embedding and the head each take an all-reduce.
                if layer.style not in EMBEDDINGS:  # The loss gathers two fp32 statistics from each rank.
                    others.append(2 * self.tp * 4 // self._itemsize)
        return forward, others

    def _tp_traffic(self, tokens: int, recompute: str) -> Traffic:
        """Only full recompute repeats forward's collectives. Selective recompute keeps their results."""
        forward, others = self._tp_collectives
        widths = others + forward * (2 if recompute == "full" else 1)
        return Traffic(("tp",), sent(sum(widths) * tokens * self._itemsize, self.tp), len(widths), "micro-batch")

    def _cp_traffic(self, tokens: int, recompute: str) -> Traffic:
        features = 0.0
        repeats = 0 if recompute == "none" else 1
        for heads in self._cp_attentions:
            # Forward makes half of the transfers when heads are exchanged, and a third when keys are gathered.
            if route.exchanges_heads(heads.queries, heads.keys, self.cp):
                moved = route.moved_by_heads(heads.queries, heads.keys, self.cp) * (1 + repeats / 2)
            else:
                moved = route.moved_by_keys(heads.keys, self.cp) * (1 + repeats / 3)
            features += moved * (heads.width + heads.value_width) / 2
        return Traffic(chunks.CP, features * tokens * self._itemsize, 4 * len(self._cp_attentions), "micro-batch")

    def _ep_traffic(self, tokens: int, recompute: str) -> Traffic:
        """A token goes to each other rank that has any of its experts, with a dispatch and a combine in each pass."""
        all_to_alls = 4 if recompute == "none" else 6
        features = sum(layer.width * (self.ep - 1) * self._reach(layer) for layer in self._moe_layers)
        nbytes = all_to_alls * features * tokens / self.tp * self._itemsize
        return Traffic(experts.EP, nbytes, (all_to_alls + 1) * len(self._moe_layers), "micro-batch")
