"""What `torch.save` writes. It is a pickle, of which torch's `weights_only` reads the data and runs no code."""

from __future__ import annotations

import argparse
import contextlib
import functools
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.errors import Error, FileError
from restride.files.containers.libraries import blaming, library
from restride.files.entry import LONE_NAME, Contents, TensorEntry, packed_bytes
from restride.layout import Layout
from restride.support.forks import lock
from restride.support.texts import excerpt

# Training scripts save NumPy scalars and their arguments beside their weights. NumPy 1 had another name for `scalar`.
_SCALAR: Any = np.float64().__reduce__()[0]
_PLAIN_DATA = {
    f"{each.__module__}.{each.__qualname__}": each
    for each in (_SCALAR, np.dtype, argparse.Namespace, *(type(np.dtype(code)) for code in "?bhilqBHILQefd"))
} | {"numpy.core.multiarray.scalar": _SCALAR}
_allowlist_lock = lock()
MOST_ITEMS = 1_000_000  # a small pickle can list one list in another again and again


class _Allowance(tuple[Any, str]):
    """An entry of torch's allowlist that equals no other, so that removing it leaves the caller's own entries."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def _unpickled(torch: Any, path: Path) -> Any:
    """torch has one allowlist for the whole process, so it is extended only while a file that needs it is read."""
    load = functools.partial(torch.load, path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    with contextlib.suppress(pickle.UnpicklingError):
        return load()
    allowances = [_Allowance((each, name)) for name, each in _PLAIN_DATA.items()]
    with _allowlist_lock, torch.serialization.safe_globals(allowances):
        return load()


def read(path: Path) -> Contents:
    torch, entries = library("torch", path), dict[str, TensorEntry]()
    with blaming(path, "a file of torch.save's"):
        try:
            saved = _unpickled(torch, path)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "TorchScript" in str(error) or "Unsupported operand" in str(error):
                raise FileError(
                    f"{path} is TorchScript, a pickle of a protocol above 3, or no pickle at all. torch reads none of "
                    "those without running code. Save its tensors with torch.save(model.state_dict(), ...)."
                ) from None
            if not (found := re.search(r"GLOBAL (\S+)", str(error))):
                raise ValueError("it is no pickle of plain data") from None
            raise FileError(
                f"{path} holds a {excerpt(found[1])}, and opening that would run its code. If you trust the file, load "
                "it in torch and save only its tensors, as with torch.save(model.state_dict(), ...)."
            ) from None
        for count, (keys, item) in enumerate(_items(saved)):
            if count > MOST_ITEMS:
                raise FileError(f"{path} holds over {MOST_ITEMS} items, which is the most. Save only its tensors.")
            if isinstance(item, torch.Tensor):
                if (name := ".".join(keys) or LONE_NAME) in entries:
                    raise FileError(f"Two tensors in {path} would both be called {excerpt(name)!r}. Rename one.")
                entries[name] = _entry(item.detach(), name, path)
    return Contents(entries, is_single_tensor=isinstance(saved, torch.Tensor))


def _items(item: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield keys, item
    if isinstance(item, Mapping | list | tuple):
        for key, inner in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _items(inner, (*keys, str(key)))


def _entry(tensor: Any, name: str, path: Path) -> TensorEntry:
    type_name = str(tensor.dtype).removeprefix("torch.")
    try:
        own = Layout.of(tensor := tensor.resolve_conj().resolve_neg())
    except Error as error:
        return TensorEntry(
            path, name, 0, 0, type_name, shape=(), refusal=f"{excerpt(name)!r} in {path} is not read. {error}"
        )
    fetch: functools.partial[Array] = functools.partial(packed_bytes, tensor)
    nbytes, view = own.dtype.nbytes(own.size), None if own.is_contiguous else own
    return TensorEntry(path, name, 0, nbytes, type_name, own.dtype, own.shape, fetch=fetch, lies_as=view)
