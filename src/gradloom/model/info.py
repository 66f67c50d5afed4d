"""What gradloom knows about a model. Finding it out reads no weight, so the model may be on the meta device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from gradloom.model.adapters import find_adapters
from gradloom.model.attention import AttentionHeads
from gradloom.model.blocks import outermost, repeated_blocks, with_neighbours
from gradloom.model.call_order import BesideBlocks, beside_blocks
from gradloom.model.experts import MoELayer, find_moe_layers, find_routers
from gradloom.model.families import KV_HEADS_FIELDS
from gradloom.model.layers import find_decoder, is_pretrained, language_model, output_head
from gradloom.model.mixing import TokenMixing, behaviour_of
from gradloom.model.roles import annotated_modules
from gradloom.model.towers import towers


@dataclass(eq=False, frozen=True, kw_only=True)
class ModelInfo:
    """`parallelize` makes one before it changes the model.

    The fields take a few passes over the modules. The properties are found on first use, since some run a probe model,
    which only some layouts need.
    """

    model: nn.Module
    language_model: Any
    """The transformers model inside any wrappers, or else `model`."""
    decoder: Any
    """The transformers model that holds the token embeddings and the blocks. It is None for other models."""
    embedding: nn.Module | None
    head: nn.Module | None
    blocks: dict[str, nn.Module]
    """The repeated blocks, those of towers included."""
    moe_layers: list[MoELayer]

    @classmethod
    def of(cls, model: nn.Module, units: dict[str, nn.Module] | None = None) -> "ModelInfo":
        """The user's `units` serve as the blocks of a model that repeats none."""
        lm: Any = language_model(model)
        decoder = find_decoder(lm)
        return cls(
            model=model,
            language_model=lm,
            decoder=decoder,
            embedding=None if decoder is None else lm.get_input_embeddings(),
            head=output_head(lm),
            blocks=repeated_blocks(model) or outermost(units or {}),
            moe_layers=find_moe_layers(model),
        )

    @cached_property
    def pretrained(self) -> "ModelInfo":
        """This same description, but with the decoder, embedding and head of the transformers model even if it lies
        inside a wrapper that acts as a language model itself."""
        inner = next(filter(is_pretrained, self.model.modules()), self.language_model)
        if inner is self.language_model:
            return self
        return replace(ModelInfo.of(inner), model=self.model, blocks=self.blocks, moe_layers=self.moe_layers)

    @cached_property
    def decoder_blocks(self) -> dict[str, nn.Module]:
        """The blocks without those of towers and of extra heads."""
        inside = set((self.model if self.decoder is None else self.decoder).modules())
        return {name: block for name, block in self.blocks.items() if block in inside}

    @cached_property
    def layers(self) -> dict[str, nn.Module]:
        """The stack that a pipeline splits: the decoder's blocks, and the other layers in their lists."""
        if annotated_modules(self.model, "blocks") is not None:
            return self.decoder_blocks
        return with_neighbours(self.model, set(self.decoder_blocks.values()))

    @cached_property
    def call_order(self) -> list[BesideBlocks]:
        """All that holds state outside of `layers`, and whether it is used before, among or after them."""
        return beside_blocks(self.model, self.layers) if self.layers else []

    @property
    def token_mixing(self) -> TokenMixing:
        return behaviour_of(self.decoder)

    @cached_property
    def attention(self) -> AttentionHeads | None:
        """The numbers of heads in the decoder's config."""
        config = getattr(self.decoder, "config", None)
        if type(heads := getattr(config, "num_attention_heads", None)) is not int:
            return None
        counts = (vars(config).get(field) for field in KV_HEADS_FIELDS)
        return AttentionHeads(heads, next((count for count in counts if type(count) is int), heads))

    @cached_property
    def routers(self) -> dict[str, nn.Module]:
        return find_routers(self.model)

    @cached_property
    def adapters(self) -> dict[str, nn.Module]:
        """peft's wrappers, by the names of the layers that they adapt."""
        return find_adapters(self.model)

    @cached_property
    def towers(self) -> list[str]:
        """The names, within `language_model`, of the largest parts that text alone doesn't use."""
        return [] if self.decoder is None else towers(self.language_model)
