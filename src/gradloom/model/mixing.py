"""Finding out how a decoder mixes its tokens, by running its probe model with its own attention and with ours."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.function import LOCAL, Route
from gradloom.attention.interface import IMPLEMENTATIONS, document_masks, implementation_of, masks_from, no_padding
from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden
from gradloom.model.families import DECODERS, family_class
from gradloom.model.layers import dropout_rates
from gradloom.model.patches import foreign_forward, foreign_hooks
from gradloom.model.probe_model import VOCABULARY, NoProbeModel, build_probe_model, probe_key
from gradloom.model.sandbox import in_sandbox

NOISE_WORDS = ("drop", "jitter")
"""The words in the names of attributes that set how much noise a module adds in training."""
_LENGTH = 13
_DOCUMENTS = ((5, 1, 7), (9, 4))
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-1}


@dataclass(frozen=True, kw_only=True)
class TokenMixing:
    """How a decoder's tokens affect each other."""

    why_own_attention: str | None = None
    """Why gradloom's attention can't replace the model's own, or None if it can."""
    unpacked: str | None = None
    """Why the documents of a packed sequence can't be kept apart, or None if they can."""
    why_no_cp: str | None = None
    """Why a sequence can't be sharded over ranks, or None if it can."""
    takes_bounds: bool = False
    """The decoder has layers with a state, which they reset if they are given `bounds_arguments`."""
    counts_real_tokens: bool = False
    """Without `position_ids`, its positions skip the padding."""
    finds_documents: bool = False
    """Called with no mask and no cache, it starts a document wherever its `position_ids` jump."""
    same_at_padding: bool = False
    """Our attention also gives its results at padding that sees no key. Eager attention lets that see every key."""
    differs_in_training: bool = False
    """With all rates of dropout at 0, it still computes something else in training than in evaluation."""
    classes: frozenset[type] = frozenset()
    """The classes of the probe model's modules."""
    not_causal: frozenset[str] = frozenset()
    """The last names of the modules that aren't causal by design, such as a cross-attention."""

    @classmethod
    def unknown(cls, reason: str) -> "TokenMixing":
        return cls(why_own_attention=reason, unpacked=reason, why_no_cp=reason)


_of_decoder: WeakKeyDictionary[nn.Module, tuple[Any, TokenMixing]] = WeakKeyDictionary()


def behaviour_of(decoder: Any, device: torch.device | str = "cpu", implementation: str = "") -> TokenMixing:
    """Probe a decoder with its own attention, or with another `implementation`. All ranks get the same answer."""
    if decoder is None:
        return TokenMixing.unknown("it is not a language model of transformers")
    implementation = implementation or implementation_of(decoder.config)
    if implementation not in IMPLEMENTATIONS:
        return TokenMixing.unknown(f"it has attn_implementation={implementation!r}, and not 'sdpa' or 'eager'")
    device = torch.device("cpu" if str(device) == "meta" else device)
    setting, mixing = _of_decoder.get(decoder, (None, TokenMixing()))
    if setting != (implementation, device.type, _code(mixing.classes)):
        classes = frozenset(map(type, decoder.modules()))
        key = "token mixing", probe_key(decoder), implementation, device.type, _code(classes)
        mixing = in_sandbox(partial(_probe, decoder, device, implementation), key)
        # The probe of a known decoder fails when that is patched with kernels that need a GPU.
        if mixing.why_own_attention and family_class(decoder) in DECODERS:
            mixing = replace(mixing, unpacked=None)
        _of_decoder[decoder] = (implementation, device.type, _code(mixing.classes)), mixing
    return mixing


def _code(classes: frozenset[type]) -> frozenset[Any]:
    """Return the functions that a patch of transformers would replace."""
    eager = (vars(sys.modules.get(kind.__module__, sys)).get("eager_attention_forward") for kind in classes)
    sdpa = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
    return frozenset([sdpa, *eager, *(kind.forward for kind in classes)])  # type: ignore[attr-defined]


def changed_attention(decoder: nn.Module, classes: frozenset[type], weights: bool) -> str | None:
    """Name a module that gets the mask, and isn't as in the probe model. With `weights`, a hook on one counts too."""
    for name, module in decoder.named_modules():
        kind: type = type(module)
        if module is decoder or not _takes_mask(kind):
            continue
        if kind not in classes or foreign_forward(module) or (weights and foreign_hooks(module)):
            return name
    return None


