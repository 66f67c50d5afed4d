"""Splits the hidden state where it enters a stack of blocks, and gathers it where it leaves.

These are hooks on the blocks, so they stay outside compile and recompute, and all blocks run the same code. A split
tensor is known by its memory, which views and detached copies share.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.trees import tensors_in
from gradloom.model.layers import is_pretrained
from gradloom.model.patches import Patches
from gradloom.tensor_parallel.functions import Site
from gradloom.tensor_parallel.layers import Context, gather_tokens, input_name, is_split, split_tokens
from gradloom.tensor_parallel.structure import Block

_ARGUMENT = "gradloom_tokens"
_SHAPE_ERROR = re.compile("shape|size|dimension")


def may_edit_between_blocks(module: Any, inputs: dict[str, Any]) -> bool:
    """Whether a transformers decoder was given activations besides its embeddings. It may add them to the hidden state
    between its blocks, as Qwen3-VL does with image features."""
    others = {name: value for name, value in inputs.items() if name not in ("inputs_embeds", "attention_mask")}
    return is_pretrained(module) and any(tensor.is_floating_point() for tensor in tensors_in(others))


class Stacks:
    def __init__(self, context: Context, site: Site) -> None:
        self._context, self._site = context, site
        self._tokens: WeakKeyDictionary[UntypedStorage, tuple[int, ...]] = WeakKeyDictionary()
        self._running = False
        self._unfinished: str | None = None
        """The block whose split output no block has taken yet."""
        self._unchained = False
        """Whether every block gathers its output in the running call."""
        self._unchained_inputs: WeakSet[UntypedStorage] = WeakSet()
        """The inputs of such calls' blocks, by which their recomputation is recognised."""
        self._gathers_output = False
        self._current: str | None = None
        """The block that is running, or that ran last, while the hidden state is split."""

    def attach(self, block: Block, site: Site, patches: Patches) -> None:
        before = partial(self._before, block, site, input_name(block.module))
        patches.before(block.module, before, with_kwargs=True)
        after = partial(self._after, block, site)
        patches.after(block.module, after, with_kwargs=True, prepend=True)

    def tokens_of(self, x: Tensor) -> tuple[int, ...] | None:
        """The whole leading shape of a block's split input or output. None for a whole tensor."""
        return self._tokens.get(x.untyped_storage()) if type(x) is Tensor and not x.is_sparse else None

    def adopt(self, x: Tensor, tokens: tuple[int, ...] | None) -> None:
        """`x` comes from another stage, where the stack has gone on."""
        self._unfinished = None
        if tokens is not None:
            self._tokens[x.untyped_storage()] = tokens

    @contextmanager
    def running(self, unchained: bool = False) -> Iterator[None]:
        """Around the forward of a module that calls blocks."""
        outer = self._running, self._unfinished, self._unchained, self._current
        self._running, self._unfinished, self._unchained, self._current = True, None, unchained, None
        try:
            yield
        except (RuntimeError, IndexError) as error:
            raw = type(error) in (RuntimeError, IndexError)
            if self._current is None or not raw or not _SHAPE_ERROR.search(str(error)):
                raise
            raise GradloomError(
                f"The model failed in or after {self._current}, where sequence_parallel leaves each rank only some "
                f"of the hidden state's tokens: {error}\nThat happens if it combines the hidden state with a tensor "
                "that has all tokens. Turn sequence_parallel off."
            ) from error
        finally:
            self._running, self._unfinished, self._unchained, self._current = outer

    @compiler_compat.never_compiled
    def finish(self, result: Any) -> Any:
        """Gather the split tensors in that module's result, such as those of `output_hidden_states`."""
        if self._unfinished is not None:
            raise _broken_chain(self._unfinished, "the last block of its stack did not run after it")
        return self._whole(result)

    def _whole(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            tokens = self.tokens_of(value)
            return value if tokens is None else gather_tokens(value, tokens, self._site, self._context)
        if type(value) in (tuple, list):
            return type(value)(self._whole(item) for item in value)
        if isinstance(value, dict):
            for key in list(value):
                value[key] = self._whole(value[key])
        return value

    @compiler_compat.never_compiled
    def _before(self, block: Block, site: Site, name: str, _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else kwargs.get(name)
        if not isinstance(x, Tensor) or x.dim() < 2 or not x.is_floating_point():
            raise GradloomError(
                f"sequence_parallel needs the first argument of {block.name} to be a tensor of hidden states, but it "
                f"is a {type(x).__name__}. Turn sequence_parallel off."
            )
        tokens, recomputing = self.tokens_of(x), torch_compat.graph_task_id() >= 0
        unchained = self._unchained
        if type(x) is Tensor and unchained:
            self._unchained_inputs.add(x.untyped_storage())
        elif type(x) is Tensor and recomputing:
            unchained = x.untyped_storage() in self._unchained_inputs
        self._gathers_output = block.last or unchained
        if recomputing and tokens is None and not (block.first or unchained):
            raise GradloomError(
                f"{block.name} is recomputed from a copy of its input, so sequence_parallel can't tell how that is "
                "split. Use recompute=True instead of this kind of checkpointing."
            )
        if not (recomputing or self._running or block.last):
            raise GradloomError(
                f"{block.name} was called outside its model's forward. Under sequence_parallel it returns only this "
                "rank's tokens: call the model, with output_hidden_states=True if you need them."
            )
        if tokens is None and self._unfinished is not None:
            raise _broken_chain(self._unfinished, f"it was changed or dropped before {block.name} ran")
        if tokens is None:
            tokens, x = tuple(x.shape[:-1]), split_tokens(x, site, self._context)
            self._tokens[x.untyped_storage()] = tokens
        elif not is_split(x, tokens, site.size):
            raise _broken_chain(self._unfinished or "a block", f"it was reshaped before {block.name} ran")
        self._current = block.name
        kwargs = {**kwargs, _ARGUMENT: tokens}
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, name: x})

    @compiler_compat.never_compiled
    def _after(self, block: Block, site: Site, _: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
        tokens, several = kwargs[_ARGUMENT], type(result) in (tuple, list)
        out = result[0] if several else result
        if not is_split(out, tokens, site.size):
            raise GradloomError(
                f"sequence_parallel needs {block.name} to return hidden states for the tokens that it was given, "
                "alone or first in a tuple. Turn sequence_parallel off."
            )
        if self._running:
            self._unfinished = None if self._gathers_output else block.name
        if not self._gathers_output:
            self._tokens[out.untyped_storage()] = tokens
            return result
        self._current = None
        out = gather_tokens(out, tokens, site, self._context)
        return type(result)((out, *result[1:])) if several else out


def _broken_chain(name: str, what: str) -> GradloomError:
    return GradloomError(
        f"Under sequence_parallel the output of {name} holds only this rank's tokens, and must go straight to another "
        f"block, but {what}. Turn sequence_parallel off."
    )
