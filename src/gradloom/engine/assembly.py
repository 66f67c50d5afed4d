"""Turning a plain model into one that an engine trains, by applying each axis and feature in its order.

1. The axes that shard layers or tokens come first: `ep`, `tp` and `cp`. They decide each parameter's local shape.
2. The sharder then moves the local parameters into flat buckets, which it shards over the data ranks.
3. Packed weights, FP8 and fused weight gradients patch the layers, and so need the buckets.
4. Each block is wrapped for unsharding, recompute and compile.
5. The pipeline comes last, since it runs the finished blocks.

A new axis is an `AxisRuntime` that is made in step 1, and gives its parameters an `axis_shards` entry in `_sharder`.
"""

import warnings
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.context_parallel.apply import ContextParallel
from gradloom.context_parallel.route import cp_attention
from gradloom.core import compiler_compat
from gradloom.core.axes import Axes
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.packing import Packing
from gradloom.core.spec import ParamSpec
from gradloom.engine.batches import to_device
from gradloom.engine.block_runner import BlockRunner
from gradloom.engine.casts import cast_inputs, follow_inputs
from gradloom.engine.engine import Engine
from gradloom.engine.install_kernels import install_kernels
from gradloom.engine.options import ModelOptions, Options, can_tile, traces_whole_blocks
from gradloom.engine.protect import protect
from gradloom.engine.recompute import Scope
from gradloom.engine.survey import Survey
from gradloom.engine.tiles import BlockTiles
from gradloom.expert_parallel.apply import ExpertParallel, group_experts
from gradloom.expert_parallel.balancing import Balancing
from gradloom.fp8.apply import Fp8
from gradloom.fp8.choice import gathered_in_fp8
from gradloom.fp8.gemm import fp8_matmul
from gradloom.grads.fuse import fuse_layers
from gradloom.grads.merged import merge_layers
from gradloom.grads.packed import Decoder, packed_matmul
from gradloom.grads.stacks import adapt_stacks
from gradloom.hf.quantization import apply as quantization
from gradloom.kernels import runtime
from gradloom.model.direct_calls import follow_documents
from gradloom.model.experts import find_expert_stacks, route_tokens
from gradloom.model.layers import is_norm
from gradloom.model.patch_embeddings import embed_patches_by_gemm
from gradloom.model.patches import Patches, has_own_forward
from gradloom.model.token_parts import TokenPart, features_of_a_token, token_parts
from gradloom.model.tokenwise import hidden_size
from gradloom.model.towers import has_towers
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding import owners
from gradloom.sharding.placement import default_bucket_mib
from gradloom.sharding.sharder import Sharder
from gradloom.sharding.tables import ShardedTables, find_tables, table_axes
from gradloom.sharding.unit import Unit
from gradloom.skipping.apply import Skipping, has_blocks_of_its_own
from gradloom.skipping.plan import Planner
from gradloom.tensor_parallel import apply as tp
from gradloom.tensor_parallel.linear import saved_ops

_MIB = 1 << 20