def not_causal(model: nn.Module) -> dict[str, str]:
    """The attentions with `is_causal=False`, each with the last part of its name."""
    names = (name for name, module in model.named_modules() if vars(module).get("is_causal") is False)
    return {name: name.rpartition(".")[2] for name in names}


@cache
def _takes_mask(kind: type) -> bool:
    forwards = (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    return any("attention_mask" in inspect.signature(forward).parameters for forward in forwards)


def bounds_arguments(documents: Documents) -> dict[str, Tensor]:
    """How transformers tells convolutions, Mamba and linear attention of the documents in a batch of one row."""
    return {"seq_idx": documents.ids, "cu_seq_lens_q": documents.offsets()}


def _probe(decoder: Any, device: torch.device, implementation: str) -> TokenMixing:
    with torch.no_grad():
        try:
            trial = _Experiments(build_probe_model(decoder, implementation))
        except NoProbeModel as error:
            return TokenMixing.unknown(f"no small copy of it could be built, to see how it mixes tokens ({error})")
        if reason := _failure(trial.padded, "a small copy of it doesn't run"):
            return TokenMixing.unknown(reason)
        indexing = _failure(trial.ignores_indices, "it numbers the tokens of a row by itself")
        mixing = TokenMixing(
            unpacked=indexing or _failure(trial.packed, "it carries state from one token to the next"),
            why_no_cp=indexing or _failure(trial.shuffled, "it mixes tokens outside of attention"),
            counts_real_tokens=bool(_failure(trial.counts_padding, "yes")),
            finds_documents=not _failure(trial.finds_documents, "no"),
            same_at_padding=trial.same_at_padding,
            differs_in_training=bool(_failure(trial.same_in_training, "yes")),
            classes=frozenset(map(type, trial.model.modules())),
            not_causal=frozenset(not_causal(trial.model).values()),
        )
        if mixing.unpacked and not indexing and _resets(trial, device):
            return replace(mixing, unpacked=None, takes_bounds=True)
        return mixing


def _resets(trial: "_Experiments", device: torch.device) -> bool:
    # transformers' own layers can do that only through kernels for GPUs, which are packages of their own.
    if device.type == "cuda" and find_spec("causal_conv1d") is not None:
        torch.cuda.set_device(device if device.index is not None else 0)
        trial = _Experiments(trial.model.to(device, torch.bfloat16))
    return _failure(trial.resets, "no") is None


def _failure(check: Callable[[], bool | str], reason: str) -> str | None:
    """Run an experiment. Return None if it passes, and else its own reason or this one."""
    try:
        outcome = check()
    except Exception as error:  # Whatever a model can't do with our masks, it isn't served.
        return f"{reason} ({type(error).__name__}: {' '.join(str(error).split())[:160]})"
    return None if outcome is True else outcome or reason


class _Experiments:
    """The experiments on a probe model. Each returns True if it passes, and else False or a reason."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._like = next(model.parameters())
        device = self._like.device
        vocabulary = min(VOCABULARY, getattr(model.get_input_embeddings(), "num_embeddings", VOCABULARY))
        self._ids = torch.randint(1, max(vocabulary - 1, 2), (len(_DOCUMENTS), _LENGTH)).to(device)
        self._index = torch.arange(_LENGTH, device=device).expand_as(self._ids)
        self._positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in _DOCUMENTS]).to(device)
        self.same_at_padding = False
        self._real = self._index >= torch.tensor([[3], [0]], device=device)

    def _own(self, ids: Tensor | None, **more: Any) -> Tensor:
        return self.model(input_ids=ids, use_cache=False, **more)[0]

    def _ours(self, ids: Tensor | None, documents: Documents, route: Route = LOCAL, **more: Any) -> Tensor:
        with masks_from(self.model, document_masks(self.model, documents, route)):
            return self._own(ids, **{"attention_mask": no_padding(documents.ids)} | more)

    def _same(self, a: Tensor, b: Tensor) -> bool:
        a, b = a.float().flatten(0, -2), b.float().flatten(0, -2)
        return bool(((a - b).norm(dim=-1) <= _TOLERANCE[self._like.dtype] * b.norm(dim=-1)).all())

    def padded(self) -> bool | str:
        real, route = self._real, _Shuffled(self._index[0])
        own = self._own(self._ids, attention_mask=real.long())
        try:
            ours = self._ours(self._ids, Documents.one_per_sequence(real, real), route, attention_mask=real.long())
        except UsageError:
            return "its attention has a bias, or a mask that is more than causal with a window"
        except (AttributeError, TypeError):
            return "it computes with its attention mask by itself"
        if not route.calls:
            return "its layers don't go through transformers' attention interface"
        # Without a mask, a layer with `is_causal=False` sees later tokens, even if its model's masks are causal.
        if not self._same(self._ours(self._ids, Documents.one_per_sequence(self._ids)), self._own(self._ids)):
            return "its attention does more than gradloom's"
        self.same_at_padding = self._same(ours, own)
        return self._same(ours[real], own[real]) or "its attention does more than gradloom's"

    def counts_padding(self) -> bool:
        own = partial(self._own, self._ids, attention_mask=self._real.long())
        return self._same(own()[self._real], own(position_ids=self._index)[self._real])

    def same_in_training(self) -> bool:
        with ExitStack() as stack:
            for module, name in list(dropout_rates(self.model, NOISE_WORDS)):
                stack.enter_context(overridden(module, name, 0.0))
            evaluated = self._own(self._ids)
            stack.callback(self.model.eval)
            self.model.train()
            return self._same(self._own(self._ids), evaluated)

    def _one_by_one(self) -> Tensor:
        documents = self._ids.flatten().split([length for row in _DOCUMENTS for length in row])
        # Padded on the right to one batch, which changes nothing in a causal model.
        outputs = self._own(nn.utils.rnn.pad_sequence(list(documents), batch_first=True, padding_value=1))
        return torch.cat([row[: len(document)] for row, document in zip(outputs, documents, strict=True)])

    def packed(self) -> bool:
        documents = Documents.packed(self._positions == 0)
        return self._same(self._ours(self._ids, documents, position_ids=self._positions), self._one_by_one())

    def finds_documents(self) -> bool:
        return self._same(self._own(self._ids, position_ids=self._positions), self._one_by_one())

    def resets(self) -> bool:
        """In bf16 a small leak would pass for rounding, but its gradient isn't exactly zero."""
        positions, first = self._positions.view(1, -1), _DOCUMENTS[0][0]
        documents = Documents.packed(positions == 0)
        with torch.enable_grad():
            embedded = self.model.get_input_embeddings()(self._ids.view(1, -1)).detach().requires_grad_()
            more = {"inputs_embeds": embedded, "position_ids": positions, **bounds_arguments(documents)}
            ours = self._ours(None, documents, **more)
            (gradient,) = torch.autograd.grad(ours[:, first:, 0].sum(), embedded)
        apart = not gradient[:, :first].any() and bool(gradient[:, first:].any())
        return apart and self._same(ours, self._one_by_one())

    def ignores_indices(self) -> bool:
        """A token's index may matter only thousands of tokens in, so the indices are made that large."""
        run = partial(self._ours, self._ids, Documents.one_per_sequence(self._ids), position_ids=self._index)
        with _FarIndices():
            far = run(route=_Shuffled(self._index[0]))
        return self._same(far, run())

    def shuffled(self) -> bool | str:
        """If only attention knows the tokens' order, they may come in any."""
        order = torch.randperm(_LENGTH)
        with self._outputs() as expected:
            in_order = self._own(self._ids)
        with self._outputs() as actual:
            positions = self._index[:, order]
            ours = self._ours(
                self._ids[:, order], Documents.one_per_sequence(self._ids), _Shuffled(order), position_ids=positions
            )
        if self._same(ours, in_order[:, order]):
            return True
        name = next((n for n in expected if n in actual and not self._same(actual[n], expected[n][:, order])), "")
        return (
            f"it mixes tokens outside of attention, or ignores position_ids{name and f'. That first shows in {name}'}"
        )

    @contextmanager
    def _outputs(self) -> Iterator[dict[str, Tensor]]:
        outputs: dict[str, Tensor] = {}

        def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) and output else output
            if isinstance(output, Tensor) and output.ndim > 2 and output.shape[:2] == self._ids.shape:
                outputs.setdefault(f"{name} (a {type(module).__name__})", output.clone())

        with ExitStack() as hooks:
            for name, module in list(self.model.named_modules())[1:]:
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            yield outputs


class _Shuffled(Route):
    """Attention for tokens that come in this `order`."""

    def __init__(self, order: Tensor) -> None:
        self._order = order
        self.calls = 0

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, options: ScoreOptions
    ) -> Tensor:
        self.calls += 1
        with torch_compat.no_function_modes():
            q, k, v = (x[:, self._order.argsort()] for x in (q, k, v))
            return super().attend(q, k, v, sinks, documents, options)[:, self._order]


class _FarIndices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result * 1_000_003 if func is torch.arange and len(result) == _LENGTH else result
