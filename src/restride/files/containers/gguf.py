"""llama.cpp's GGUF. A tensor of a block type is listed as the f32 that it stands for.

Three things outside a tensor's own record change what is listed. Any file of a split model stands for all of them. An
NVFP4 `X.weight` is multiplied by `X.scale`. ComfyUI reshapes tensors to whole blocks, and records their true shapes.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DTYPES, as_dtype
from restride.errors import FileError
from restride.files.containers.libraries import blaming, library
from restride.files.entry import Contents, QuantizedParts, TensorEntry, packed_bytes
from restride.support.texts import excerpt

_OUR_OWN = ("Q8_0", "Q4_0")  # these are schemes of ours. The gguf package decodes the others.
_SPLIT = re.compile(r"(?P<stem>.*)-[0-9]{5}(?P<end>-of-(?P<count>[0-9]{5})\.gguf)", re.IGNORECASE)
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_KIND = "a GGUF file that this gguf package knows"


def read(path: Path) -> Contents:
    readers = _readers(path)
    shapes: dict[str, Any] = {}
    tensors: dict[str, tuple[Path, Any]] = {}
    for file, reader in readers.items():
        with blaming(file, _KIND):
            shapes |= {key: field.contents() for key, field in reader.fields.items() if key.startswith(_TRUE_SHAPE)}
        for tensor in reader.tensors:
            if tensor.name in tensors:
                raise FileError(
                    f"{file} and {tensors[tensor.name][0]} both hold {excerpt(tensor.name)!r}. Fetch them again."
                )
            tensors[tensor.name] = file, tensor
    scales = {
        name: tensors.pop(scale)
        for name, (_, tensor) in list(tensors.items())
        if tensor.tensor_type.name == "NVFP4" and (scale := f"{name.removesuffix('.weight')}.scale") in tensors
    }
    entries = {}
    for name, (file, tensor) in tensors.items():
        with blaming(file, _KIND):
            entries[name] = _entry(file, tensor, shapes.get(_TRUE_SHAPE + name), scales.get(name))
    shards = {
        file: Contents({name: entry for name, entry in entries.items() if entry.path == file}, is_single_tensor=False)
        for file in readers
    }
    return Contents(entries, is_single_tensor=False, shards=shards if len(shards) > 1 else {})


def first_of_split(path: Path) -> Path:
    """Return the first file of the split model that `path` is named as a part of, or else `path`."""
    match = _SPLIT.fullmatch(path.name)
    return path.with_name(f"{match['stem']}-00001{match['end']}") if match else path


def _readers(path: Path) -> dict[Path, Any]:
    """Open the file, or all the files of the split model that it belongs to."""
    reader = _reader(path)
    with blaming(path, _KIND):
        count = int(field.contents()) if (field := reader.fields.get("split.count")) else 1
    if count <= 1:
        return {path: reader}
    if not (match := _SPLIT.fullmatch(path.name)) or int(match["count"]) != count:
        raise FileError(
            f"{path} is one of the {count} files of a model. Give them back their names, which end as in "
            f"-00001-of-{count:05}.gguf."
        )
    files = [path.with_name(f"{match['stem']}-{k:05}{match['end']}") for k in range(1, count + 1)]
    if missing := [file for file in files if not file.is_file()]:
        raise FileError(f"{path} is one of the {count} files of a model, and {missing[0].name} is missing. Fetch it.")
    return {file: reader if file == path else _reader(file) for file in files}


def _reader(path: Path) -> Any:
    gguf = library("gguf", path)

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined, misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, *others: Any, **options: Any) -> Any:
            """Past the end, the package reads nothing and goes on, for as many items as a damaged count says."""
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise EOFError("it ends too early")
            return super()._get(offset, dtype, count, *others, **options)

    with blaming(path, _KIND):
        reader = Reader(path)
    if reader.byte_order == "S":
        raise FileError(f"{path} is big-endian. Convert it with the gguf package's gguf-convert-endian.")
    return reader


def _entry(path: Path, tensor: Any, true_shape: Any = None, scale: tuple[Path, Any] | None = None) -> TensorEntry:
    kind = tensor.tensor_type.name
    block, block_bytes = library("gguf", path).GGML_QUANT_SIZES[tensor.tensor_type]
    shape = _shape_of(path, tensor, true_shape)
    stored = TensorEntry(path, tensor.name, tensor.data_offset, tensor.n_bytes, kind, DTYPES["u8"], tensor.data.shape)
    if block == 1:
        return replace(stored, dtype=as_dtype(kind), shape=shape)
    entry = TensorEntry(path, tensor.name, 0, 4 * math.prod(shape), kind, DTYPES["f32"], shape)
    if kind in _OUR_OWN and shape[-1] % block == 0:
        stored = replace(stored, shape=(*shape[:-1], shape[-1] // block * block_bytes))
        return replace(entry, parts=QuantizedParts({"data": stored}, f"gguf:{kind}"))
    try:
        decode_rows(np.zeros((1, block_bytes), np.uint8), stored)
    except NotImplementedError:
        refusal = (
            f"{excerpt(tensor.name)!r} in {path} is {kind}, which the gguf package cannot decode. Try a newer one."
        )
        return replace(entry, dtype=None, refusal=refusal, parts=QuantizedParts({"data": stored}))
    parts = {"data": stored} | ({"scale": _scale_entry(*scale, entry)} if scale else {})

    def fetch() -> Array:
        values = decode_rows(tensor.data.reshape(-1, tensor.data.shape[-1]), stored)
        return packed_bytes(values * scales_of_rows(scale[1].data, len(values)) if scale else values)

    return replace(entry, parts=QuantizedParts(parts), fetch=fetch)


def _shape_of(path: Path, tensor: Any, true_shape: Any) -> tuple[int, ...]:
    shape = tuple(tensor.shape.tolist()[::-1])
    if true_shape is None:
        return shape
    is_shape = isinstance(true_shape, list) and true_shape and all(type(n) is int and n >= 0 for n in true_shape)
    if not is_shape or math.prod(true_shape) != math.prod(shape):
        raise FileError(
            f"{path} says that the true shape of {excerpt(tensor.name)!r} is {excerpt(true_shape)}, but stores it as "
            f"{list(shape)}. Fetch it again."
        )
    return tuple(true_shape)


def _scale_entry(path: Path, tensor: Any, weight: TensorEntry) -> TensorEntry:
    """Check that the scale is one f32, or one for each expert of a stack."""
    assert weight.shape is not None
    scale = _entry(path, tensor)
    experts = weight.shape[0] if len(weight.shape) == 3 else 1
    if scale.type_name != "F32" or scale.shape not in ((1,), (experts,)):
        raise FileError(
            f"{scale} is {scale.type_name}{list(scale.shape or ())}, but the scale of an NVFP4 weight is one F32, or "
            "one for each expert. Fetch the file again."
        )
    return scale


def scales_of_rows(scale: Array, rows: int) -> Array:
    """Spread a weight's scale, or its experts' scales, into a column with a number for each row."""
    return np.asarray(scale).repeat(rows // scale.size)[:, None]


def decode_rows(rows: Array, stored: TensorEntry) -> Array:
    """Decode some rows of bytes of a block type to f32."""
    gguf = library("gguf", stored.path)
    with np.errstate(all="ignore"):
        values: Array = gguf.dequantize(np.asarray(rows), gguf.GGMLQuantizationType[stored.type_name])
    return values
