"""ONNX's tensors: one alone in a `.pb`, as its test data has them, or all those that a model stores."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import as_dtype
from restride.errors import DTypeError, FileError, Option
from restride.files.containers.libraries import blaming, library
from restride.files.entry import LONE_NAME, Contents, TensorEntry, packed_bytes
from restride.support.texts import excerpt

_Found = Iterator[tuple[str, str, Any]]  # For each tensor: the prefix that names its scope, its name, and its proto.
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def read_tensor(path: Path) -> Contents:
    """Other bytes often pass for a protocol buffer, so it is read through at once."""
    onnx, what = library("onnx", path), "an ONNX TensorProto"
    try:
        with blaming(path, what):
            tensor = onnx.load_tensor(path, "protobuf")
            entry = _entry(tensor, tensor.name or LONE_NAME, path, what)
            if entry.fetch:
                entry.fetch()
    except FileError as error:
        raise FileError(*error.words, [" If it is a raw dump, pass ", Option("as_bytes=True"), "."]) from None
    return Contents({entry.name: entry})


def read_model(path: Path) -> Contents:
    """Subgraphs and functions may reuse a name. Such a tensor is prefixed with its scope, as in `y.then_branch.w`."""
    onnx, what = library("onnx", path), "an ONNX model with all its external data"
    with blaming(path, what):
        if not (model := onnx.load(path, "protobuf", load_external_data=False)).HasField("graph"):
            raise ValueError("it has no graph")
        found = list(_in_model(onnx, model))
        uses = collections.Counter(name for _, name, _ in found)
        entries = dict[str, TensorEntry]()
        for scope, own_name, tensor in found:
            name = own_name if uses[own_name] == 1 else scope + own_name
            if name in entries:
                raise FileError(f"Two tensors in {path} would both be called {excerpt(name)!r}. Rename one.")
            entries[name] = _entry(tensor, name, path, what)
    return Contents(entries, is_single_tensor=False)


def _in_model(onnx: Any, model: Any) -> _Found:
    yield from _in_graph(onnx, model.graph, "")
    for function in model.functions:
        scope = "".join(f"{part}." for part in (function.domain, function.name, function.overload) if part)
        for default in function.attribute_proto:
            yield from _in_attribute(onnx, default, scope, f"{function.name}.{default.name}")
        yield from _in_nodes(onnx, function.node, scope)


def _in_graph(onnx: Any, graph: Any, scope: str) -> _Found:
    yield from ((scope, tensor.name, tensor) for tensor in graph.initializer)
    yield from ((scope, sparse.values.name, sparse) for sparse in graph.sparse_initializer)
    yield from _in_nodes(onnx, graph.node, scope)


def _in_nodes(onnx: Any, nodes: Any, scope: str) -> _Found:
    """A `Constant` is named after its output, and another node's tensor after its output and the attribute."""
    for node in nodes:
        output = next(filter(None, node.output), node.name)
        for attribute in node.attribute:
            if attribute.ref_attr_name:  # The value is stored where the function is called.
                continue
            if node.op_type != "Constant":
                yield from _in_attribute(onnx, attribute, scope, f"{output}.{attribute.name}")
            elif attribute.name in _LITERALS:
                values = np.array(onnx.helper.get_attribute_value(attribute), _LITERALS[attribute.name])
                yield scope, output, onnx.numpy_helper.from_array(values)
            else:
                yield from _in_attribute(onnx, attribute, scope, output)


def _in_attribute(onnx: Any, attribute: Any, scope: str, name: str) -> _Found:
    if attribute.HasField("t") and attribute.t.data_type != onnx.TensorProto.STRING:
        yield scope, name, attribute.t
    if attribute.HasField("sparse_tensor"):
        yield scope, name, attribute.sparse_tensor
    if attribute.HasField("g"):
        yield from _in_graph(onnx, attribute.g, f"{scope}{name}.")
    for index, tensor in enumerate([*attribute.tensors, *attribute.sparse_tensors]):
        yield scope, f"{name}.{index}", tensor
    for index, graph in enumerate(attribute.graphs):
        yield from _in_graph(onnx, graph, f"{scope}{name}.{index}.")


def _entry(proto: Any, name: str, path: Path, what: str) -> TensorEntry:
    """Describe a `TensorProto`, or the dense tensor that a `SparseTensorProto` stands for."""
    onnx = library("onnx", path)
    shape = tuple(proto.dims)
    is_sparse = isinstance(proto, onnx.SparseTensorProto)
    tensor = proto.values if is_sparse else proto
    if not tensor.data_type or min(shape, default=0) < 0:
        raise ValueError("a tensor has no type, or a negative size")
    kind = onnx.TensorProto.DataType.Name(tensor.data_type)
    try:
        dtype = as_dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    except DTypeError:
        refusal = f"{excerpt(name)!r} in {path} holds {kind}, which is no type that we know. Cast it in ONNX first."
        return TensorEntry(path, name, 0, 0, kind, shape=shape, refusal=refusal)

    @blaming(path, what)
    def fetch() -> Array:
        values = onnx.numpy_helper.to_array(tensor, str(path.parent))
        if not is_sparse:
            return packed_bytes(values.reshape(shape))
        indices = onnx.numpy_helper.to_array(proto.indices, str(path.parent))
        dense = np.zeros(shape, values.dtype)
        dense[np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)] = values
        return packed_bytes(dense)

    return TensorEntry(path, name, 0, dtype.nbytes(math.prod(shape)), kind, dtype, shape, fetch=fetch)
