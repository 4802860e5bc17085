"""llama.cpp's GGUF. A tensor of a block type is listed as the f32 that it stands for."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DTYPES, as_dtype
from restride.errors import FileError
from restride.files.containers.libraries import blaming, library
from restride.files.entry import Contents, Entry, Parts, packed_bytes
from restride.texts import excerpt

_OUR_OWN = ("Q8_0", "Q4_0")  # these are schemes of ours. The gguf package decodes the others.


def read(path: Path) -> Contents:
    gguf = library("gguf", path)

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined, misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, *others: Any, **options: Any) -> Any:
            """Past the end, the package reads nothing and goes on, for as many items as a damaged count says."""
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise EOFError("it ends too early")
            return super()._get(offset, dtype, count, *others, **options)

    with blaming(path, "a GGUF file that this gguf package knows"):
        reader = Reader(path)
        if reader.byte_order == "S":
            raise FileError(f"{path} is big-endian. Convert it with the gguf package's gguf-convert-endian.")
        return Contents({tensor.name: _entry(tensor, path, gguf) for tensor in reader.tensors}, lone=False)


def _entry(tensor: Any, path: Path, gguf: Any) -> Entry:
    kind, shape = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1])
    stored = Entry(path, tensor.name, tensor.data_offset, tensor.n_bytes, kind, DTYPES["u8"], tensor.data.shape)
    if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] == 1:
        return replace(stored, dtype=as_dtype(kind), shape=shape)
    entry = Entry(path, tensor.name, 0, 4 * math.prod(shape), kind, DTYPES["f32"], shape)
    if kind in _OUR_OWN:
        return replace(entry, parts=Parts({"data": stored}, f"gguf:{kind}"))
    try:
        decoded(np.zeros((1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]), np.uint8), stored)
    except NotImplementedError:
        refusal = (
            f"{excerpt(tensor.name)!r} in {path} is {kind}, which the gguf package cannot decode. Try a newer one."
        )
        return replace(entry, dtype=None, refusal=refusal, parts=Parts({"data": stored}))
    return replace(entry, parts=Parts({"data": stored}), fetch=lambda: packed_bytes(decoded(tensor.data, stored)))


def decoded(rows: Array, stored: Entry) -> Array:
    """As f32, from some of the rows of bytes of a block type."""
    gguf = library("gguf", stored.path)
    with np.errstate(all="ignore"):
        values: Array = gguf.dequantize(np.asarray(rows), gguf.GGMLQuantizationType[stored.type_name])
    return values
