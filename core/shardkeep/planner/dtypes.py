"""Dtypes by name (`"bfloat16"`), so that plans and indexes need no torch, and the rules for casts."""

_NAMES_BY_SIZE = {
    1: [
        *("bool", "uint8", "int8", "bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
    ],
    2: ["uint16", "int16", "float16", "bfloat16", "bits16"],
    4: ["uint32", "int32", "float32", "complex32", "bcomplex32"],
    8: ["uint64", "int64", "float64", "complex64"],
    16: ["complex128"],
}

ITEMSIZE = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names}
"""Bytes per element, for every dtype that can be stored."""

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
"""The dtypes that the `dtype` option converts. Narrower floats are quantized, and need their scales."""

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The names of the scalar fields in the per-parameter state of torch's optimizers."""


def can_cast(source: str, target: str) -> bool:
    """Whether a load may convert `source` to `target`.

    Floats of 16 bits or more convert to each other, and so do complex dtypes. Integers only widen.
    """
    families = (FLOATS, {"complex32", "bcomplex32", "complex64", "complex128"})
    if source == target or any(source in family and target in family for family in families):
        return True
    # Narrowing an integer could wrap around unnoticed.
    widening = ["bool", "uint8", "int16", "int32", "int64"]
    if source == "int8":
        return target in widening[2:]
    return source in widening and target in widening[widening.index(source) :]
