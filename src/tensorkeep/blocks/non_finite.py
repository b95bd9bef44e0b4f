"""Find NaN and infinity in the bytes of floating-point numbers."""

from tensorkeep.blocks.payload import NonFinite

NOTHING: NonFinite = frozenset()
INFINITIES: NonFinite = frozenset({"inf", "-inf"})

_INFINITY = {"float16": (2, 0x7C00), "bfloat16": (2, 0x7F80), "float32": (4, 0x7F80 << 16), "float64": (8, 0x7FF << 52)}
"""For each dtype, the bytes of one number and the bits of infinity. All greater magnitudes are NaN."""
_INFINITY |= {f"complex{2 * bits}": _INFINITY[f"float{bits}"] for bits in (16, 32, 64)} | {"float8_e5m2": (1, 0x7C)}
_NAN_BYTES = {
    "float8_e4m3fn": b"\x7f\xff",
    "float8_e4m3fnuz": b"\x80",
    "float8_e5m2fnuz": b"\x80",
    "float8_e8m0fnu": b"\xff",
}
"""The dtypes that have no infinity."""

SEARCHED_DTYPES = frozenset({*_INFINITY, *_NAN_BYTES})


def non_finite_in(block: memoryview, dtype: str) -> NonFinite:
    import numpy as np

    if dtype in _NAN_BYTES:
        text = block.tobytes()
        return frozenset({"nan"}) if any(byte in text for byte in _NAN_BYTES[dtype]) else NOTHING
    width, infinity = _INFINITY[dtype]
    sign = 1 << (8 * width - 1)
    # For few numbers a call of NumPy costs more than a look at the top byte of each exponent.
    if len(block) <= 1 << 14 and infinity >> (8 * width - 8) == 0x7F:
        top = block.tobytes()[width - 1 :: width]
        if 0x7F not in top and 0xFF not in top:
            return NOTHING
    # Read as signed integers, the largest is the positive number of greatest magnitude; as unsigned, the negative one.
    signed, unsigned = (np.frombuffer(block, f"{kind}{width}") for kind in "iu")
    positive, negative = int(signed.max()), int(unsigned.max()) - sign
    if max(positive, negative) < infinity:
        return NOTHING
    holds = {
        "nan": max(positive, negative) > infinity,
        "inf": positive >= infinity and infinity in unsigned,
        "-inf": negative >= infinity and unsigned.dtype.type(sign + infinity) in unsigned,
    }
    return frozenset(name for name in holds if holds[name])
