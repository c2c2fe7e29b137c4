"""The number formats of queries and keys. cuda_src/score/formats.cuh decodes them on a GPU."""

from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the small types' names)
import numpy as np

SCALE_BLOCK = 32  # elements that share a scale in the MX formats
SCALE_DTYPES = ("uint8", "float8_e8m0fnu", "int32")


class Format(NamedTuple):
    element: str  # its dtype
    dtypes: tuple[str, ...]  # of the arrays that may hold it
    item_size: int
    block_scaled: bool = False
    per_item: int = 1  # elements

    def scale_bytes(self, items: int) -> int:
        """The bytes of one key's scales in a paged cache."""
        return items * self.per_item // SCALE_BLOCK if self.block_scaled else 4

    def constants(self) -> dict[str, int | str]:
        return {"operand": self.element, "block_scaled": self.block_scaled}

    def values(self, items: np.ndarray, scales: Any) -> np.ndarray:
        """Stored vectors in float64. Only an MX format looks at any `scales`, its UE8M0 bytes."""
        if self.per_item == 2:
            codes = items.view(np.uint8)
            items = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
        values = items.view(self.element).astype(np.float64)
        if self.block_scaled and scales is not None:
            values *= scales.view("float8_e8m0fnu").astype(np.float64).repeat(SCALE_BLOCK, -1)
        return values


_FLOAT8 = ("float8_e4m3fn", "uint8")  # CuPy has no float8, so its bytes stand for it
FLOAT8 = Format("float8_e4m3fn", _FLOAT8, 1)
BFLOAT16, FLOAT16, FLOAT32 = (
    Format(name, (name,), np.dtype(name).itemsize) for name in ("bfloat16", "float16", "float32")
)
BY_DTYPE = {dtype: each for each in (FLOAT8, BFLOAT16, FLOAT16, FLOAT32) for dtype in each.dtypes}
BY_NAME = {
    "mxfp4": Format("float4_e2m1fn", ("uint8", "int8", "float4_e2m1fn_x2"), 1, True, 2),
    "mxfp8": Format("float8_e4m3fn", _FLOAT8, 1, True),
}
