"""Changing a model, layer on layer, into one that an engine trains. `Patches` gives the order."""

import warnings
from functools import partial

from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.context_parallel.apply import ContextParallel
from gradloom.context_parallel.route import cp_attention
from gradloom.core import compiler_compat
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.spec import ParamSpec
from gradloom.engine.batches import to_device
from gradloom.engine.block_runner import BlockRunner
from gradloom.engine.casts import cast_inputs, follow_inputs
from gradloom.engine.engine import Engine
from gradloom.engine.install_kernels import install_kernels
from gradloom.engine.options import ModelOptions, Options, traces_whole_blocks
from gradloom.engine.protect import protect
from gradloom.engine.survey import Survey
from gradloom.expert_parallel.apply import ExpertParallel, group_experts
from gradloom.expert_parallel.balancing import Balancing
from gradloom.fp8.apply import Fp8
from gradloom.fp8.choice import gathered_in_fp8
from gradloom.fp8.gemm import fp8_matmul
from gradloom.grads.fuse import fuse_layers
from gradloom.grads.merged import merge_layers
from gradloom.kernels import runtime
from gradloom.model.patches import Patches
from gradloom.model.tokenwise import hidden_size
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding import owners
from gradloom.sharding.placement import default_bucket_mib
from gradloom.sharding.sharder import Sharder
from gradloom.skipping.apply import Skipping, has_blocks_of_its_own
from gradloom.skipping.plan import Planner
from gradloom.tensor_parallel import apply as tp
from gradloom.tensor_parallel.linear import saved_ops

_MIB = 1 << 20


