"""Training the multi-token prediction head that a checkpoint came with."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.errors import UsageError
from gradloom.hf import prediction_head, quantised
from gradloom.hf.lazy import SourceTensor, open_weights, read_full
from gradloom.hf.source import loaded_folder, source_of
from gradloom.loss.mtp import MTP, BlockCall, check_extension, load_depths, new_depth
from gradloom.model.layers import find_decoder, language_model

HEAD_FILE = "mtp_head.safetensors"


class StoredMTP(MTP):
    """A full export has these depths among the model's tensors. An adapter's has them in a file of their own."""

    gradloom_export_file = HEAD_FILE


class MixedDepth(nn.Module):
    """A depth of a model with hyper-connections, such as Qwen4. Its state has several streams, which end in a mixer."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        config = decoder.config
        width = config.hidden_size
        self.block = type(decoder.layers[-1])(config, len(decoder.layers) - 1)
        norm: Any = next(type(module) for name, module in self.block.named_modules() if "norm" in name)
        self.enorm = norm(width, eps=config.rms_norm_eps)
        self.hnorm = norm(config.hc_count * width, group_size=width, eps=config.rms_norm_eps)
        self.e_proj = nn.Linear(width, width, bias=False)
        self.h_proj = nn.Linear(width, width, bias=False)
        self.mixer = type(decoder.hyper_connection_mixer)(config, use_combine=False)

    def forward(self, hidden: Tensor, embedded: Tensor, call: BlockCall) -> Tensor:
        streams = self.h_proj(self.hnorm(call.streams).unflatten(-1, (-1, hidden.shape[-1])))
        streams = streams + self.e_proj(self.enorm(embedded)).unsqueeze(-2)
        return self.mixer(self.block(streams.flatten(-2), *call.args, **call.kwargs))


def load_mtp(
    model: nn.Module, *, loss_scaling_factor: float = 0.1, weights: str | os.PathLike[str] | None = None
) -> MTP:
    """Add the MTP head of the model's checkpoint, in place, as `model.mtp`. Call it before `parallelize`.

    `causal_lm_loss` then trains it as it does the depths of `add_mtp`, and an export has it under its stored names.
    `weights` is the model's folder, by default the one that `from_pretrained` read, or that of an exported adapter.
    """
    lm: Any = language_model(model)
    decoder = find_decoder(lm)
    check_extension(model, loss_scaling_factor, "load_mtp")
    folder = None if weights is None else Path(weights)
    if folder is not None and not folder.is_dir():
        raise UsageError(f"load_mtp's weights, {folder}, are not a folder. Give the model's folder.")
    files = _stored_tensors(lm, folder)
    stored_depths = prediction_head.find_depths(files, len(getattr(decoder, "layers", ())))
    if not stored_depths or not hasattr(decoder, "layers"):
        raise UsageError(
            f"The checkpoint of {type(lm).__name__} has no MTP head that is stored as DeepSeek's, GLM's or Qwen's are. "
            "Train the model without one, or add new depths."
        )
    _check_layer_types(decoder.config)
    embedding = lm.get_input_embeddings().weight
    if hasattr(decoder, "hyper_connection_mixer"):
        with embedding.device:
            depths: list[nn.Module] = [MixedDepth(decoder).to(embedding.dtype)]
    else:
        depths = [new_depth(lm, decoder, embedding.dtype, embedding.device) for _ in stored_depths]
    mtp = StoredMTP(depths, float(loss_scaling_factor))
    head = prediction_head.match_head(lm, mtp, stored_depths, files)
    for name, buffer in mtp.named_buffers():
        if name in head.dtypes:  # A router's bias is stored wider than the weights, and needs that.
            buffer.data = buffer.to(torch.promote_types(buffer.dtype, head.dtypes[name]))
    if folder is not None and (folder / HEAD_FILE).is_file():
        load_depths(mtp.to_empty(device="cpu") if embedding.is_meta else mtp, folder / HEAD_FILE)
        head = replace(head, values={})
    elif not embedding.is_meta:
        for name, tensor in mtp.state_dict().items():
            tensor.copy_(read_full(head.values[name]))
        head = replace(head, values={})
    vars(mtp)[prediction_head.ATTRIBUTE] = head
    lm.mtp = mtp.train(lm.training)
    return mtp


def _stored_tensors(lm: Any, folder: Path | None) -> Mapping[str, SourceTensor]:
    if (source := source_of(lm)) is not None:
        return source.carried
    if folder is None or not (folder / "config.json").is_file():  # An adapter's folder has none.
        folder = loaded_folder(lm)
    if folder is None:
        raise UsageError("load_mtp can't tell which checkpoint the model is from. Pass its folder as `weights`.")
    return quantised.decoded(str(folder), open_weights(folder))


def _check_layer_types(config: Any) -> None:
    """A depth gets the mask and the positions of the last block."""
    last = (getattr(config, "layer_types", None) or [None])[-1]
    if other := {kind for kind in getattr(config, "mtp_layer_types", None) or () if kind != last}:
        raise UsageError(
            f"The checkpoint's MTP head has {other.pop()}, and gradloom runs one only if it is like the last block, "
            f"which has {last}. Train the model without its head, which an export then keeps unchanged."
        )
