"""Calling a language model on a batch, and reading its output."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.errors import GradloomError
from gradloom.engine.batches import batch_info
from gradloom.engine.engine import Engine
from gradloom.loss.batch import Tokens
from gradloom.loss.images import image_arguments
from gradloom.loss.skipped import read_for_graphs
from gradloom.model.layers import find_decoder, language_model


def read_tokens(model: nn.Module, batch: Mapping[str, Any]) -> Tokens:
    """Validate a batch for this model, and check that the ranks that must share it have the same labels."""

    def model_takes(key: str) -> bool:
        return key in inspect.signature(language_model(model).forward).parameters

    engine = Engine.of(model)
    # A capture can't read the device, so its warm-up must not either, or it would compile and load other kernels.
    read_device = engine is None or not engine.fast.cuda_graph
    tokens = Tokens.read(batch, model_takes)
    if engine is not None:
        engine.check_same("labels", tokens.labels)
    if not torch.compiler.is_compiling():
        tokens = replace(tokens, image_arguments=image_arguments(language_model(model), tokens))
    if tokens.facts.graph_plan is not None:
        if engine is not None and engine.skipping is not None and engine.skipping.read_batch is None:
            read_for_graphs(engine.skipping, find_decoder(language_model(model)), model_takes)
        return tokens
    if torch.compiler.is_compiling() or _is_capturing(engine, tokens.input_ids):
        return tokens
    if tokens.labels.is_cpu:
        return replace(tokens, host=tokens)
    host = Tokens.read_on_host(batch, model_takes, read_device)
    if host is None:
        return replace(tokens, facts=batch_info(batch, read_device=read_device))
    return replace(tokens, host=host, facts=tokens.facts if any(tokens.facts) else host.facts)


def _is_capturing(engine: Engine | None, ids: Tensor) -> bool:
    return ids.is_cuda and torch.cuda.is_current_stream_capturing() if engine is None else engine.mesh.capturing


def model_arguments(lm: nn.Module, tokens: Tokens) -> dict[str, Any]:
    """Return the model's keyword arguments, other than `input_ids` and `labels`."""
    arguments = tokens.inputs | (tokens.image_arguments or {})
    if hasattr(type(lm), "get_output_embeddings") or "use_cache" in inspect.signature(lm.forward).parameters:
        arguments["use_cache"] = False
    if not getattr(getattr(lm, "config", None), "return_dict", True):
        arguments["return_dict"] = True
    return arguments


def output_field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def output_logits(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else output_field(output, "logits")
    if logits is None and isinstance(output, tuple | list) and output:
        logits = output[0]
    if not isinstance(logits, Tensor) or logits.ndim < 2:
        raise GradloomError(
            f"The model returned a {type(output).__name__} without logits. Return a [batch, sequence, vocabulary] "
            "tensor: alone, first in a tuple, or as the field 'logits'."
        )
    return logits
