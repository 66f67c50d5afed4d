"""Chooses a model's plan, and with it how each parameter is cut. Changes nothing, and needs no ranks."""

from collections.abc import Mapping

from torch import nn

from gradloom.core.spec import Slicing
from gradloom.tensor_parallel.derive import derived_styles
from gradloom.tensor_parallel.resolved import Plan, build_plan
from gradloom.tensor_parallel.styles import Style, read_styles


def resolve(
    model: nn.Module,
    tp: int,
    rank: int,
    *,
    sequence_parallel: bool,
    plan: Mapping[str, str] | None,
    spread_experts: bool = False,
) -> Plan:
    """With `spread_experts`, the parameters of the experts get no slicing: another axis spreads them."""
    styles = derived_styles(model, tp, sequence_parallel, spread_experts) if plan is None else read_styles(model, plan)
    return build_plan(model, styles, tp, rank, sequence_parallel=sequence_parallel, spread_experts=spread_experts)


def slicings(
    model: nn.Module,
    tp: int,
    rank: int = 0,
    *,
    sequence_parallel: bool = False,
    plan: Mapping[str, str] | None = None,
    spread_experts: bool = False,
) -> dict[nn.Parameter, Slicing]:
    """How tensor-parallel rank `rank` of `tp` cuts each parameter. `model` may be on the meta device."""
    if tp == 1:
        return {}
    found = resolve(model, tp, rank, sequence_parallel=sequence_parallel, plan=plan, spread_experts=spread_experts)
    return found.slicings


def default_plan(model: nn.Module, tp: int, *, sequence_parallel: bool = False) -> dict[str, str]:
    """A `tp_plan` that cuts the model as it is cut without one, to be changed and passed."""
    styles = derived_styles(model, tp, sequence_parallel, False)
    return {name: (Style.REPLICATED if style is Style.MIXTURE else style).value for name, style in styles.items()}
