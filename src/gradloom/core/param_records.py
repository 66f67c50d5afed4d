"""The one process-wide table of the parameters that engines manage.

Code that is handed only a tensor, such as a layer's forward or a hook of torch's, finds the engine's objects through
it. The table holds nothing alive: each record belongs to its engine's `Sharder`, and goes with it.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor


@dataclass(eq=False)
class ParamRecord:
    """Each layer of the package fills in its own field. Their types are defined in folders that import this one."""

    param: Tensor | None
    """Kept so that no other object can get its id."""
    scopes: Any = None
    """The `Scopes` that can unshard the parameter. None if it is on another stage of a pipeline."""
    sink: Any = None
    """The `Sink` that takes its gradient. None unless this rank trains it."""
    engine: Any = None
    edit_counter: Tensor | None = None
    """An empty tensor whose version counts the edits that the parameter's own misses, if those are being watched."""
    plain_loop: Any = None
    """The `PlainLoop` that a `loss.backward()` joins when it reaches the parameter. None if that is frozen."""


_records: WeakValueDictionary[int, ParamRecord] = WeakValueDictionary()
_UNMANAGED = ParamRecord(None)


def record_of(tensor: object) -> ParamRecord:
    """Returns the record of a parameter. For anything that no engine manages, all its fields are None."""
    return _records.get(id(tensor), _UNMANAGED)


def register(param: Tensor) -> ParamRecord:
    """Returns a new record, which stays in the table for as long as the caller keeps it."""
    record = ParamRecord(param)
    _records[id(param)] = record
    return record


def unregister(param: Tensor) -> None:
    _records.pop(id(param), None)
