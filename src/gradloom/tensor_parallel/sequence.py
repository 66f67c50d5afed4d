"""Shards the hidden state by tokens where it enters a stack of blocks, and gathers it where it leaves.

Hooks on the blocks do that. They stay outside compile and recompute, so all blocks run the same code. A token shard
is recognised by its storage, which views and detached copies share.
"""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.transformers_compat import CHECKPOINT_ATTRIBUTE
from gradloom.core.trees import map_tensors
from gradloom.model.families import PER_LAYER_INPUT
from gradloom.model.layers import first_argument, has_dropout, may_add_between_blocks
from gradloom.model.patches import Patches
from gradloom.tensor_parallel.collectives import SharedState, Site, redistribute
from gradloom.tensor_parallel.placements import REPLICATE, SHARD_TOKENS
from gradloom.tensor_parallel.structure import StackedBlock

_TOKENS_ARGUMENT = "gradloom_tokens"
_SHAPE_ERROR = re.compile("shape|size|dimension")


@dataclass
class _StackCall:
    """A running forward of a module that calls blocks."""

    unchained: bool
    """Whether every block gathers its output. Otherwise the blocks are chained: each hands the next its token shard."""
    block: str | None = None
    """The block that is running, or that ran last, while the hidden state is sharded."""
    pending: bool = False
    """Whether a block's sharded output has yet to reach a block that gathers."""


