"""The default random generators, whose state passes from stage to stage with a micro-batch."""

import random
from typing import Any

import numpy as np
import torch


def generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def random_state(device: torch.device) -> list[Any]:
    """Python's, numpy's and torch's."""
    name, keys, *rest = np.random.get_state()
    return [
        random.getstate(),
        (name, np.asarray(keys).tobytes(), *rest),
        *(g.get_state().numpy().tobytes() for g in generators(device)),
    ]


def set_random_state(device: torch.device, states: list[Any]) -> None:
    """None leaves a generator as it is."""
    python, numpy, *others = states
    if python is not None:
        random.setstate(python)
    if numpy is not None:
        name, keys, position, has_gauss, gauss = numpy
        np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    for generator, state in zip(generators(device), others, strict=True):
        if state is not None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def seed_all(seed: int, device: torch.device) -> None:
    for generator in generators(device):
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