class Assembly:
    def __init__(self, model: nn.Module, mesh: Mesh, options: Options, given: ModelOptions, found: Survey) -> None:
        self._model, self._mesh, self._options, self._given, self._found = model, mesh, options, given, found
        self._fast, self._patches = options.fast_paths(), Patches()
        self._runner = BlockRunner(options, self._fast, [*saved_ops, cp_attention, fp8_matmul], mesh)

    def engine(self) -> Engine:
        """Collective. An error before the weights are sharded leaves a plain model."""
        model, mesh, options, found, patches = self._model, self._mesh, self._options, self._found, self._patches
        try:
            expert_parallel = self._experts()
            if options.may("kernels") and runtime.unavailable(mesh.device) is None:
                install_kernels(model, mesh.device, self._fast, patches)
            tensor_parallel = self._tensor_parallel(experts_by_token=expert_parallel is not None)
            context_parallel = ContextParallel(found.info.decoder, mesh, patches) if mesh.layout.cp > 1 else None
            sharder = self._sharder(tensor_parallel, expert_parallel)
        except Exception:
            patches.undo()
            raise
        inner_axis = tensor_parallel or AxisRuntime()
        fp8 = self._fp8(sharder, inner_axis) if found.fp8_layers else None
        can_merge = options.fuse_wgrad and self._fuse(tensor_parallel)
        if options.dtype is not None:
            cut = {id(entry.param) for entry in sharder.entries if entry.spec.is_model_parallel}
            follow_inputs(model, options.dtype, lambda weight: id(weight) not in cut, patches)
        if expert_parallel is not None:
            expert_parallel.connect(sharder.schedule)
        balancing = self._balancing(sharder, context_parallel) if found.info.moe_layers else None
        skipping = self._skipping(context_parallel, balancing)
        self._wrap_blocks(sharder)
        if options.dtype is not None:
            cast_inputs(model, options.dtype)
        protect(model, sharder, patches)
        pipeline = None
        if found.plan is not None:
            move = partial(to_device, device=mesh.device)
            pipeline = Pipeline(model, found.plan, mesh, patches, sharder.entries, inner_axis, sharder.only, move)
        return Engine(
            model,
            mesh,
            options,
            sharder,
            fast=self._fast,
            dtype=found.compute,
            blocks=found.info.blocks,
            runner=self._runner,
            tensor_parallel=tensor_parallel,
            context_parallel=context_parallel,
            expert_parallel=expert_parallel,
            pipeline=pipeline,
            balancing=balancing,
            skipping=skipping,
            fp8=fp8,
            state_names=found.state_names,
            originals=found.filler.originals,
            patches=patches,
            can_merge=can_merge,
        )

    def _experts(self) -> ExpertParallel | None:
        runner, fused = self._runner, self._options.fuse_wgrad
        layers, fast, patches = self._found.info.moe_layers, self._fast, self._patches
        if self._mesh.layout.ep > 1:
            # Under tp the shared experts have transfers of their own, and other tokens than the routed ones.
            options = {"fused": fused, "overlaps_shared": self._mesh.layout.tp == 1}
            return ExpertParallel(self._model, layers, self._mesh, fast, patches, lambda: runner.compiling, **options)
        if fused:
            group_experts(layers, fast, patches, lambda: runner.compiling)
        return None

    def _tensor_parallel(self, experts_by_token: bool) -> tp.TensorParallel | None:
        overlap = self._options.is_open("tp_overlap") or self._options.tp_overlap
        return tp.apply(
            self._found.info,
            self._mesh,
            self._fast,
            self._patches,
            plan=self._given.tp_plan,
            overlap=overlap,
            experts_by_token=experts_by_token,
        )

    def _sharder(self, tensor_parallel: tp.TensorParallel | None, expert_parallel: ExpertParallel | None) -> Sharder:
        model, mesh, options, given, found = self._model, self._mesh, self._options, self._given, self._found
        by_expert = expert_parallel.axis_shards if expert_parallel else {}
        specs = {
            param: ParamSpec(
                names=aliases,
                shape=tuple(param.shape),
                axis_shards=(by_expert.get(param) or tp.axis_shard(param, mesh, tensor_parallel),),
                primary=found.stages[param][0] == mesh.stage,
            )
            for param, aliases in found.names.items()
        }
        params = owners.describe(
            model,
            mesh.layout,
            {param: spec.local_shape for param, spec in specs.items()},
            found.dtypes,
            given.units,
            given.conditional,
            dict.fromkeys(by_expert, ("ep",)),
            found.stages.__getitem__,
            gathered_in_fp8(model, found.fp8_layers, given.conditional),
        )
        bucket_mib = default_bucket_mib(mesh.device.type) if options.bucket_mib is None else options.bucket_mib
        return Sharder(
            list(specs.items()),
            params,
            mesh,
            partial(found.filler.fill, mesh=mesh),
            bucket_bytes=bucket_mib * _MIB,
            prefetch_bytes=options.prefetch_mib * _MIB,
            keep_gathered=options.keep_gathered,
            comm_dtype=options.reduce_dtype,
            negotiate=options.negotiate,
            offload_share=float(options.offload_optimizer),
        )

    def _fp8(self, sharder: Sharder, inner_axis: AxisRuntime) -> Fp8:
        return Fp8(self._found.fp8_layers, self._options.fp8_recipe, sharder, self._fast, self._patches, inner_axis)

    def _fuse(self, cut: tp.TensorParallel | None) -> bool:
        """Returns whether some layers can share a GEMM."""
        model, options, patches = self._model, self._options, self._patches
        fuse_layers(model, patches)
        wanted = options.may("merge_gemms") and self._mesh.layout.weight_shards == 1
        can_merge = wanted and (merge_layers(model, patches, self._fast) or (cut is not None and cut.can_merge))
        if options.merge_gemms and not can_merge:
            warnings.warn("merge_gemms found no trainable q, k, v or gate, up layers of a known family.", stacklevel=4)
        return can_merge

    def _balancing(self, sharder: Sharder, cut: ContextParallel | None) -> Balancing:
        return Balancing(
            self._model,
            self._found.info.moe_layers,
            self._mesh,
            self._patches,
            self._options.balance,
            self._options.balance_rate,
            own_tokens=cut.own_tokens if cut else lambda mask: mask,
            in_pass=lambda: sharder.ledger.running is not None,
            add_to=sharder.add_to,
        )

    def _skipping(self, context_parallel: ContextParallel | None, balancing: Balancing | None) -> Skipping | None:
        info, options, mesh = self._found.info, self._options, self._mesh
        if not (options.unpad or options.share_prefixes) or not has_blocks_of_its_own(info):
            return None
        planner = Planner(
            unpad=options.unpad,
            share_prefixes=options.share_prefixes,
            multiple=mesh.layout.tp * 2 * mesh.layout.cp,
            width=hidden_size(info.decoder.config),
            on_gpu=mesh.device.type == "cuda",
        )
        return Skipping(info, mesh, self._patches, self._fast, planner, context_parallel, balancing)

    def _wrap_blocks(self, sharder: Sharder) -> None:
        model, options, patches = self._model, self._options, self._patches
        blocks, layout = self._found.info.blocks, self._mesh.layout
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
        nested = any(inner in scoped for block in wrapped.values() for inner in block.modules() if inner is not block)
        traceable = traces_whole_blocks(layout) and not nested
        if options.compile and layout.tp > 1 and self._given.tp_plan is not None:
            self._runner.eager_once.update(wrapped.values())
        for name, block in wrapped.items():
            holding = partial(sharder.scopes.unsharded, scoped[block])
            self._runner.wrap(name, block, holding, patches, traceable=traceable)
