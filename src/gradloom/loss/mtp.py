"""Multi-token prediction (MTP), as in DeepSeek-V3 and Megatron-LM.

Depth k at position t takes the state of depth k - 1 and the embedding of token t + k, and predicts token t + k + 1
through the model's own head. Depth 0 is the model, and its state is the head's input.
"""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gradloom.context_parallel.ends import Share
from gradloom.core import compiler_compat, transformers_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.engine.engine import Engine
from gradloom.loss.batch import IGNORED, Tokens, ahead
from gradloom.model.families import DECODERS, family_class
from gradloom.model.layers import find_decoder, language_model
from gradloom.model.patches import ours
from gradloom.model.running import resumed
from gradloom.model.sequences import Sequences, current

MTP_FILE = "mtp.safetensors"
_FORMAT_KEY = "gradloom_mtp"
_FORMAT = "1"


@dataclass(kw_only=True)
class BlockCall:
    """The arguments of the decoder's last block other than the hidden state, such as its mask and positions."""

    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    sequences: Sequences | None = None
    streams: Any = None
    """In a model with hyper-connections, the state before they are mixed for the head."""


class MTPDepth(nn.Module):
    def __init__(self, block: nn.Module, norm: nn.Module, width: int) -> None:
        super().__init__()
        self.enorm = copy.deepcopy(norm)
        self.hnorm = copy.deepcopy(norm)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.block = block
        self.norm = copy.deepcopy(norm)

    def forward(self, hidden: Tensor, embedded: Tensor, call: BlockCall) -> Tensor:
        hidden = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        hidden = self.block(hidden, *call.args, **call.kwargs)
        return self.norm(hidden[0] if isinstance(hidden, tuple) else hidden)


class MTP(nn.Module):
    """A model's prediction depths. Only `causal_lm_loss` runs them: the model's forward and `generate` don't change."""

    gradloom_export_file = MTP_FILE
    gradloom_after_blocks = True

    def __init__(self, depths: Sequence[nn.Module], loss_scaling_factor: float) -> None:
        super().__init__()
        self.depths = nn.ModuleList(depths)
        self.loss_scaling_factor = loss_scaling_factor
        self.gradloom_export_metadata = {_FORMAT_KEY: _FORMAT}

    def predict(
        self, lm: Any, hidden: Tensor, tokens: Tokens, call: BlockCall, share: Share
    ) -> list[tuple[Tensor, Tensor]]:
        """Run the depths. Return for each its input to the head, for this rank's tokens, and its targets, for all
        tokens."""
        if hidden.shape[:-1] != share.own(tokens.input_ids).shape or share.length not in (0, tokens.labels.shape[1]):
            raise GradloomError(
                f"The head's input has shape {tuple(hidden.shape)} for input_ids of {tuple(tokens.input_ids.shape)}. "
                "Multi-token prediction needs one state for each token, so it doesn't work with prompt tuning."
            )
        if not call.kwargs:
            raise GradloomError(
                "Multi-token prediction did not see the decoder call its last block, so it has no attention mask. "
                "If you compiled the blocks yourself, use parallelize(compile=True) instead."
            )
        predictions = []
        for k, depth in enumerate(self.depths, start=1):
            next_ids = ahead(tokens.input_ids, k, 0).masked_fill(~tokens.reaches(k), 0)
            with share.random(), resumed(call.sequences, depth):
                hidden = depth(hidden, lm.get_input_embeddings()(share.own(next_ids)), call)
            targets = ahead(tokens.labels, k + 1, IGNORED).masked_fill(~tokens.reaches(k + 1), IGNORED)
            predictions.append((hidden, targets))
        return predictions


def add_mtp(
    model: nn.Module,
    num_layers: int = 1,
    *,
    loss_scaling_factor: float = 0.1,
    weights: str | os.PathLike[str] | None = None,
) -> MTP:
    """Add `num_layers` depths to a transformers decoder, in place, as `model.mtp`. Call it before `parallelize`.

    `causal_lm_loss` then adds `loss_scaling_factor / num_layers` times each depth's summed loss. `weights` is an
    `mtp.safetensors` file, or a model's folder, whose file of that name is read if it has one. Other weights are
    initialised as the model's own are; on the meta device, `parallelize` does that.
    """
    if type(num_layers) is not int or num_layers < 1:
        raise UsageError(f"MTP's num_layers must be a whole number of at least 1, not {num_layers!r}.")
    lm: Any = language_model(model)
    decoder: Any = getattr(lm, "base_model", None)
    if family_class(decoder) not in DECODERS or not _is_causal(decoder.config) or lm.get_output_embeddings() is None:
        raise UsageError(
            f"add_mtp does not know how to extend {type(lm).__name__}. It takes the causal language models of "
            "transformers that docs/loss.md names, such as Llama, Mistral, Qwen, Gemma and GPT-2."
        )
    check_extension(model, loss_scaling_factor, "add_mtp")
    file = _weights_file(weights)
    embedding = lm.get_input_embeddings().weight
    device = torch.device("cpu") if file is not None and embedding.is_meta else embedding.device
    depths = [new_depth(lm, decoder, embedding.dtype, device) for _ in range(num_layers)]
    mtp = MTP(depths, float(loss_scaling_factor))
    if file is not None:
        load_depths(mtp, file)
    lm.mtp = mtp.train(lm.training)
    return mtp