class Assembly:
    """Holds what the steps of building one engine have in common."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, options: Options, model_options: ModelOptions, survey: Survey
    ) -> None:
        self._model = model
        self._mesh = mesh
        self._options = options
        self._model_options = model_options
        self._survey = survey
        self._fast = options.fast_paths()
        self._patches = Patches()
        self._has_state = False
        self._large_tables = find_tables(survey.info)
        self._runner = BlockRunner(options, self._fast, [*saved_ops, cp_attention, fp8_matmul, packed_matmul], mesh)
        self._packed: dict[nn.Parameter, tuple[quantization.Candidate, Packing, Decoder]] = {}
        self._recomputed = self._recomputed_blocks()
        self._token_parts = self._find_token_parts()

    def _recomputed_blocks(self) -> set[nn.Module]:
        """The last blocks are the ones to keep their activations, since backward frees those before it needs room."""
        info = self._survey.info
        if not self._options.recompute:
            return set()
        stages = self._survey.stages
        here = [
            block
            for block in (info.decoder_blocks or info.blocks).values()
            if all(self._mesh.stage in stages[param] for param in block.parameters())
        ]
        count = self._options.recompute_blocks
        return set(info.blocks.values() or [self._model]).difference(() if count is None else here[count:])

    def _find_token_parts(self) -> dict[nn.Module, tuple[list[TokenPart], int]]:
        """For each block that may run in tiles, its parts that can, and the size of a token's activations.

        The decoder's own norms count as blocks, since their fp32 copies would otherwise be the peak.
        """
        options = self._options
        info = self._survey.info
        layout = self._mesh.layout
        is_wanted = self._mesh.device.type == "cuda" if options.tile_tokens is None else options.tile_tokens > 0
        if not (is_wanted and options.recomputes_in_full and can_tile(layout, bool(options.fp8))):
            return {}
        parts = {
            block: (token_parts(block, info.moe_layers, layout.ep == 1), features_of_a_token(block, info.moe_layers))
            for block in info.blocks.values()
            if block in self._recomputed
        }
        if parts and info.decoder is not None and len(parts) == len(info.blocks):
            features = max(features for _, features in parts.values())
            for norm in filter(is_norm, info.decoder.children()):
                parts[norm] = token_parts(nn.Sequential(norm), [], experts_are_local=True), features
        return parts

    def engine(self) -> Engine:
        """Builds the engine. Collective. An error before the weights are sharded leaves a plain model."""
        model = self._model
        mesh = self._mesh
        options = self._options
        survey = self._survey
        patches = self._patches
        try:
            expert_parallel = self._experts()
            if options.may("kernels") and runtime.unavailable(mesh.device) is None:
                install_kernels(model, mesh.device, self._fast, patches)
            if has_towers(model):
                embed_patches_by_gemm(model, patches)
            self._has_state = follow_documents(model, survey.info.decoder, self._fast, patches)
            tensor_parallel = self._tensor_parallel(experts_by_token=expert_parallel is not None)
            context_parallel = None
            if mesh.layout.cp > 1:
                context_parallel = ContextParallel(survey.info.decoder, mesh, self._fast, patches)
            tables = self._tables()
            sharder = self._sharder(tensor_parallel, expert_parallel, tables)
        except Exception:
            patches.undo()
            raise
        if self._has_state and survey.info.token_mixing.layers.per_document:
            sharder.visit_blocks_once()
        quantization.install(self._packed, survey.dtypes, options.kernels is not False, patches)
        inner_axis = tensor_parallel or AxisRuntime()
        fp8 = self._fp8(sharder, inner_axis) if survey.fp8_layers else None
        can_merge = options.fuse_wgrad and self._fuse(tensor_parallel)
        if options.dtype is not None:
            model_parallel = {id(entry.param) for entry in sharder.entries if entry.spec.is_model_parallel}
            follow_inputs(model, options.dtype, lambda weight: id(weight) not in model_parallel, patches)
        for axis in (expert_parallel, tables):
            if axis is not None:
                axis.connect(sharder.schedule)
        balancing = self._balancing(sharder, context_parallel) if survey.info.moe_layers else None
        skipping = self._skipping(context_parallel, balancing)
        self._wrap_blocks(sharder)
        if options.dtype is not None:
            cast_inputs(model, options.dtype)
        protect(model, sharder, patches)
        pipeline = None
        if survey.plan is not None:
            move = partial(to_device, device=mesh.device)
            pipeline = Pipeline(model, survey.plan, mesh, patches, sharder.entries, inner_axis, sharder.only, move)
        return Engine(
            model,
            mesh,
            options,
            sharder,
            fast=self._fast,
            dtype=survey.compute,
            blocks=survey.info.blocks,
            runner=self._runner,
            tensor_parallel=tensor_parallel,
            context_parallel=context_parallel,
            expert_parallel=expert_parallel,
            tables=tables,
            pipeline=pipeline,
            balancing=balancing,
            skipping=skipping,
            fp8=fp8,
            state_names=survey.state_names,
            originals=survey.filler.originals,
            patches=patches,
            can_merge=can_merge,
        )

    def _experts(self) -> ExpertParallel | None:
        layers = self._survey.info.moe_layers
        runner = self._runner

        def is_compiling() -> bool:
            return runner.compiling

        route_tokens(layers, self._patches)
        adapt_stacks(find_expert_stacks(self._model), self._patches)
        if self._mesh.layout.ep > 1:
            return ExpertParallel(
                self._model,
                layers,
                self._mesh,
                self._fast,
                self._patches,
                is_compiling,
                fused=self._options.fuse_wgrad,
                # Under tp the shared experts have transfers of their own, and other tokens than the routed ones.
                overlaps_shared=self._mesh.layout.tp == 1,
            )
        if not self._options.fuse_wgrad:  # Only the grouped GEMMs take packed weights, or a dense layer's choices.
            packed = self._survey.packed
            layers = [x for x in layers if x.is_dense or any(param in packed for param in x.experts.parameters())]
        group_experts(layers, self._fast, self._patches, is_compiling, fused=self._options.fuse_wgrad)
        return None

    def _tensor_parallel(self, experts_by_token: bool) -> tp.TensorParallel | None:
        overlap = self._options.is_open("tp_overlap") or self._options.tp_overlap
        return tp.apply(
            self._survey.info,
            self._mesh,
            self._fast,
            self._patches,
            plan=self._model_options.tp_plan,
            overlap=overlap,
            experts_by_token=experts_by_token,
        )

    def _tables(self) -> ShardedTables | None:
        """A table that tensor parallelism has given a forward is left to that."""
        modules = {name: module for name, module in self._large_tables.items() if not has_own_forward(module)}
        if not modules or self._mesh.grid.ways(table_axes(self._mesh.layout)) == 1:
            return None
        return ShardedTables(modules, self._mesh, self._patches)

    def _sharder(
        self,
        tensor_parallel: tp.TensorParallel | None,
        expert_parallel: ExpertParallel | None,
        tables: ShardedTables | None,
    ) -> Sharder:
        mesh = self._mesh
        options = self._options
        survey = self._survey
        by_expert = expert_parallel.axis_shards if expert_parallel else {}
        specs = {
            param: ParamSpec(
                names=aliases,
                shape=tuple(param.shape),
                axis_shards=(by_expert.get(param) or tp.axis_shard(param, mesh, tensor_parallel),),
                primary=survey.stages[param][0] == mesh.stage,
            )
            for param, aliases in survey.names.items()
        }
        sharded_by: dict[nn.Parameter, Axes] = dict.fromkeys(by_expert, ("ep",))
        if tables is not None:
            for param, shard in tables.axis_shards.items():
                specs[param] = replace(specs[param], axis_shards=(*specs[param].axis_shards, shard))
                sharded_by[param] = tables.axes
        for param, (candidate, packing) in survey.packed.items():
            specs[param], decoder = quantization.packed_spec(specs[param], packing)
            self._packed[param] = candidate, packing, decoder
        if survey.packed:
            specs |= quantization.equalised({param: specs[param] for param in survey.packed}, mesh)
        params = owners.describe(
            self._model,
            mesh.layout,
            {param: spec.local_shape for param, spec in specs.items()},
            {**survey.dtypes, **dict.fromkeys(survey.packed, torch.uint8)},
            self._model_options.units,
            self._model_options.conditional,
            sharded_by,
            survey.stages.__getitem__,
            gathered_in_fp8(self._model, survey.fp8_layers, self._model_options.conditional),
        )
        if options.offload_weights:
            params = owners.with_weights_on_host(params)
            if not any(param.on_host for param in params):
                warnings.warn("offload_weights saves nothing: no block has frozen weights.", stacklevel=4)
        bucket_mib = default_bucket_mib(mesh.device.type) if options.bucket_mib is None else options.bucket_mib
        return Sharder(
            list(specs.items()),
            params,
            mesh,
            partial(survey.filler.fill, mesh=mesh),
            bucket_bytes=bucket_mib * _MIB,
            prefetch_bytes=options.prefetch_mib * _MIB,
            keep_gathered=options.keep_gathered,
            comm_dtype=options.reduce_dtype,
            negotiate=options.negotiate,
            offload_share=float(options.offload_optimizer),
        )

    def _fp8(self, sharder: Sharder, inner_axis: AxisRuntime) -> Fp8:
        return Fp8(self._survey.fp8_layers, self._options.fp8_recipe, sharder, self._fast, self._patches, inner_axis)

    def _fuse(self, tensor_parallel: tp.TensorParallel | None) -> bool:
        """Fuses the layers' weight gradients, and returns whether some layers can also share a GEMM."""
        options = self._options
        fuse_layers(self._model, self._patches)
        can_merge = False
        if options.may("merge_gemms") and self._mesh.layout.weight_shards == 1:
            can_merge = merge_layers(self._model, self._patches, self._fast)
            can_merge = can_merge or (tensor_parallel is not None and tensor_parallel.can_merge)
        if options.merge_gemms and not can_merge:
            warnings.warn("merge_gemms found no trainable q, k, v or gate, up layers of a known family.", stacklevel=4)
        return can_merge

    def _balancing(self, sharder: Sharder, context_parallel: ContextParallel | None) -> Balancing:
        return Balancing(
            self._model,
            self._survey.info.moe_layers,
            self._mesh,
            self._patches,
            self._options.balance,
            self._options.balance_rate,
            own_tokens=context_parallel.own_tokens if context_parallel else lambda mask: mask,
            in_pass=lambda: sharder.ledger.running is not None,
            add_to=sharder.add_to,
        )

    def _skipping(self, context_parallel: ContextParallel | None, balancing: Balancing | None) -> Skipping | None:
        info = self._survey.info
        options = self._options
        mesh = self._mesh
        if not (options.unpad or options.share_prefixes) or not has_blocks_of_its_own(info):
            return None
        planner = Planner(
            unpad=options.unpad,
            share_prefixes=options.share_prefixes,
            multiple=mesh.layout.tp * 2 * mesh.layout.cp,
            width=hidden_size(info.decoder.config),
            on_gpu=mesh.device.type == "cuda",
            keeps_left_padding=self._has_state and info.token_mixing.needs_left_padding,
        )
        return Skipping(info, mesh, self._patches, self._fast, planner, context_parallel, balancing)

    def _wrap_blocks(self, sharder: Sharder) -> None:
        """Attaches the sharder's hooks, and wraps the blocks for recompute and compile."""
        model = self._model
        options = self._options
        patches = self._patches
        blocks = self._survey.info.blocks
        layout = self._mesh.layout
        wrapped = (blocks or {"": model}) if options.recompute or options.may("compile") else {}
        if options.recompute and not blocks:
            text = "recompute saves nothing: the model has no repeated blocks. Name some in units=."
            warnings.warn(text, stacklevel=4)
        scoped = sharder.attach(model, blocks | wrapped, patches)
        if options.may("compile"):
            compiler_compat.mend_custom_functions()
        if options.may("compile") and layout.weight_shards > 1:
            for module in scoped.keys() - {model, *wrapped.values()}:
                patches.forward(module, compiler_compat.never_compiled(module.forward))
        # A block can be traced as one graph only if no unit inside it must be gathered.
        nested = any(inner in scoped for block in wrapped.values() for inner in block.modules() if inner is not block)
        traceable = traces_whole_blocks(layout) and not nested
        if options.compile and layout.tp > 1 and self._model_options.tp_plan is not None:
            self._runner.eager_once.update(wrapped.values())
        any_tiles = False
        for name, block in wrapped.items():
            scope = partial(sharder.scopes.unsharded, scoped[block], is_call=True)
            tiles = self._tiles(name, block, scope, scoped)
            recomputed = block in self._recomputed
            self._runner.wrap(name, block, scope, patches, traceable=traceable, recomputed=recomputed, tiles=tiles)
            any_tiles |= tiles is not None
        for norm in [module for module in self._token_parts if module not in wrapped.values()] if any_tiles else ():
            scope = partial(sharder.scopes.unsharded, scoped.get(norm, []), is_call=True)
            if tiles := self._tiles("The decoder's norm", norm, scope, scoped):
                tiles.install(patches)
        if options.tile_tokens and self._recomputed and not any_tiles:
            warnings.warn("tile_tokens saves nothing: no block has an MLP or a norm that can be tiled.", stacklevel=4)

    def _tiles(
        self, name: str, block: nn.Module, scope: Scope, scoped: dict[nn.Module, list[Unit]]
    ) -> BlockTiles | None:
        parts, features = self._token_parts.get(block, ([], 0))
        # Ranks may have different numbers of tiles, so all of a part's weights must be gathered with the block.
        inner_units = [inner for inner in block.modules() if inner is not block and inner in scoped]
        gathered_apart = {module for inner in inner_units for module in inner.modules()}
        parts = [part for part in parts if gathered_apart.isdisjoint(part.module.modules())]
        gathered = [unit for unit in scoped.get(block, ()) if unit.plan.transient]
        # With tiles, backward visits a block's units in another order. So all ranks must decide alike.
        must_be_given = len(gathered) > 1 and any(unit.is_sharded for unit in gathered)
        if not parts or (must_be_given and self._options.tile_tokens is None):
            return None
        return BlockTiles(name, parts, features, self._options.tile_tokens, scope, self._mesh.device)
