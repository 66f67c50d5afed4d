from unittest.mock import patch

from gradloom.comm import mesh


def as_on_gpus(fn, *args, **kwargs):
    """Run CPU ranks with the transport and the schedule of GPUs: the back end's own collectives, negotiation that
    stops, and no bound on the reductions in flight.

    gloo's collectives hold the host until all ranks have come, so ranks that launch them in different orders hang.
    """
    with patch.object(mesh, "runs_ahead", lambda device: True):
        return fn(*args, **kwargs)


def as_on_cpus(fn, *args, **kwargs):
    return fn(*args, **kwargs)
