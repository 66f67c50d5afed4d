"""A vision tower's work and activations for one sample, from its layers' sizes.

A tower's forward depends on the values of its inputs, so it can't be traced on the meta device as the decoder's is.
"""

from dataclasses import dataclass

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.info import ModelInfo
from gradloom.model.towers import vision_tower
from gradloom.pipeline.stages import token_cost
from gradloom.planner.config import PlanConfig


@dataclass(frozen=True, kw_only=True)
class TowerEstimate:
    """Each rank of the first stage does all this for each of its samples. Without images, all figures are 0."""

    gemm_flops: float = 0.0
    attention_flops: float = 0.0
    """Both are of a forward."""
    is_trained: bool = False
    block_bytes: float = 0.0
    """The activations of one block: the inputs and outputs of its linear layers."""
    input_bytes: float = 0.0
    blocks: int = 0
    pixel_bytes: float = 0.0
    load: float = 0.0
    """Its work, as a share of that of the decoder's blocks."""

    @classmethod
    def of(cls, info: ModelInfo, config: PlanConfig) -> "TowerEstimate":
        if not config.images_per_sample:
            return cls()
        if (tower := vision_tower(info)) is None:
            raise UsageError(f"--images-per-sample needs a model with a vision tower, and {config.model} has none.")
        assert config.seq_len is not None
        patches = config.images_per_sample * config.patches_per_image
        # An adapter's own layers are narrow.
        layers = [layer for layer in tower.blocks[0].modules() if isinstance(layer, nn.Linear)]
        layers = [layer for layer in layers if min(layer.weight.shape) != config.lora_rank] or layers
        width = min(layer.in_features for layer in layers)
        keys = min(config.patches_per_image, tower.patches_per_tile)
        itemsize = layers[0].weight.element_size()
        return cls(
            gemm_flops=2 * tower.weights * patches,
            attention_flops=4 * patches * keys * width * len(tower.blocks),
            is_trained=config.train_towers,
            block_bytes=patches * itemsize * sum(layer.in_features + layer.out_features for layer in layers),
            input_bytes=patches * itemsize * width,
            blocks=len(tower.blocks),
            pixel_bytes=patches * tower.values_per_patch * (4 + itemsize),
            load=tower.weights * tower.relative_passes * patches / (config.seq_len * token_cost(info)),
        )

    def passes(self, recompute: str) -> int:
        """Returns the work of a micro-batch, in forwards."""
        if not self.is_trained:
            return 1
        return 4 if recompute == "full" else 3

    def kept_bytes(self, recompute: str) -> float:
        """Returns what stays from forward until backward."""
        per_block = self.input_bytes if recompute == "full" else self.block_bytes
        return self.pixel_bytes + (self.blocks * per_block if self.is_trained else 0)
