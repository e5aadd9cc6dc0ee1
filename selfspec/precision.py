"""The two ways in which a user may trade the model's precision for memory and speed."""

from dataclasses import dataclass
from typing import NamedTuple

from selfspec.description import Description, Linear, Norm
from selfspec.errors import SelfspecError
from selfspec.host.system import OWN_KERNELS, wants_triton
from selfspec.options import check_name

QUANTIZE = {"int8": 8, "int4": 4}
KV_CACHE_DTYPES = "auto", "fp16"
LEAST_LM_HEAD_BITS = 6  # No later layer averages its errors away.


class Rounding(NamedTuple):
    bits: int
    norm: Norm | None = None  # That gives the matrix its input.


@dataclass(frozen=True)
class Precision:
    """Either setting changes the target itself, and so the output."""

    quantize: str | None = None
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if self.quantize is not None:
            check_name("quantize", self.quantize, tuple(QUANTIZE))
        check_name("kv-cache-dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)

    @property
    def half_cache(self) -> bool:
        return self.kv_cache_dtype == "fp16"

    @property
    def words(self) -> str:
        """What it changes. Stored runs and samples are named after this, so keep the wording."""
        weights = f"{self.quantize} weights" if self.quantize else ""
        return " and ".join(filter(None, [weights, "an fp16 cache" * self.half_cache]))

    def device(self, asked: str) -> str:
        """torch has no kernels for integers."""
        return "cpu" if self.quantize and asked == "auto" and not wants_triton() else asked

    def check_kernels(self, own: bool) -> None:
        if self.quantize and not own:
            raise SelfspecError(f"a model with {self.quantize} weights needs {OWN_KERNELS}")

    def roundings(self, description: Description) -> dict[Linear, Rounding]:
        """For each matrix that is to be rounded."""
        if not self.quantize:
            return {}
        bits = QUANTIZE[self.quantize]
        found = dict.fromkeys(description.linears(), Rounding(bits))
        found |= {block.project: Rounding(bits, norm) for norm, block in description.branches()}
        return found | {description.lm_head: Rounding(max(bits, LEAST_LM_HEAD_BITS))}


FULL = Precision()
