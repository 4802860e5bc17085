"""Finding the quantised weights that a checkpoint stores, according to its convention."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from restride.checkpoints.architectures import Role, architecture_of
from restride.checkpoints.conventions import convention_for, quantization_config
from restride.checkpoints.conventions.base import Convention, WeightTensors
from restride.checkpoints.model import Model
from restride.checkpoints.weights import Decodable
from restride.errors import DTypeError, FileError, LayoutError
from restride.support.texts import excerpt
from restride.tensor import Tensor


class StoredWeight(NamedTuple):
    """A quantised weight of a checkpoint. It is mapped only while the result of `open` is alive."""

    name: str  # of the plain weight, as in "up_proj.weight"
    tensors: frozenset[str]  # the names of the checkpoint's tensors that store it
    open: Callable[[], Decodable]  # returns the validated weight, as it is stored
    shape: tuple[int, ...]  # of the plain weight
    is_transposed: bool  # whether the plain weight is the transpose of the stored one, as for GPT-2's Conv1D

    def decode(self, out: Tensor) -> None:
        """Dequantise the weight into `out`."""
        self.open().decode(out.transpose() if self.is_transposed else out)


def convention_of(model: Model) -> tuple[str, Convention] | None:
    """Return the model's method of quantisation and its convention, or None if its config names no method."""
    config = quantization_config(model)
    if config is None:
        return None
    with _errors_about(str(model.path)):
        return convention_for(config)


def stored_weights(model: Model) -> Iterator[StoredWeight]:
    """Yield each weight that the model's quantisation config accounts for. A model with no such config has none.

    A module that the architecture does not describe is treated as a Linear.
    """
    method_and_convention = convention_of(model)
    if method_and_convention is None:
        return
    _, convention = method_and_convention
    entries = model.contents.entries
    architecture = architecture_of(model.read_json() or {})
    names = dict.fromkeys(
        name.removesuffix(marker) + suffix
        for name in entries
        for marker, suffix in convention.marker_suffixes.items()
        if name.endswith(marker)
    )

    def stored_weight(name: str, role: Role | None) -> StoredWeight:
        def open() -> Decodable:
            return convention.describe(WeightTensors(name, entries, role)).validated()

        tensors = WeightTensors(name, entries, role)
        with _errors_about(excerpt(name)):
            shape = convention.describe(tensors).validated().shape
        is_transposed = role == "conv1d" and convention.transposes_conv1d
        used = frozenset(tensor for tensor in tensors.used if tensor in entries)
        return StoredWeight(name, used, open, shape[::-1] if is_transposed else shape, is_transposed)

    for name in names:
        if convention.is_quantized(WeightTensors(name, entries)):
            role = architecture.role_of(name.removesuffix(".weight")) if architecture else None
            yield stored_weight(name, role)


@contextlib.contextmanager
def _errors_about(subject: str) -> Iterator[None]:
    """Turn a layout or dtype error into a `FileError` that says that `subject` cannot be dequantised."""
    try:
        yield
    except (LayoutError, DTypeError) as error:
        raise FileError(f"{subject} cannot be dequantised. ", *error.words) from None
