"""bitsandbytes: int8 with a scale for each row, and NF4 or FP4, whose 4-bit codes index a table.

Blocks of 4-bit codes run through the flattened weight, so one may span two rows. With double quantisation, their
scales are themselves 8-bit codes in blocks.
"""

from __future__ import annotations

import json
import math
from typing import NamedTuple

import numpy as np

from restride.arrays import Array
from restride.checkpoints.parts import Convention, Parts, Settings, not_understood
from restride.checkpoints.weights import SCRATCH, Decodable, Weight
from restride.errors import LayoutError
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.ops.slices import take
from restride.tensor import Tensor

_KEYS = (
    *("load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "llm_int8_threshold", "llm_int8_skip_modules"),
    *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type"),
    *("bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"),
)
_STATES = (".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4")
_STATE_KEYS = ("quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset")
_BLOCK_SIZES = tuple(1 << k for k in range(5, 13))
_MOST_STATE_BYTES = 4096


class NestedScales(NamedTuple):
    """Double quantisation, in which a block's scale is `table[code] * scale + offset`."""

    table: Array
    scale: Array
    block: int
    offset: float

    def decoded(self, codes: Array, first: int) -> Array:
        """Return the scales of the blocks from `first` on, given their codes."""
        scales: Array = self.table[codes] * self.scale[np.arange(first, first + len(codes)) // self.block]
        return scales + np.float32(self.offset)


class TableWeight(NamedTuple):
    """A weight that is `table[code] * scale`. A byte of `packed` holds two codes, the first in its high half."""

    shape: tuple[int, ...]
    packed: Array
    table: Array
    scale: Array
    block: int
    nested: NestedScales | None

    def checked(self) -> TableWeight:
        count = math.prod(self.shape)
        blocks = -(-count // self.block)
        sizes = [
            ("bytes", self.packed, -(-count // 2)),
            ("table entries", self.table, 16),
            ("scales", self.scale, blocks),
        ]
        if nested := self.nested:
            sizes += [("nested table entries", nested.table, 256)]
            sizes += [("nested scales", nested.scale, -(-blocks // nested.block))]
        for name, found, wanted in sizes:
            if len(found) != wanted:
                raise LayoutError(
                    f"It has {len(found)} {name}, but {self.shape} in blocks of {self.block} needs {wanted}."
                )
        return self

    def decode(self, out: Tensor) -> None:
        """Look up a byte at a time. `out` is row-major, or the transpose of a row-major matrix."""
        if not out.layout.is_contiguous:
            self.decode(whole := reorder(out))
            reorder(whole, out=out)
            return
        pairs = np.stack([self.table.repeat(16), np.tile(self.table, 16)], axis=1)
        flat = out.reshape(-1)
        for start in range(0, flat.shape[0], SCRATCH):
            piece = flat[start : start + SCRATCH]
            values = take(pairs, self.packed[start // 2 : (start + SCRATCH) // 2]).reshape(-1)[: piece.shape[0]]
            scale = self.scale[start // self.block : (start + SCRATCH) // self.block]
            scale = self.nested.decoded(scale, start // self.block) if self.nested else scale
            reorder(values, out=piece, src_scale=scale, group_shape=(self.block,))


def convention(config: Settings) -> Convention:
    config.allow_only(*_KEYS)
    return Convention(dict.fromkeys((*_STATES, ".SCB"), ".weight"), _describe)


def _describe(parts: Parts) -> Decodable:
    return _int8(parts) if ".SCB" in parts else _four_bits(parts)


def _int8(parts: Parts) -> Weight:
    """A `weight_format` other than 0 is the tiled order of an old GPU kernel."""
    if "_format" in parts:
        Settings({"weight_format": parts.tensor("_format", "u8", rank=0).unpack().item()}).choice("weight_format", (0,))
    return Weight(parts.tensor("", "s8", rank=2), parts.tensor(".SCB", rank=1), (1, -1), over=127)


def _four_bits(parts: Parts) -> TableWeight:
    def floats(ending: str) -> Array:
        found: Array = ascontiguous(parts.tensor(ending, "f32", "bf16", "f16", rank=1), "f32")
        return found

    state = _state_of(parts)
    nested = None
    if state.get("nested_blocksize"):
        if not isinstance(offset := state.get("nested_offset"), int | float):
            raise not_understood("nested_offset", offset)
        block = state.choice("nested_blocksize", _BLOCK_SIZES)
        nested = NestedScales(floats(".weight.nested_quant_map"), floats(".weight.nested_absmax"), block, offset)
    scale = parts.tensor(".weight.absmax", *(["u8"] if nested else ["f32"]), rank=1).unpack()
    packed = parts.tensor("").reshape(-1).view("u8").unpack()  # FSDP stores these bytes as floats
    block = state.choice("blocksize", _BLOCK_SIZES)
    return TableWeight(state.sizes("shape"), packed, floats(".weight.quant_map"), scale, block, nested)


def _state_of(parts: Parts) -> Settings:
    """Return the weight's own settings, which are JSON in a tensor of bytes."""
    text = parts.tensor(next(each for each in _STATES if each in parts), "u8", rank=1).unpack()
    try:
        state = Settings({"quant_state": json.loads(text[:_MOST_STATE_BYTES].tobytes())}).inner("quant_state")
    except (ValueError, RecursionError):
        raise LayoutError("Its quant_state is not a JSON object. Fetch the model again.") from None
    state.allow_only(*_STATE_KEYS)
    state.choice("quant_type", ("nf4", "fp4"))
    return state
