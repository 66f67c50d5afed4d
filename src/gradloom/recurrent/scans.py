"""Each kind of recurrence over a forest of documents, in differentiable PyTorch.

Without kernels, the model's own function computes it, so only the handling of documents is ours. `tokens` are
[batch, token, head, ...], and the first has the result's shape. `weights` are [head, ...]. A convolution's heads are
its channels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.kernels.runtime import power_of_two
from gradloom.recurrent import fla
from gradloom.recurrent.segments import Forest, Level

CONVOLUTION = "convolution"
DELTA_RULE = "delta rule"
MAMBA2 = "Mamba-2"
_LEAST_CHUNK = 16

Result = tuple[Tensor, Tensor | None]
"""The output, and the final states if they were asked for."""
RunLevel = Callable[[list[Tensor], Level | None, Tensor | None, bool], Result]
"""It takes the tokens, their segments (None for one in each sequence), the first states, and whether to return the
final ones."""


class Scan(NamedTuple):
    """One layer's recurrence."""

    kind: str
    function: Callable[..., Any]
    """The model's own function, with the signature that transformers gives this kind."""
    activation: str
    setting: int
    """A convolution's dilation, whether the delta rule normalises queries and keys, or Mamba-2's chunk size."""
    use_kernel: bool

    def run(self, tokens: list[Tensor], weights: list[Tensor], forest: Forest | None) -> Tensor:
        """Without a `forest`, each sequence is one document."""
        shape = tokens[0].shape
        if forest is not None:
            tokens = [x.flatten(0, 1)[None] for x in tokens]
        if self.kind == CONVOLUTION:
            out = self._convolve(tokens[0], weights, forest)
        elif forest is None:
            out = self._runner(tokens, weights)(tokens, None, None, False)[0]
        else:
            out = _level_by_level(self._runner(tokens, weights), tokens, forest)
        return out.to(tokens[0].dtype).reshape(shape)

    def has_kernel(self, tokens: list[Tensor]) -> bool:
        if self.kind == CONVOLUTION:
            return fla.takes(tokens[0]) and self.setting == 1 and self.activation in ("", "silu", "swish")
        has_one_decay = self.kind == MAMBA2 or tokens[3].ndim == 3  # Kimi's delta rule has one for each channel.
        return has_one_decay and fla.takes(tokens[0], key_width=tokens[2].shape[-1])

    def _convolve(self, x: Tensor, weights: list[Tensor], forest: Forest | None) -> Tensor:
        weight, bias = (*weights, None)[:2]
        assert weight is not None
        activation = self.activation or None
        use_kernel = self.use_kernel and self.has_kernel([x])
        if use_kernel and (forest is None or len(forest.levels) == 1):
            return fla.convolve(x, weight, bias, activation, None if forest is None else forest.levels[0])
        if forest is not None:
            sources, places = forest.with_history((weight.shape[-1] - 1) * self.setting)
            out = self._convolve(_select(F.pad(x, (0, 0, 0, 1)), sources), weights, None)
            return _select(out, places)
        dilation = {} if self.setting == 1 else {"dilation": self.setting}
        return self.function(x.mT, weight, bias, activation=activation, **dilation).mT

    def _runner(self, tokens: list[Tensor], weights: list[Tensor]) -> RunLevel:
        if not (self.use_kernel and self.has_kernel(tokens)):
            return partial(_segment_by_segment, partial(self._own, weights))
        if self.kind == DELTA_RULE:
            return lambda tensors, *rest: fla.delta_rule(tensors, bool(self.setting), *rest)
        return lambda tensors, *rest: fla.mamba2(tensors, weights[0], *rest)

    def _own(self, weights: list[Tensor], tokens: list[Tensor], initial: Tensor | None, wants_final: bool) -> Result:
        if self.kind == DELTA_RULE:
            v, q, k, g, beta = tokens
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
            states = {"initial_state": initial, "output_final_state": wants_final}
            return self.function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=bool(self.setting), **states)
        x, dt, b, c = tokens
        chunk = min(self.setting, max(_LEAST_CHUNK, power_of_two(x.shape[1])))
        states = {"initial_states": initial, "return_final_states": wants_final}
        result = self.function(x, dt, weights[0], b, c, chunk_size=chunk, **states)
        return result if wants_final else (result, None)


def _segment_by_segment(
    run: Callable[[list[Tensor], Tensor | None, bool], Result],
    tokens: list[Tensor],
    level: Level | None,
    initial: Tensor | None,
    wants_final: bool,
) -> Result:
    if level is None:
        return run(tokens, initial, wants_final)
    segments = zip(*(x.split(level.lengths, dim=1) for x in tokens), strict=True)
    states = [None] * len(level.lengths) if initial is None else initial.split(1)
    results = [run(list(segment), state, wants_final) for segment, state in zip(segments, states, strict=True)]
    outs, finals = zip(*results, strict=True)
    return torch.cat(outs, dim=1), torch.cat(finals) if wants_final else None


def _level_by_level(run: RunLevel, tokens: list[Tensor], forest: Forest) -> Tensor:
    levels = forest.levels
    if len(levels) == 1:
        return run(tokens, levels[0], None, False)[0]
    order, inverse = forest.by_level
    sizes = [sum(level.lengths) for level in levels]
    by_level = zip(*(_select(x, order).split(sizes, dim=1) for x in tokens), strict=True)
    outs = []
    finals: Tensor | None = None
    for level, tensors in zip(levels, by_level, strict=True):
        initial = None if finals is None else finals.index_select(0, level.parents)
        out, finals = run(list(tensors), level, initial, level is not levels[-1])
        outs.append(out)
    return _select(torch.cat(outs, dim=1), inverse)


def _select(x: Tensor, index: Tensor) -> Tensor:
    """`index_select` is much faster along the first dimension."""
    return x.squeeze(0).index_select(0, index)[None]
