"""How the experts of a mixture are cut: each by its features, like an MLP. Changes nothing, and needs no ranks."""

import copy
import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.spec import Slicing
from gradloom.model.experts import is_experts
from gradloom.model.patches import foreign_forward
from gradloom.tensor_parallel import cuts

DOWN, DOWN_BIAS = "down_proj", "down_proj_bias"
_ALIGNMENT = 8
_sound: dict[tuple[Any, ...], bool] = {}


def unwrapped(module: nn.Module) -> list[Any]:
    """A module, and those that peft has put inside it, outermost first."""
    inner = getattr(module, "base_layer", None)
    return [module, *unwrapped(inner)] if isinstance(inner, nn.Module) else [module]


def holds_experts(module: nn.Module) -> bool:
    """Whether it is an experts module, or peft's wrapper around one."""
    inner = unwrapped(module)[-1]
    return is_experts(inner) or _is_dense(inner)


def _is_dense(module: nn.Module) -> bool:
    """Llama 4's experts, which take every token for every expert, already weighted."""
    own = {name: param.ndim for name, param in module.named_parameters(recurse=False)}
    return own == {"gate_up_proj": 3, DOWN: 3} and len(inspect.signature(type(module).forward).parameters) == 2


@dataclass(eq=False, kw_only=True)
class Experts:
    name: str
    """That of the outermost wrapper, if it has any."""
    module: Any
    wrappers: list[Any]
    spread: bool = False
    """Its weights are another axis's business. Each rank hands it other tokens."""
    summed_later: bool = False
    """Its mixture adds its output to the shared experts' before the ranks sum that."""
    share: float = 1.0
    """This rank's part of its arithmetic."""
    slicings: dict[nn.Parameter, Slicing] = field(default_factory=dict)

    def __post_init__(self) -> None:
        module = self.module
        self.routed = is_experts(module)
        self.transposed = not self.routed or module.is_transposed
        self.up = "up_proj" if self.routed and not module.has_gate else "gate_up_proj"
        self.has_bias = self.routed and module.has_bias
        # Read now: the engine later gives the weights their local shapes.
        self.count, self.hidden, self.width = (getattr(module, DOWN).shape[dim] for dim in (0, *self._dims))

    @property
    def _dims(self) -> tuple[int, int]:
        """Those of a weight's outputs, and of its inputs."""
        return (2, 1) if self.transposed else (1, 2)

    def cuts(self, down: Slicing, width: int) -> dict[str, Slicing]:
        """By parameter name, given a rank's part of `width` features."""
        up = down
        if self.up == "gate_up_proj" and getattr(self.module, "is_concatenated", True):
            up = cuts.packed_cut([(width, down)] * 2)
        elif self.up == "gate_up_proj":
            up = cuts.widened(down, 2)
        found = {self.up: replace(up, dim=self._dims[0]), DOWN: replace(down, dim=self._dims[1])}
        return found | ({f"{self.up}_bias": replace(up, dim=1)} if self.has_bias else {})


def plan_experts(name: str, outermost: nn.Module, tp: int, rank: int, spread: bool) -> Experts | None:
    """None for experts that have to stay whole."""
    *wrappers, module = unwrapped(outermost)
    experts = Experts(name=name, module=module, wrappers=wrappers, spread=spread and is_experts(module))
    own = set(module.parameters())
    experts.slicings = {p: cuts.partial(p.shape, tp) for p in outermost.parameters() if p not in own}
    if experts.spread:
        experts.share = 1 / tp
        return experts
    down = cuts.even_cut(experts.width, tp, rank)
    if experts.width % 4 == 0:  # Grouped GEMMs need rows of whole 16 bytes, which such a width has in fp32.
        down = replace(down, size=cuts.ceil_div(down.size, _ALIGNMENT) * _ALIGNMENT)
    by_name = experts.cuts(down, experts.width)
    if experts.has_bias:
        by_name[DOWN_BIAS] = cuts.partial(module.down_proj_bias.shape, tp)
    params = dict(module.named_parameters())
    if params.keys() != by_name.keys() or not _adds_up(experts, padded=down.size * tp != experts.width):
        return None
    for param, cut in (pair for wrapper in wrappers for pair in _adapter_cuts(wrapper, params, by_name)):
        if cut is None:
            return None
        experts.slicings[param] = cut
    experts.slicings |= {params[key]: cut for key, cut in by_name.items()}
    experts.share = down.size / experts.width
    return experts


