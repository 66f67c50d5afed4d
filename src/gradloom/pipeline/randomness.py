"""The default random generators, whose state passes from stage to stage with a micro-batch."""

import random
from typing import Any

import numpy as np
import torch

from gradloom.core.seeds import default_generators


def random_state(device: torch.device) -> list[Any]:
    """Return the states of Python's, numpy's and torch's generators, as values that can be compared and sent."""
    name, keys, *rest = np.random.get_state()
    return [
        random.getstate(),
        (name, np.asarray(keys).tobytes(), *rest),
        *(g.get_state().numpy().tobytes() for g in default_generators(device)),
    ]


def changed_state(device: torch.device, before: list[Any]) -> list[Any]:
    """Return `random_state` with None for each generator that is as `before`. It is empty if all are."""
    states = [None if new == old else new for old, new in zip(before, random_state(device), strict=True)]
    return states if any(states) else []


def set_random_state(device: torch.device, states: list[Any]) -> None:
    """Restore a `random_state`. None leaves a generator as it is."""
    python, numpy, *others = states
    if python is not None:
        random.setstate(python)
    if numpy is not None:
        name, keys, position, has_gauss, gauss = numpy
        np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    for generator, state in zip(default_generators(device), others, strict=True):
        if state is not None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def seed_all(seed: int, device: torch.device) -> None:
    for generator in default_generators(device):
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
