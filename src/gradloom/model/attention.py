"""What an attention module says about its heads, in the attributes from which it takes its shapes."""

import re
from typing import Any, NamedTuple

from torch import nn

_HEAD_SIZE = re.compile(r"(attention_)?head_(dim|size)|(d|dim)_head|d_k|key_value_proj_dim")
_HEADS = re.compile(r"((n|num)_?)?((attention|attn|q|query|local)_)?heads?|nh")
_KV_HEADS = re.compile(r"((n|num)_?)?(local_)?((kv|key_value)_heads?|heads?_kv)")
_QUERIES_PER_KV = re.compile(r"num_(key_value|kv)_groups|num_queries_per_kv|n_rep")
_ALL_HEADS_SIZE = re.compile(r"split_size|all_head_size|inner_dim")


class AttentionHeads(NamedTuple):
    queries: int
    key_values: int

    def seen_by(self, name: str) -> int | None:
        """Return the number of heads that a module such as `q_norm` acts on, if its name's first letter tells."""
        letter = name.rpartition(".")[2][:1]
        return {"q": self.queries, "k": self.key_values, "v": self.key_values}.get(letter)


def head_numbers(module: nn.Module) -> tuple[int, int]:
    """Return the size and the number of a module's heads. Either is 0 if no attribute gives it."""
    size, count = (next(iter(_attributes(module, pattern).values()), 0) for pattern in (_HEAD_SIZE, _HEADS))
    return size, count


def _attributes(module: nn.Module, pattern: re.Pattern[str]) -> dict[str, int]:
    return {k: v for k, v in vars(module).items() if type(v) is int and v > 0 and pattern.fullmatch(k)}


def attributes_for(
    module: nn.Module, old: AttentionHeads, new: AttentionHeads, head_size: int, in_config: bool
) -> dict[str, Any]:
    """Return the attributes that make a module run with `new` numbers of heads. With `in_config`, that includes a
    config, from which a module may read how to split a fused projection."""
    values: dict[str, Any] = {}
    for pattern, before, after in (
        (_HEADS, old.queries, new.queries),
        (_KV_HEADS, old.key_values, new.key_values),
        (_QUERIES_PER_KV, old.queries // old.key_values, new.queries // new.key_values),
        (_ALL_HEADS_SIZE, old.queries * head_size, new.queries * head_size),
    ):
        values |= {name: after for name, value in _attributes(module, pattern).items() if value == before}
    config = vars(module).get("config")
    if in_config and hasattr(config, "num_key_value_heads"):
        values["config"] = _LocalConfig(config, new)
    return values


class _LocalConfig:
    """The model's config as one attention module sees it: with other numbers of heads, and otherwise live."""

    def __init__(self, config: Any, heads: AttentionHeads) -> None:
        self.whole_config = config
        self.num_attention_heads = heads.queries
        self.num_key_value_heads = heads.key_values

    def __getattr__(self, name: str) -> Any:
        if name == "whole_config":
            raise AttributeError(name)
        return getattr(self.whole_config, name)
