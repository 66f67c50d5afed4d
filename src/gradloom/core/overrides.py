"""Changing an attribute or an entry for a while."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_MISSING = object()


def overridden(target: object, name: str, value: Any) -> AbstractContextManager[None]:
    """Set an instance's attribute for a while, and leave no trace."""
    return replaced(vars(target), name, value)


@contextmanager
def replaced(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = table.get(key, _MISSING)
    table[key] = value
    try:
        yield
    finally:
        table[key] = before
        if before is _MISSING:
            del table[key]
