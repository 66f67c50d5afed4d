"""Which weights stay quantised, how model parallelism shards their blocks, and their layers' new forwards."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.packing import BLOCK, Codec, Packing
from gradloom.core.spec import ParamSpec, Slicing, Strip, ceil_div
from gradloom.grads.linear import GEMM_OF
from gradloom.grads.packed import Decoder, PackedGemm, PackedWeight, packed_conv1d_forward, packed_forward
from gradloom.grads.stacks import PackedStack
from gradloom.kernels import dequantize, runtime
from gradloom.model.adapters import adapts_by_factors, own_modules, wrappers
from gradloom.model.experts import find_expert_stacks, projections
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_conv1d, is_linear, is_weight_layer, prediction_heads
from gradloom.model.patches import Patches, around, foreign_forward, has_own_forward


class Candidate(NamedTuple):
    """A weight of a linear layer or of experts, which can stay quantised."""

    module: Any
    attribute: str
    transposed: bool
    """Whether the model holds it as [..., inputs, outputs]."""
    is_experts: bool
    kind: type[PackedWeight] = PackedWeight
    """What the module finds in the weight's place."""


def candidates(info: ModelInfo) -> dict[nn.Parameter, Candidate]:
    """Returns the frozen weights of the blocks' linear layers and experts, but for routers, heads and tied weights."""
    holders = Counter(param for module in info.model.modules() for param in module.parameters(recurse=False))
    result = {}
    for candidate in (*_linear_layers(info), *_experts(info)):
        param = getattr(candidate.module, candidate.attribute)
        if holders[param] == 1 and not param.requires_grad and param.is_floating_point():
            result[param] = candidate
    return result


def _linear_layers(info: ModelInfo) -> Iterator[Candidate]:
    sensitive = (*prediction_heads(info.model), *info.routers.values())
    left_out = {inner for module in sensitive for inner in module.modules()}
    for adapter in info.adapters.values():  # peft adds an adapter of a parameter to that parameter's values.
        if any("parameter_name" in vars(wrapper) for wrapper in wrappers(adapter)):
            left_out.update(adapter.modules())
    for block in (info.blocks or {"": info.model}).values():
        for _, layer in own_modules(block):
            is_layer = is_weight_layer(layer) and not isinstance(layer, nn.Embedding)
            if is_layer and not foreign_forward(layer) and layer not in left_out:
                yield Candidate(layer, "weight", is_conv1d(layer), is_experts=False)


def _experts(info: ModelInfo) -> Iterator[Candidate]:
    for layer in info.moe_layers:
        names: tuple[str, ...] = projections(layer.experts)
        if layer.unknown_forward() is None and all(adapts_by_factors(wrapper, names) for wrapper in layer.adapters):
            yield from (Candidate(layer.experts, name, layer.transposed, True) for name in names)
    for stack in find_expert_stacks(info.model):
        names = tuple(name for name, param in stack.module.named_parameters(recurse=False) if param.ndim == 3)
        if all(adapts_by_factors(wrapper, names) for wrapper in stack.adapters):
            yield Candidate(stack.module, stack.attribute, False, True, PackedStack)


def packed_spec(spec: ParamSpec, packing: Packing) -> tuple[ParamSpec, Decoder]:
    """Returns the spec of a weight's packed bytes, and how this rank decodes its part of them.

    Rows and experts are sharded as they are. Along the inputs, a rank holds every block that has any of its inputs.
    A block that lies across two ranks' shards belongs to the first, and the second borrows it.
    """
    (shard,) = spec.axis_shards
    slicing = shard.slicing
    last = len(spec.shape) - 1
    inputs = packing.rows_shape[-1]
    decoder = Decoder(codec=packing.codec, inputs=inputs)
    if spec.local_shape == spec.shape and slicing.unpadded_size == slicing.size:
        slicing = Slicing.replicated(packing.packed_shape, slicing.strips[0].copies)
    elif packing.transposed and slicing.dim >= last - 1:
        slicing = replace(slicing, dim=2 * last - 1 - slicing.dim)
    if slicing.dim == last:
        slicing, decoder = _by_blocks(slicing, packing.codec)
    shards = (shard._replace(slicing=slicing),)
    return replace(spec, shape=packing.packed_shape, axis_shards=shards, packing=packing), decoder


