"""Rotary embeddings whose frequencies follow the largest position in a whole micro-batch."""

from typing import Any


def rope_switches(config: Any) -> tuple[int, ...]:
    """The lengths beyond which LongRoPE or dynamic NTK gives every token of a micro-batch other frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    switches = set()
    for settings in (rope, *(of_layer_type for of_layer_type in rope.values() if isinstance(of_layer_type, dict))):
        if settings.get("rope_type") == "longrope":
            switches.add(settings.get("original_max_position_embeddings", 0))
        elif settings.get("rope_type") == "dynamic":
            switches.add(config.max_position_embeddings)
    return tuple(sorted(switches))
