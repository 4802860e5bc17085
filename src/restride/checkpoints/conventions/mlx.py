"""Apple's MLX. Each row of a weight is a stream of codes in 32-bit words, lowest bits first."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from restride.arrays import Array
from restride.checkpoints.parts import Convention, Parts, Settings
from restride.checkpoints.weights import SCRATCH, Decodable, Weight
from restride.errors import LayoutError
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.tensor import Tensor

_KEYS = ("bits", "group_size", "mode")
# The type of the values, the type of the scales and the size of a group, in each mode that stores floats.
_FLOAT_MODES = {"mxfp4": ("f4_e2m1", "e8m0", 32), "mxfp8": ("f8_e4m3", "e8m0", 32), "nvfp4": ("f4_e2m1", "f8_e4m3", 16)}


class AffineWeight(NamedTuple):
    """A weight that is `code * scale + bias`, with a scale and a bias for each group of columns."""

    words: Tensor
    bits: int
    scale: Tensor
    bias: Tensor
    group: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits

    def checked(self) -> AffineWeight:
        groups, spare_bits = divmod(self.words.shape[-1] * 32, self.bits * self.group)
        if spare_bits or not self.scale.shape == self.bias.shape == (*self.shape[:-1], groups):
            raise LayoutError(
                f"Its scales have the shape {self.scale.shape} and its biases {self.bias.shape}, which do not suit "
                f"{self.words.layout} as codes of {self.bits} bits in groups of {self.group}."
            )
        return self

    def decode(self, out: Tensor) -> None:
        rows = math.prod(self.shape[:-1])
        words, scale, bias, out = (x.reshape(rows, x.shape[-1]) for x in (self.words, self.scale, self.bias, out))
        groups = 1, self.group
        for start in range(0, rows, step := max(1, SCRATCH // max(1, out.shape[1]))):
            cut = slice(start, start + step)
            scaled = reorder(_codes(words[cut], self.bits), dtype="f32", src_scale=scale[cut], group_shape=groups)
            by_group = scaled.data.reshape(*bias[cut].shape, self.group)
            by_group += ascontiguous(bias[cut], "f32")[..., None]
            reorder(scaled, out=out[cut])


def _codes(words: Tensor, bits: int) -> Tensor | Array:
    """Return the codes of some rows. Those of 4 and 8 bits are a view, and the others are unpacked, eight at a time."""
    if bits in (4, 8):
        return words.view(f"u{bits}")
    packets = words.view("u8").unpack().reshape(-1, bits)
    codes = np.empty((len(packets), 8), np.uint8)
    for k in range(8):
        byte, shift = divmod(k * bits, 8)
        codes[:, k] = packets[:, byte] >> shift
        if shift + bits > 8:
            codes[:, k] |= packets[:, byte + 1] << (8 - shift)
    return (codes & ((1 << bits) - 1)).reshape(words.shape[0], -1)


def convention(config: Settings) -> Convention:
    """Any other key of the config is a module's name, with that module's whole settings or a boolean."""
    modules = [key for key in config if isinstance(config.get(key), dict)]
    switches = [key for key in config if isinstance(config.get(key), bool) and ("." in key or key == "lm_head")]
    config.allow_only(*_KEYS, *modules, *switches)
    for module in modules:
        config.inner(module).allow_only(*_KEYS)

    def describe(parts: Parts) -> Decodable:
        own = config.inner(parts.module) if isinstance(config.get(parts.module), dict) else config
        words = parts.tensor("", "u32")
        if words.ndim < 2:
            raise LayoutError(f"Its words are {words.layout}, where a matrix is expected.")
        if (mode := own.choice("mode", ("affine", *_FLOAT_MODES), "affine")) == "affine":
            scale, bias = (parts.tensor(each, "f32", "bf16", "f16") for each in (".scales", ".biases"))
            bits = own.choice("bits", (2, 3, 4, 5, 6, 8), 4)
            return AffineWeight(words, bits, scale, bias, own.choice("group_size", (32, 64, 128), 64))
        value_type, scale_type, group = _FLOAT_MODES[mode]
        groups = (*[1] * (words.ndim - 1), own.choice("group_size", (group,), group))
        return Weight(words.view(value_type), parts.tensor(".scales", "u8").view(scale_type), groups)

    return Convention({".scales": ".weight"}, describe, selects=lambda parts: parts.holds("", "u32"))
