"""Python values that load without running code: tensors, numbers, text and plain containers."""

import codecs
import io
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradloom.core.errors import UsageError

_LEAVES = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)


class _EmptyBytes:
    """Loads as b"". pickle's own spelling of that is one that the restricted loader refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return codecs.encode, ("", "latin1")


def plain(value: Any, where: str) -> Any:
    """Returns a copy of `value` with its tensors on the CPU. Raises, naming the part, if it could not be loaded."""
    kind: Any = type(value)
    if kind in _LEAVES:
        return _EmptyBytes() if kind is bytes and not value else value
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if kind in (list, tuple, set):
        return kind(plain(item, f"{where}[{at}]") for at, item in enumerate(value))
    if kind in (dict, OrderedDict, Counter, defaultdict):
        items = {plain(key, f"a key of {where}"): plain(item, f"{where}[{key!r}]") for key, item in value.items()}
        return items if kind is defaultdict else kind(items)
    raise UsageError(
        f"{where} is a {kind.__module__}.{kind.__qualname__}, which a checkpoint can't hold because loading it would "
        "run code. Use tensors, numbers, strings, bytes, lists, tuples, sets and dicts, such as a `state_dict()`."
    )


def encode(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    # Not getbuffer(): Python 3.12 crashes when it collects that view in a cycle, such as a failed save's traceback.
    return buffer.getvalue()


def decode(data: bytes | memoryview) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def encode_checked(value: Any, where: str) -> bytes:
    """Serialises a user's value and loads it back, so that a bad one fails at the save and not at the resume."""
    data = bytes(encode(plain(value, where)))
    try:
        decode(data)
    except Exception as error:
        raise UsageError(
            f"{where} holds a value that torch.load(weights_only=True) refuses, so it could not be loaded again. "
            "Store tensor subclasses as plain tensors."
        ) from error
    return data
