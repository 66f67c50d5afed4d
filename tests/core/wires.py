from unittest.mock import patch

from gradloom.core import local


def over_gloo(fn, *args, **kwargs):
    """Run as ranks on different machines do. Those of one machine use shared memory."""
    with patch.object(local, "MAX_RANKS", 0):
        return fn(*args, **kwargs)


def over_memory(fn, *args, **kwargs):
    return fn(*args, **kwargs)
