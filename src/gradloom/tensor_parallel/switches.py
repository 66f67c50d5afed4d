"""Reads `tp_overlap`: one setting for the whole model, or one for each pattern of module names."""

from collections.abc import Mapping, Sequence

from gradloom.core.config import Overlap
from gradloom.core.errors import UsageError
from gradloom.model.names import matching, within
from gradloom.tensor_parallel.schedules import NO_OVERLAP

Setting = Overlap | bool | None
OverlapArgument = Setting | Mapping[str, Setting]


def _read(setting: object, where: str) -> Overlap:
    if setting is None or isinstance(setting, bool):
        return Overlap() if setting else NO_OVERLAP
    if not isinstance(setting, Overlap):
        raise UsageError(f"{where} must be a gradloom.Overlap, True, False or None, not {setting!r}.")
    return setting


class Switches:
    def __init__(self, argument: OverlapArgument, modules: Sequence[str], layers: Sequence[str]) -> None:
        self._rules: dict[str, list[tuple[tuple[int, int], str, Overlap]]] = {layer: [] for layer in layers}
        if not isinstance(argument, Mapping):
            self._default = _read(argument, "tp_overlap")
            return
        self._default = _read(argument.get("*"), "tp_overlap['*']")
        for pattern, setting in argument.items():
            if pattern == "*":
                continue
            overlap = _read(setting, f"tp_overlap[{pattern!r}]")
            found = [
                (name, layer) for name in matching(str(pattern), modules) for layer in layers if within(layer, name)
            ]
            if not found:
                raise UsageError(
                    f"tp_overlap names {pattern!r}, which is not a cut layer and holds none. The first cut layers "
                    f"are: {', '.join(layers[:8])}."
                )
            for name, layer in found:
                self._rules[layer].append(((name.count("."), -pattern.count("*")), pattern, overlap))

    def of(self, layers: Sequence[str]) -> Overlap:
        """The setting of layers that share their transfers: that of the deepest pattern, then of the most exact."""
        rules = sorted((rule for layer in layers for rule in self._rules[layer]), key=lambda rule: rule[0])
        if not rules:
            return self._default
        rank, pattern, overlap = rules[-1]
        for other_rank, other_pattern, other in rules:
            if other_rank == rank and other != overlap:
                raise UsageError(
                    f"tp_overlap's {other_pattern!r} and {pattern!r} give different switches to "
                    f"{' and '.join(layers)}, which share one transfer. Keep one of the two."
                )
        return overlap