def equalised(specs: Mapping[nn.Parameter, ParamSpec], mesh: Mesh) -> dict[nn.Parameter, ParamSpec]:
    """Pads packed shards to the most blocks that any rank holds, so that all plan the same buckets. Collective."""
    mine = [spec.slicings[0].size for spec in specs.values()]
    sizes = mesh.host.combine(mine, lambda first, second: [*map(max, first, second)], "the packed shards' sizes")
    padded = {}
    for (param, spec), size in zip(specs.items(), sizes, strict=True):
        (shard,) = spec.axis_shards
        padded[param] = replace(spec, axis_shards=(shard._replace(slicing=replace(shard.slicing, size=size)),))
    return padded


def _by_blocks(slicing: Slicing, codec: Codec) -> tuple[Slicing, Decoder]:
    size = codec.block_bytes
    strips = []
    windows = []
    held = 0
    for strip in slicing.strips:
        first, offset = divmod(strip.full, BLOCK)
        first_owned = ceil_div(strip.full, BLOCK)
        end = ceil_div(strip.full + strip.length, BLOCK)
        windows.append(Strip(local=strip.local, full=held * BLOCK + offset, length=strip.length))
        for start, stop, borrowed in ((first, first_owned, True), (first_owned, end, False)):
            if stop > start:
                length = (stop - start) * size
                strips.append(replace(strip, local=held * size, full=start * size, length=length, borrowed=borrowed))
                held += stop - start
    is_exact = windows == [Strip(local=0, full=0, length=slicing.size)]
    window = None if is_exact else replace(slicing, strips=tuple(windows))
    decoder = Decoder(codec=codec, inputs=slicing.size if is_exact else max(held, 1) * BLOCK, window=window)
    return replace(slicing, size=max(held, 1) * size, strips=tuple(strips)), decoder


def install(
    weights: Mapping[nn.Parameter, tuple[Candidate, Packing, Decoder]],
    dtypes: Mapping[nn.Parameter, torch.dtype],
    may_use_kernel: bool,
    patches: Patches,
) -> None:
    """Has the layers compute with their parameters, which the sharder has filled with packed bytes.

    Each layer's `PackedWeight` outlasts the engine, as its bytes do, so the model still runs after `engine.close()`.
    """
    for param, (candidate, packing, decoder) in weights.items():
        module = candidate.module
        decoder = replace(decoder, kernel=may_use_kernel and _kernel_works(packing.codec, param.device))
        vars(module)[candidate.attribute] = candidate.kind.of(param, packing, decoder, dtypes[param])
        if not torch_compat.has_state_dict_hook(module, _decode_in_state_dict):
            module.register_state_dict_post_hook(_decode_in_state_dict)
        if candidate.is_experts:
            continue
        if not is_linear(module):
            patches.forward(module, compiler_compat.never_compiled(around(module.forward, _recomputed)))
            continue
        patches.set(module, GEMM_OF, PackedGemm(param, decoder, candidate.transposed))
        if not has_own_forward(module):  # Tensor parallelism's forward takes any `Gemm`.
            forward = packed_conv1d_forward if candidate.transposed else packed_forward
            patches.forward(module, MethodType(forward, module))


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A subclass with a forward of its own decodes the weight where it reads it. Backward has it do that again."""
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _decode_in_state_dict(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Bare bytes under a weight's name would be saved without a word, and read back as its values."""
    for name, weight in vars(module).items():
        if isinstance(weight, PackedWeight) and weight.param is torch_compat.own_parameter(module, name):
            state[prefix + name] = weight


@cache
def _kernel_works(codec: Codec, device: torch.device) -> bool:
    """Tries the kernel on this device. It must give the reference's bits."""
    if device.type != "cuda" or runtime.unavailable(device):
        return False
    # Bytes of this range are finite numbers of moderate size in every format.
    generator = torch.Generator().manual_seed(0)
    packed = torch.randint(48, 72, (35, 3, codec.block_bytes), generator=generator, device="cpu").to(torch.uint8)
    packed[..., : codec.code_bytes] = torch.randint(256, (35, 3, codec.code_bytes), generator=generator, device="cpu")
    arguments = packed.flatten(1).to(device), codec, 3 * BLOCK - 24, torch.bfloat16
    ours = dequantize.decode(*arguments).nan_to_num()
    if (ours != dequantize.reference(*arguments).nan_to_num()).any():
        warnings.warn(f"The kernel that decodes {codec.codes} is wrong on this GPU, so PyTorch decodes.", stacklevel=1)
        return False
    return True
