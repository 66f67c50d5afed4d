"""How a quantised weight lies in memory. This is pure arithmetic.

Every format becomes one uint8 tensor of shape [..., outputs, bytes]. A row is a run of *blocks*, each of which holds
the codes of 128 inputs together with their scales:

    codes | factor | one scale for each group | one zero point for each group | padding to four bytes

So rows, experts and blocks can be sharded, gathered and saved like any tensor's elements, and no code ever travels
without its scale. A scale that a file shares among rows or blocks is repeated in each.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

BLOCK = 128
LEAST_GROUP = 8
"""The kernel reads four bytes of codes with one scale."""

Codes = Literal["nf4", "fp4", "e2m1", "int4", "e4m3", "e5m2"]
"""bitsandbytes' two tables, the OCP's FP4, offset integers, and the two kinds of FP8."""
_SCALE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "e4m3": 1, "e8m0": 1}


@dataclass(frozen=True, kw_only=True)
class Codec:
    """A value is `(table[code] - zero point) * scale`, computed in fp32. Of two codes in a byte, the low is first."""

    codes: Codes
    group: int
    """How many consecutive inputs share a scale. It divides `BLOCK`."""
    scale: str
    """The scales' number format."""
    zero_points: bool = False
    factor: Literal["multiplies", "divides"] | None = None
    """What a second, fp32 scale does to the first, as in NVFP4."""
    rounding: str = "float32"
    """The dtype to which the format's own library rounds the values."""

    @property
    def bits(self) -> int:
        return 8 if self.codes in ("e4m3", "e5m2") else 4

    @property
    def groups(self) -> int:
        return BLOCK // self.group

    @property
    def code_bytes(self) -> int:
        return BLOCK * self.bits // 8

    @property
    def scales_start(self) -> int:
        return self.code_bytes + (4 if self.factor else 0)

    @property
    def zero_points_start(self) -> int:
        return self.scales_start + self.groups * _SCALE_BYTES[self.scale]

    @property
    def block_bytes(self) -> int:
        end = self.zero_points_start + (self.groups if self.zero_points else 0)
        return -(-end // 4) * 4

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // BLOCK) * self.block_bytes


@dataclass(frozen=True, kw_only=True)
class Packing:
    """One quantised weight. Checkpoints store these fields, so their names and values are part of that format."""

    codec: Codec
    shape: tuple[int, ...]
    """The shape that the model gives the weight."""
    transposed: bool = False
    """Whether the blocks run along the last but one dimension of that shape, as for [experts, inputs, outputs]."""
    on_load: bool = False
    """Whether `quantize=` makes it from unquantised values."""

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """The shape of the decoded rows."""
        return swapped(self.shape) if self.transposed else self.shape

    @property
    def packed_shape(self) -> tuple[int, ...]:
        *rows, inputs = self.rows_shape
        return *rows, self.codec.row_bytes(inputs)

    def __str__(self) -> str:
        return f"{self.codec.codes} with a {self.codec.scale} scale for every {self.codec.group} values"

    def has_bytes_of(self, other: "Packing | None") -> bool:
        """Returns whether bytes that were packed in the other way mean the same in this one."""
        return other is not None and replace(other, on_load=self.on_load) == self

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Packing":
        return replace(cls(**fields), codec=Codec(**fields["codec"]), shape=tuple(fields["shape"]))


def swapped(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns a shape or slices with the last two dimensions exchanged."""
    return *items[:-2], items[-1], items[-2]
