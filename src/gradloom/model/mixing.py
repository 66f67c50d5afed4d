"""Finding out how a decoder mixes its tokens, by running its probe model with its own attention and with ours."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.attention.documents import Documents
from gradloom.attention.function import LOCAL, Route
from gradloom.attention.interface import IMPLEMENTATIONS, document_masks, implementation_of, masks_from, no_padding
from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden
from gradloom.model.families import DECODERS, family_class
from gradloom.model.layers import dropout_rates
from gradloom.model.patches import foreign_forward, foreign_hooks, is_custom
from gradloom.model.probe_model import VOCABULARY, NoProbeModel, build_probe_model, probe_key
from gradloom.model.recurrences import homes_of
from gradloom.model.running import running
from gradloom.model.sandbox import in_sandbox
from gradloom.model.sequences import SequenceLayers, current
from gradloom.model.stateful import Shuffled, find_sequence_layers

NOISE_WORDS = ("drop", "jitter")
"""The words in the names of attributes that set how much noise a module adds in training."""
_LENGTH = 13
_DOCUMENTS = ((5, 1, 7), (9, 4))
_PADDING = 3
_TOLERANCE = 1e-3
_OUR_ARITHMETIC = ("gradloom.attention", "gradloom.recurrent")


@dataclass(frozen=True, kw_only=True)
class TokenMixing:
    """How a decoder's tokens affect each other."""

    why_own_attention: str | None = None
    """Why gradloom's attention can't replace the model's own, or None if it can."""
    unpacked: str | None = None
    """Why the documents of a packed sequence can't be kept apart, or None if they can."""
    why_no_cp: str | None = None
    """Why a sequence can't be sharded over ranks, or None if it can."""
    layers: SequenceLayers = field(default_factory=SequenceLayers)
    """The layers that must be told of the documents, besides plain attention."""
    needs_left_padding: bool = False
    """Through those layers, its results depend on how much padding comes before a sequence."""
    reads_positions: bool = True
    """False if it has no attention, and its results don't depend on `position_ids`."""
    counts_real_tokens: bool = False
    """Without `position_ids`, its positions skip the padding."""
    finds_documents: bool = False
    """Called with no mask and no cache, it starts a document wherever its `position_ids` jump."""
    same_at_padding: bool = False
    """Our attention also gives its results at padding that sees no key. Eager attention lets that see every key."""
    differs_in_training: bool = False
    """With all rates of dropout at 0, it still computes something else in training than in evaluation."""
    keeps_activations: bool = False
    """A call leaves something that has a gradient outside of its result, as a layer's auxiliary loss would be."""
    classes: frozenset[type] = frozenset()
    """The classes of the probe model's modules."""
    not_causal: frozenset[str] = frozenset()
    """The last names of the modules that aren't causal by design, such as a cross-attention."""

    @classmethod
    def unknown(cls, reason: str) -> "TokenMixing":
        return cls(why_own_attention=reason, unpacked=reason, why_no_cp=reason)


_of_decoder: WeakKeyDictionary[nn.Module, tuple[Any, TokenMixing]] = WeakKeyDictionary()


def behaviour_of(decoder: Any, implementation: str = "") -> TokenMixing:
    """Probe a decoder with its own attention, or with another `implementation`. All ranks get the same answer."""
    if decoder is None:
        return TokenMixing.unknown("it is not a language model of transformers")
    implementation = implementation or implementation_of(decoder.config)
    if implementation not in IMPLEMENTATIONS:
        return TokenMixing.unknown(f"it has attn_implementation={implementation!r}, and not 'sdpa' or 'eager'")
    setting, mixing = _of_decoder.get(decoder, (None, TokenMixing()))
    if setting != (implementation, _code(mixing.classes)):
        classes = frozenset(map(type, decoder.modules()))
        key = "token mixing", probe_key(decoder), implementation, _code(classes)
        mixing = in_sandbox(partial(_probe, decoder, implementation), key)
        # The probe of a known decoder fails when that is patched with kernels that need a GPU.
        if mixing.why_own_attention and family_class(decoder) in DECODERS:
            mixing = replace(mixing, unpacked=None)
        _of_decoder[decoder] = (implementation, _code(mixing.classes)), mixing
    return mixing


def sequence_layers(decoder: Any) -> SequenceLayers:
    """Return `behaviour_of(decoder).layers`, without a probe if the decoder is known to have none."""
    return SequenceLayers() if family_class(decoder) in DECODERS else behaviour_of(decoder).layers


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


