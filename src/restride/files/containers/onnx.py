"""ONNX's tensors: one alone in a `.pb`, as its test data has them, or the initializers of a model."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from restride.arrays import Array
from restride.dtypes import as_dtype
from restride.errors import DTypeError, FileError, Option
from restride.files.containers.libraries import blaming, library
from restride.files.entry import LONE_NAME, Contents, Entry, packed_bytes
from restride.texts import excerpt


def read_tensor(path: Path) -> Contents:
    """Other bytes often pass for a protocol buffer, so it is read through at once."""
    onnx, what = library("onnx", path), "an ONNX TensorProto"
    try:
        with blaming(path, what):
            entry = _entry(onnx.load_tensor(path, "protobuf"), LONE_NAME, path, what)
            if entry.fetch:
                entry.fetch()
    except FileError as error:
        raise FileError(*error.words, [" If it is a raw dump, pass ", Option("as_bytes=True"), "."]) from None
    return Contents({LONE_NAME: entry})


def read_model(path: Path) -> Contents:
    onnx, what = library("onnx", path), "an ONNX model with all its external data"
    with blaming(path, what):
        if not (model := onnx.load(path, "protobuf", load_external_data=False)).HasField("graph"):
            raise ValueError("it has no graph")
        return Contents(
            {each.name: _entry(each, each.name, path, what) for each in model.graph.initializer}, lone=False
        )


def _entry(tensor: Any, name: str, path: Path, what: str) -> Entry:
    onnx, shape = library("onnx", path), tuple(tensor.dims)
    if not tensor.data_type or min(shape, default=0) < 0:
        raise ValueError("a tensor has no type, or a negative size")
    kind = onnx.TensorProto.DataType.Name(tensor.data_type)
    try:
        dtype = as_dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    except DTypeError:
        refusal = f"{excerpt(name)!r} in {path} holds {kind}, which is no type that we know. Cast it in ONNX first."
        return Entry(path, name, 0, 0, kind, shape=shape, refusal=refusal)

    @blaming(path, what)
    def fetch() -> Array:
        return packed_bytes(onnx.numpy_helper.to_array(tensor, str(path.parent)).reshape(shape))

    return Entry(path, name, 0, dtype.nbytes(math.prod(shape)), kind, dtype, shape, fetch=fetch)
