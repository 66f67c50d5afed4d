"""The multi-token prediction head that a checkpoint stores beside its model, and that transformers leaves unloaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradloom.core.errors import UsageError
from gradloom.hf import naming
from gradloom.hf.lazy import SourceTensor
from gradloom.hf.tracing import Conversion

ATTRIBUTE = "gradloom_stored_head"
"""The attribute in which the module that holds such a head keeps its `StoredHead`."""

# Each layout gives the stored names of a depth's modules. DeepSeek's depths follow the blocks, under their prefix.
_DEEPSEEK = {"enorm": "enorm.", "hnorm": "hnorm.", "eh_proj": "eh_proj.", "norm": "shared_head.norm.", "block": ""}
_DEEPSEEK_ANCHOR = re.compile(r"(.*\blayers\.(\d+)\.)eh_proj\.weight")
_DEEPSEEK_COPIES = {"embed_tokens.weight": "embedding", "shared_head.head.weight": "head"}
_QWEN = {
    "enorm": "pre_fc_norm_embedding.",
    "hnorm": "pre_fc_norm_hidden.",
    "eh_proj": "fc.",
    "norm": "norm.",
    "block": "layers.0.",
    "e_proj": "fc_embedding.",
    "h_proj": "fc_hidden.",
    "mixer": "hyper_connection_mixer.",
}


@dataclass(frozen=True)
class StoredDepth:
    prefix: str
    layout: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class StoredHead:
    """How the tensors of a head's module, by their names in it, map to a source's."""

    values: dict[str, SourceTensor]
    """The first values, of a head on the meta device."""
    dtypes: dict[str, torch.dtype]
    names: dict[str, str]
    """The names that `conversions` take. Those that none takes are the stored ones."""
    conversions: list[Conversion]
    copies: dict[str, str]
    """The stored copies of the model's own "embedding" and "head", which the depths share with it."""
    stored_names: frozenset[str]

    def __deepcopy__(self, memo: object) -> "StoredHead":
        return self


def find_depths(files: Mapping[str, SourceTensor], blocks: int) -> list[StoredDepth]:
    """Returns where the files of a model with this many blocks have each prediction depth."""
    if "mtp.pre_fc_norm_hidden.weight" in files:
        return [StoredDepth("mtp.", _QWEN)]
    anchors = {int(match[2]): match[1] for match in map(_DEEPSEEK_ANCHOR.fullmatch, files) if match}
    return [StoredDepth(anchors[index], _DEEPSEEK) for index in sorted(anchors) if index >= blocks]


def match_head(model: Any, head: nn.Module, depths: list[StoredDepth], files: Mapping[str, SourceTensor]) -> StoredHead:
    """Matches a module with `depths` to the files, by the model's own rules. Raises unless they are the same head."""
    state = head.state_dict()
    names = {}
    for name in state:
        _, index, part, rest = name.split(".", 3)
        depth = depths[int(index)]
        names[name] = f"{depth.prefix}{depth.layout[part]}{rest}"
    shapes = {names[name]: tuple(tensor.shape) for name, tensor in state.items()}
    own = {name: lazy for name, lazy in files.items() if name.startswith(tuple(depth.prefix for depth in depths))}
    copies = {depth.prefix + leaf: role for depth in depths for leaf, role in _DEEPSEEK_COPIES.items()}
    copies = {name: role for name, role in copies.items() if name in own}
    match = naming.match(model, shapes, {name: lazy for name, lazy in own.items() if name not in copies})
    problems = [f"it has no use for {name}" for name in match.unused]
    for name, shape in shapes.items():
        if name not in match.tensors:
            problems.append(f"the checkpoint lacks {name}")
        elif match.tensors[name].shape != shape:
            problems.append(f"{name} is stored as {match.tensors[name].shape}, not {shape}")
    if problems:
        raise UsageError(
            f"gradloom builds the checkpoint's MTP head like the last block of {type(model).__name__}, but "
            f"{problems[0]}. Train the model without its head, which an export then keeps unchanged."
        )
    to_convert = {name: shape for name, shape in shapes.items() if name not in match.renamed}
    stored_shapes = {name: lazy.shape for name, lazy in own.items()}
    conversions = naming.record_saving(model, match.rules, to_convert, stored_shapes) if to_convert else []
    return StoredHead(
        values={name: match.tensors[names[name]] for name in state},
        dtypes={name: match.tensors[names[name]].dtype for name in state},
        names={name: match.renamed.get(stored, stored) for name, stored in names.items()},
        conversions=conversions,
        copies=copies,
        stored_names=frozenset(own),
    )


def stored_heads(model: nn.Module) -> dict[str, StoredHead]:
    """Returns the model's heads that came from its source, by their modules' names."""
    return {name: vars(module)[ATTRIBUTE] for name, module in model.named_modules() if ATTRIBUTE in vars(module)}


def first_values(model: nn.Module) -> dict[str, SourceTensor]:
    """Returns the stored values of the tensors of such heads that are on the meta device, by the model's names."""
    return {f"{path}.{name}": lazy for path, head in stored_heads(model).items() for name, lazy in head.values.items()}
