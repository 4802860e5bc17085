"""A layout's offset as a formula, and as code for other programs."""

from __future__ import annotations

from collections.abc import Sequence

from restride.blocks import capacity
from restride.layout import Layout
from restride.notation import cute

LANGUAGES = ("c", "numpy", "cute")


def formula(layout: Layout, names: Sequence[str], divide: str = "//") -> str:
    """
    >>> formula(Layout((2, 17, 5), "nCw16c"), "ncw")
    'n*160 + c//16*80 + w*16 + c%16'
    """
    terms = []
    for name, dim in zip(names, layout.dim_blocks, strict=True):
        for level, (size, stride) in enumerate(dim):
            digit = (
                name
                + (f"{divide}{capacity(dim[:level])}" if level else "")
                + (f"%{size}" if level < len(dim) - 1 else "")
            )
            terms += [
                (abs(stride), f"{'-' if stride < 0 else '+'} {digit}{f'*{abs(stride)}' * (abs(stride) > 1)}")
            ] * bool(stride)
    text = " ".join([str(layout.offset), *[term for _, term in sorted(terms, reverse=True)]])
    return text.removeprefix("0 + ")


def code(layout: Layout, names: Sequence[str], language: str) -> str:
    if language == "cute":
        return cute.to_text(layout.written_blocks) + f"  // plus an offset of {layout.offset}" * bool(layout.offset)
    if language == "c":
        unused = "".join(
            f"    (void){name};\n"
            for name, dim in zip(names, layout.dim_blocks, strict=True)
            if not any(b.stride for b in dim)
        )
        return (
            f"#include <stdint.h>\n\n/* The slot of an element of {layout} */\n"
            f"static inline int64_t offset({', '.join(f'int64_t {name}' for name in names) or 'void'}) {{\n"
            f"{unused}    return {formula(layout, names, '/')};\n}}"
        )
    return f'''import numpy as np


def offsets():
    """The slot of every element of {layout}."""
    [{", ".join(names)}] = np.indices({layout.shape}, np.int64, sparse=True)
    return np.broadcast_to({formula(layout, names)}, {layout.shape})


def unpack(storage):
    """The elements, from an array with an item for each slot."""
    return storage.reshape(-1)[offsets()]


def pack(elements, fill=0):
    storage = np.full({layout._slot_count}, fill, elements.dtype)
    storage[offsets()] = elements
    return storage'''