def check_extension(model: nn.Module, loss_scaling_factor: float, function: str) -> None:
    """Raise unless this `function` can add depths to the model now."""
    if not isinstance(loss_scaling_factor, int | float) or not 0 <= loss_scaling_factor < math.inf:
        raise UsageError(f"MTP's loss_scaling_factor must be finite and at least 0, not {loss_scaling_factor!r}.")
    if hasattr(lm := language_model(model), "mtp"):
        raise UsageError(f"{type(lm).__name__} already has an attribute 'mtp'. Call {function} once, for all depths.")
    if Engine.of(model) is not None:
        raise UsageError(f"The model is already parallelized. Call {function} before parallelize.")


def find_mtp(model: nn.Module) -> MTP | None:
    mtp = getattr(language_model(model), "mtp", None)
    return mtp if isinstance(mtp, MTP) else None


@contextmanager
def last_block_call(lm: nn.Module, call: BlockCall) -> Iterator[None]:
    """Fill in `call` when the decoder runs its last block."""

    @compiler_compat.never_compiled
    def record(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        call.args = args[1:]
        call.kwargs = dict(kwargs)
        call.sequences = current()

    @compiler_compat.never_compiled
    def record_streams(_: nn.Module, args: tuple) -> None:
        call.streams = args[0]

    decoder = find_decoder(lm)
    last = _blocks(decoder)[-1]
    with ExitStack() as stack:
        stack.enter_context(last.register_forward_pre_hook(ours(record), with_kwargs=True, prepend=True))
        if (mixer := getattr(decoder, "hyper_connection_mixer", None)) is not None:
            stack.enter_context(mixer.register_forward_pre_hook(ours(record_streams)))
        yield


def _is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)


def _blocks(decoder: Any) -> nn.ModuleList:
    return decoder.layers if hasattr(decoder, "layers") else decoder.h


def new_depth(lm: Any, decoder: Any, dtype: torch.dtype, device: torch.device) -> MTPDepth:
    """Build a depth whose block is configured like the decoder's last, and whose norms are like that block's."""
    blocks = _blocks(decoder)
    with device:
        block = type(blocks[-1])(decoder.config, layer_idx=len(blocks) - 1)
        norm = next(child for child in block.children() if "Norm" in type(child).__name__)
        depth = MTPDepth(block, norm, decoder.config.hidden_size).to(dtype)
    if device.type != "meta":
        with torch.no_grad():
            transformers_compat.initialize_like(lm, depth)
    return depth


def _weights_file(weights: str | os.PathLike[str] | None) -> Path | None:
    if weights is None:
        return None
    path = Path(weights)
    if not path.exists():
        raise UsageError(f"MTP's weights, {path}, don't exist. Give a model's folder or an {MTP_FILE} file.")
    path = path / MTP_FILE if path.is_dir() else path
    return path if path.exists() else None


def load_depths(mtp: MTP, path: Path) -> None:
    try:
        with safe_open(path, framework="pt") as file:
            version = (file.metadata() or {}).get(_FORMAT_KEY, _FORMAT)
            stored = {name.removeprefix("mtp."): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Can't read MTP's weights from {path}: {error}. Restore the file, or remove it.") from error
    if version != _FORMAT:
        raise UsageError(f"{path} has MTP format {version}, and this gradloom reads {_FORMAT}. Upgrade gradloom.")
    depths = {name.split(".")[1] for name in stored if name.startswith("depths.")}
    if depths and len(depths) != len(mtp.depths):
        raise UsageError(
            f"{path} holds {len(depths)} MTP depths, but {len(mtp.depths)} were asked for. "
            f"Ask for {len(depths)}, or move the file away to start from fresh weights."
        )
    expected = mtp.state_dict()
    for name in sorted(expected.keys() | stored.keys()):
        stored_shape, expected_shape = (
            tuple(side[name].shape) if name in side else "absent" for side in (stored, expected)
        )
        if stored_shape != expected_shape:
            raise UsageError(
                f"mtp.{name} is {stored_shape} in {path}, but {expected_shape} in this model. "
                "The file belongs to another model: move it away to start from fresh weights."
            )
    mtp.load_state_dict(stored)
