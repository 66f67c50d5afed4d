"""Telling the user's own code from that of libraries."""

import sys
from functools import cache


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@cache
def is_library(package: str) -> bool:
    """Return whether a top-level package is in the standard library or installed, and so not the user's own code."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
