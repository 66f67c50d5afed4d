"""Checking a kernel against the model's own function, in fp32. A check says what is wrong, or returns None."""

import numpy as np
import torch
from torch import Tensor

from gradloom.recurrent.function import Use, functions
from gradloom.recurrent.scans import DELTA_RULE, MAMBA2, Scan
from gradloom.recurrent.segments import NONE, Forest

_LENGTH = 200
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
# Each layout has the parents of its branches' first tokens. Branches end within chunks and between them.
_LAYOUTS = {"whole sequences": None, "packed documents": {70: NONE, 71: NONE, 135: NONE}, "prefixes": {130: 66, 170: 1}}


def has_kernel(use: Use, device: torch.device) -> bool:
    tokens = [torch.empty(0, 0, *shape, dtype=dtype, device=device) for dtype, shape in use.tokens]
    return _scan(use, use_kernel=True).has_kernel(tokens)


def check_recurrence(use: Use, device: torch.device) -> str | None:
    """Compare the output and all gradients, head by head."""
    generator = torch.Generator(device).manual_seed(0)
    tensors = _inputs(use, generator)
    upstream = torch.randn(tensors[0].shape, generator=generator, device=device).to(tensors[0].dtype)
    count = len(use.tokens)
    for layout, branches in _LAYOUTS.items():
        forest = None
        if branches is not None:
            parents = np.arange(_LENGTH) - 1
            parents[list(branches)] = list(branches.values())
            forest = Forest(parents, device)
        results = []
        for use_kernel in (True, False):
            leaves = [(x if use_kernel else x.float()).detach().requires_grad_() for x in tensors]
            with torch.enable_grad():
                out = _scan(use, use_kernel).run(leaves[:count], leaves[count:], forest)
            results.append([out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))])
        for index, (actual, expected) in enumerate(zip(*results, strict=True)):
            if not (error := _error(actual, expected, by_head=index <= count)) <= _TOLERANCE[tensors[0].dtype]:
                what = f"gradient of input {index}" if index else "result"
                return f"the {functions[use.function].kind} over {layout}: its {what} is off by {error:.2g}"
    return None


def _scan(use: Use, use_kernel: bool) -> Scan:
    kind, _, plain = functions[use.function]
    return Scan(kind, plain, use.activation, use.setting, use_kernel)


def _inputs(use: Use, generator: torch.Generator) -> list[Tensor]:
    """Return random inputs under which a state lasts for some dozens of tokens, and so crosses chunks."""
    specs = [*((dtype, (1, _LENGTH, *shape)) for dtype, shape in use.tokens), *use.weights]
    values = [torch.randn(shape, generator=generator, device=generator.device) for _, shape in specs]
    kind = functions[use.function].kind
    if kind == DELTA_RULE:
        values[2] = values[2] / values[2].norm(dim=-1, keepdim=True)  # With longer keys, the state would diverge.
        values[3] = -values[3].sigmoid() / 16
        values[4] = values[4].sigmoid()
    elif kind == MAMBA2:
        values[1] = values[1].sigmoid()
        values[4] = -values[4].sigmoid() / 8
    return [value.to(dtype) for value, (dtype, _) in zip(values, specs, strict=True)]


def _error(actual: Tensor, expected: Tensor, by_head: bool) -> float:
    actual, expected = (x.movedim(2, 0).flatten(1) if by_head else x.reshape(1, -1) for x in (actual, expected))
    norms = expected.norm(dim=1)
    return float(((actual.float() - expected).norm(dim=1) / (norms + norms.mean() / 10)).max())
