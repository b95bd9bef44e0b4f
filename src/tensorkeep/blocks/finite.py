"""Tell whether blocks hold NaN or infinity, from their bits."""

from tensorkeep.blocks.payload import Payload

_INFINITY = {"float16": (2, 0x7C00), "bfloat16": (2, 0x7F80), "float32": (4, 0x7F80 << 16), "float64": (8, 0x7FF << 52)}
_INFINITY |= {"complex64": _INFINITY["float32"], "complex128": _INFINITY["float64"]}


class FiniteCheck:
    """Looks at the blocks of one save, but not at those that were finite in the save before."""

    def __init__(self, before: "FiniteCheck | None" = None) -> None:
        self.finite = True
        self._known: set[tuple[bytes, str, str | None]] = before._cleared if before else set()
        self._cleared: set[tuple[bytes, str, str | None]] = set()

    def __call__(self, payload: Payload, block_hash: bytes, block: memoryview) -> None:
        if not self.finite or payload.dtype not in _INFINITY:
            return
        key = block_hash, payload.dtype, payload.watch
        if key in self._known or _is_finite(payload, block):
            self._cleared.add(key)
        else:
            self.finite = False


def _is_finite(payload: Payload, block: memoryview) -> bool:
    import numpy as np

    width, infinity = _INFINITY[payload.dtype]
    # Too few for NumPy to pay; the exponents' top bytes will do.
    if len(block) <= 1 << 14 and payload.dtype != "float16":
        top = block.tobytes()[width - 1 :: width]
        if 0x7F not in top and 0xFF not in top:
            return True
    limit = infinity + (payload.watch == "nan")
    # As signed integers the largest has the greatest positive magnitude, and as unsigned the greatest negative one.
    positive, negative = (int(np.frombuffer(block, f"{kind}{width}").max()) for kind in "iu")
    return positive < limit and negative < limit + (1 << (8 * width - 1))
