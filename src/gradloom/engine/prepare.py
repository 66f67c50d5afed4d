"""Reading a model before anything changes it: its ties, and whether all ranks have the same one."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

import torch
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.core.errors import RankError, UsageError


def find_ties(model: nn.Module) -> dict[nn.Parameter, tuple[str, ...]]:
    """Each parameter's names. Parameters that are the same memory, as `load_state_dict(assign=True)` leaves tied
    ones, become one."""
    first: dict[object, nn.Parameter] = {}
    names: dict[nn.Parameter, list[str]] = {}
    for name, param in list(model.named_parameters(remove_duplicate=False)):
        _check_parameter(name, param)
        if not param.is_meta and param.numel():
            same = first.setdefault((param.device, param.data_ptr(), param.shape, param.stride(), param.dtype), param)
            if same is not param:
                parent, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(parent), leaf, param := same)
        names.setdefault(param, []).append(name)
    extents = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes, names[p][0])
        for p in first.values()
        if p.permute(p.dim_order()).is_contiguous()
    )
    for (device, _, end, one), (other_device, start, _, other) in pairwise(extents):
        if device == other_device and start < end:
            raise UsageError(f"{one} and {other} overlap in memory. Tie them as one parameter, or clone one of them.")
    if not names:
        raise UsageError("The model has no parameters.")
    return {param: tuple(aliases) for param, aliases in names.items()}


def _check_parameter(name: str, param: nn.Parameter) -> None:
    if isinstance(param, nn.UninitializedParameter):
        raise UsageError(f"{name} has no shape yet. Run the lazy module once before parallelize.")
    if not issubclass(type(param), nn.Parameter) or param.layout != torch.strided or param.is_complex():
        raise UsageError(f"{name} is a {type(param).__name__} of {param.dtype}; gradloom needs plain real parameters.")


def check_modules(model: nn.Module, mesh: Mesh) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None and mesh.size > 1:
            raise UsageError(f"{name} has max_norm, which would change its weight differently on each rank. Remove it.")


def agree(model: nn.Module, settings: Sequence[str], mesh: Mesh) -> None:
    """Raise on every rank unless all have the same model and settings."""
    lines = [
        *settings,
        *(_describe(name, param) for name, param in model.named_parameters(remove_duplicate=False)),
        f"{len(list(model.parameters()))} distinct parameters",
        *(_describe(name, buffer) for name, buffer in model.named_buffers()),
    ]
    if (other := mesh.host.first_to_differ("\n".join(lines), "parallelize")) is not None:
        both = mesh.host.all_gather_object(lines if mesh.rank in (0, other) else [], "parallelize")
        a, b = next((a, b) for a, b in zip_longest(both[0], both[other], fillvalue="nothing") if a != b)
        raise RankError(f"The ranks differ: rank 0 has {a}, where rank {other} has {b}. Build the same model on all.")


def _describe(name: str, tensor: torch.Tensor) -> str:
    text = f"{name} of shape {tuple(tensor.shape)}, {tensor.dtype}"
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        text += ", frozen"
    if tensor.is_meta:
        text += ", meta"
    return text
