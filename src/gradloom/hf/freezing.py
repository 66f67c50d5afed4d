"""Freezing parameters by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.hf.adapters.merging import Merger


def freeze(model: nn.Module, patterns: Iterable[str], *, what: str = "The pattern") -> list[str]:
    """Freezes the parameters that match, and returns their names. Call it before `parallelize`.

    A pattern is shell-style, and matches any run of whole words of a name: `embed_tokens`, `layers.0`,
    `layers.[0-7].mlp` or `*norm`. A tied weight is frozen under all its names. `what` is the flag, for errors.
    """
    merger, frozen = Merger(model), set()
    named = list(model.named_parameters(remove_duplicate=False))
    spellings = [(f".{spelt}.", param) for name, param in named for spelt in (name, merger.plain_name(name)) if spelt]
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = {id(param) for name, param in spellings if fnmatchcase(name, f"*.{pattern}.*")}
        if not matched:
            first, middle = (merger.plain_name(name) or name for name, _ in (named[0], named[len(named) // 2]))
            raise UsageError(f"{what} {pattern!r} matches no parameter. Names look like {first!r} and {middle!r}.")
        frozen |= matched
    if frozen and not any(param.requires_grad and id(param) not in frozen for _, param in named):
        raise UsageError(f"{what} would leave nothing to train. Freeze less.")
    for _, param in named:
        if id(param) in frozen:
            param.requires_grad_(False)
    return [name for name, param in model.named_parameters() if id(param) in frozen]