def _adapter_cuts(
    wrapper: Any, params: dict[str, nn.Parameter], by_name: dict[str, Slicing]
) -> Iterator[tuple[nn.Parameter, Slicing | None]]:
    """peft adds a product of two factors to the weight. The one that spans the cut dimension is cut with it."""
    name = getattr(wrapper, "parameter_name", None)
    if name not in params or params[name].ndim != 3 or not hasattr(wrapper, "lora_A"):
        yield next(wrapper.parameters()), None
        return
    cut = by_name[name]
    in_first = cut.dim == (2 if getattr(wrapper, "_did_swap_in_out_features", False) else 1)
    for factor in (wrapper.lora_A if in_first else wrapper.lora_B).values():
        fits = factor.weight.shape[int(in_first)] == params[name].shape[cut.dim]
        yield factor.weight, replace(cut, dim=int(in_first)) if fits else None


def _adds_up(experts: Experts, padded: bool) -> bool:
    """Whether the outputs of the cut experts sum to the whole ones', as they don't behind a norm of each expert."""
    module = experts.module
    if foreign_forward(module) or getattr(module, "has_post_expert_norm", False):
        return False
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    key = type(module).forward, type(module), repr(module), getattr(module, "act_fn", None).__class__
    key += (repr(settings), padded)  # type: ignore[assignment]
    if key not in _sound:
        # A new thread has none of the caller's modes, such as the meta device or autocast.
        with ThreadPoolExecutor(1) as pool:
            trial = pool.submit(_try_halves, experts, padded)
        _sound[key] = trial.exception() is None and trial.result()
    return _sound[key]


def _try_halves(experts: Experts, padded: bool) -> bool:
    """Runs the class's own forward on small weights, with one token for each expert."""
    generator, count, hidden, width = torch.Generator().manual_seed(0), experts.count, 4, 5 if padded else 6

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    ups = width * (1 if experts.up == "up_proj" else 2)
    whole = {experts.up: draw(count, ups, hidden), DOWN: draw(count, hidden, width)}
    whole = {name: weight.mT if experts.transposed else weight for name, weight in whole.items()}
    if experts.has_bias:
        whole |= {f"{experts.up}_bias": draw(count, ups), DOWN_BIAS: draw(count, hidden)}
    # Some have further experts without weights, which return their input.
    numbers = (value for name, value in vars(experts.module).items() if "experts" in name and type(value) is int)
    tokens = max([count, *numbers]) if experts.routed else count
    inputs = [draw(tokens, hidden), torch.arange(tokens, device="cpu")[:, None], draw(tokens, 1)]

    def run(weights: dict[str, Tensor]) -> Tensor:
        twin = copy.copy(experts.module)
        vars(twin).update(weights, **{name: hidden for name in ("hidden_size", "hidden_dim") if name in vars(twin)})
        return inspect.unwrap(type(twin).forward)(twin, *inputs[: 3 if experts.routed else 1])

    total = -run(whole)
    for rank in range(2):
        by_name = experts.cuts(cuts.even_cut(width, 2, rank), width)
        # Ones in the padding of the second weight would show an activation that doesn't map 0 to 0.
        mine = {name: cuts.local_part(whole[name], cut, padding=name == DOWN) for name, cut in by_name.items()}
        total += run(mine | ({DOWN_BIAS: whole[DOWN_BIAS] / 2} if experts.has_bias else {}))
    return bool(total.abs().max() < 1e-3)
