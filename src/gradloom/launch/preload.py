"""Imported once by a command's fork server, so that each rank starts with the slow imports done."""

import contextlib
import signal
from importlib import import_module

# Ctrl-C reaches the whole process group, and is the launcher's to answer.
signal.signal(signal.SIGINT, signal.SIG_IGN)

for _module in (
    "gradloom.train.run",
    "gradloom.engine.build",
    "gradloom.checkpoint.save",
    "gradloom.checkpoint.load",
    "gradloom.hf.export.export",
    "gradloom.loss.causal_lm",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    # A rank meets the same error again, and can report it.
    with contextlib.suppress(Exception):
        import_module(_module)
