"""The single numbers of a call, as every back end is given them: one string of bytes.

The first 16 are the bits of the fill. An f64 follows for each of `SCALARS`, which a kernel rounds to its working type.
"""

from __future__ import annotations

import struct

SCALARS = ("src_scale", "src_zero_point", "dst_scale", "dst_zero_point", "beta", "alpha", "scale", "global_scale")
FILL_BYTES = 16
CONSTANTS = struct.Struct(f"={FILL_BYTES}s{len(SCALARS)}d")
DEFAULTS = (b"", *[float(name in ("alpha", "scale", "global_scale")) for name in SCALARS])
NO_CONSTANTS = CONSTANTS.pack(*DEFAULTS)


def with_fill(fill: int) -> tuple[object, ...]:
    """The default value of every field, with the bits `fill` for the padding."""
    return fill.to_bytes(FILL_BYTES, "little"), *DEFAULTS[1:]


def scalar_offset(name: str) -> int:
    return FILL_BYTES + 8 * SCALARS.index(name)