class SequenceSharding:
    def __init__(self, state: SharedState) -> None:
        self.site = Site("the hidden states", state)
        self._tokens: WeakKeyDictionary[UntypedStorage, tuple[int, ...]] = WeakKeyDictionary()
        self._call: _StackCall | None = None
        self._unchained_inputs: WeakSet[UntypedStorage] = WeakSet()
        """The blocks' inputs in unchained calls, by which a recomputation knows that it has to gather too."""
        self._gathers_output = False

    def tokens_of(self, x: Tensor) -> tuple[int, ...] | None:
        """Return the unsharded leading shape of a block's sharded input or output, or None for any other tensor."""
        return self._tokens.get(x.untyped_storage()) if type(x) is Tensor and not x.is_sparse else None

    def continue_with(self, x: Tensor, tokens: tuple[int, ...] | None) -> None:
        """Go on from `x`, which blocks on another device have computed."""
        if self._call is not None:
            self._call.pending = False
        if tokens is not None:
            self._tokens[x.untyped_storage()] = tokens

    def attach_to_block(self, block: StackedBlock, patches: Patches) -> None:
        site = Site(block.name, self.site.state)
        before = functools.partial(self._before, block, site, first_argument(block.module))
        patches.before(block.module, before, with_kwargs=True)
        patches.after(block.module, functools.partial(self._after, block, site), with_kwargs=True, prepend=True)

    def attach_to_caller(self, module: nn.Module, patches: Patches) -> None:
        inner = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            outer = self._call
            self._begin(module, args, kwargs)
            try:
                return self._finish(inner(*args, **kwargs))
            except (RuntimeError, IndexError) as error:
                self._explain(error)
                raise
            finally:
                self._call = outer

        patches.forward(module, functools.wraps(inner)(compiler_compat.never_compiled(forward, recursive=False)))

    @compiler_compat.never_compiled
    def _begin(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._call = _StackCall(unchained=may_add_between_blocks(module, args, kwargs))

    @compiler_compat.never_compiled
    def _explain(self, error: Exception) -> None:
        block = self._call and self._call.block
        if block and type(error) in (RuntimeError, IndexError) and _SHAPE_ERROR.search(str(error)):
            raise GradloomError(
                f"The model failed in or after {block}, where sequence_parallel leaves each rank only some of the "
                f"hidden state's tokens: {error}\nThat happens if it combines the hidden state with a tensor that has "
                "all tokens. Turn sequence_parallel off. If it still fails then, check the shapes of its inputs."
            ) from error

    @compiler_compat.never_compiled
    def _finish(self, result: Any) -> Any:
        """Gather the token shards in a result, such as those of `output_hidden_states`."""
        self._check_chain("the last block of its stack did not run after it")
        return map_tensors(result, self._unsharded)

    def _unsharded(self, x: Tensor) -> Tensor:
        tokens = self.tokens_of(x)
        return x if tokens is None else redistribute(x, SHARD_TOKENS, REPLICATE, self.site, tokens=tokens)

    def _check_chain(self, problem: str) -> None:
        if self._call is not None and self._call.pending:
            raise _broken_chain(self._call.block, problem)

    @compiler_compat.never_compiled
    def _before(self, block: StackedBlock, site: Site, name: str, _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else kwargs.get(name)
        if not isinstance(x, Tensor) or x.dim() < 2 or not x.is_floating_point():
            raise GradloomError(
                f"sequence_parallel needs the first argument of {block.name} to be a tensor of hidden states, but it "
                f"is a {type(x).__name__}. Turn sequence_parallel off."
            )
        call = self._call
        tokens = self.tokens_of(x)
        recomputing = torch_compat.graph_task_id() >= 0
        unchained = call is not None and call.unchained
        if type(x) is Tensor and unchained:
            self._unchained_inputs.add(x.untyped_storage())
        elif type(x) is Tensor and recomputing:
            unchained = x.untyped_storage() in self._unchained_inputs
        self._gathers_output = block.last or unchained
        if recomputing and tokens is None and not (block.first or unchained):
            raise GradloomError(
                f"{block.name} is recomputed from a copy of its input, so sequence_parallel can't tell how that is "
                "sharded. Use recompute=True instead of this kind of checkpointing."
            )
        if call is None and not (recomputing or block.last):
            raise GradloomError(
                f"{block.name} was called outside its model's forward. Under sequence_parallel it returns only this "
                "rank's tokens: call the model, with output_hidden_states=True if you need them."
            )
        if tokens is None:
            self._check_chain(f"it was changed or dropped before {block.name} ran")
            tokens = tuple(x.shape[:-1])
            x = redistribute(x, REPLICATE, SHARD_TOKENS, site)
            self._tokens[x.untyped_storage()] = tokens
        elif not site.is_token_shard(x, tokens):
            raise _broken_chain(call and call.block, f"it was reshaped before {block.name} ran")
        if call is not None:
            call.block = block.name
        if kwargs.get(PER_LAYER_INPUT) is not None or (len(args) > 1 and _takes_own_input(type(block.module).forward)):
            args, kwargs = _with_own_input_sharded(args, kwargs, tokens, site)
        kwargs = {**kwargs, _TOKENS_ARGUMENT: tokens}
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, name: x})

    @compiler_compat.never_compiled
    def _after(self, block: StackedBlock, site: Site, _: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
        tokens = kwargs[_TOKENS_ARGUMENT]
        several = type(result) in (tuple, list)
        out = result[0] if several else result
        if not site.is_token_shard(out, tokens):
            raise GradloomError(
                f"sequence_parallel needs {block.name} to return hidden states for the tokens that it was given, "
                "alone or first in a tuple. Turn sequence_parallel off."
            )
        if self._call is not None:
            self._call.pending = not self._gathers_output
            self._call.block = None if self._gathers_output else block.name
        if not self._gathers_output:
            self._tokens[out.untyped_storage()] = tokens
            return result
        out = redistribute(out, SHARD_TOKENS, REPLICATE, site, tokens=tokens)
        return type(result)((out, *result[1:])) if several else out


@functools.cache
def _takes_own_input(forward: Callable[..., Any]) -> bool:
    return list(inspect.signature(forward).parameters)[2:3] == [PER_LAYER_INPUT]


def _with_own_input_sharded(
    args: tuple, kwargs: dict[str, Any], tokens: tuple[int, ...], site: Site
) -> tuple[tuple, dict[str, Any]]:
    """Shard the embedding that each of Gemma 4's blocks gets beside the hidden state, and combines with that."""
    by_name = PER_LAYER_INPUT in kwargs
    x = kwargs[PER_LAYER_INPUT] if by_name else args[1]
    if x is None or x.shape[:-1] != tokens:
        return args, kwargs
    x = redistribute(x.contiguous(), REPLICATE, SHARD_TOKENS, site)
    return (args, kwargs | {PER_LAYER_INPUT: x}) if by_name else ((args[0], x, *args[2:]), kwargs)


def _broken_chain(name: object, problem: str) -> GradloomError:
    return GradloomError(
        f"Under sequence_parallel the output of {name or 'a block'} holds only this rank's tokens, and must go "
        f"straight to another block, but {problem}. Turn sequence_parallel off."
    )


class BlockForward:
    """Tells a block's layers the unsharded shape of its input. That comes as an argument, so that a recomputation
    sees the right one."""

    def __init__(self, module: nn.Module, state: SharedState) -> None:
        self.module: Any = module
        self.inner = module.forward
        self.state = state
        self.has_dropout = has_dropout(module)

    def forward(self, *args: Any, gradloom_tokens: tuple[int, ...] | None = None, **kwargs: Any) -> Any:
        block = self.module
        if gradloom_tokens is None or not (getattr(block, "gradient_checkpointing", False) and block.training):
            return self._with_tokens(gradloom_tokens, self.inner, *args, **kwargs)
        # transformers' own checkpointing would recompute only the forward that this one wraps.
        checkpoint = getattr(block, CHECKPOINT_ATTRIBUTE, None)
        setattr(block, CHECKPOINT_ATTRIBUTE, functools.partial(self._checkpoint, checkpoint, gradloom_tokens))
        try:
            return self._with_tokens(gradloom_tokens, self.inner, *args, **kwargs)
        finally:
            setattr(block, CHECKPOINT_ATTRIBUTE, checkpoint)

    def _checkpoint(self, checkpoint: Any, tokens: tuple[int, ...], fn: Any, *args: Any, **kwargs: Any) -> Any:
        self.state.rng.use(own=False)
        return checkpoint(functools.partial(self._with_tokens, tokens, fn), *args, **kwargs)

    def _with_tokens(self, tokens: tuple[int, ...] | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self.state.tokens
        self.state.tokens = tokens
        try:
            return self.state.rng.enclose(self.has_dropout and self.module.training, self._run, (fn, args, kwargs), {})
        finally:
            self.state.tokens = outer

    def _run(self, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.state.tokens is not None:
            self.state.rng.use(own=True)
        return fn(*args, **kwargs)