def _probe(decoder: Any, implementation: str) -> TokenMixing:
    with torch.no_grad():
        try:
            trial = _Experiments(build_probe_model(decoder, implementation))
        except NoProbeModel as error:
            return TokenMixing.unknown(f"no small copy of it could be built, to see how it mixes tokens ({error})")
        why_no_cp = _failure(trial.shuffled, "it mixes tokens outside of attention")
        mixing = _verdicts(trial, why_no_cp)
        if mixing.unpacked and trial.layers:  # Those layers are then left to themselves, also in other calls.
            trial.layers = SequenceLayers()
            return replace(_verdicts(trial, None), unpacked=mixing.unpacked, why_no_cp=mixing.unpacked)
        return mixing


def _verdicts(trial: "_Experiments", why_no_cp: str | None) -> TokenMixing:
    if reason := _failure(trial.padded, "a small copy of it doesn't run"):
        return TokenMixing.unknown(reason)
    indexing = _failure(trial.ignores_indices, "it numbers the tokens of a row by itself")
    classes: frozenset[Any] = frozenset(map(type, trial.model.modules()))
    has_own_code = any(is_custom(kind) or is_custom(kind.forward) for kind in classes)
    return TokenMixing(
        unpacked=indexing or _failure(trial.packed, "it carries state from one token to the next"),
        why_no_cp=indexing or why_no_cp,
        layers=trial.layers,
        needs_left_padding=bool(trial.layers) and bool(_failure(trial.ignores_left_padding, "yes")),
        reads_positions=trial.has_attention or bool(_failure(trial.ignores_positions, "yes")),
        counts_real_tokens=bool(_failure(trial.counts_padding, "yes")),
        finds_documents=trial.layers.need_our_attention or not _failure(trial.finds_documents, "no"),
        same_at_padding=trial.same_at_padding,
        differs_in_training=bool(_failure(trial.same_in_training, "yes")),
        keeps_activations=has_own_code and bool(_failure(trial.keeps_nothing, "yes")),
        classes=classes,
        not_causal=frozenset(not_causal(trial.model).values()),
    )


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
        self.layers = SequenceLayers()
        """What `shuffled` has found. The other experiments use it."""
        vocabulary = min(VOCABULARY, getattr(model.get_input_embeddings(), "num_embeddings", VOCABULARY))
        self._ids = torch.randint(1, max(vocabulary - 1, 2), (len(_DOCUMENTS), _LENGTH))
        self._index = torch.arange(_LENGTH).expand_as(self._ids)
        self._positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in _DOCUMENTS])
        self.same_at_padding = False
        self.has_attention = True
        self._real = self._index >= torch.tensor([[_PADDING], [0]])
        # Within this call nothing is changed, but that no recurrence hands CPU tensors to a GPU's kernel.
        homes = homes_of(frozenset(map(type, model.modules())))
        self._unchanged = SequenceLayers(homes=homes, recurrent=frozenset([type(model)] if homes else []))

    def _own(self, ids: Tensor, **more: Any) -> Tensor:
        with running(self.model, self._unchanged, None):
            return self.model(input_ids=ids, use_cache=False, **more)[0]

    def _ours(self, ids: Tensor, documents: Documents, route: Route = LOCAL, **more: Any) -> Tensor:
        with (
            running(self.model, self.layers or self._unchanged, documents if self.layers else None, route),
            masks_from(self.model, document_masks(self.model, documents, route)),
        ):
            return self.model(input_ids=ids, use_cache=False, **{"attention_mask": no_padding(ids)} | more)[0]

    def _same(self, a: Tensor, b: Tensor) -> bool:
        a, b = a.float().flatten(0, -2), b.float().flatten(0, -2)
        return bool(((a - b).norm(dim=-1) <= _TOLERANCE * b.norm(dim=-1)).all())

    def padded(self) -> bool | str:
        real, route = self._real, Shuffled(self._index[0])
        own = self._own(self._ids, attention_mask=real.long())
        try:
            ours = self._ours(self._ids, Documents.one_per_sequence(real, real), route, attention_mask=real.long())
        except UsageError:
            return "its attention has a bias, or a mask that is more than causal with a window"
        except (AttributeError, TypeError):
            return "it computes with its attention mask by itself"
        self.has_attention = route.attentions > 0
        if not (self.has_attention or self.layers):
            return "its layers don't go through transformers' attention interface"
        # Without a mask, a layer with `is_causal=False` sees later tokens, even if its model's masks are causal.
        if not self._same(self._ours(self._ids, Documents.one_per_sequence(self._ids)), self._own(self._ids)):
            return "its attention does more than gradloom's"
        self.same_at_padding = self._same(ours, own)
        return self._same(ours[real], own[real]) or "its attention does more than gradloom's"

    def ignores_positions(self) -> bool:
        return self._same(self._own(self._ids, position_ids=self._positions), self._own(self._ids))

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

    def keeps_nothing(self) -> bool:
        """Once the result is dropped, only what the model has kept can hold on to the start of its autograd graph."""
        witness: set[None] = set()
        is_alive = weakref.ref(witness)
        witnesses = [witness]
        del witness

        def mark(module: nn.Module, args: Any, embedded: Tensor) -> None:
            if witnesses and embedded.grad_fn is not None:
                embedded.grad_fn.metadata["witness"] = witnesses.pop()  # type: ignore[index]

        with self.model.get_input_embeddings().register_forward_hook(mark), torch.enable_grad():
            try:
                self.model.train()
                self._own(self._ids)
            finally:
                self.model.eval()
        if is_alive() is not None:
            gc.collect()
        return is_alive() is None

    def _one_by_one(self) -> Tensor:
        documents = self._ids.flatten().split([length for row in _DOCUMENTS for length in row])
        if self.layers.indexers:  # How an indexer breaks ties depends on the number of keys.
            return torch.cat([self._own(document[None])[0] for document in documents])
        # Padded on the right to one batch, which changes nothing in a causal model.
        outputs = self._own(nn.utils.rnn.pad_sequence(list(documents), batch_first=True, padding_value=1))
        return torch.cat([row[: len(document)] for row, document in zip(outputs, documents, strict=True)])

    def packed(self) -> bool:
        documents = Documents.packed(self._positions == 0)
        return self._same(self._ours(self._ids, documents, position_ids=self._positions), self._one_by_one())

    def finds_documents(self) -> bool:
        documents = Documents.packed(self._positions == 0)
        with running(self.model, self.layers or self._unchanged, documents if self.layers else None):
            result = self.model(input_ids=self._ids, position_ids=self._positions, use_cache=False)[0]
        return self._same(result, self._one_by_one())

    def ignores_left_padding(self) -> bool:
        """Skipping leaves one token of that padding, or none."""

        def run(start: int) -> Tensor:
            return self._own(
                self._ids[:1, start:], attention_mask=self._real[:1, start:], position_ids=self._index[:1, start:]
            )

        full = run(0)
        return self._same(run(_PADDING), full[:, _PADDING:]) and self._same(run(_PADDING - 1), full[:, _PADDING - 1 :])

    def ignores_indices(self) -> bool:
        """A token's index may matter only thousands of tokens in, so the indices are made that large."""
        run = partial(self._ours, self._ids, Documents.one_per_sequence(self._ids), position_ids=self._index)
        with _FarIndices():
            far = run(route=Shuffled(self._index[0]))
        return self._same(far, run())

    def shuffled(self) -> bool | str:
        """If only attention knows the tokens' order, they may come in any."""
        route = Shuffled(torch.randperm(_LENGTH))

        def run(layers: SequenceLayers) -> Tensor:
            with overridden(self, "layers", layers):
                ids, positions = map(route.own_tokens, (self._ids, self._index))
                return self._ours(ids, Documents.one_per_sequence(ids), route, position_ids=positions)

        in_order = partial(self._own, self._ids)
        layers = find_sequence_layers(self.model, self._ids.shape, route, in_order, run, self._same)
        if isinstance(layers, str):
            where = layers and f". That first shows in {layers}"
            return f"it mixes tokens outside of attention, or ignores position_ids{where}"
        self.layers = layers
        return True


class _FarIndices(TorchFunctionMode):
    """What runs on one document at a time may number its tokens."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_model_code = not sys._getframe(1).f_globals["__name__"].startswith(_OUR_ARITHMETIC)
        in_one_document = (call := current()) is not None and call.documents is None and call.route is not LOCAL
        is_index = func is torch.arange and len(result) == _LENGTH and is_model_code and not in_one_document
        return result * 1_000_003 if is_index else result
